"""Keeps folders under a key, on a volume. Two jobs that fill one key at once each write a copy of their own."""

import logging
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from finetune_trainer.storage import manifest as sealed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cache:
    """With no root it keeps nothing. Nothing that goes wrong in it fails a job."""

    root: Path | None

    def find(self, kind: str, key: object) -> Path | None:
        if self.root is None:
            return None
        for entry in sorted((self.root / kind).glob(f"{_name(key)}-*")):
            try:
                sealed.verify(entry)
            except (sealed.Damaged, sealed.TooNew, OSError) as error:
                log.info("Passing over %s: %s", entry, error)
            else:
                return entry
        return None

    def keep(self, kind: str, key: object, files: dict[str, Path]) -> Path | None:
        """Takes each file by its name in the entry."""
        if self.root is None:
            return None
        entry = self.root / kind / f"{_name(key)}-{uuid.uuid4().hex[:8]}"
        try:
            for name, file in files.items():
                (entry / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, entry / name)
            sealed.seal(entry, {"key": key})
        except OSError as error:
            shutil.rmtree(entry, ignore_errors=True)
            log.warning("Going on without the cache %s, which cannot be written: %s", self.root, error.strerror)
            return None
        return entry


def _name(key: object) -> str:
    return sealed.digest(key)[:24]
