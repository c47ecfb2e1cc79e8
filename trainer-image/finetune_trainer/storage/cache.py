"""A cache of folders on a volume, for hub downloads and tokenised data.

It needs no lock: two jobs that fill one key at the same time each write an entry of their own.
"""

import logging
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from finetune_trainer.storage.manifest import Incomplete, UnsupportedFormat, json_digest, verify, write_manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cache:
    """Finds and stores folders by key. With no root it is disabled, and an error in it never fails a job."""

    root: Path | None

    def get(self, kind: str, key: object) -> Path | None:
        if self.root is None:
            return None
        for entry in sorted((self.root / kind).glob(f"{_name(key)}-*")):
            try:
                verify(entry)
            except (Incomplete, UnsupportedFormat, OSError) as error:
                log.info("Skipping the cache entry %s: %s", entry, error)
            else:
                return entry
        return None

    def put(self, kind: str, key: object, files: dict[str, Path]) -> Path | None:
        """`files` maps each name in the new entry to the file to copy there."""
        if self.root is None:
            return None
        entry = self.root / kind / f"{_name(key)}-{uuid.uuid4().hex[:8]}"
        try:
            for name, file in files.items():
                (entry / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, entry / name)
            write_manifest(entry, {"key": key})
        except OSError as error:
            shutil.rmtree(entry, ignore_errors=True)
            log.warning("Continuing without the cache %s, which cannot be written: %s", self.root, error.strerror)
            return None
        return entry


def _name(key: object) -> str:
    return json_digest(key)[:24]
