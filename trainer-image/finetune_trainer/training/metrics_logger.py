"""Measures training as it goes, for the log, the status, the metrics and the trackers."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Mapping

from finetune_api.status import Progress
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.token_rate import TokenRate
from finetune_trainer.tracking.curves import Curves
from finetune_trainer.training.history import History
from finetune_trainer.training.sampler import BatchSampler
from finetune_trainer.training.train_step import Step

log = logging.getLogger(__name__)

_LOSS_WINDOW = 10
_LOG_SECONDS = 10
_PUBLISH_SECONDS = 0.25
_CURVE_POINTS = 500  # by time alone, a short job would have no curve


class MetricsLogger:
    def __init__(
        self, schedule: BatchSampler, examples: int, log_every: int | None, channel: WorkerChannel | None
    ) -> None:
        """Only the first rank has a channel to publish to."""
        self._schedule = schedule
        self._examples_per_row = examples / max(1, schedule.row_count)
        self._log_every = log_every
        self._channel = channel
        self._curves = Curves.if_tracked() if channel else None
        self._losses_since_point: list[float] = []
        self._losses: deque[float] = deque(maxlen=_LOSS_WINDOW)
        self._steps = self._rows = self._tokens = 0
        self._token_rate = TokenRate()
        self._token_rate.mark(0, 0)
        self._seconds = self._logged = self._published = 0.0
        self._progress = Progress(step=0, total_steps=schedule.total_steps, epoch=0)

    def start(self, history: History) -> None:
        if step := history.step:
            self._move_to(step, loss=round(history.losses[-1].loss, 4), checkpoint_step=step, resumed_from_step=step)
        if self._curves:
            self._curves.resume(history)
        self.publish()

    def finish_step(self, step: int, taken: Step, seconds: float) -> None:
        self._steps += 1
        self._rows += taken.rows
        self._tokens += taken.tokens
        self._seconds += seconds
        self._token_rate.mark(self._seconds, self._tokens)
        self._losses.append(taken.loss)
        progress = self._move_to(
            step,
            loss=round(statistics.fmean(self._losses), 4),
            examples_per_second=round(self._rows * self._examples_per_row / self._seconds, 2),
            eta_seconds=round(self._seconds / self._steps * (self._schedule.total_steps - step)),
        )
        is_edge = self._steps == 1 or step == progress.total_steps
        if is_edge or self._seconds - self._published >= _PUBLISH_SECONDS:
            self.publish()
        is_due = step % self._log_every == 0 if self._log_every else self._seconds - self._logged >= _LOG_SECONDS
        if is_edge or is_due:
            self._logged = self._seconds
            log.info(
                "step %d/%d, epoch %.2f, loss %.4f, %.1f examples/s",
                *(progress.step, progress.total_steps, progress.epoch, progress.loss, progress.examples_per_second),
            )
        if self._curves:
            self._losses_since_point.append(taken.loss)
            every = self._log_every or math.ceil(self._schedule.total_steps / _CURVE_POINTS)
            if is_edge or is_due or step % every == 0:
                self._curves.add_training(
                    step,
                    loss=statistics.fmean(self._losses_since_point),
                    learning_rate=taken.learning_rate,
                    epoch=step / self._schedule.steps_per_epoch,
                    examples_per_second=progress.examples_per_second or 0,
                )
                self._losses_since_point.clear()

    def finish_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._curves:
            self._curves.add_evaluation(step, metrics)

    def finish_checkpoint(self, step: int | None) -> None:
        self._progress = self._progress.replace(checkpoint_step=step)
        self.publish()

    def finish(self) -> None:
        self._progress = self._progress.replace(eta_seconds=0)
        self.publish()

    def publish(self) -> None:
        self._published = self._seconds
        if self._channel:
            self._channel.post_token_rate(self._token_rate.per_second)
            self._channel.post_progress(self._progress)

    def _move_to(self, step: int, **changes: float) -> Progress:
        epoch = round(step / self._schedule.steps_per_epoch, 3)
        self._progress = self._progress.replace(step=step, epoch=epoch, **changes)
        return self._progress
