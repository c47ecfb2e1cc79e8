"""The interface over a folder on a volume and a prefix in a bucket, with the two ways to commit a set of files.

`commit` is for a new folder that never changes, such as a checkpoint: its manifest is written last, so it needs no
rename. `publish` is for files under fixed names, such as the exported model, which other programs read.
"""

import contextlib
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from finetune_api.base import JsonObject
from finetune_api.names import SETTINGS_FILE
from finetune_trainer.runtime.errors import StorageFailed
from finetune_trainer.storage.manifest import MANIFEST, file_digest

# Marks a folder in a bucket while its files are being replaced.
UNFINISHED = ".unfinished"
# Of the temporary files with which `check_writable` tests a folder.
PROBE_PREFIX = ".probe-"
# Other programs recognise a model or a checkpoint by these files, so they are written last and removed first.
_ENTRY_FILES = ("trainer_state.json", MANIFEST, "adapter_config.json", "config.json", SETTINGS_FILE)


@dataclass(frozen=True)
class FileInfo:
    size: int
    version: str
    """Changes when the file is written again."""


class Storage(ABC):
    """A folder on a volume or in a bucket. File names are relative to it, with `/` between their parts."""

    @abstractmethod
    def __str__(self) -> str:
        """The absolute path or the URL."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @property
    @abstractmethod
    def local_path(self) -> Path | None:
        """The folder itself, if this machine has it mounted."""

    @abstractmethod
    def contains(self, location: str) -> bool:
        """Whether a path or URL is this folder or lies within it."""

    @abstractmethod
    def fenced(self, guard: Callable[[], None]) -> Self:
        """Returns a copy that calls `guard` before every change, so that a writer which lost its lock stops."""

    @abstractmethod
    def check_writable(self, *subfolders: str) -> None:
        """Creates the folder, and raises InvalidInput if files cannot be written to it or to one of `subfolders`."""

    @abstractmethod
    def list(self, prefix: str = "") -> dict[str, FileInfo]:
        """The files at any depth whose names begin with `prefix`."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Returns None only if the file does not exist. A failed request raises."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Creates or replaces a small file atomically."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """A file that does not exist is no error."""

    @abstractmethod
    def fetch(self, names: Iterable[str]) -> AbstractContextManager[Path]:
        """Yields a local folder, for reading only, that has those of the files which exist."""

    @abstractmethod
    def commit(self, description: str, details: JsonObject) -> AbstractContextManager[Path]:
        """Creates this folder. Yields a local folder to fill, and then stores its files with a manifest, last."""

    @abstractmethod
    def add(self, description: str) -> AbstractContextManager[Path]:
        """Like `commit`, with no manifest, for a folder that several writers fill. It may show the others' files."""

    @abstractmethod
    def draft(self, description: str) -> AbstractContextManager[Path]:
        """Yields an empty local folder in which to prepare files for `publish`, and removes it afterwards."""

    @abstractmethod
    def publish(self, draft: Path, replaced: Collection[str]) -> None:
        """Removes the files `replaced` and adds those of a finished draft. No reader can load a mix of the two."""

    @abstractmethod
    def remove_drafts(self) -> None:
        """Removes what killed writers left behind. One that is still running can then publish nothing."""

    def digest(self, name: str) -> str | None:
        """The SHA-256 of a file, or None if there is no regular file of that name."""
        with self.fetch([name]) as folder:
            return file_digest(folder / name) if (folder / name).is_file() else None


def is_unfinished(names: Iterable[str]) -> bool:
    return any(PurePosixPath(name).name == UNFINISHED for name in names)


def is_entry_file(name: str) -> bool:
    return PurePosixPath(name).name in _ENTRY_FILES


def in_write_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (is_entry_file(name), name))


def in_removal_order(names: Iterable[str]) -> list[str]:
    """Files beside a folder go before those in it, so that they never stand beside another run's model."""
    return sorted(names, key=lambda name: ("/" in name, not is_entry_file(name), name))


@contextlib.contextmanager
def new_folder(folder: Path, description: str, advice: str) -> Iterator[Path]:
    """Creates a folder for the caller to fill. If that fails, removes it and explains a disk error."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        # By name, since the client has no safetensors.
        if isinstance(error, OSError) or type(error).__name__ == "SafetensorError":
            cause = getattr(error, "strerror", None) or str(error).rpartition(": ")[2]
            raise StorageFailed(
                f"UID {os.geteuid()} cannot write {description} to {folder.parent}: {cause}. {advice}"
            ) from None
        raise


@contextlib.contextmanager
def upload_folder(description: str) -> Iterator[Path]:
    """A temporary folder for files on their way to a bucket."""
    advice = "It is written there before it is uploaded to the bucket, so the node needs room for it."
    with (
        tempfile.TemporaryDirectory(prefix="upload-") as scratch,
        new_folder(Path(scratch, "files"), description, advice) as folder,
    ):
        yield folder
