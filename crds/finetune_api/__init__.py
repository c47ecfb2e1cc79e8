"""The FineTuneJob and FineTuneRuntime resources. Only the names in `__all__` are public."""

from finetune_api.job import FineTuneJob
from finetune_api.runtime import FineTuneRuntime

__all__ = ["FineTuneJob", "FineTuneRuntime"]
