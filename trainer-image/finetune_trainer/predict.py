"""Inference with an exported model, through the same windows and decoding as evaluation."""

from collections.abc import Mapping
from pathlib import Path

import torch

from finetune_api.base import JsonObject
from finetune_trainer import models, output
from finetune_trainer.data.reader import well_formed
from finetune_trainer.errors import InvalidInput
from finetune_trainer.tasks import TASKS
from finetune_trainer.training.evaluation import score_rows

__all__ = ["InvalidInput", "predict"]


def predict(model_folder: Path, inputs: Mapping[str, str]) -> JsonObject:
    """`inputs` has the keys of `data.columns`, such as `text`, or `question` and `context`."""
    settings = output.read_settings(model_folder)
    if settings.get("task") not in TASKS:
        raise InvalidInput(f"{model_folder} is for the task {settings.get('task')}, which needs a later release.")
    source = models.open_source(str(model_folder))
    task = TASKS[settings["task"]].from_settings(settings, source.tokenizer)
    example = task.example_from({role: well_formed(text) for role, text in inputs.items()})
    rows = task.encode([example], first_index=0).rows
    model = source.load(task)
    scored = score_rows(model, task, rows, None, torch.device("cpu"))
    return task.describe(example, [guess for _, guess in scored])
