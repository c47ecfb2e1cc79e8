"""Looks at the start of a data file, and suggests a job for it. Nothing here imports torch."""

from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.suggest.job import Suggestion, suggest
from finetune_trainer.suggest.layout import Given

__all__ = ["Given", "InvalidInput", "Suggestion", "suggest"]
