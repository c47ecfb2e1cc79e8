"""Keeps a script's local output folder in a bucket.

An upload is atomic. It writes a journal first. Then new files go to their places, and
those that replace others to a staging folder. Rewriting the journal commits it, and only then is anything replaced
or removed. So wherever it is interrupted, the journal tells how to read the state before it or the state after it.
"""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from pydantic import ValidationError

from finetune_api.base import Record
from finetune_api.names import MODEL_FOLDER, RECORD_FILE
from finetune_api.runs import LOG_FILE
from finetune_trainer.runtime.errors import InvalidInput, StorageFailed
from finetune_trainer.storage.base import (
    PROBE_PREFIX,
    UNFINISHED,
    in_removal_order,
    in_write_order,
    is_entry_file,
    is_unfinished,
)
from finetune_trainer.storage.bucket import PARTIAL_PREFIX, Bucket, is_safe_path
from finetune_trainer.storage.lock import LEASE_PREFIX

__all__ = ["BucketSync"]

log = logging.getLogger(__name__)

_STAGING = ".staged/"
_NOT_RESTORED = "tensorboard/"
_NOT_UTF_8 = re.compile("[\ud800-\udfff]")
_TRIES = 3
_Stamp = tuple[int, int, int]


class _Journal(Record):
    """It is stored as the `.unfinished` marker of the output folder."""

    new: list[str]
    replaced: list[str]
    removed: list[str]
    is_committed: bool = False

    def markers(self) -> list[str]:
        folders = {PurePosixPath(name).parent for name in (*self.new, *self.replaced, *self.removed)}
        return sorted(f"{folder}/{UNFINISHED}" for folder in folders if folder.name)


def _sources(present: Collection[str], journal: _Journal | None) -> dict[str, str]:
    """For each file of the last complete upload, the object that has it."""
    sources = {name: name for name in present if not _is_internal(name)}
    if journal and journal.is_committed:
        sources |= {name: _STAGING + name for name in journal.replaced if _STAGING + name in present}
    left_out = set() if journal is None else set(journal.removed if journal.is_committed else journal.new)
    return {name: source for name, source in sources.items() if name not in left_out}


def _is_internal(name: str) -> bool:
    ours = _STAGING, PROBE_PREFIX, LEASE_PREFIX, RECORD_FILE
    is_temporary = is_unfinished([name]) or f"/{PARTIAL_PREFIX}" in f"/{name}"
    return name.startswith(ours) or is_temporary or bool(LOG_FILE.fullmatch(name))


