"""What the client takes from the trainer. Each name is imported on first use, since the base install has no torch."""

import importlib
from typing import TYPE_CHECKING

from finetune_trainer.runtime.errors import ExplainedError, InvalidInput

__all__ = ["Bucket", "ExplainedError", "Given", "InputFile", "InvalidInput", "Predictor", "download_model", "suggest"]

if TYPE_CHECKING:
    from finetune_trainer.predict import InputFile, Predictor
    from finetune_trainer.storage.bucket import Bucket
    from finetune_trainer.storage.model_download import download_model
    from finetune_trainer.suggest.job import suggest
    from finetune_trainer.suggest.layout import Given
else:
    _MODULES = {
        "InputFile": "predict",
        "Predictor": "predict",
        "Bucket": "storage.bucket",
        "download_model": "storage.model_download",
        "Given": "suggest.layout",
        "suggest": "suggest.job",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"finetune_trainer.{_MODULES[name]}"), name)
