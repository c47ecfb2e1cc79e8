"""The base of the tasks that read one text or a pair, and give an answer for the whole of it."""

import logging
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

from finetune_api.base import JsonObject
from finetune_trainer.data.arrow_dataset import T
from finetune_trainer.data.columns import listed
from finetune_trainer.data.validation import Facts
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.batch import Row, to_device
from finetune_trainer.tasks.labels import Classes, Label, classes_of
from finetune_trainer.tasks.task import Encoded, Prediction, Task, has_head
from finetune_trainer.tasks.tokenising import CUT, tokenise

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SequenceTask(Task[T, Prediction]):
    """Its examples have a `text` and a `text_pair`."""

    pairs: bool

    auto_model = AutoModelForSequenceClassification
    peft_task = "SEQ_CLS"
    default_max_length = 512
    card = {"library_name": "transformers", "pipeline_tag": "text-classification"}  # noqa: RUF012

    @staticmethod
    def output_names(config: PreTrainedConfig) -> list[str]:
        """Is empty unless the config is of a model with such a head."""
        if not has_head(config, "ForSequenceClassification"):
            return []
        return [str(name) for _, name in sorted((config.id2label or {}).items())]

    @property
    def input_roles(self) -> tuple[str, ...]:
        return ("text", "textPair") if self.pairs else ("text",)

    def inputs_of(self, example: Any) -> JsonObject:
        return dict(zip(self.input_roles, (example.text, example.text_pair), strict=False))

    def texts_in(self, inputs: JsonObject) -> tuple[str, str | None]:
        if inputs.keys() != set(self.input_roles):
            options = "--text and --text-pair" if self.pairs else "--text"
            raise InvalidInput(f"This model is for {self.name}. Give it {options} alone.")
        return inputs["text"], inputs.get("textPair")

    @abstractmethod
    def targets_of(self, example: T) -> list[Any]: ...

    def encode(self, examples: Sequence[Any], first_index: int) -> Encoded:
        sides = [[x.text for x in examples], *([[x.text_pair or "" for x in examples]] if self.pairs else [])]
        tokens = zip(examples, tokenise(self.tokenizer, sides, self.max_length), strict=True)
        rows = [
            Row(index, len(ids), ids, types, self.targets_of(example))
            for index, (example, (ids, types)) in enumerate(tokens, first_index)
        ]
        return Encoded(rows, {CUT: sum(row.length == self.max_length for row in rows)})

    def pipeline_scores(self, folder: Path, examples: Sequence[Any], **options: Any) -> Iterator[dict[str, float]]:
        from transformers import pipeline

        classify: Any = pipeline("text-classification", str(folder), device="cpu", **options)
        for example in examples:
            given = {"text": example.text, "text_pair": example.text_pair} if self.pairs else example.text
            yield {one["label"]: one["score"] for one in classify([given], top_k=None, truncation=True)[0]}


Ranking = list[tuple[int, float]]
"""The likeliest labels with their probabilities, in order. A model may have thousands, so the rest are dropped."""


@dataclass(frozen=True)
class LabelTask(SequenceTask[T, Ranking]):
    """Its head has an output for each label."""

    labels: Sequence[Label]
    weights: Sequence[float] | None = field(default=None, kw_only=True)
    top_k: int | None = field(default=None, kw_only=True)

    problem_type: ClassVar[str]

    def shown_target(self, row: Row) -> str:
        return ", ".join(self.labels[index].name for index in row.targets) or "no label"

    @staticmethod
    def logged_classes(facts: Facts) -> Classes:
        classes = classes_of(facts)
        assert classes
        for purpose, counts in (("Training", facts.by_label("train")), ("Evaluation", facts.by_label("eval"))):
            if counts:
                log.info("%s labels: %s", purpose, listed([f"{x.name[:30]} ({counts[x.key]})" for x in classes.labels]))
        return classes

    @classmethod
    def head_rows(cls, facts: Facts) -> Sequence[int | None] | None:
        classes = classes_of(facts)
        return classes.head_rows if classes and facts.model and facts.model.head_labels and not facts.legacy else None

    @staticmethod
    def labels_in(settings: JsonObject) -> list[Label]:
        return [Label(label["name"], label["value"]) for label in settings["labels"]]

    def settings(self) -> JsonObject:
        labels = [{"name": label.name, "value": label.spelling} for label in self.labels]
        return {"labels": labels, "pairs": self.pairs} | ({"classWeights": self.weights} if self.weights else {})

    def fingerprint(self, best_metric: str | None) -> JsonObject:
        return {"labels": [label.key for label in self.labels], "training.classWeights": self.weights}

    def config_changes(self) -> JsonObject:
        return {
            "id2label": {index: label.name for index, label in enumerate(self.labels)},
            "label2id": {label.name: index for index, label in enumerate(self.labels)},
            "problem_type": self.problem_type,
        }

    def for_inputs(self, roles: Collection[str], top_k: int | None = None) -> Self:
        return replace(self, top_k=top_k)

    @cached_property
    def index_of(self) -> dict[str, int]:
        return {label.key: index for index, label in enumerate(self.labels)}

    def weights_on(self, device: torch.device) -> torch.Tensor | None:
        return to_device(torch.tensor(self.weights), device) if self.weights else None

    def rankings(self, probabilities: torch.Tensor, least: float = 2) -> list[Ranking]:
        """Keeps the top k, and all with a probability of at least `least`."""
        ordered, labels = probabilities.cpu().sort(descending=True, stable=True)
        counts = (ordered >= least).sum(-1).clamp(min=self.top_k or 1).tolist()
        rows = zip(labels[:, : max(counts)].tolist(), ordered[:, : max(counts)].tolist(), counts, strict=True)
        return [list(zip(own[:count], values, strict=False)) for own, values, count in rows]

    def described(self, ranking: Ranking) -> list[JsonObject]:
        return [{"label": self.labels[label].name, "score": probability} for label, probability in ranking]

    def compare_with_export(
        self, folder: Path, examples: Sequence[T], predictions: Sequence[Sequence[Ranking]], **options: Any
    ) -> Iterator[tuple[float, float]]:
        for (ranking,), theirs in zip(predictions, self.pipeline_scores(folder, examples, **options), strict=True):
            yield from ((ours, theirs[self.labels[label].name]) for label, ours in ranking)
