"""Reports the loss and the throughput to the log, the status, the metrics and the trackers."""

import contextlib
import logging
import math
import statistics
import threading
from collections import deque
from collections.abc import Mapping

from finetune_api.status import Progress
from finetune_trainer.runtime.channel import TokenRate, WorkerChannel
from finetune_trainer.runtime.distributed import World
from finetune_trainer.training.history import History
from finetune_trainer.training.sampler import BatchSampler
from finetune_trainer.training.train_step import StepResult

log = logging.getLogger(__name__)

_LOSS_WINDOW = 10
_LOG_SECONDS = 10
_PUBLISH_SECONDS = 0.25
_CURVE_POINTS = 500  # by time alone, a short job would have no curve


class MetricsLogger:
    """Every rank has one and sees the same values, but only rank 0 sends them on."""

    def __init__(
        self, sampler: BatchSampler, examples: int, log_every: int | None, channel: WorkerChannel, world: World
    ) -> None:
        self._sampler = sampler
        self._examples_per_row = examples / max(1, sampler.row_count)
        self._log_every = log_every
        self._channel = channel
        self._is_rank_zero = world.is_rank_zero
        self._losses_since_point: list[float] = []
        self._losses: deque[float] = deque(maxlen=_LOSS_WINDOW)
        self._steps = self._rows = self._tokens = 0
        self._token_rate = TokenRate()
        self._token_rate.mark(0, 0)
        self._seconds = self._logged = self._published = 0.0
        self._progress = Progress(step=0, total_steps=sampler.total_steps, epoch=0)
        self._checkpoint_step: int | None = None
        self._publishing = threading.RLock()

    def start(self, history: History) -> None:
        if step := history.step:
            self._move_to(step, loss=round(history.losses[-1].loss, 4), resumed_from_step=step)
            self._checkpoint_step = step
        # The attempt that made these points may not have delivered them. The checkpoint's own step may be evaluated
        # again, so in TensorBoard this attempt replaces it.
        for point in history.losses:
            values = {"loss": point.loss, "learning_rate": point.learning_rate}
            self._track(point.step, "train", values, replayed=point.step != step)
        for evaluation in history.evaluations:
            self._track(evaluation.step, "eval", evaluation.metrics, replayed=evaluation.step != step)
            self._progress = self._progress.replace(metrics=evaluation.metrics)
        self._publish()

    def log_step(self, step: int, taken: StepResult, seconds: float) -> None:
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
            eta_seconds=round(self._seconds / self._steps * (self._sampler.total_steps - step)),
        )
        is_first_or_last = self._steps == 1 or step == progress.total_steps
        if is_first_or_last or self._seconds - self._published >= _PUBLISH_SECONDS:
            self._publish()
        is_due = step % self._log_every == 0 if self._log_every else self._seconds - self._logged >= _LOG_SECONDS
        if is_first_or_last or is_due:
            self._logged = self._seconds
            log.info(
                "step %d/%d, epoch %.2f, loss %.4f, %.1f examples/s",
                *(progress.step, progress.total_steps, progress.epoch, progress.loss, progress.examples_per_second),
            )
        self._losses_since_point.append(taken.loss)
        if (
            is_first_or_last
            or is_due
            or step % (self._log_every or math.ceil(progress.total_steps / _CURVE_POINTS)) == 0
        ):
            point = {
                "loss": statistics.fmean(self._losses_since_point),
                "learning_rate": taken.learning_rate,
                "epoch": step / self._sampler.steps_per_epoch,
                "examples_per_second": progress.examples_per_second or 0,
            }
            self._track(step, "train", point)
            self._losses_since_point.clear()

    def log_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._track(step, "eval", metrics)
        self._progress = self._progress.replace(metrics=dict(metrics))
        self._publish()

    def log_checkpoint(self, step: int | None) -> None:
        """A save in the background calls this on its own thread."""
        self._checkpoint_step = step
        self._publish()

    def finish(self) -> None:
        self._progress = self._progress.replace(eta_seconds=0)
        self._publish()

    def _publish(self) -> None:
        self._published = self._seconds
        if self._is_rank_zero:
            with self._publishing:
                progress = self._progress.replace(checkpoint_step=self._checkpoint_step)
                self._channel.send_progress(progress, self._token_rate.per_second)

    def _track(self, step: int, group: str, metrics: Mapping[str, float], *, replayed: bool = False) -> None:
        if self._is_rank_zero:
            with contextlib.suppress(OSError):  # a lost point must not end the training
                named = {f"{group}/{name}": value for name, value in metrics.items()}
                self._channel.append_metrics(step, named, replayed=replayed)

    def _move_to(self, step: int, **changes: float) -> Progress:
        epoch = round(step / self._sampler.steps_per_epoch, 3)
        self._progress = self._progress.replace(step=step, epoch=epoch, **changes)
        return self._progress
