"""The text-regression task."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_trainer.data.arrow_dataset import ArrowDataset
from finetune_trainer.data.validation import Facts
from finetune_trainer.tasks import analysis
from finetune_trainer.tasks.batch import Batch, Row, to_device
from finetune_trainer.tasks.sequence import SequenceTask
from finetune_trainer.tasks.task import output_layer
from finetune_trainer.tasks.text_regression.examples import READER, ScoredText


@dataclass(frozen=True)
class Regression(SequenceTask[ScoredText, float]):
    """Trains on standardised labels, as no learning rate would take a new head to prices in the thousands.

    The export has the mean and the deviation in its last layer, and so gives numbers on the data's scale.
    """

    mean: float = 0
    deviation: float = 1

    name = "text-regression"
    reader = READER
    target_type = pa.float64()
    has_score = False

    @classmethod
    def for_data(cls, facts: Facts, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Self:
        return cls(tokenizer, max_length, "textPair" in facts.first.columns)

    def fitted_to(self, train_rows: ArrowDataset[Row]) -> Self:
        labels = np.fromiter((label for (label,) in train_rows.values("targets")), np.float64)
        return replace(self, mean=float(labels.mean()), deviation=float(labels.std()) or 1) if len(labels) else self

    @torch.no_grad()
    def adapted_to(self, model: PreTrainedModel, *, has_trained_head: bool) -> Self:
        """A trained head goes on giving the same numbers. GPT-2's has no bias, which could hold a mean."""
        layer = output_layer(model)
        if has_trained_head:
            layer.weight.div_(self.deviation)
            if layer.bias is not None:
                layer.bias.sub_(self.mean).div_(self.deviation)
        return replace(self, mean=0) if layer.bias is None else self

    @classmethod
    def from_settings(cls, settings: JsonObject, tokenizer: PreTrainedTokenizerBase) -> Self:
        return cls(tokenizer, settings["maxLength"], settings["pairs"], *settings.get("scale", ()))

    @classmethod
    def from_config(
        cls, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_length: int, columns: Collection[str]
    ) -> Self | None:
        return cls(tokenizer, max_length, "textPair" in columns) if len(cls.output_names(config)) == 1 else None

    def settings(self) -> JsonObject:
        scale = [self.mean, self.deviation]
        return {"pairs": self.pairs} | ({} if scale == [0, 1] else {"scale": scale})

    def shown_target(self, row: Row) -> str:
        return f"{row.targets[0]:g}"

    def config_changes(self) -> JsonObject:
        # Without the last two, the pipeline and CrossEncoder would apply a sigmoid.
        return {
            "id2label": {0: "score"},
            "label2id": {"score": 0},
            "problem_type": "regression",
            "sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"},
        }

    def example_from(self, inputs: JsonObject) -> ScoredText:
        return ScoredText("0", *self.texts_in(inputs), 0)

    def targets_of(self, example: ScoredText) -> list[float]:
        return [example.label]

    def _standardised(self, batch: Batch) -> torch.Tensor:
        return torch.tensor((batch.on_host("targets") - self.mean) / self.deviation, dtype=torch.float32)

    def loss_sum(self, output: Any, batch: Batch) -> torch.Tensor:
        targets = to_device(self._standardised(batch), batch.device)
        return torch.nn.functional.mse_loss(output.logits.float()[:, 0], targets, reduction="sum")

    def chance_loss(self, batch: Batch) -> float:
        return max(1, float(self._standardised(batch).square().mean()))

    def predict(self, output: Any, batch: Batch) -> list[float]:
        return [value * self.deviation + self.mean for value in output.logits[:, 0].float().tolist()]

    def decode(self, example: ScoredText, predictions: Sequence[float]) -> JsonObject:
        return {"prediction": float(f"{predictions[0]:.7g}")}  # as many digits as fp32 has

    def outcomes(self, examples: Iterable[ScoredText], predictions: Sequence[Sequence[float]]) -> list[JsonObject]:
        return [self.decode(x, own) | {"label": x.label} for x, own in zip(examples, predictions, strict=True)]

    def metrics(self, outcomes: Sequence[JsonObject]) -> dict[str, float]:
        return _metrics(*(np.array([one[name] for one in outcomes]) for name in ("label", "prediction")))

    def analyse(self, outcomes: Sequence[JsonObject]) -> analysis.Analysis:
        return analysis.Analysis(mistakes=analysis.worst(outcomes, lambda x: abs(x["prediction"] - x["label"]) or None))

    def baseline(self, examples: ArrowDataset[ScoredText]) -> analysis.Baseline:
        truth = np.fromiter(examples.values("label"), np.float64)
        return analysis.Baseline(
            f"always answering {truth.mean():.4g}", _metrics(truth, np.full_like(truth, truth.mean()))
        )

    def unbeaten_metric(self, baseline: analysis.Baseline, metrics: Mapping[str, float], count: int) -> str | None:
        return "mse" if metrics["mse"] >= 0.99 * baseline.metrics["mse"] > 0 else None

    @torch.no_grad()
    def prepare_export(self, model: PreTrainedModel) -> None:
        layer = output_layer(model)
        layer.weight.mul_(self.deviation)
        if layer.bias is not None:
            layer.bias.mul_(self.deviation).add_(self.mean)

    def as_exported(self) -> Self:
        return replace(self, mean=0, deviation=1)

    def compare_with_export(
        self, folder: Path, examples: Sequence[ScoredText], predictions: Sequence[Sequence[float]], **options: Any
    ) -> Iterator[tuple[float, float]]:
        for (ours,), theirs in zip(predictions, self.pipeline_scores(folder, examples, **options), strict=True):
            yield ours / self.deviation, theirs["score"] / self.deviation


def _metrics(truth: Any, predicted: Any) -> dict[str, float]:
    errors = {"mse": float(np.square(predicted - truth).mean()), "mae": float(np.abs(predicted - truth).mean())}
    return errors | dict(sorted(analysis.correlations(truth, predicted).items()))


TASK = Regression
