"""The fingerprint is what must match for a checkpoint to be resumed. Its keys are stored, so none may change."""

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
    "head": "the model's weights differ",
    "vocabulary": "the tokenizer's vocabulary differs",
    "tokens": "the tokenizer splits the texts differently",
    "trainData": "the training examples differ",
    "evalData": "the evaluation examples differ",
    "evalExamples": "the evaluation examples differ",
    "chatTemplate": "the chat template differs",
    "systemPrompt": "the system prompt differs",
    "predictRows": "the rows of data.predict differ",
}
_UNSET_IN_EARLIER_RELEASES: JsonObject = dict.fromkeys(("training.classWeights", "lora", "quantization"))
_SHAPING_TOKENS = (
    "vocabulary",
    "trainData",
    "rows",
    "training.maxLength",
    "training.docStride",
    "chatTemplate",
    "systemPrompt",
)


def fingerprint_of(training: Training, inputs: JsonObject, total_steps: int) -> JsonObject:
    """`inputs` is the part that the pretrained model and the prepared data contribute."""
    settings = {f"training.{name}": value for name, value in training.model_dump(include=_SETTINGS).items()}
    return {"steps": total_steps, **inputs, **settings}


def differences(stored: JsonObject, wanted: JsonObject) -> list[str]:
    """A key that only one side has is of another task, or of a later release. An origin counts by its effects."""
    stored = _UNSET_IN_EARLIER_RELEASES | stored
    found = [
        _DIGESTS.get(key) or f"{key}: {_shown(stored[key])} there, {_shown(value)} here"
        for key, value in wanted.items()
        if key in stored
        and key != "origin"
        and stored[key] != value
        and not (key == "evalData" and None in (stored[key], value))
    ]
    # Other examples have other tokens too, so that difference is not listed as well.
    is_implied = any(key in stored and stored[key] != wanted.get(key) for key in _SHAPING_TOKENS)
    return [text for text in dict.fromkeys(found) if not (is_implied and text == _DIGESTS["tokens"])]


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)[:80]
