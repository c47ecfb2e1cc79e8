"""Tells the complete checkpoints of a Hugging Face Trainer from those that a kill has cut short."""

import json
import logging
import re
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path

log = logging.getLogger(__name__)

# The callback leaves this beside its checkpoints. Other programs also call their folders checkpoint-N.
MARKER = ".finetune-checkpoints"
_NAME = re.compile(r"checkpoint-([0-9]+)")
_DEEPEST = 3


def is_complete(folder: Path) -> bool:
    """Rank 0 writes the state last, but the other ranks write files of their own meanwhile."""
    try:
        json.loads((folder / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return False
    return all(zipfile.is_zipfile(path) for path in folder.glob("*.pt*") if path.suffix in (".pt", ".pth"))


def latest_in(folder: Path) -> Path | None:
    """Of several Trainers' folders, the one that was written last counts."""
    found = [path for depth in range(_DEEPEST) for path in folder.glob("*/" * depth + "checkpoint-*")]
    complete = [path for path in found if _NAME.fullmatch(path.name) and is_complete(path)]
    newest = max(complete, key=lambda path: (path / "trainer_state.json").stat().st_mtime_ns, default=None)
    beside = (path for path in complete if newest and path.parent == newest.parent)
    return max(beside, key=lambda path: int(path.name.partition("-")[2]), default=None)


def set_aside_incomplete(folder: Path) -> None:
    """So that `resume_from_checkpoint=True`, which takes the highest number, also finds a complete one."""
    markers: Iterable[Path] = [path for depth in range(_DEEPEST) for path in folder.glob("*/" * depth + MARKER)]
    for path in (path for marker in markers for path in sorted(marker.parent.iterdir())):
        if _NAME.fullmatch(path.name) and path.is_dir() and not is_complete(path):
            aside = path.with_name(f"incomplete-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
            log.info("The checkpoint %s is incomplete, and was renamed to %s", path, aside.name)
