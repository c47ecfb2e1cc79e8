"""Reads and writes the `checkpoints` folder of an output. `docs/checkpoints.md` describes its format."""

import contextlib
import logging
import re
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from finetune_api.base import JsonObject
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.base import Storage, in_removal_order
from finetune_trainer.storage.manifest import MANIFEST, Incomplete, UnsupportedFormat, parse_manifest, verify

log = logging.getLogger(__name__)

Tensors = Mapping[str, torch.Tensor]
FOLDER = "checkpoints"
_WEIGHTS, _OPTIMIZER, _HISTORY, _ = _FILES = ("model.safetensors", "optimizer.safetensors", "history.json", MANIFEST)
# The files that a save writes, with the temporary one that safetensors leaves when it is killed.
_OUR_FILE = re.compile(rf"(step-([0-9]+)-[0-9a-f]{{8}})/({'|'.join(map(re.escape, _FILES))}|\.tmp\w{{6}})")


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    name: str


@dataclass(frozen=True)
class TrainingState:
    """The content of a checkpoint."""

    step: int
    weights: Tensors
    optimizer: Tensors
    history: bytes
    """The trainer's own JSON."""


def select_for_pruning(
    present: Collection[Checkpoint], complete: Collection[Checkpoint], keep: int, best_step: int | None
) -> list[Checkpoint]:
    """Nothing is removed, not even a damaged checkpoint, until one that is at least as new is complete."""
    latest = sorted(complete)[-keep:]
    return [
        checkpoint
        for checkpoint in present
        if latest and checkpoint.step <= latest[-1].step and checkpoint not in latest
        if not (checkpoint.step == best_step and checkpoint in complete)
    ]


class CheckpointStore:
    """Commits, verifies, loads and removes checkpoints. Only rank 0 uses one, while it holds the output's lock."""

    def __init__(self, output: Storage) -> None:
        self.folder = output / FOLDER
        self.fingerprints: dict[Checkpoint, JsonObject] = {}
        """The settings that each complete checkpoint was trained with."""

    def scan(self) -> None:
        """Finds the complete checkpoints, by their manifests and the sizes of their files."""
        for checkpoint, sizes in self._list().items():
            try:
                manifest = parse_manifest(self.folder.read(f"{checkpoint.name}/{MANIFEST}"), sizes)
                self.fingerprints[checkpoint] = manifest.details["fingerprint"]
            except Incomplete as error:
                self._skip(checkpoint, error)
            except UnsupportedFormat as error:
                place = self.folder / checkpoint.name
                raise InvalidInput(f"The checkpoint {place} {error}. Use a newer trainer image.") from None

    @property
    def latest_step(self) -> int | None:
        return max(self.fingerprints).step if self.fingerprints else None

    def load(self, step: int | None = None) -> tuple[Checkpoint, TrainingState] | None:
        """Returns the checkpoint of a step, or the latest one whose checksums are right."""
        for checkpoint in sorted((c for c in self.fingerprints if step in (None, c.step)), reverse=True):
            with (self.folder / checkpoint.name).fetch(_FILES) as folder:
                try:
                    verify(folder)
                except Incomplete as error:
                    self._skip(checkpoint, error)
                    continue
                weights, optimizer = load_file(folder / _WEIGHTS), load_file(folder / _OPTIMIZER)
                return checkpoint, TrainingState(checkpoint.step, weights, optimizer, (folder / _HISTORY).read_bytes())
        return None

    def commit(self, state: TrainingState, fingerprint: JsonObject) -> None:
        # What killed saves left behind could otherwise fill the volume, so that no save succeeds again.
        self.remove([checkpoint for checkpoint, files in self._list().items() if MANIFEST not in files])
        name = f"step-{state.step:08}-{uuid.uuid4().hex[:8]}"
        details = {"step": state.step, "fingerprint": fingerprint}
        with (self.folder / name).commit(f"the checkpoint of step {state.step}", details) as folder:
            (folder / _HISTORY).write_bytes(state.history)
            for file, tensors in ((_WEIGHTS, state.weights), (_OPTIMIZER, state.optimizer)):
                save_file({key: tensor.cpu().contiguous() for key, tensor in tensors.items()}, folder / file)
        self.fingerprints[Checkpoint(state.step, name)] = fingerprint

    def take_over(self, other: "CheckpointStore", fits: Callable[[JsonObject], bool]) -> None:
        """Copies the oldest first, so that an interrupted copy leaves a checkpoint with the best one before it."""
        other.scan()
        for step in sorted({checkpoint.step for checkpoint, stored in other.fingerprints.items() if fits(stored)}):
            if (found := other.load(step)) and fits(fingerprint := other.fingerprints[found[0]]):
                log.info("Taking over the checkpoint of step %d from %s", step, other.folder)
                self.commit(found[1], fingerprint)

    def prune(self, keep: int, best_step: int | None) -> None:
        present = self._list()
        self.remove(select_for_pruning(present, self.fingerprints.keys() & present.keys(), keep, best_step))

    def remove(self, checkpoints: Collection[Checkpoint]) -> None:
        """The manifest goes first, so that an interrupted removal leaves nothing that looks complete."""
        present = self._list() if checkpoints else {}
        for checkpoint in checkpoints:
            self.fingerprints.pop(checkpoint, None)
            for file in in_removal_order(present.get(checkpoint, ())):
                with contextlib.suppress(OSError):  # the next pruning tries again
                    self.folder.delete(f"{checkpoint.name}/{file}")

    def _list(self) -> dict[Checkpoint, dict[str, int]]:
        """The size of each checkpoint's files. Any other file is somebody else's, and is never removed."""
        present: dict[Checkpoint, dict[str, int]] = {}
        for name, file in self.folder.list("step-").items():
            if match := _OUR_FILE.fullmatch(name):
                present.setdefault(Checkpoint(int(match[2]), match[1]), {})[match[3]] = file.size
        return present

    def _skip(self, checkpoint: Checkpoint, error: Incomplete) -> None:
        log.warning("Skipping incomplete checkpoint %s: %s", self.folder / checkpoint.name, error)
        self.fingerprints.pop(checkpoint, None)
