"""A job's folder that can be listed and copied from, here or in a bucket. The cluster's backend has one for PVCs."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Protocol

from finetune_client.errors import ClientError, ClusterError
from finetune_client.transfer import agent
from finetune_trainer.client_api import Bucket, ExplainedError

OnBytes = Callable[[int], None]


class Entry(NamedTuple):
    size: int
    version: str
    """Changes when the file is written again."""
    mode: int


class FileChanged(ClientError):
    """Between its listing and its last byte."""


class Unreadable(ClusterError):
    """The volume itself refuses."""


class Folder(Protocol):
    def list(self, start: str = "", skipped: str = "") -> dict[str, Entry]:
        """The file `start`, or those under it. `skipped` is a regular expression for the paths of files and folders."""

    def copy(self, name: str, entry: Entry, target: Path, on_bytes: OnBytes) -> None:
        """If `target` exists, it holds the start of that file."""


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def resume_file(target: Path, entry: Entry, read_from: Callable[[int], Iterable[bytes]], on_bytes: OnBytes) -> None:
    with os.fdopen(os.open(target, os.O_WRONLY | os.O_CREAT, entry.mode | 0o600), "wb") as file:
        for block in read_from(file.seek(0, os.SEEK_END)):
            on_bytes(file.write(block))


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def list(self, start: str = "", skipped: str = "") -> dict[str, Entry]:
        return {name: Entry(*found) for name, found in agent.list_files(str(self.path), start, skipped).items()}

    def copy(self, name: str, entry: Entry, target: Path, on_bytes: OnBytes) -> None:
        try:
            resume_file(target, entry, lambda at: agent.read(str(self.path / name), entry.version, at), on_bytes)
        except OSError as error:
            if error.errno == errno.ESTALE or not (self.path / name).exists():
                raise FileChanged(f"{self.path / name} changed while it was read. Try again.") from None
            raise


@dataclass(frozen=True)
class BucketFolder:
    """It is read with this process's credentials. An object that is cut short is downloaded again from its start."""

    url: str

    def __str__(self) -> str:
        return self.url

    def list(self, start: str = "", skipped: str = "") -> dict[str, Entry]:
        with explained():
            bucket = Bucket.at(self.url)
            objects = {
                name: Entry(found.size, found.version, 0o666)
                for name, found in bucket.list(start).items()
                if PurePosixPath(name).is_relative_to(start)
                if not any(re.fullmatch(skipped, part) for part in (name, *map(str, PurePosixPath(name).parents[:-1])))
            }
            for name in objects:
                bucket.place(name, Path())
        return objects

    def copy(self, name: str, entry: Entry, target: Path, on_bytes: OnBytes) -> None:
        try:
            if not target.exists():
                Bucket.at(self.url).download(name, target, on_bytes)
        except ExplainedError as error:
            raise (ClientError if name in self.list(name) else FileChanged)(str(error)) from None


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except ExplainedError as error:
        raise ClientError(str(error)) from None
