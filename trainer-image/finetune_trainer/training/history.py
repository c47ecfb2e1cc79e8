"""The losses and evaluations of a run so far, from which the best step and early stopping follow."""

import math

from pydantic import ConfigDict, Field

from finetune_api.base import Record
from finetune_api.recipe import Training
from finetune_api.tasks import METRICS

_MOST_LOSS_POINTS = 500


class LossPoint(Record):
    step: int
    loss: float
    """The mean since the point before."""
    learning_rate: float


class Evaluation(Record):
    step: int
    metrics: dict[str, float]


class BaseScores(Record):
    """Of the model before training."""

    metrics: dict[str, float]
    answers: list[str | None]
    """For the examples of `analysis.sampled`."""


class History(Record):
    """Each checkpoint stores it as `history.json`."""

    model_config = ConfigDict(frozen=False)

    step: int = 0
    train_seconds: float = 0
    losses: list[LossPoint] = Field(default_factory=list)
    evaluations: list[Evaluation] = Field(default_factory=list)
    first_loss: float | None = None
    """Of the weights that training began with."""
    precisions: dict[int, str] = Field(default_factory=dict)
    """The precision of the steps, from each of these steps on."""
    base: BaseScores | None = None

    def add_step(self, loss: float, learning_rate: float, seconds: float, total_steps: int) -> None:
        earlier = self.step % math.ceil(total_steps / _MOST_LOSS_POINTS)
        if self.step == 0:
            self.first_loss = loss
        self.step += 1
        self.train_seconds += seconds
        if earlier:
            loss = (self.losses.pop().loss * earlier + loss) / (earlier + 1)
        self.losses.append(LossPoint(step=self.step, loss=loss, learning_rate=learning_rate))

    def add_precision(self, precision: str) -> None:
        if precision not in [*self.precisions.values()][-1:]:
            self.precisions[self.step] = precision

    def add_evaluation(self, metrics: dict[str, float]) -> None:
        earlier = [evaluation for evaluation in self.evaluations if evaluation.step != self.step]
        self.evaluations = [*earlier, Evaluation(step=self.step, metrics=metrics)]

    @property
    def is_evaluated(self) -> bool:
        return any(evaluation.step == self.step for evaluation in self.evaluations[-1:])

    def ranking(self, metric: str | None) -> list[Evaluation]:
        """Best first, and of equals the earlier. Without a metric none is best."""
        sign = 1 if metric and METRICS[metric] == "min" else -1
        return sorted(self.evaluations, key=lambda evaluation: sign * evaluation.metrics[metric]) if metric else []

    def best_step(self, metric: str | None) -> int | None:
        return next((evaluation.step for evaluation in self.ranking(metric)), None)

    def is_out_of_patience(self, settings: Training) -> bool:
        best, patience = self.best_step(settings.best_metric), settings.early_stopping_patience
        return bool(patience and best is not None and sum(e.step > best for e in self.evaluations) >= patience)
