"""Decides when to save a checkpoint and whether one may be resumed, and restores all ranks from it."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from finetune_api.base import JsonObject
from finetune_api.recipe import Training
from finetune_trainer.checkpoints.store import CheckpointStore, Tensors, TrainingState
from finetune_trainer.runtime.distributed import World

log = logging.getLogger(__name__)

_MIN_SECONDS, _MAX_SECONDS = 120, 600
_MAX_SHARE_FOR_SAVING = 0.05
# The fingerprint is what must match for a checkpoint to be resumed. Its keys are stored, so none may change.
_SETTINGS = {
    "global_batch_size",
    "learning_rate",
    "weight_decay",
    "warmup_ratio",
    "schedule",
    "max_grad_norm",
    "dropout",
    "seed",
    "best_metric",
}
_DIGESTS = {
    "model": "the model's weights differ",
    "head": "the model's weights differ",
    "vocabulary": "the tokenizer's vocabulary differs",
    "tokens": "the tokenizer splits the texts differently",
    "trainData": "the training examples differ",
    "evalData": "the evaluation examples differ",
    "evalExamples": "the evaluation examples differ",
    "predictRows": "the rows of data.predict differ",
}
_UNSET_IN_EARLIER_RELEASES: JsonObject = {"training.classWeights": None}
_SHAPING_TOKENS = ("vocabulary", "trainData", "rows", "training.maxLength", "training.docStride")


def seconds_between_saves(seconds_to_save: float) -> float:
    return min(max(_MIN_SECONDS, seconds_to_save / _MAX_SHARE_FOR_SAVING), _MAX_SECONDS)


class Stateful(Protocol):
    """A model with its optimizer."""

    def weights(self) -> Tensors: ...

    def optimizer_state(self) -> Tensors: ...

    def restore_weights(self, weights: Tensors) -> None: ...

    def restore_optimizer(self, tensors: Tensors) -> None: ...

    def has_finite_weights(self) -> bool: ...


class CheckpointManager:
    """Every rank has one. Only rank 0 touches the store, and it broadcasts what it loads.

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
        self.is_enabled = store is not None
        self._store = store if world.is_rank_zero else None
        self._fingerprint, self._state, self._settings, self._world = fingerprint, state, settings, world
        self._on_latest_changed = on_latest_changed
        self._resumed_step = self._saved_step = 0
        self._next_save = time.monotonic() + seconds_between_saves(0)

    def resume(self) -> bytes | None:
        """Restores the latest checkpoint, and returns the history in it. All ranks must call this."""
        found = self._store.load() if self._store else None
        history = self._world.broadcast_object(lambda: found[1].history if found else None)
        if history is not None:
            self._state.restore_weights(self._world.broadcast_tensors(found[1].weights if found else {}))
            self._state.restore_optimizer(self._world.broadcast_tensors(found[1].optimizer if found else {}))
        if self._store and found:
            self._resumed_step = self._saved_step = found[0].step
            log.info("Resuming from step %d, in %s", found[0].step, self._store.folder / found[0].name)
        return history

    def is_due(self, step: int) -> bool:
        every = self._settings.save_every_steps
        return step % every == 0 if every else time.monotonic() >= self._next_save

    def save(self, step: int, history: bytes, best_step: int | None) -> None:
        """Runs no collective, so it also works after another rank has died."""
        started = time.monotonic()
        # With weights that are not finite, the next loss ends the job on all ranks at once.
        if self._store is None or step == self._saved_step or not self._state.has_finite_weights():
            return
        state = TrainingState(step, self._state.weights(), self._state.optimizer_state(), history)
        self._store.commit(state, self._fingerprint)
        self._saved_step = step
        self._on_latest_changed(step)
        self._store.prune(self._settings.keep_checkpoints, best_step)
        seconds = time.monotonic() - started
        self._next_save = time.monotonic() + seconds_between_saves(seconds)
        log.info("Saved the checkpoint of step %d in %.1f s", step, seconds)

    def discard(self, step: int, best_step: int | None) -> None:
        """Removes the checkpoint of weights that diverged, unless it is known to be good or has replaced all others."""
        if self._store and step not in (self._resumed_step, best_step) and self._settings.keep_checkpoints > 1:
            self._store.remove([checkpoint for checkpoint in self._store.fingerprints if checkpoint.step == step])
            self._on_latest_changed(self._store.latest_step)

    def restore_best(self, ranking: Sequence[int], current: int) -> int:
        """Restores the weights of the first step in `ranking` that still has them, and returns that step.

        All ranks must call this.
        """
        best = self._load_first(ranking, current)
        step = self._world.broadcast_object(lambda: best.step if best else current)
        if step != current:
            self._state.restore_weights(self._world.broadcast_tensors(best.weights if best else {}))
        if self._store:
            self._store.prune(self._settings.keep_checkpoints, step)
        return step

    def _load_first(self, ranking: Sequence[int], current: int) -> TrainingState | None:
        for step in ranking:
            if step == current or self._store is None:
                break
            if found := self._store.load(step):
                return found[1]
        return None


def fingerprint_of(training: Training, inputs: JsonObject, total_steps: int) -> JsonObject:
    """`inputs` is the part that the pretrained model and the prepared data contribute."""
    settings = {f"training.{name}": value for name, value in training.model_dump(include=_SETTINGS).items()}
    return {"steps": total_steps, **inputs, **settings}


def differences(stored: JsonObject, wanted: JsonObject) -> list[str]:
    """A key that only one side has is of another task, or of a later release. An origin counts by its effects."""
    stored = _UNSET_IN_EARLIER_RELEASES | stored
    found = [
        _DIGESTS.get(key) or f"{key}: {_shown(stored[key])} there, {_shown(value)} here"
        for key, value in wanted.items()
        if key in stored
        and key != "origin"
        and stored[key] != value
        and not (key == "evalData" and None in (stored[key], value))
    ]
    # Other examples have other tokens too, which is then no news.
    is_implied = any(key in stored and stored[key] != wanted.get(key) for key in _SHAPING_TOKENS)
    return [text for text in dict.fromkeys(found) if not (is_implied and text == _DIGESTS["tokens"])]


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)[:80]
