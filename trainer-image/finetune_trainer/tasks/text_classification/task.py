"""The text-classification task."""

import logging
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_api.recipe import Recipe
from finetune_trainer.data.examples import Examples
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.batch import Batch, Row
from finetune_trainer.tasks.task import Encoded, Head, Task
from finetune_trainer.tasks.text_classification.examples import (
    MINUS_ONE,
    READER,
    Label,
    LabelledText,
    head_order,
    label_key,
    listed,
    lookalikes,
    looks_like_score,
    names_for_part,
    positive_class,
    settle_labels,
)

log = logging.getLogger(__name__)

_PROBLEM_TYPE = "single_label_classification"


def _head_labels(config: PreTrainedConfig) -> list[str]:
    return [str(name) for _, name in sorted((config.id2label or {}).items())]


@dataclass(frozen=True)
class LabelPrediction:
    label: int
    probability: float


@dataclass(frozen=True)
class Classification(Task[LabelledText, LabelPrediction]):
    """Gives a text, or a pair of texts, one label."""

    labels: Sequence[Label]
    positive: int | None
    pairs: bool

    name = "text-classification"
    auto_model = AutoModelForSequenceClassification
    default_max_length = 512
    reader = READER

    @classmethod
    def for_recipe(
        cls,
        recipe: Recipe,
        examples: Examples[LabelledText],
        tokenizer: PreTrainedTokenizerBase,
        config: PreTrainedConfig,
        max_length: int,
    ) -> Self:
        known = examples.known
        if "question" in examples.unused_columns and "textPair" not in recipe.data.columns.as_written():
            log.warning("The column question is not used. For pairs, set data.columns.text and textPair")
        spellings: dict[str, str] = {}
        for key, spelling in zip(known.values("label"), known.values("spelling"), strict=True):
            spellings.setdefault(key, spelling)
        names = recipe.data.label_names or examples.class_names
        if recipe.training.only_evaluates and not names:
            names = names_for_part(spellings.keys(), _head_labels(config))
        labels = settle_labels(
            spellings,
            names,
            has_minus_one=MINUS_ONE in examples.skips,
            by_position=bool(examples.class_names and not recipe.data.label_names),
            needs_no_training=recipe.training.only_evaluates,
        )
        if alike := lookalikes(labels):
            log.warning("These labels look alike, but each is a class of its own: %s", listed(alike))
        if any(map(looks_like_score, spellings)):
            log.warning("Some labels look like scores. Each of the %d values is taken for a class", len(labels))
        if unseen := sorted(set(examples.eval.values("label")) - {label.key for label in labels}):
            raise InvalidInput(f"The evaluation data has labels that the training data lacks: {listed(unseen)}.")
        pairs = known[0].text_pair is not None
        if len(examples.eval) and (examples.eval[0].text_pair is not None) != pairs:
            raise InvalidInput("Only one of the training and evaluation files has a column for a second text.")
        for purpose, part in (("Training", examples.train), ("Evaluation", examples.eval)):
            if counts := Counter(part.values("label")):
                log.info("%s labels: %s", purpose, listed([f"{x.name[:30]} ({counts[x.key]})" for x in labels]))
        return cls(tokenizer, max_length, labels, positive_class(labels, recipe.data.positive_label), pairs)

    @classmethod
    def from_settings(cls, settings: JsonObject, tokenizer: PreTrainedTokenizerBase) -> Self:
        labels = [Label(label["name"], label["value"]) for label in settings["labels"]]
        return cls(tokenizer, settings["maxLength"], labels, settings.get("positive"), settings["pairs"])

    @classmethod
    def from_config(
        cls, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_length: int, columns: Collection[str]
    ) -> Self | None:
        is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or [])
        names = _head_labels(config)
        if not is_classifier or len(names) < 2 or config.problem_type not in (None, _PROBLEM_TYPE):
            return None
        # A config.json does not say whether the model reads pairs of texts, so the input decides.
        return cls(tokenizer, max_length, [Label(name, name) for name in names], None, "textPair" in columns)

    def settings(self) -> JsonObject:
        labels = [{"name": label.name, "value": label.spelling} for label in self.labels]
        return {"labels": labels, "pairs": self.pairs, "positive": self.positive}

    def fingerprint(self, best_metric: str | None) -> JsonObject:
        scored_class = self.positive if best_metric == "f1" else None
        return {"labels": [label.key for label in self.labels], "the class of the best f1": scored_class}

    @property
    def input_roles(self) -> tuple[str, ...]:
        return ("text", "textPair") if self.pairs else ("text",)

    def config_changes(self) -> JsonObject:
        return {
            "id2label": {index: label.name for index, label in enumerate(self.labels)},
            "label2id": {label.name: index for index, label in enumerate(self.labels)},
            "problem_type": _PROBLEM_TYPE,
        }

    @torch.no_grad()
    def adapt_head(self, model: PreTrainedModel, trained_as: PreTrainedConfig) -> Head:
        theirs = _head_labels(trained_as)
        order = head_order([label.name for label in self.labels], theirs)
        if order == list(range(len(theirs))):
            return Head.KEPT
        last = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]
        if order is None:
            last.reset_parameters()
            log.info("The model's own labels are %s", listed(theirs))
            return Head.REPLACED
        for parameter in last.parameters():
            parameter.copy_(parameter[order])
        return Head.REORDERED

    @cached_property
    def _index_of(self) -> dict[str, int]:
        return {label.key: index for index, label in enumerate(self.labels)}

    def example_from(self, inputs: Mapping[str, str]) -> LabelledText:
        if inputs.keys() != set(self.input_roles):
            raise InvalidInput(f"This model classifies texts. Give it --text{' and --text-pair' * self.pairs} alone.")
        return LabelledText("0", inputs["text"], inputs.get("textPair"), self.labels[0].key, "")

    def encode(self, examples: Sequence[LabelledText], first_index: int) -> Encoded:
        tokens = self.tokenizer(
            [example.text for example in examples],
            [example.text_pair or "" for example in examples] if self.pairs else None,
            truncation=True,
            max_length=self.max_length,
        )
        types = tokens.get("token_type_ids")
        rows = [
            Row(first_index + i, len(ids), ids, types[i] if types else None, [self._index_of[example.label]])
            for i, (example, ids) in enumerate(zip(examples, tokens["input_ids"], strict=True))
        ]
        return Encoded(rows, {"of the texts are cut": sum(row.length == self.max_length for row in rows)})

    def loss_sum(self, output: Any, batch: Batch) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(output.logits.float(), batch.flat("targets"), reduction="sum")

    def predict(self, output: Any, batch: Batch) -> list[LabelPrediction]:
        probabilities, labels = output.logits.float().softmax(-1).max(-1)
        return list(map(LabelPrediction, labels.tolist(), probabilities.tolist()))

    def decode(self, example: LabelledText, predictions: Sequence[LabelPrediction]) -> JsonObject:
        (choice,) = predictions
        label = self.labels[choice.label]
        return {"prediction": label.spelling, "label": label.name, "score": round(choice.probability, 4)}

    def metrics(self, examples: Iterable[LabelledText], predictions: Sequence[Any]) -> dict[str, float]:
        truth = [self._index_of[example.label] for example in examples]
        predicted = [self._index_of[label_key(prediction)] for prediction in predictions]
        return classification_metrics(truth, predicted, self.positive)


def classification_metrics(truth: Sequence[int], predicted: Sequence[int], positive: int | None) -> dict[str, float]:
    """F1 is that of the positive class, or without one the macro average."""
    from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef  # a second that the first step can spare

    scored = None if positive is None else [positive]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about a sample with one class
        return {
            "accuracy": float(accuracy_score(truth, predicted)),
            "f1": float(f1_score(truth, predicted, labels=scored, average="macro", zero_division=0)),
            "matthews_correlation": float(matthews_corrcoef(truth, predicted)),
        }


TASK = Classification
