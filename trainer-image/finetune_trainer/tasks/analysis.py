"""What a task says about an evaluation beyond its metrics, as the tables of `report.json`."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from finetune_api.base import JsonObject

THRESHOLDS = tuple(tenths / 10 for tenths in range(1, 10))
_MOST_CONFUSIONS, _MOST_MISTAKES, _SAMPLES = 1000, 25, 10


@dataclass(frozen=True)
class Baseline:
    """A model that ignores its input."""

    description: str
    """Completes "... would give 0.5", as in "always answering spam"."""
    metrics: dict[str, float]


@dataclass(frozen=True)
class Analysis:
    classes: Sequence[JsonObject] = ()
    confusions: Sequence[JsonObject] = ()
    thresholds: Sequence[JsonObject] = ()
    mistakes: Mapping[int, JsonObject] = field(default_factory=dict)
    """The worst first, by the example's position. Each has what to show of its outcome."""


def precision_recall_f1(right: float, predicted: float, true: float) -> dict[str, float]:
    """Each is 0 where it is undefined, as in scikit-learn with `zero_division=0`."""
    return {
        "f1": 2 * right / (predicted + true or 1),
        "precision": right / (predicted or 1),
        "recall": right / (true or 1),
    }


@dataclass
class ClassCounts:
    """For each label: how often it is true, predicted, and both."""

    true: Counter[str] = field(default_factory=Counter)
    predicted: Counter[str] = field(default_factory=Counter)
    right: Counter[str] = field(default_factory=Counter)

    def add(self, true: Iterable[str], predicted: Iterable[str], right: Iterable[str]) -> None:
        self.true.update(true)
        self.predicted.update(predicted)
        self.right.update(right)

    def micro(self) -> dict[str, float]:
        return precision_recall_f1(self.right.total(), self.predicted.total(), self.true.total())

    def of(self, label: str) -> dict[str, float]:
        return precision_recall_f1(self.right[label], self.predicted[label], self.true[label])

    def table(self) -> list[JsonObject]:
        """The lowest F1 first."""
        rows = [
            {"label": label, "support": self.true[label], "predicted": self.predicted[label]} | self.of(label)
            for label in self.true | self.predicted
        ]
        return sorted(rows, key=lambda row: (row["f1"], -row["support"], row["label"]))


def confusion_table(pairs: Counter[tuple[str, str]]) -> list[JsonObject]:
    """The commonest pairs of a true and a predicted label."""
    commonest = pairs.most_common(_MOST_CONFUSIONS)
    return [{"label": true, "prediction": predicted, "count": count} for (true, predicted), count in commonest]


def threshold_table(scores: npt.ArrayLike, are_true: npt.ArrayLike, true_count: int) -> list[JsonObject]:
    """What to expect if a label is given from each score on. Scores below the lowest threshold may be left out."""
    hits = np.asarray(are_true, bool)
    chosen = {threshold: np.asarray(scores) >= threshold for threshold in THRESHOLDS}
    return [
        {"threshold": threshold, "predicted": int(own.sum())}
        | precision_recall_f1(int(hits[own].sum()), int(own.sum()), true_count)
        for threshold, own in chosen.items()
    ]


def coverage_table(scores: npt.ArrayLike, are_right: npt.ArrayLike) -> list[JsonObject]:
    """What to expect if only the answers from each score on are used, and people look at the rest."""
    hits = np.asarray(are_right, bool)
    chosen = {threshold: np.asarray(scores) >= threshold for threshold in (*THRESHOLDS, 0.95, 0.99)}
    return [
        {"threshold": threshold, "coverage": float(own.mean()), "accuracy": float(hits[own].mean())}
        for threshold, own in chosen.items()
        if own.any()
    ]


def worst(
    outcomes: Sequence[JsonObject],
    badness: Callable[[JsonObject], float | None],
    show: Callable[[JsonObject], JsonObject] = lambda outcome: outcome,
) -> dict[int, JsonObject]:
    """`badness` is None for an outcome that is right."""
    wrong = ((value, -index) for index, one in enumerate(outcomes) if (value := badness(one)) is not None)
    return {-index: show(outcomes[-index]) for _, index in heapq.nlargest(_MOST_MISTAKES, wrong)}


def sampled(count: int) -> range:
    """The examples whose generated answers the report shows."""
    return range(0, count, max(1, count // _SAMPLES))[:_SAMPLES]


def correlations(truth: npt.ArrayLike, predicted: npt.ArrayLike) -> dict[str, float]:
    """Both are 0 where one side is constant, and so has no correlation."""
    from scipy import stats  # a second that the first step can spare

    if not (np.ptp(truth) and np.ptp(predicted)):
        return {"spearman": 0.0, "pearson": 0.0}
    return {
        "spearman": float(stats.spearmanr(truth, predicted)[0]),
        "pearson": float(stats.pearsonr(truth, predicted)[0]),
    }