class BucketSync:
    """Syncs one folder for the length of an attempt, and remembers what it has restored and uploaded."""

    def __init__(self, url: str, folder: Path, guard: Callable[[], None] = lambda: None) -> None:
        self._bucket = Bucket.at(url).fenced(guard)
        self._folder = folder
        self._synced: dict[str, _Stamp] = {}
        self._paths: dict[str, Path] = {}

    def restore(self) -> None:
        """Fills the folder with what was last published. Refuses a bucket that could not be published to."""
        self._folder.mkdir(parents=True, exist_ok=True)
        sources = _sources(self._bucket.list(), self._read_journal())
        self._bucket.check_writable()
        paths = {name: self._bucket.place(name, self._folder) for name in sources if not name.startswith(_NOT_RESTORED)}
        for name in in_write_order(paths):
            self._bucket.download(sources[name], paths[name])
            self._synced[name] = _stamp(paths[name])
        if paths:
            log.info("Restored %d files from %s", len(paths), self._bucket)

    def publish(self) -> None:
        """Uploads what is new or changed, and then removes what the script has removed."""
        for tries_left in reversed(range(_TRIES)):
            files = self._local_files()
            try:
                return self._publish(files)
            except StorageFailed:
                # The script may remove an old checkpoint meanwhile.
                if not tries_left or files.keys() <= self._local_files().keys():
                    raise
        return None

    def add_own_files(self) -> None:
        """For any node but the first. It removes nothing, and leaves a new file alone that another has uploaded."""
        files = self._local_files()
        changed = [name for name, stamp in files.items() if self._synced.get(name) != stamp]
        present = self._bucket.list() if changed else {}
        for name in in_write_order(name for name in changed if name in self._synced or name not in present):
            self._bucket.upload(self._paths[name], name)
            self._synced[name] = files[name]

    def _publish(self, files: dict[str, _Stamp]) -> None:
        bucket = self._bucket
        if earlier := self._read_journal():
            self._apply_or_roll_back(earlier)
        journal = self._plan(files, bucket.list())
        if not (journal.new or journal.replaced or journal.removed):
            return
        bucket.write(UNFINISHED, journal.model_dump_json().encode())
        for marker in journal.markers():
            bucket.write(marker, b"")
        for name in journal.replaced:
            bucket.upload(self._paths[name], _STAGING + name)
        for name in in_write_order(journal.new):
            bucket.upload(self._paths[name], name)
        journal = journal.replace(is_committed=True)
        bucket.write(UNFINISHED, journal.model_dump_json().encode())
        self._synced = files
        self._apply_or_roll_back(journal)
        log.info("Uploaded %d files to %s", len(journal.new) + len(journal.replaced), bucket)

    def _plan(self, files: Mapping[str, _Stamp], present: Collection[str]) -> _Journal:
        changed = [name for name, stamp in files.items() if self._synced.get(name) != stamp or name not in present]
        removed = [name for name in self._synced if name not in files]
        # An old checkpoint's folder also holds what the other nodes have added.
        gone = {parent for parent in {PurePosixPath(n).parent for n in removed} if not (self._folder / parent).exists()}
        removed += [
            n for n in present if PurePosixPath(n).parent in gone and n not in self._synced and not _is_internal(n)
        ]
        return _Journal(
            new=[name for name in changed if name not in present],
            replaced=[name for name in changed if name in present],
            removed=removed,
        )

    def _apply_or_roll_back(self, journal: _Journal) -> None:
        """Applies a committed journal, and rolls back any other. It is idempotent."""
        bucket = self._bucket
        staged = {name.removeprefix(_STAGING) for name in bucket.list(_STAGING)}
        if journal.is_committed:
            waiting = in_write_order(staged.intersection(journal.replaced))
            for name in filter(is_entry_file, waiting):
                bucket.delete(name)
            for name in waiting:
                bucket.copy(_STAGING + name, name)
        for name in in_removal_order(journal.removed if journal.is_committed else journal.new):
            bucket.delete(name)
        for name in (*(_STAGING + name for name in staged), *journal.markers(), UNFINISHED):
            bucket.delete(name)

    def _read_journal(self) -> _Journal | None:
        if (content := self._bucket.read(UNFINISHED)) is None:
            return None
        try:
            journal = _Journal.model_validate_json(content)
            if all(map(is_safe_path, (*journal.new, *journal.replaced, *journal.removed))):
                return journal
        except ValidationError:
            pass
        raise InvalidInput(f"{self._bucket} lies within an unfinished upload, or {UNFINISHED} there is damaged.")

    def _local_files(self) -> dict[str, _Stamp]:
        files = {}
        # No link to a folder is followed, unless it is the model, which the status will point to.
        for path in sorted({*self._folder.rglob("*"), *(self._folder / MODEL_FOLDER).rglob("*")}):
            name = path.relative_to(self._folder).as_posix()
            if not is_safe_path(name) or _NOT_UTF_8.search(name):  # no object can have that name
                name = quote(name, errors="surrogateescape")
            try:
                if path.is_file() and not _is_internal(name):
                    files[name], self._paths[name] = _stamp(path), path
            except FileNotFoundError:
                continue
        return files


def _stamp(path: Path) -> _Stamp:
    found = path.stat()
    return found.st_size, found.st_mtime_ns, found.st_ino
