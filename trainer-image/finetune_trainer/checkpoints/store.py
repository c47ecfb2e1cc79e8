"""Reads and writes the `checkpoints` folder of an output. `docs/checkpoints.md` describes its format."""

import contextlib
import json
import logging
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from finetune_api.base import JsonObject
from finetune_trainer.checkpoints import shards
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.base import Storage, in_removal_order
from finetune_trainer.storage.manifest import (
    MANIFEST,
    FileEntry,
    Incomplete,
    Manifest,
    UnsupportedFormat,
    entries_of,
    parse_manifest,
    verify_files,
    write_manifest_of,
)

log = logging.getLogger(__name__)

Tensors = dict[str, torch.Tensor]
FOLDER = "checkpoints"
_WEIGHTS, _OPTIMIZER, _HISTORY, _SHAPES = "model.safetensors", "optimizer.safetensors", "history.json", "shapes.json"
_FILES = (_WEIGHTS, _OPTIMIZER, _HISTORY, _SHAPES, MANIFEST)
_SHARDED_FORMAT = 2
# The files that a save writes, with the temporary one that safetensors leaves when it is killed.
_OUR_FILE = re.compile(
    rf"(step-([0-9]+)-[0-9a-f]{{8}})/({'|'.join(map(re.escape, _FILES))}|{shards.FILE.pattern}|\.tmp\w{{6}})"
)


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
    shapes: shards.Shapes = field(default_factory=dict)
    """The whole shape of each tensor of which this has only one rank's rows."""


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
    """Commits, verifies, loads and removes checkpoints. Rank 0 uses one while it holds the output's lock.

    The other ranks of a sharded job only add and read their shards.
    """

    def __init__(self, output: Storage) -> None:
        self.output, self.folder = output, output / FOLDER
        self.fingerprints: dict[Checkpoint, JsonObject] = {}
        """The settings that each complete checkpoint was trained with."""

    def scan(self) -> None:
        """Finds the complete checkpoints, by their manifests and the sizes of their files."""
        for checkpoint, sizes in self._list().items():
            try:
                manifest = parse_manifest(self.folder.read(f"{checkpoint.name}/{MANIFEST}"), sizes)
                self.fingerprints[checkpoint] = manifest.details["fingerprint"]
            except Incomplete as error:
                self.skip(checkpoint, error)
            except UnsupportedFormat as error:
                place = self.folder / checkpoint.name
                raise InvalidInput(f"The checkpoint {place} {error}. Use a newer trainer image.") from None

    @property
    def latest_step(self) -> int | None:
        return max(self.fingerprints).step if self.fingerprints else None

    def latest_history(self) -> bytes | None:
        for checkpoint in sorted(self.fingerprints, reverse=True):
            with (
                contextlib.suppress(Incomplete),
                self._verified(checkpoint, self._manifest(checkpoint), [_HISTORY]) as folder,
            ):
                return (folder / _HISTORY).read_bytes()
        return None

    def is_sharded(self, checkpoint: Checkpoint) -> bool:
        return self._manifest(checkpoint).format_version == _SHARDED_FORMAT

    def load(self, checkpoint: Checkpoint, world: World | None = None) -> TrainingState:
        """Raises Incomplete if a checksum is wrong. With `world`, it reads this rank's rows of a sharded checkpoint."""
        manifest = self._manifest(checkpoint)
        with self._verified(checkpoint, manifest, [name for name in _FILES if name in manifest.files]) as folder:
            weights, optimizer = load_file(folder / _WEIGHTS), load_file(folder / _OPTIMIZER)
            history = (folder / _HISTORY).read_bytes()
            shapes = json.loads((folder / _SHAPES).read_bytes()) if _SHAPES in manifest.files else {}
        if shapes:
            names = shards.needed_files(manifest.files, shapes, manifest.details["ranks"], world)
            with self._verified(checkpoint, manifest, names) as folder:
                for name, rows in shards.read([folder / name for name in names], shapes, world).items():
                    (optimizer if "/" in name else weights)[name] = rows
        return TrainingState(checkpoint.step, weights, optimizer, history)

    def _manifest(self, checkpoint: Checkpoint) -> Manifest:
        return parse_manifest(self.folder.read(f"{checkpoint.name}/{MANIFEST}"))

    @contextlib.contextmanager
    def _verified(self, checkpoint: Checkpoint, manifest: Manifest, names: Sequence[str]) -> Iterator[Path]:
        with (self.folder / checkpoint.name).fetch(names) as folder:
            verify_files(folder, manifest, names)
            yield folder

    def commit(self, state: TrainingState, fingerprint: JsonObject) -> None:
        checkpoint, details = self._new(state.step), {"step": state.step, "fingerprint": fingerprint}
        with (self.folder / checkpoint.name).commit(_described(checkpoint), details) as folder:
            _write_whole_tensors(state, folder)
        self.fingerprints[checkpoint] = fingerprint

    def commit_sharded(self, state: TrainingState, fingerprint: JsonObject, world: World) -> None:
        """All ranks must call this. Each writes and hashes its shard, and rank 0 writes the manifest last."""
        entries = {}

        def begin() -> Checkpoint:
            """Rank 0 makes the folder, which so has the permissions that the data gave."""
            checkpoint = self._new(state.step)
            with (self.folder / checkpoint.name).add(_described(checkpoint)) as folder:
                _write_whole_tensors(state, folder)
                (folder / _SHAPES).write_text(json.dumps(state.shapes))
                entries.update(entries_of(folder, _FILES[:-1]))
            return checkpoint

        checkpoint = world.broadcast_object(begin)
        target = self.folder / checkpoint.name
        with target.add(_described(checkpoint)) as folder:
            own = {name: rows for name, rows in (state.weights | state.optimizer).items() if name in state.shapes}
            entries |= entries_of(folder, shards.write(own, state.shapes, folder, world))
        files = {name: entry for part in world.gather(entries) for name, entry in part.items()}
        if world.is_rank_zero:
            details = {"step": state.step, "fingerprint": fingerprint, "ranks": world.size}
            with target.add(_described(checkpoint)) as folder:
                write_manifest_of(files, folder, details, _SHARDED_FORMAT)
            self.fingerprints[checkpoint] = fingerprint

    def _new(self, step: int) -> Checkpoint:
        # What killed saves left behind could otherwise fill the volume, so that no save succeeds again.
        self.remove([checkpoint for checkpoint, files in self._list().items() if MANIFEST not in files])
        return Checkpoint(step, f"step-{step:08}-{uuid.uuid4().hex[:8]}")

    def take_over(self, other: "CheckpointStore", fits: Callable[[JsonObject], bool]) -> None:
        """Copies the oldest first, so that an interrupted copy leaves a checkpoint with the best one before it."""
        other.scan()
        for source in sorted(checkpoint for checkpoint, stored in other.fingerprints.items() if fits(stored)):
            log.info("Taking over the checkpoint of step %d from %s", source.step, other.folder)
            try:
                self._copy(other, source)
            except Incomplete as error:
                other.skip(source, error)

    def _copy(self, other: "CheckpointStore", source: Checkpoint) -> None:
        """One file at a time, since a node may have no room for all shards."""
        manifest, checkpoint = other._manifest(source), self._new(source.step)
        target, files = self.folder / checkpoint.name, dict[str, FileEntry]()
        for name in (name for name in manifest.files if _OUR_FILE.fullmatch(f"{source.name}/{name}")):
            with other._verified(source, manifest, [name]) as theirs, target.add(_described(checkpoint)) as ours:
                shutil.copyfile(theirs / name, ours / name)
                files |= entries_of(ours, [name])
        with target.add(_described(checkpoint)) as ours:
            write_manifest_of(files, ours, manifest.details, manifest.format_version)
        self.fingerprints[checkpoint] = other.fingerprints[source]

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

    def skip(self, checkpoint: Checkpoint, error: object) -> None:
        log.warning("Skipping incomplete checkpoint %s: %s", self.folder / checkpoint.name, error)
        self.fingerprints.pop(checkpoint, None)


def _described(checkpoint: Checkpoint) -> str:
    return f"the checkpoint of step {checkpoint.step}"


def _write_whole_tensors(state: TrainingState, folder: Path) -> None:
    (folder / _HISTORY).write_bytes(state.history)
    for file, tensors in ((_WEIGHTS, state.weights), (_OPTIMIZER, state.optimizer)):
        save_file({key: x.cpu().contiguous() for key, x in tensors.items() if key not in state.shapes}, folder / file)
