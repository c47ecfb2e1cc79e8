"""The `checkpoints` folder, which the first rank alone reads and writes."""

import logging
import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from finetune_api.base import JsonObject
from finetune_trainer.checkpoints.fingerprint import differences
from finetune_trainer.checkpoints.racks import BucketRack, VolumeRack
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage import manifest as sealed
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.storage.lock import OutputLock
from finetune_trainer.storage.writing import Tensors, save_tensors
from finetune_trainer.training.history import History

log = logging.getLogger(__name__)

FOLDER = "checkpoints"
_NAME = re.compile(r"step-([0-9]+)-[0-9a-f]{8}")
_WEIGHTS, _OPTIMIZER, _HISTORY = "model.safetensors", "optimizer.safetensors", "history.json"


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    name: str


@dataclass(frozen=True)
class Fetched:
    """A checkpoint that can be read, until the shelf is next asked to find or to write one."""

    step: int
    place: str
    folder: Path

    def weights(self) -> Tensors:
        return load_file(self.folder / _WEIGHTS)

    def optimizer_state(self) -> Tensors:
        return load_file(self.folder / _OPTIMIZER)

    def history(self) -> History:
        return History.model_validate_json((self.folder / _HISTORY).read_bytes())


def to_remove(
    present: Collection[Checkpoint], whole: Collection[Checkpoint], keep: int, best_step: int | None
) -> list[Checkpoint]:
    """Nothing goes, not even what is damaged, before a checkpoint that is at least as new is whole."""
    latest = sorted(whole)[-keep:]
    return [
        checkpoint
        for checkpoint in present
        if latest and checkpoint.step <= latest[-1].step and checkpoint not in latest
        if not (checkpoint.step == best_step and checkpoint in whole)
    ]


class Shelf:
    def __init__(self, claim: OutputLock, fingerprint: JsonObject, scratch: Path) -> None:
        """Refuses a folder that holds another run's checkpoints."""
        folder = claim.folder / FOLDER
        self._claim = claim
        self._rack = BucketRack(folder, scratch) if isinstance(folder, Bucket) else VolumeRack(folder)
        self._fingerprint = fingerprint
        self._whole: set[Checkpoint] = set()
        for checkpoint in self._present():
            try:
                self._check_belongs(self._rack.read_manifest(checkpoint.name))
                self._whole.add(checkpoint)
            except sealed.Damaged as damage:
                log.warning("Passing over %s, which is not whole: %s", self._place(checkpoint), damage)
            except sealed.TooNew as error:
                raise InvalidInput(f"The checkpoint {error}. Use a newer trainer image.") from None

    @property
    def latest_step(self) -> int | None:
        return max(self._whole).step if self._whole else None

    def find(self, step: int | None = None) -> Fetched | None:
        """Returns the step's checkpoint, or the latest, once every byte of it has been checked."""
        for checkpoint in sorted((c for c in self._whole if step in (None, c.step)), reverse=True):
            try:
                return Fetched(checkpoint.step, self._place(checkpoint), self._rack.fetch(checkpoint.name))
            except sealed.Damaged as damage:
                log.warning("Passing over %s, which is not whole: %s", self._place(checkpoint), damage)
                self._whole.remove(checkpoint)
        return None

    def write(self, weights: Tensors, optimizer_state: Tensors, history: History) -> None:
        self._claim.check()
        name = f"step-{history.step:08}-{uuid.uuid4().hex[:8]}"
        with self._rack.filling(name, f"the checkpoint of step {history.step}") as folder:
            (folder / _HISTORY).write_text(history.model_dump_json())
            save_tensors(weights, folder / _WEIGHTS)
            save_tensors(optimizer_state, folder / _OPTIMIZER)
            self._claim.check()
            sealed.seal(folder, {"step": history.step, "fingerprint": self._fingerprint})
        self._whole.add(Checkpoint(history.step, name))

    def prune(self, keep: int, best_step: int | None) -> None:
        present = self._present()
        self._remove(to_remove(present, self._whole & set(present), keep, best_step))

    def discard(self, step: int) -> None:
        self._remove([checkpoint for checkpoint in self._whole if checkpoint.step == step])

    def _remove(self, checkpoints: list[Checkpoint]) -> None:
        # They were listed before this check, so none is a successor's, however long this process then freezes.
        self._claim.check()
        for checkpoint in checkpoints:
            self._whole.discard(checkpoint)
            self._rack.remove(checkpoint.name)

    def _present(self) -> list[Checkpoint]:
        matches = filter(None, map(_NAME.fullmatch, self._rack.names()))
        return sorted(Checkpoint(int(match[1]), match[0]) for match in matches)

    def _place(self, checkpoint: Checkpoint) -> str:
        return str(self._rack.place / checkpoint.name)

    def _check_belongs(self, manifest: sealed.Manifest) -> None:
        if found := differences(manifest.details["fingerprint"], self._fingerprint):
            raise InvalidInput(
                f"{self._rack.place} holds checkpoints of another run ({'; '.join(found)}). "
                "Choose another output, or delete that folder to start again."
            )
