"""What must be the same for a checkpoint to be resumed. Stored checkpoints have these keys, so none may change."""

import json

from finetune_api.base import JsonObject
from finetune_api.recipe import Training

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
    "evalExamples": "the evaluation examples differ",
}


def fingerprint_of(training: Training, data: JsonObject, model_digest: str, total_steps: int) -> JsonObject:
    """`data` is the part that the prepared data and its task contribute."""
    settings = {f"training.{name}": value for name, value in training.model_dump(include=_SETTINGS).items()}
    return {"model": model_digest, "steps": total_steps, **data, **settings}


def differences(stored: JsonObject, wanted: JsonObject) -> list[str]:
    """A key that only one side has is of another task, or of a later release."""
    found = [
        _DIGESTS.get(key) or f"{key}: {_shown(stored[key])} there, {_shown(value)} here"
        for key, value in wanted.items()
        if key in stored and stored[key] != value and not (key == "evalData" and None in (stored[key], value))
    ]
    return list(dict.fromkeys(found))


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)[:80]
