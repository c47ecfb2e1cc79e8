"""Measures training as it goes, for the log and the status."""

import logging
import statistics
import time
from collections import deque
from collections.abc import Callable

from finetune_api.status import Progress
from finetune_trainer.training.batches import Schedule

log = logging.getLogger(__name__)

_LOSS_WINDOW = 10
_LOG_SECONDS = 10
_PUBLISH_SECONDS = 0.25


class Meter:
    def __init__(
        self, schedule: Schedule, examples: int, log_every: int | None, publish: Callable[[Progress], None] | None
    ) -> None:
        self.seconds = 0.0
        self._schedule = schedule
        self._examples_per_row = examples / schedule.row_count
        self._log_every = log_every
        self._publish = publish
        self._losses: deque[float] = deque(maxlen=_LOSS_WINDOW)
        self._rows = 0
        self._started = self._logged = self._published = 0.0

    def start(self) -> None:
        if self._publish:
            self._publish(Progress(step=0, total_steps=self._schedule.total_steps, epoch=0))
        self._started = time.monotonic()

    def finish_step(self, steps_done: int, rows: int, loss: float) -> None:
        self.seconds = time.monotonic() - self._started
        self._rows += rows
        self._losses.append(loss)
        progress = self._progress(steps_done)
        is_edge = steps_done in (1, progress.total_steps)
        if self._publish and (is_edge or self.seconds - self._published >= _PUBLISH_SECONDS):
            self._published = self.seconds
            self._publish(progress)
        is_due = steps_done % self._log_every == 0 if self._log_every else self.seconds - self._logged >= _LOG_SECONDS
        if is_edge or is_due:
            self._logged = self.seconds
            log.info(
                "step %d/%d, epoch %.2f, loss %.4f, %.1f examples/s",
                *(progress.step, progress.total_steps, progress.epoch, progress.loss, progress.examples_per_second),
            )

    def _progress(self, step: int) -> Progress:
        total = self._schedule.total_steps
        return Progress(
            step=step,
            total_steps=total,
            epoch=round(step / self._schedule.steps_per_epoch, 3),
            loss=round(statistics.fmean(self._losses), 4),
            examples_per_second=round(self._rows * self._examples_per_row / self.seconds, 2),
            eta_seconds=round(self.seconds / step * (total - step)),
        )
