"""The multi-label-classification task."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_trainer.data.arrow_dataset import ArrowDataset
from finetune_trainer.data.columns import listed
from finetune_trainer.data.validation import Facts
from finetune_trainer.tasks import analysis
from finetune_trainer.tasks.batch import Batch, to_device
from finetune_trainer.tasks.labels import Label, given_weights
from finetune_trainer.tasks.multi_label_classification.examples import READER, TextWithLabels
from finetune_trainer.tasks.sequence import LabelTask, Ranking

_THRESHOLD = 0.5
# A row with many wrong labels would give as many pairs as their square.
_MOST_CONFUSED = 5


@dataclass(frozen=True)
class MultiLabelClassification(LabelTask[TextWithLabels]):
    """Decides for each label whether it applies. A weight counts for the rows that have the label."""

    name = "multi-label-classification"
    reader = READER
    problem_type = "multi_label_classification"

    @classmethod
    def for_data(cls, facts: Facts, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Self:
        labels = cls.logged_classes(facts).labels
        weights = given_weights(labels, facts)
        if facts.recipe.training.balance_classes:
            counts = [facts.by_label("train")[label.key] for label in labels]
            weights = [max(1, facts.train.total() - count) / max(1, count) for count in counts]
        return cls(tokenizer, max_length, "textPair" in facts.first.columns, labels, weights=weights)

    @classmethod
    def from_settings(cls, settings: JsonObject, tokenizer: PreTrainedTokenizerBase) -> Self:
        labels = cls.labels_in(settings)
        return cls(tokenizer, settings["maxLength"], settings["pairs"], labels, weights=settings.get("classWeights"))

    @classmethod
    def from_config(
        cls, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_length: int, columns: Collection[str]
    ) -> Self | None:
        if not (names := cls.output_names(config)) or config.problem_type != cls.problem_type:
            return None
        return cls(tokenizer, max_length, "textPair" in columns, [Label(name, name) for name in names])

    def example_from(self, inputs: JsonObject) -> TextWithLabels:
        return TextWithLabels("0", *self.texts_in(inputs), [])

    def targets_of(self, example: TextWithLabels) -> list[int]:
        return sorted(self.index_of[label] for label in example.labels)

    def loss_sum(self, output: Any, batch: Batch) -> torch.Tensor:
        applies = np.zeros((len(batch), len(self.labels)), np.float32)
        applies[batch.rows["targets"].value_parent_indices().to_numpy(), batch.on_host("targets")] = 1
        targets, weights = to_device(torch.from_numpy(applies), batch.device), self.weights_on(batch.device)
        loss = torch.nn.functional.binary_cross_entropy_with_logits
        return loss(output.logits.float(), targets, pos_weight=weights, reduction="sum")

    def loss_count(self, batch: Batch) -> float:
        positives = batch.on_host("targets")
        extra = float(np.take(self.weights, positives).sum()) - len(positives) if self.weights else 0
        return len(batch) * len(self.labels) + extra

    def chance_loss(self, batch: Batch) -> float:
        return math.log(2)

    def predict(self, output: Any, batch: Batch) -> list[Ranking]:
        return self.rankings(output.logits.float().sigmoid(), min(analysis.THRESHOLDS))

    def decode(self, example: TextWithLabels, predictions: Sequence[Ranking]) -> JsonObject:
        """The score is the probability of the least certain decision."""
        (ranking,) = predictions
        chosen = [self.labels[index] for index in _chosen(ranking)]
        return {
            "prediction": [label.spelling for label in chosen],
            "label": [label.name for label in chosen],
            "score": min(max(probability, 1 - probability) for _, probability in ranking),
        } | ({"top": self.described(ranking[: self.top_k])} if self.top_k else {})

    def outcomes(
        self, examples: Iterable[TextWithLabels], predictions: Sequence[Sequence[Ranking]]
    ) -> list[JsonObject]:
        def outcome(example: TextWithLabels, own: Sequence[Ranking]) -> JsonObject:
            true = self.targets_of(example)
            truth = {"label": [self.labels[index].spelling for index in true], "true": true, "ranking": own[0]}
            return self.decode(example, own) | truth

        return list(map(outcome, examples, predictions))

    def _names(self, indices: Iterable[int]) -> list[str]:
        return [self.labels[index].name for index in sorted(indices)]

    def _counts(self, sets: Iterable[tuple[Collection[int], Collection[int]]]) -> analysis.ClassCounts:
        counts = analysis.ClassCounts()
        for true, predicted in sets:
            counts.add(self._names(true), self._names(predicted), self._names({*true} & {*predicted}))
        return counts

    def _metrics(self, counts: analysis.ClassCounts) -> dict[str, float]:
        return counts.micro() | {
            "macro_f1": sum(counts.of(label.name)["f1"] for label in self.labels) / len(self.labels)
        }

    def metrics(self, outcomes: Sequence[JsonObject]) -> dict[str, float]:
        return self._metrics(self._counts((one["true"], _chosen(one["ranking"])) for one in outcomes))

    def analyse(self, outcomes: Sequence[JsonObject]) -> analysis.Analysis:
        counts = self._counts((one["true"], _chosen(one["ranking"])) for one in outcomes)
        confused = Counter[tuple[str, str]]()
        for one in outcomes:
            true, predicted = {*one["true"]}, {*_chosen(one["ranking"])}
            missed, added = (self._names(part)[:_MOST_CONFUSED] for part in (true - predicted, predicted - true))
            confused.update(itertools.product(missed, added))
        scores = [probability for one in outcomes for _, probability in one["ranking"]]
        are_true = [label in one["true"] for one in outcomes for label, _ in one["ranking"]]
        mistakes = analysis.worst(
            outcomes,
            lambda one: None if one["true"] == _chosen(one["ranking"]) else one["score"],
            lambda one: one | {"label": self._names(one["true"]), "prediction": self._names(_chosen(one["ranking"]))},
        )
        thresholds = analysis.threshold_table(scores, are_true, counts.true.total())
        return analysis.Analysis(counts.table(), analysis.confusion_table(confused), thresholds, mistakes)

    def baseline(self, examples: ArrowDataset[TextWithLabels]) -> analysis.Baseline:
        """Of all constant answers, the one with the best micro F1. It is some of the commonest labels."""
        true = Counter(self.labels[self.index_of[key]].name for keys in examples.values("labels") for key in keys)
        sums = itertools.accumulate(count for _, count in true.most_common())
        merits = [right / (size * len(examples) + true.total()) for size, right in enumerate(sums, 1)]
        right = Counter(dict(true.most_common(1 + int(np.argmax(merits or [0])))))
        counts = analysis.ClassCounts(true, Counter(dict.fromkeys(right, len(examples))), right)
        return analysis.Baseline(f"always answering {listed(list(right), 5) or 'nothing'}", self._metrics(counts))

    def unbeaten_metric(self, baseline: analysis.Baseline, metrics: Mapping[str, float], count: int) -> str | None:
        return "f1" if metrics["f1"] <= baseline.metrics["f1"] + 1e-6 < 1 else None


def _chosen(ranking: Ranking) -> list[int]:
    return sorted(label for label, probability in ranking if probability >= _THRESHOLD)


TASK = MultiLabelClassification
