"""Keeps a script's local output folder in a bucket.

A publication happens as a whole or not at all. Its journal comes first. Then new files go to their places, and
those that replace others to a staging folder. Rewriting the journal commits it, and only then is anything replaced
or removed. So whenever it is cut short, the journal tells how to read the state before it or the state after it.
"""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from finetune_api.base import Record
from finetune_api.names import MODEL_FOLDER
from finetune_trainer.runtime.errors import InvalidInput, StorageFailed
from finetune_trainer.storage.bucket import PARTIAL_PREFIX, PROBE_PREFIX, Bucket, is_plain
from finetune_trainer.storage.completeness import (
    UNFINISHED,
    in_order_of_removal,
    in_order_of_writing,
    is_sign,
    is_unfinished,
)

__all__ = ["Mirror"]

log = logging.getLogger(__name__)

_STAGING = ".staged/"
_NOT_RESTORED = "tensorboard/"
_NOT_UTF_8 = re.compile("[\ud800-\udfff]")
_TRIES = 3
_Stamp = tuple[int, int, int]


class _Journal(Record):
    """It is the mark of the output folder itself."""

    new: list[str]
    replaced: list[str]
    removed: list[str]
    is_committed: bool = False

    def marks(self) -> list[str]:
        folders = {PurePosixPath(name).parent for name in (*self.new, *self.replaced, *self.removed)}
        return sorted(f"{folder}/{UNFINISHED}" for folder in folders if folder.name)


def _sources(present: Collection[str], journal: _Journal | None) -> dict[str, str]:
    """For each file of the last whole publication, the object that has it."""
    sources = {name: name for name in present if not _is_ours(name)}
    if journal and journal.is_committed:
        sources |= {name: _STAGING + name for name in journal.replaced if _STAGING + name in present}
    left_out = set() if journal is None else set(journal.removed if journal.is_committed else journal.new)
    return {name: source for name, source in sources.items() if name not in left_out}


def _is_ours(name: str) -> bool:
    return name.startswith((_STAGING, PROBE_PREFIX)) or is_unfinished([name]) or f"/{PARTIAL_PREFIX}" in f"/{name}"


class Mirror:
    """One object serves for a whole attempt, since it remembers what it has restored and uploaded."""

    def __init__(self, url: str, folder: Path) -> None:
        self._bucket = Bucket.at(url)
        self._folder = folder
        self._mirrored: dict[str, _Stamp] = {}

    def restore(self) -> None:
        """Fills the folder with what was last published. Refuses a bucket that could not be published to."""
        self._folder.mkdir(parents=True, exist_ok=True)
        sources = _sources(self._bucket.list(), self._read_journal())
        self._bucket.check_writable()
        paths = {name: self._bucket.place(name, self._folder) for name in sources if not name.startswith(_NOT_RESTORED)}
        for name in in_order_of_writing(paths):
            self._bucket.download(sources[name], paths[name])
            self._mirrored[name] = _stamp(paths[name])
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

    def _publish(self, files: dict[str, _Stamp]) -> None:
        bucket = self._bucket
        if earlier := self._read_journal():
            self._settle(earlier)
        journal = self._plan(files, bucket.list())
        if not (journal.new or journal.replaced or journal.removed):
            return
        bucket.write(UNFINISHED, journal.model_dump_json().encode())
        for mark in journal.marks():
            bucket.write(mark, b"")
        for name in journal.replaced:
            bucket.upload(self._folder / name, _STAGING + name)
        for name in in_order_of_writing(journal.new):
            bucket.upload(self._folder / name, name)
        journal = journal.replace(is_committed=True)
        bucket.write(UNFINISHED, journal.model_dump_json().encode())
        self._mirrored = files
        self._settle(journal)
        log.info("Uploaded %d files to %s", len(journal.new) + len(journal.replaced), bucket)

    def _plan(self, files: Mapping[str, _Stamp], present: Collection[str]) -> _Journal:
        changed = [name for name, stamp in files.items() if self._mirrored.get(name) != stamp or name not in present]
        return _Journal(
            new=[name for name in changed if name not in present],
            replaced=[name for name in changed if name in present],
            removed=[name for name in self._mirrored if name not in files],
        )

    def _settle(self, journal: _Journal) -> None:
        """Completes a publication that is committed, and undoes any other. It may be cut short and run again."""
        bucket = self._bucket
        staged = {name.removeprefix(_STAGING) for name in bucket.list(_STAGING)}
        if journal.is_committed:
            waiting = in_order_of_writing(staged.intersection(journal.replaced))
            for name in filter(is_sign, waiting):
                bucket.delete(name)
            for name in waiting:
                bucket.copy(_STAGING + name, name)
        for name in in_order_of_removal(journal.removed if journal.is_committed else journal.new):
            bucket.delete(name)
        for name in (*(_STAGING + name for name in staged), *journal.marks(), UNFINISHED):
            bucket.delete(name)

    def _read_journal(self) -> _Journal | None:
        if (content := self._bucket.read(UNFINISHED)) is None:
            return None
        try:
            journal = _Journal.model_validate_json(content)
            if all(map(is_plain, (*journal.new, *journal.replaced, *journal.removed))):
                return journal
        except ValidationError:
            pass
        raise InvalidInput(f"{self._bucket} lies within an unfinished upload, or {UNFINISHED} there is damaged.")

    def _local_files(self) -> dict[str, _Stamp]:
        files = {}
        # No link to a folder is followed, unless it is the model, which the status will point to.
        for path in sorted({*self._folder.rglob("*"), *(self._folder / MODEL_FOLDER).rglob("*")}):
            name = path.relative_to(self._folder).as_posix()
            try:
                if path.is_file() and not _is_ours(name):
                    files[name] = _stamp(path)
            except FileNotFoundError:
                continue
        if odd := [name for name in files if not is_plain(name) or _NOT_UTF_8.search(name)]:
            log.warning("Leaving out %r, as no object can have that name", odd[0])
        return {name: stamp for name, stamp in files.items() if name not in odd}


def _stamp(path: Path) -> _Stamp:
    found = path.stat()
    return found.st_size, found.st_mtime_ns, found.st_ino
