"""Decides when to save, and brings all ranks back to a checkpoint. Every rank has a keeper."""

import logging
import time
from collections.abc import Sequence

from finetune_api.recipe import Training
from finetune_trainer.checkpoints.store import Fetched, Shelf
from finetune_trainer.runtime.distributed import World
from finetune_trainer.training.history import History
from finetune_trainer.training.metrics_logger import MetricsLogger
from finetune_trainer.training.train_step import TrainStep

log = logging.getLogger(__name__)

_LEAST_SECONDS, _MOST_SECONDS = 120, 600
_MOST_SHARE_FOR_SAVING = 0.05


def seconds_between_saves(seconds_to_save: float) -> float:
    return min(max(_LEAST_SECONDS, seconds_to_save / _MOST_SHARE_FOR_SAVING), _MOST_SECONDS)


class Keeper:
    def __init__(
        self, shelf: Shelf | None, learner: TrainStep, settings: Training, meter: MetricsLogger, world: World
    ) -> None:
        """Resumes, if there is a checkpoint. Only the first rank of a job with an output has a shelf."""
        self._shelf, self._learner, self._settings, self._meter, self._world = shelf, learner, settings, meter, world
        self.is_saving = world.broadcast_object(lambda: shelf is not None)
        self.history = self._resume()
        self._saved_step = self.history.step
        self._next_save = time.monotonic() + seconds_between_saves(0)

    def save_if_due(self) -> None:
        """The other ranks need not know, since they wait for the first in their next step."""
        every = self._settings.save_every_steps
        is_due = self.history.step % every == 0 if every else time.monotonic() >= self._next_save
        if self._shelf and is_due:
            self.save_alone()

    def save(self) -> None:
        self.save_alone()
        self._world.barrier()

    def discard_current(self) -> None:
        """For weights that turn out to give no finite loss."""
        if self._shelf:
            self._shelf.discard(self.history.step)
            self._meter.finish_checkpoint(self._shelf.latest_step)
        self._world.barrier()  # or another rank's exit would end the first one too soon

    def go_back_to_first_whole(self, steps: Sequence[int]) -> int:
        """Loads the weights of the first of the steps that has them, or else leaves the present ones."""
        chosen = self._world.broadcast_object(lambda: self._first_whole(steps))
        step = chosen.step if chosen else self.history.step
        if chosen:
            self._restore_weights(chosen)
        if self._shelf:
            self._shelf.prune(self._settings.keep_checkpoints, step)
        return step

    def _first_whole(self, steps: Sequence[int]) -> Fetched | None:
        for step in steps:
            if step == self.history.step:
                break
            if self._shelf and (checkpoint := self._shelf.find(step)):
                return checkpoint
            log.warning("The model of step %d scored better, but its checkpoint is gone or damaged", step)
        return None

    def _resume(self) -> History:
        latest = self._world.broadcast_object(lambda: self._shelf.find() if self._shelf else None)
        if latest is None:
            return History()
        self._restore_weights(latest)
        self._learner.restore_optimizer(
            self._world.broadcast_tensors(latest.optimizer_state() if self._world.is_rank_zero else {})
        )
        log.info("Resuming from step %d, in %s", latest.step, latest.place)
        return self._world.broadcast_object(latest.history)

    def _restore_weights(self, checkpoint: Fetched) -> None:
        self._learner.restore_weights(
            self._world.broadcast_tensors(checkpoint.weights() if self._world.is_rank_zero else {})
        )

    def save_alone(self) -> None:
        """Waits for no other rank."""
        history = self.history
        if self._shelf is None or history.step == self._saved_step:
            return
        started = time.monotonic()
        if not self._learner.has_finite_weights():
            return  # the next loss ends the job, on all ranks at once
        self._shelf.write(self._learner.weights(), self._learner.optimizer_state(), history)
        self._saved_step = history.step
        self._meter.finish_checkpoint(history.step)
        self._shelf.prune(self._settings.keep_checkpoints, history.best_step(self._settings.best_metric))
        seconds = time.monotonic() - started
        self._next_save = time.monotonic() + seconds_between_saves(seconds)
        log.info("Saved the checkpoint of step %d in %.1f s", history.step, seconds)
