"""What must be the same for a checkpoint to be resumed. Stored checkpoints have these keys, so none may change."""

import json

from finetune_api.base import JsonObject
from finetune_api.recipe import Recipe
from finetune_trainer.training.preparation import Prepared

_SETTINGS = {
    "global_batch_size",
    "learning_rate",
    "weight_decay",
    "warmup_ratio",
    "schedule",
    "max_grad_norm",
    "dropout",
    "seed",
    "best_metric",
}
_DIGESTS = {
    "model": "the model's weights differ",
    "trainData": "the training examples differ",
    "evalData": "the evaluation examples differ",
}


def fingerprint(recipe: Recipe, data: Prepared, model_digest: str, total_steps: int) -> JsonObject:
    training = recipe.training
    return {
        "task": recipe.task,
        "model": model_digest,
        "trainData": data.summary.train_digest,
        # Scores are compared across attempts only to find the best model.
        "evalData": data.summary.eval_digest if training.best_metric else None,
        "rows": len(data.train_rows),
        "steps": total_steps,
        "training.maxLength": data.task.max_length,
        **{f"training.{name}": value for name, value in training.model_dump(include=_SETTINGS).items()},
        **data.task.identity(training.best_metric),
    }


def differences(stored: JsonObject, wanted: JsonObject) -> list[str]:
    """A key that only one side has is of another task, or of a later release."""
    return [
        _DIGESTS.get(key) or f"{key}: {_shown(stored[key])} there, {_shown(value)} here"
        for key, value in wanted.items()
        if key in stored and stored[key] != value and not (key == "evalData" and None in (stored[key], value))
    ]


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)[:80]
