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


TASKS = {
    "question-answering": TaskSchema(
        "Question answering",
        columns={
            "question": "the question",
            "context": "the passage that holds the answer",
            "answers": "the answers, each with `text` and `answer_start`",
        },
        metrics={"exact_match": "max", "f1": "max", "character_f1": "max"},
        fields=("data.blankAnswers", "training.docStride", "training.maxAnswerLength"),
    ),
    "text-classification": TaskSchema(
        "Classification",
        columns={"text": "the text", "textPair": "the second text of a pair", "label": "the class"},
        metrics={"accuracy": "max", "f1": "max", "matthews_correlation": "max"},
        fields=("data.labelNames", "data.positiveLabel", "data.unlabelled"),
    ),
}

METRICS: dict[str, Direction] = {"loss": "min"}
METRICS |= {name: direction for task in TASKS.values() for name, direction in task.metrics.items()}
