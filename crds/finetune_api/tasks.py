"""The table of tasks. The schema, its validation rules and the field reference are generated from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Direction = Literal["max", "min"]


@dataclass(frozen=True)
class TaskSchema:
    """The part of a task that a job's spec can name. Its code is in `finetune_trainer.tasks`."""

    title: str
    columns: Mapping[str, str]
    """Its keys of `data.columns`, each with what the column holds."""
    metrics: Mapping[str, Direction]
    """Besides `loss`, each with the direction in which it improves. A name has one direction in all tasks."""
    fields: tuple[str, ...] = ()
    """The fields of a recipe that are refused unless the task lists them here."""


def _highest(*names: str) -> dict[str, Direction]:
    return dict.fromkeys(names, "max")


_TEXTS = {"text": "the text", "textPair": "the second text of a pair"}
_WEIGHTS = ("training.balanceClasses", "training.classWeights")
LISTS_OF_COLUMNS = ("labels",)

TASKS = {
    "question-answering": TaskSchema(
        "Question answering",
        columns={
            "question": "the question",
            "context": "the passage that holds the answer",
            "answers": "the answers, each with `text` and `answer_start`",
        },
        metrics=_highest("exact_match", "f1", "character_f1"),
        fields=("data.blankAnswers", "training.docStride", "training.maxAnswerLength"),
    ),
    "text-classification": TaskSchema(
        "Classification",
        columns=_TEXTS | {"label": "the class"},
        metrics=_highest(
            "accuracy", "f1", "matthews_correlation", "precision", "recall", "macro_f1", "roc_auc", "average_precision"
        ),
        fields=("data.labelNames", "data.positiveLabel", "data.unlabelled", *_WEIGHTS),
    ),
    "multi-label-classification": TaskSchema(
        "Multi-label",
        columns=_TEXTS | {"label": "the labels, in one column", "labels": "a column of 0 and 1 for each label"},
        metrics=_highest("f1", "macro_f1", "precision", "recall"),
        fields=("data.labelNames", "data.labelSeparator", "data.unlabelled", *_WEIGHTS),
    ),
    "text-regression": TaskSchema(
        "Regression",
        columns=_TEXTS | {"label": "the number"},
        metrics={"mse": "min", "mae": "min", "pearson": "max", "spearman": "max"},
        fields=("data.unlabelled",),
    ),
    "token-classification": TaskSchema(
        "Token classification",
        columns={
            "tokens": "a list of words",
            "tags": "a tag for each of them",
            "text": "the text",
            "entities": "spans of its characters, each with a label",
        },
        metrics=_highest("f1", "precision", "recall", "accuracy"),
        fields=("data.labelNames", "data.unlabelled", "training.docStride"),
    ),
    "embedding": TaskSchema(
        "Embedding",
        columns=_TEXTS | {"negative": "a text that does not belong with the first", "label": "how similar the two are"},
        metrics=_highest("recall_at_1", "mrr_at_10", "ndcg_at_10", "spearman", "pearson"),
        fields=("data.unlabelled",),
    ),
    "text-generation": TaskSchema(
        "Generation",
        columns={
            "messages": "the turns of a conversation",
            "tools": "the tools that the assistant may call",
            "system": "the system prompt",
            "prompt": "what the model is asked",
            "input": "a text that follows the prompt, as in Alpaca",
            "completion": "the answer to the prompt",
            "text": "a text to learn in full",
        },
        metrics={"perplexity": "min", **_highest("token_accuracy", "exact_match", "rouge_l")},
        fields=("data.systemPrompt", "chatTemplate", "generation"),
    ),
}

METRICS: dict[str, Direction] = {"loss": "min"}
METRICS |= {name: direction for task in TASKS.values() for name, direction in task.metrics.items()}
