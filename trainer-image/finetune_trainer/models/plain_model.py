"""The settings of a model that `save_pretrained` wrote, as far as its config.json tells them."""

from finetune_api.base import JsonObject
from finetune_trainer.models.loading import Source
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.question_answering.task import QuestionAnswering
from finetune_trainer.tasks.question_answering.windows import fit_stride
from finetune_trainer.tasks.text_classification.task import Classification


def guess_settings(source: Source) -> JsonObject:
    config, name = source.config, source.origin.name
    architecture = next(iter(config.architectures or []), "model of no named kind")
    if architecture.endswith("ForQuestionAnswering"):
        length = source.fit_length(None, QuestionAnswering.default_max_length)
        stride = fit_stride(None, length, source.tokenizer)
        return {"task": QuestionAnswering.name, "maxLength": length, "docStride": stride, "mayAbstain": False}
    if not architecture.endswith("ForSequenceClassification"):
        raise InvalidInput(f"{name} is a {architecture}, which neither answers questions nor classifies texts.")
    if len(config.id2label or {}) < 2 or config.problem_type not in (None, "single_label_classification"):
        raise InvalidInput(f"{name} gives scores or several labels, not one label for a text.")
    labels = [{"name": str(label), "value": label} for _, label in sorted((config.id2label or {}).items())]
    length = source.fit_length(None, Classification.default_max_length)
    return {"task": Classification.name, "maxLength": length, "labels": labels, "pairs": False}
