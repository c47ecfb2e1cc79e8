"""What the client takes from the trainer. All but the errors and the storage is imported on first use.

The base install has no torch, and a command for a cluster needs no launcher.
"""

import importlib
from typing import TYPE_CHECKING

from finetune_trainer.runtime.errors import ExplainedError, InvalidInput
from finetune_trainer.storage import open_storage
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.storage.model_download import check_copy, model_objects
from finetune_trainer.storage.run_record import read_record
from finetune_trainer.storage.volume import DRAFT_NAME

__all__ = [
    "DRAFT_NAME",
    "Bucket",
    "ExplainedError",
    "Given",
    "InputFile",
    "InvalidInput",
    "Predictor",
    "check_copy",
    "finished_result",
    "model_objects",
    "open_storage",
    "read_record",
    "suggest",
]

if TYPE_CHECKING:
    from finetune_trainer.predict import InputFile, Predictor
    from finetune_trainer.script.output import finished_result
    from finetune_trainer.suggest.job import suggest
    from finetune_trainer.suggest.layout import Given
else:
    _MODULES = {
        "InputFile": "predict",
        "Predictor": "predict",
        "finished_result": "script.output",
        "Given": "suggest.layout",
        "suggest": "suggest.job",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"finetune_trainer.{_MODULES[name]}"), name)
