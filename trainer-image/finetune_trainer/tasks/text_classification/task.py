"""The text-classification task."""

import itertools
import logging
import math
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    TokenizersBackend,
)

from finetune_api.base import JsonObject
from finetune_api.status import JobWarning
from finetune_trainer.data.columns import listed
from finetune_trainer.data.fitness import Facts, Truncation, warning
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.batch import Batch, Row
from finetune_trainer.tasks.task import BASELINE_ADVICE, Encoded, Task, clipped
from finetune_trainer.tasks.text_classification.examples import READER, LabelledText
from finetune_trainer.tasks.text_classification.labels import Label, classes_of, label_key, positive_class

log = logging.getLogger(__name__)

_PROBLEM_TYPE = "single_label_classification"
_CUT = Truncation(
    "of the texts are cut", "TextsCut", 0.5, "Raise training.maxLength, or choose a model for longer texts."
)
# With rare classes, a useful model can be less accurate than always giving the commonest one.
_USEFUL_CORRELATION = 0.2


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
    def for_data(cls, facts: Facts, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Self:
        classes = classes_of(facts)
        assert classes
        for purpose, counts in (("Training", facts.train), ("Evaluation", facts.eval)):
            if counts:
                log.info("%s labels: %s", purpose, listed([f"{x.name[:30]} ({counts[x.key]})" for x in classes.labels]))
        pairs = "textPair" in facts.first.columns
        return cls(tokenizer, max_length, classes.labels, positive_class(classes, facts), pairs)

    @classmethod
    def head_rows(cls, facts: Facts) -> Sequence[int | None] | None:
        classes = classes_of(facts)
        return classes.head_rows if classes and facts.model and facts.model.head_labels and not facts.legacy else None

    @classmethod
    def from_settings(cls, settings: JsonObject, tokenizer: PreTrainedTokenizerBase) -> Self:
        labels = [Label(label["name"], label["value"]) for label in settings["labels"]]
        return cls(tokenizer, settings["maxLength"], labels, settings.get("positive"), settings["pairs"])

    @classmethod
    def from_config(
        cls, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_length: int, columns: Collection[str]
    ) -> Self | None:
        is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or [])
        names = [str(name) for _, name in sorted((config.id2label or {}).items())]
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

    @property
    def positive_label(self) -> str | None:
        return None if self.positive is None else self.labels[self.positive].name

    @cached_property
    def _index_of(self) -> dict[str, int]:
        return {label.key: index for index, label in enumerate(self.labels)}

    def example_from(self, inputs: Mapping[str, str]) -> LabelledText:
        if inputs.keys() != set(self.input_roles):
            raise InvalidInput(f"This model classifies texts. Give it --text{' and --text-pair' * self.pairs} alone.")
        return LabelledText("0", inputs["text"], inputs.get("textPair"), self.labels[0].key, "")

    def encode(self, examples: Sequence[LabelledText], first_index: int) -> Encoded:
        sides = [[x.text for x in examples], *([[x.text_pair or "" for x in examples]] if self.pairs else [])]
        sides = [[clipped(text, self.tokenizer, self.max_length) for text in side] for side in sides]
        tokens = zip(examples, _tokenise(self.tokenizer, sides, self.max_length), strict=True)
        rows = [
            Row(index, len(ids), ids, types, [self._index_of[example.label]])
            for index, (example, (ids, types)) in enumerate(tokens, first_index)
        ]
        return Encoded(rows, {_CUT: sum(row.length == self.max_length for row in rows)})

    def loss_sum(self, output: Any, batch: Batch) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(output.logits.float(), batch.flat("targets"), reduction="sum")

    def chance_loss(self, batch: Batch) -> float:
        return math.log(len(self.labels))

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

    def compare_with_baseline(
        self, examples: Iterable[LabelledText], metrics: Mapping[str, float]
    ) -> JobWarning | None:
        counts = Counter(example.label for example in examples)
        ((label, count),) = counts.most_common(1)
        share = count / counts.total()
        standard_error = math.sqrt(share * (1 - share) / counts.total())
        if (
            share == 1
            or metrics["accuracy"] > share + standard_error
            or metrics["matthews_correlation"] > _USEFUL_CORRELATION
        ):
            return None
        name = listed([self.labels[self._index_of[label]].name])
        return warning(
            "NoBetterThanBaseline",
            f"The accuracy is {metrics['accuracy']:.3f}, and always answering {name} would give {share:.3f}. "
            f"{BASELINE_ADVICE}",
        )


def _tokenise(
    tokenizer: PreTrainedTokenizerBase, sides: list[list[str]], max_length: int
) -> list[tuple[list[int], list[int] | None]]:
    """Returns each row's tokens and their types. `sides` has the texts, and for pairs also the second texts."""

    def plainly(count: int | None) -> list[tuple[list[int], list[int] | None]]:
        tokens = tokenizer(*(side[:count] for side in sides), truncation=True, max_length=max_length)
        return list(itertools.zip_longest(tokens["input_ids"], tokens.get("token_type_ids", [])))

    if not (isinstance(tokenizer, TokenizersBackend) and _encodes_as_its_backend(type(tokenizer))):
        return plainly(None)
    # The backend is a sixth faster when it keeps no offsets. A plain call sets its truncation up.
    has_types = plainly(1)[0][1] is not None
    encodings = tokenizer.backend_tokenizer.encode_batch_fast(list(zip(*sides, strict=True)) if sides[1:] else sides[0])
    return [(one.ids, one.type_ids if has_types else None) for one in encodings]


def _encodes_as_its_backend(kind: type) -> bool:
    return all(getattr(kind, name) is getattr(TokenizersBackend, name) for name in ("__call__", "_encode_plus"))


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
