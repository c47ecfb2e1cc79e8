"""The text-classification task."""

import math
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_trainer.data.arrow_dataset import ArrowDataset
from finetune_trainer.data.columns import shown
from finetune_trainer.data.validation import Facts
from finetune_trainer.tasks import analysis
from finetune_trainer.tasks.batch import Batch
from finetune_trainer.tasks.labels import Label, classes_of, given_weights, positive_class
from finetune_trainer.tasks.sequence import LabelTask, Ranking
from finetune_trainer.tasks.text_classification.examples import READER, LabelledText

# With rare classes, a useful model can be less accurate than always giving the commonest one.
_USEFUL_CORRELATION = 0.2
_OF_A_BINARY_SCORE = ("roc_auc", "average_precision")


@dataclass(frozen=True)
class Classification(LabelTask[LabelledText]):
    """Gives a text, or a pair of texts, one label."""

    positive: int | None

    name = "text-classification"
    reader = READER
    problem_type = "single_label_classification"

    @classmethod
    def for_data(cls, facts: Facts, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Self:
        classes = cls.logged_classes(facts)
        weights = given_weights(classes.labels, facts)
        if facts.recipe.training.balance_classes:  # as "balanced" in scikit-learn
            counts = [max(1, facts.train[label.key]) for label in classes.labels]
            weights = [sum(counts) / (len(counts) * count) for count in counts]
        pairs = "textPair" in facts.first.columns
        return cls(tokenizer, max_length, pairs, classes.labels, positive_class(classes, facts), weights=weights)

    @classmethod
    def missing_metrics(cls, facts: Facts) -> Mapping[str, str]:
        is_binary = (classes := classes_of(facts)) and len(classes.labels) == len(facts.eval) == 2
        return {} if is_binary else dict.fromkeys(_OF_A_BINARY_SCORE, "two classes, with evaluation examples of both")

    @classmethod
    def from_settings(cls, settings: JsonObject, tokenizer: PreTrainedTokenizerBase) -> Self:
        labels, positive, weights = cls.labels_in(settings), settings.get("positive"), settings.get("classWeights")
        return cls(tokenizer, settings["maxLength"], settings["pairs"], labels, positive, weights=weights)

    @classmethod
    def from_config(
        cls, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_length: int, columns: Collection[str]
    ) -> Self | None:
        if len(names := cls.output_names(config)) < 2 or config.problem_type not in (None, cls.problem_type):
            return None
        # A config.json does not say whether the model reads pairs of texts, so the input decides.
        return cls(tokenizer, max_length, "textPair" in columns, [Label(name, name) for name in names], None)

    def settings(self) -> JsonObject:
        return super().settings() | {"positive": self.positive}

    def fingerprint(self, best_metric: str | None) -> JsonObject:
        is_of_one_class = best_metric in ("f1", "precision", "recall", "average_precision")
        return super().fingerprint(best_metric) | {
            "the class of the best f1": self.positive if is_of_one_class else None
        }

    @property
    def positive_label(self) -> str | None:
        return None if self.positive is None else self.labels[self.positive].name

    def example_from(self, inputs: JsonObject) -> LabelledText:
        return LabelledText("0", *self.texts_in(inputs), self.labels[0].key, "")

    def targets_of(self, example: LabelledText) -> list[int]:
        return [self.index_of[example.label]]

    def loss_sum(self, output: Any, batch: Batch) -> torch.Tensor:
        weights = self.weights_on(batch.device)
        return torch.nn.functional.cross_entropy(output.logits.float(), batch.flat("targets"), weights, reduction="sum")

    def loss_count(self, batch: Batch) -> float:
        return float(np.take(self.weights, batch.on_host("targets")).sum()) if self.weights else len(batch)

    def chance_loss(self, batch: Batch) -> float:
        return math.log(len(self.labels))

    def predict(self, output: Any, batch: Batch) -> list[Ranking]:
        return self.rankings(output.logits.cpu().double().softmax(-1))  # fp32 would round many of them to 1

    def decode(self, example: LabelledText, predictions: Sequence[Ranking]) -> JsonObject:
        index, probability = predictions[0][0]
        label = self.labels[index]
        top = {"top": self.described(predictions[0])} if self.top_k else {}
        return {"prediction": label.spelling, "label": label.name, "score": probability} | top

    def outcomes(self, examples: Iterable[LabelledText], predictions: Sequence[Sequence[Ranking]]) -> list[JsonObject]:
        def outcome(true: int, predicted: int, score: float) -> JsonObject:
            spelled = {"prediction": self.labels[predicted].spelling, "label": self.labels[true].spelling}
            return spelled | {"score": score, "true": true, "predicted": predicted}

        return [
            outcome(self.index_of[x.label], *ranking[0]) for x, (ranking,) in zip(examples, predictions, strict=True)
        ]

    def _positive_scores(self, outcomes: Sequence[JsonObject]) -> list[float]:
        return [one["score"] if one["predicted"] == self.positive else 1 - one["score"] for one in outcomes]

    def metrics(self, outcomes: Sequence[JsonObject]) -> dict[str, float]:
        truth, predicted = ([one[name] for one in outcomes] for name in ("true", "predicted"))
        return classification_metrics(truth, predicted, self.positive, self._positive_scores(outcomes))

    def analyse(self, outcomes: Sequence[JsonObject]) -> analysis.Analysis:
        def named(one: JsonObject) -> tuple[str, str]:
            return self.labels[one["true"]].name, self.labels[one["predicted"]].name

        pairs, counts = Counter(map(named, outcomes)), analysis.ClassCounts()
        for (true, predicted), count in pairs.items():
            counts.add({true: count}, {predicted: count}, {true: count} if true == predicted else {})
        if self.positive is None:
            are_right = [one["true"] == one["predicted"] for one in outcomes]
            thresholds = analysis.coverage_table([one["score"] for one in outcomes], are_right)
        else:
            are_true = [one["true"] == self.positive for one in outcomes]
            thresholds = analysis.threshold_table(self._positive_scores(outcomes), are_true, sum(are_true))
        mistakes = analysis.worst(
            outcomes,
            lambda one: None if one["true"] == one["predicted"] else one["score"],
            lambda one: one | dict(zip(("label", "prediction"), named(one), strict=True)),
        )
        return analysis.Analysis(counts.table(), analysis.confusion_table(pairs), thresholds, mistakes)

    def baseline(self, examples: ArrowDataset[LabelledText]) -> analysis.Baseline:
        truth = [self.index_of[label] for label in examples.values("label")]
        ((commonest, _),) = Counter(truth).most_common(1)
        metrics = classification_metrics(truth, [commonest] * len(truth), self.positive, [0] * len(truth))
        return analysis.Baseline(f"always answering {shown(self.labels[commonest].name)}", metrics)

    def unbeaten_metric(self, baseline: analysis.Baseline, metrics: Mapping[str, float], count: int) -> str | None:
        share = baseline.metrics["accuracy"]
        is_better = share == 1 or metrics["accuracy"] > share + math.sqrt(share * (1 - share) / count)
        return None if is_better or metrics["matthews_correlation"] > _USEFUL_CORRELATION else "accuracy"


def classification_metrics(
    truth: Sequence[int], predicted: Sequence[int], positive: int | None, positive_scores: Sequence[float]
) -> dict[str, float]:
    """F1, precision and recall are those of the positive class, or without one the macro averages."""
    from sklearn import metrics  # a second that the first step can spare

    true, given = np.array(truth), np.array(predicted)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about a sample with one class
        classes = np.union1d(true, given) if positive is None else np.arange(2)
        *by_class, _ = metrics.precision_recall_fscore_support(true, given, labels=classes, zero_division=0)
        precision, recall, f1 = (values.mean() if positive is None else values[positive] for values in by_class)
        found = {
            "accuracy": (true == given).mean(),
            "f1": f1,
            "matthews_correlation": metrics.matthews_corrcoef(true, given),
            "precision": precision,
            "recall": recall,
            "macro_f1": by_class[2][np.isin(classes, np.union1d(true, given))].mean(),
        }
    if positive is not None and np.ptp(true):
        found["roc_auc"] = metrics.roc_auc_score(true == positive, positive_scores)
        found["average_precision"] = metrics.average_precision_score(true == positive, positive_scores)
    return {name: float(value) for name, value in found.items()}


TASK = Classification
