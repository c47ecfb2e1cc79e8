"""A cache of folders on a volume, for hub downloads and tokenised data.

It needs no lock to be right: two jobs that fill one key at the same time each write an entry of their own.
"""

import contextlib
import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.storage.manifest import Incomplete, UnsupportedFormat, json_digest, verify, write_manifest

log = logging.getLogger(__name__)

_RENEW_SECONDS, ABANDONED_SECONDS = 1, 15


@dataclass(frozen=True)
class Cache:
    """Finds and stores folders by key. With no root it is disabled, and an error in it never fails a job."""

    root: Path | None

    def get(self, kind: str, key: object, fits: Callable[[Path], bool] = lambda _: True) -> Path | None:
        """Returns the newest complete entry of the key that fits."""
        if self.root is None:
            return None
        for entry in sorted(filter(fits, (self.root / kind).glob(f"{_name(key)}-*")), key=_age):
            try:
                verify(entry)
            except (Incomplete, UnsupportedFormat, OSError) as error:
                log.info("Skipping the cache entry %s: %s", entry, error)
            else:
                return entry
        return None

    @contextlib.contextmanager
    def filling(self, kind: str, key: object) -> Iterator[None]:
        """Waits while another job is in this block, so that jobs which start together do the work once."""
        marker = self.root / kind / f".filling-{_name(key)}" if self.root else None
        if not (marker and _acquire(marker)):
            yield
            return
        done = threading.Event()

        def renew() -> None:
            while not done.wait(_RENEW_SECONDS):
                with contextlib.suppress(OSError):
                    marker.write_text(uuid.uuid4().hex)

        (renewing := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            renewing.join()
            with contextlib.suppress(OSError):
                marker.unlink()

    def put(self, kind: str, key: object, files: Mapping[str, Path], version: str = "") -> Path | None:
        """`files` maps each name in the new entry to the file to copy there. `version_of` gives the version back."""
        if self.root is None:
            return None
        entry = self.root / kind / "-".join(filter(None, [_name(key), uuid.uuid4().hex[:8], version]))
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


def _acquire(marker: Path) -> bool:
    """A marker whose content no longer changes is that of a job that died. Clocks are not compared."""
    seen, changed = None, time.monotonic()
    while time.monotonic() - changed < ABANDONED_SECONDS:
        try:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch(exist_ok=False)
            return True
        except FileExistsError:
            if not marker.parent.is_dir():
                return False
        except OSError:
            return False
        with contextlib.suppress(OSError):
            if (content := marker.read_text()) != seen:
                if seen is None:
                    log.info("Waiting for another job, which is preparing the same data")
                seen, changed = content, time.monotonic()
        heartbeat.beat()
        time.sleep(0.2)
    return True


def version_of(entry: Path) -> str:
    return "".join(entry.name.split("-")[2:])


def _age(entry: Path) -> float:
    try:
        return -entry.stat().st_mtime
    except OSError:  # it was removed meanwhile
        return 0


def _name(key: object) -> str:
    return json_digest(key)[:24]
