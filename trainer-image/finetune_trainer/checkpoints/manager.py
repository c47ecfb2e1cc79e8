"""Decides when to save a checkpoint, saves it, and restores all ranks from one."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Protocol

import torch

from finetune_api.base import JsonObject
from finetune_api.names import RECORD_FILE
from finetune_api.recipe import Training
from finetune_trainer.checkpoints import shards
from finetune_trainer.checkpoints.store import Checkpoint, CheckpointStore, Tensors, TrainingState
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.runtime.memory import host_memory, local_ranks
from finetune_trainer.runtime.process import in_background
from finetune_trainer.storage.manifest import Incomplete

log = logging.getLogger(__name__)

_MIN_SECONDS, _MAX_SECONDS = 120, 600
_MAX_SHARE_FOR_SAVING, _SPARE_SHARE = 0.05, 0.15


def seconds_between_saves(seconds_to_save: float) -> float:
    return min(max(_MIN_SECONDS, seconds_to_save / _MAX_SHARE_FOR_SAVING), _MAX_SECONDS)


def has_room_for_copy(size: int, whole: int, free: int) -> bool:
    """Writing may need as much again, and training more than it has needed so far."""
    return 2 * size + _SPARE_SHARE * whole < free


class Stateful(Protocol):
    """A model with its optimizer. If it is sharded, the tensors have this rank's rows."""

    shapes: shards.Shapes
    """The whole shape of each sharded tensor. Empty if the model is not sharded."""

    def weights(self) -> Tensors: ...

    def optimizer_state(self) -> Tensors: ...

    def restore_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None: ...

    def restore_optimizer(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None: ...


class CheckpointManager:
    """Every rank has one. Rank 0 saves and loads for all, unless the model is sharded, when each has its own part.

    A job with no output has no store, and then nothing is saved.
    """

    def __init__(
        self,
        store: CheckpointStore | None,
        fingerprint: JsonObject,
        state: Stateful,
        settings: Training,
        world: World,
        on_latest_changed: Callable[[int | None], None],
    ) -> None:
        """All ranks must call this. `on_latest_changed` may be called on another thread."""
        self.is_enabled, self.is_sharded = store is not None, bool(state.shapes)
        self._store = store if world.is_rank_zero or self.is_sharded else None
        self._fingerprint, self._state, self._settings, self._world = fingerprint, state, settings, world
        self._on_latest_changed = on_latest_changed
        self._resumed_step = self._saved_step = 0
        self._next_save = time.monotonic() + seconds_between_saves(0)
        self._saving: Future[None] | None = None
        self._savers = world.with_own_group() if store and self.is_sharded else None
        if store and self.is_sharded and not all(world.gather(store.output.read(RECORD_FILE) is not None)):
            raise InvalidInput(
                f"Each node of a sharded job writes its part of a checkpoint, but not all of them see the files in "
                f"{store.output}. Put spec.output on a ReadWriteMany volume or in a bucket."
            )

    def resume(self) -> bytes | None:
        """Restores the latest checkpoint, and returns the history in it. All ranks must call this."""
        if not (found := self._restore(None)):
            return None
        checkpoint, history = found
        self._resumed_step = self._saved_step = checkpoint.step
        if self._store:
            log.info("Resuming from step %d, in %s", checkpoint.step, self._store.folder / checkpoint.name)
        return history

    def _restore(self, step: int | None) -> tuple[Checkpoint, bytes] | None:
        """The weights of a step, or else all of the latest checkpoint whose checksums are right."""
        store, world = self._store, self._world
        stored = world.broadcast_object(lambda: sorted(store.fingerprints, reverse=True) if store else [])
        for checkpoint in (checkpoint for checkpoint in stored if step in (None, checkpoint.step)):
            state, damage, in_parts = None, None, False
            try:
                in_parts = bool(store and self.is_sharded and store.is_sharded(checkpoint))
                if store and (in_parts or world.is_rank_zero):
                    state = store.load(checkpoint, self._savers if in_parts else None)
            except Incomplete as error:
                damage = str(error)
            if damage := next(filter(None, world.gather(damage)), None):
                if store and world.is_rank_zero:
                    store.skip(checkpoint, damage)
                continue
            spread = _emptied if in_parts else self._from_rank_zero
            self._state.restore_weights(spread(state.weights if state else {}))
            if step is None:
                self._state.restore_optimizer(spread(state.optimizer if state else {}))
            return checkpoint, world.broadcast_object(lambda own=state: own.history)  # type: ignore[misc]
        return None

    def _from_rank_zero(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """One at a time, so that a sharded rank never has more than one whole tensor."""
        for name, tensor in self._world.broadcast_tensors(tensors):
            if name in self._state.shapes:
                rows = shards.rows_of(len(tensor), self._world.rank, self._world.size)
                tensor = tensor[rows.start : rows.stop]
            yield name, tensor

    @property
    def is_time_to_save(self) -> bool:
        """By this rank's clock, so the ranks of a sharded job must agree on it."""
        return self._store is not None and self._saving is None and time.monotonic() >= self._next_save

    def is_due(self, step: int, *, is_time: bool) -> bool:
        every = self._settings.save_every_steps
        return step % every == 0 if every else is_time

    def save(self, step: int, history: bytes, best_step: int | None, *, may_overlap: bool = False) -> None:
        """Unless the model is sharded it runs no collective, and so also works after another rank has died.

        With `may_overlap`, and room for a copy of the state, it returns once it has that copy.
        """
        self.wait()
        if self._store is None or step == self._saved_step:
            return
        started, own = time.monotonic(), self._state
        weights, optimizer = own.weights(), own.optimizer_state()
        shapes = {name: own.shapes[name] for name in (*weights, *optimizer) if name in own.shapes}
        state = TrainingState(step, weights, optimizer, history, shapes)
        size = sum(tensor.nbytes for tensor in (weights | optimizer).values())
        if may_overlap and has_room_for_copy(size * (local_ranks() if self.is_sharded else 1), *host_memory()):
            copy = replace(state, weights=_on_host(weights), optimizer=_on_host(optimizer))
            pause = time.monotonic() - started
            self._saved_step = step
            self._saving = in_background(lambda: self._write(copy, best_step, started, pause))
        else:
            self._saved_step = step
            self._write(state, best_step, started, None)

    def _write(self, state: TrainingState, best_step: int | None, started: float, pause: float | None) -> None:
        assert self._store
        # With weights that are not finite, the next loss ends the job on all ranks at once.
        is_finite = all(tensor.isfinite().all() for tensor in state.weights.values())
        if not (all(self._savers.gather(is_finite)) if self._savers else is_finite):
            return
        if self._savers:
            self._store.commit_sharded(state, self._fingerprint, self._savers)
        else:
            self._store.commit(state, self._fingerprint)
        self._on_latest_changed(state.step)
        if self._world.is_rank_zero:
            self._store.prune(self._settings.keep_checkpoints, best_step)
        seconds = time.monotonic() - started
        self._next_save = time.monotonic() + seconds_between_saves(seconds)
        paused = "" if pause is None else f", of which training paused for {pause:.2f} s"
        log.info("Saved the checkpoint of step %d in %.1f s%s", state.step, seconds, paused)

    def poll(self) -> None:
        """Raises the error of a save that has failed in the background."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def discard(self, step: int, best_step: int | None) -> None:
        """Removes the checkpoint of weights that diverged, unless it is known to be good or has replaced all others."""
        self.wait()
        store = self._store if self._world.is_rank_zero else None
        if store and step not in (self._resumed_step, best_step) and self._settings.keep_checkpoints > 1:
            store.remove([checkpoint for checkpoint in store.fingerprints if checkpoint.step == step])
            self._on_latest_changed(store.latest_step)

    def restore_best(self, ranking: Sequence[int], current: int) -> int:
        """Restores the weights of the first step in `ranking` that still has them, and returns that step.

        All ranks must call this.
        """
        self.wait()
        step = next((step for step in ranking if step == current or self._restore(step)), current)
        if self._store and self._world.is_rank_zero:
            self._store.prune(self._settings.keep_checkpoints, step)
        return step


def _on_host(tensors: Tensors) -> Tensors:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def _emptied(tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Lets go of each tensor once it has been restored."""
    while tensors:
        yield tensors.popitem()
