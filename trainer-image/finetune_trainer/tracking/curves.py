"""A recipe's side of the tracker: the names of its metrics, and where it posts them."""

import contextlib
import os
from collections.abc import Mapping
from typing import Self

from finetune_trainer.runtime.channel import FOLDER_VARIABLE, WorkerChannel
from finetune_trainer.tracking.desk import Desk
from finetune_trainer.training.history import History


class Curves:
    def __init__(self, channel: WorkerChannel) -> None:
        self._channel = channel

    @classmethod
    def if_tracked(cls) -> Self | None:
        channel = WorkerChannel.from_environment() if FOLDER_VARIABLE in os.environ else None
        return cls(channel) if channel and Desk.of(channel).folder.exists() else None

    def resume(self, history: History) -> None:
        """Posts the checkpoint's points again, since the attempt that made them may not have delivered them."""
        points = [(p.step, "train", {"loss": p.loss, "learning_rate": p.learning_rate}) for p in history.losses]
        points += [(evaluation.step, "eval", evaluation.metrics) for evaluation in history.evaluations]
        for step, group, metrics in points:
            # The checkpoint's own step may be evaluated again, so in TensorBoard this attempt replaces it too.
            _post(self._channel if step == history.step else Desk.of(self._channel).earlier, step, group, metrics)

    def add_training(self, step: int, **metrics: float) -> None:
        _post(self._channel, step, "train", metrics)

    def add_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        _post(self._channel, step, "eval", metrics)


def _post(channel: WorkerChannel, step: int, group: str, metrics: Mapping[str, float]) -> None:
    with contextlib.suppress(OSError):  # a point is not worth the training
        channel.post_metrics(step, {f"{group}/{name}": value for name, value in metrics.items()})
