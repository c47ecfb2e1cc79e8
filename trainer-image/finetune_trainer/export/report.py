"""What a finished run has to tell."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from finetune_api.base import JsonObject
from finetune_api.recipe import Precision, Recipe
from finetune_trainer.training.evaluation import Scores
from finetune_trainer.training.history import History
from finetune_trainer.training.preparation import Prepared
from finetune_trainer.training.sampler import BatchSampler


@dataclass(frozen=True)
class Report:
    recipe: Recipe
    data: Prepared
    schedule: BatchSampler
    precision: Precision
    history: History
    model_step: int
    scores: Scores | None

    def prediction_lines(self) -> Iterator[JsonObject]:
        predictions = self.scores.predictions if self.scores else []
        for name, prediction in zip(self.data.eval_examples.values("id"), predictions, strict=True):
            yield {"id": json.loads(name), "prediction": prediction}

    def history_lines(self) -> list[JsonObject]:
        lines = [point.to_json() for point in (*self.history.losses, *self.history.evaluations)]
        return [
            {"step": line["step"], "epoch": round(line["step"] / self.schedule.steps_per_epoch, 4)} | line
            for line in sorted(lines, key=lambda line: line["step"])
        ]
