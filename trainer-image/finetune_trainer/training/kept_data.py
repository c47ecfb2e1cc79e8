"""Keeps a run's prepared data in its output, so that all its attempts train on the rows that it began with."""

import contextlib
import logging
import os
import shutil
from pathlib import Path

from finetune_api.base import JsonObject
from finetune_trainer.storage.base import Storage, in_removal_order
from finetune_trainer.storage.manifest import MANIFEST, Incomplete, UnsupportedFormat, verify
from finetune_trainer.training.origin import Origin
from finetune_trainer.training.preparation import SUMMARY

log = logging.getLogger(__name__)

FOLDER = ".cache-of-this-run"
# Of the files that `preparation.py` writes. Data of another format is prepared again.
_DATA_FORMAT = 1


class KeptData:
    """Only rank 0 has one, while it holds the output's lock. `run` tells this run from any other."""

    def __init__(self, output: Storage, run: JsonObject) -> None:
        self._root, self._run = output / FOLDER, run
        self._folder = self._root / "prepared"
        self.origin: Origin | None = None
        """Set while the kept data is this run's own."""

    def restore(self, target: Path) -> None:
        """Copies the data, also another run's, which then serves only as a cache."""
        if not (names := self._folder.list()):
            return
        with self._folder.fetch(names) as copy:
            try:
                details = verify(copy).details
            except (Incomplete, UnsupportedFormat, PermissionError) as error:
                log.warning("Skipping the prepared data in %s: %s", self._folder, error)
                return
            if details.get("dataFormat") != _DATA_FORMAT:
                return
            target.mkdir(exist_ok=True)
            for name in names.keys() - {MANIFEST}:
                shutil.copyfile(copy / name, target / name)
        if details["run"] == self._run:
            self.origin = Origin.of(details)
            os.umask(_umask() | details["umask"])  # it came from the data's files, which may be gone

    def save(self, source: Path, origin: Origin) -> None:
        """Does nothing if that is what was restored. The summary has the digests of all else."""
        if self.origin and self._folder.read(SUMMARY) == (source / SUMMARY).read_bytes():
            return
        self.remove()
        details = {"dataFormat": _DATA_FORMAT, "run": self._run, "umask": _umask()} | origin.fingerprint()
        with self._folder.commit("the prepared data", details) as folder:
            for file in source.iterdir():
                shutil.copyfile(file, folder / file.name)
        self.origin = origin

    def remove(self) -> None:
        for name in in_removal_order(self._root.list()):
            with contextlib.suppress(OSError):
                self._root.delete(name)
        if self._root.local_path:
            shutil.rmtree(self._root.local_path, ignore_errors=True)


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask
