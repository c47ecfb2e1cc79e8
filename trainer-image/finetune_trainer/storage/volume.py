"""A folder on a mounted volume, which may be a shared file system with no file locks."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from finetune_api.base import JsonObject
from finetune_trainer.runtime.errors import InvalidInput, StorageFailed
from finetune_trainer.storage.base import PROBE_PREFIX, FileInfo, Storage, in_removal_order, in_write_order, new_folder
from finetune_trainer.storage.manifest import files_in, fsync, write_manifest

DRAFT_NAME = re.compile(r"\.export-[0-9a-f]{32}")
_NOT_SUPPORTED = (errno.EMFILE, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL)
_IF_FULL = "If the volume is full, free some space or enlarge it. A checkpoint takes three times the size of the model."


@dataclass(frozen=True)
class Volume(Storage):
    path: Path
    guard: Callable[[], None] = field(default=lambda: None, compare=False)

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    @property
    def local_path(self) -> Path:
        return self.path

    def contains(self, location: str) -> bool:
        return Path(location).resolve().is_relative_to(self.path.resolve())

    def fenced(self, guard: Callable[[], None]) -> Self:
        return replace(self, guard=guard)

    def check_writable(self, *subfolders: str) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.NamedTemporaryFile(dir=self.path, prefix=PROBE_PREFIX).close()
        except OSError as error:
            raise InvalidInput(
                f"The output {self} cannot be written by UID {os.geteuid()}: {error.strerror}."
            ) from None
        self._check_renames(with_folder=bool(subfolders))
        for folder in (self.path / name for name in subfolders):
            if os.path.lexists(folder) and not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise InvalidInput(f"{folder} is not a folder that UID {os.geteuid()} can write to.")

    def _check_renames(self, *, with_folder: bool) -> None:
        """Cloud Storage FUSE renames no folder, and Mountpoint for S3 nothing. That would show only at the export."""
        with tempfile.TemporaryDirectory(dir=self.path, prefix=PROBE_PREFIX, ignore_cleanup_errors=True) as scratch:
            (folder := Path(scratch, "folder")).mkdir()
            (folder / "file").touch()
            try:
                (folder / "file").rename(folder / "renamed")
                if with_folder:
                    folder.rename(Path(scratch, "renamed"))
            except OSError as error:
                if error.errno not in _NOT_SUPPORTED:
                    raise StorageFailed(f"could not rename a file in {self}: {error.strerror}.") from None
                raise InvalidInput(
                    f"The output {self} is on a file system that cannot rename ({error.strerror}), as a mounted "
                    "bucket is. Set spec.output to the bucket's own gs://, s3:// or az:// URL."
                ) from None

    def list(self, prefix: str = "") -> dict[str, FileInfo]:
        """A symbolic link is listed as a file, and is not followed."""
        parent, slash, start = prefix.rpartition("/")
        files: dict[str, FileInfo] = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path / parent) as entries:
            for entry in (entry for entry in entries if entry.name.startswith(start)):
                name = f"{parent}{slash}{entry.name}"
                with contextlib.suppress(FileNotFoundError):  # it was removed meanwhile
                    if entry.is_dir(follow_symlinks=False):
                        files |= self.list(f"{name}/")
                    else:
                        found = entry.stat(follow_symlinks=False)
                        files[name] = FileInfo(found.st_size, str(found.st_mtime_ns))
        return dict(sorted(files.items()))

    def read(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, content: bytes) -> None:
        with self.draft(name) as draft:
            (draft / "file").write_bytes(content)
            fsync(draft / "file")
            self.guard()
            (draft / "file").replace(self.path / name)

    def delete(self, name: str) -> None:
        """A subfolder goes with its last file, as it does in a bucket."""
        self.guard()
        (self.path / name).unlink(missing_ok=True)
        if "/" in name:
            with contextlib.suppress(OSError):
                (self.path / name).parent.rmdir()

    def fetch(self, names: Iterable[str]) -> contextlib.nullcontext[Path]:
        return contextlib.nullcontext(self.path)

    @contextlib.contextmanager
    def commit(self, description: str, details: JsonObject) -> Iterator[Path]:
        with self.add(description):
            yield self.path
            self.guard()
            write_manifest(self.path, details)

    @contextlib.contextmanager
    def add(self, description: str) -> Iterator[Path]:
        self.guard()
        with new_folder(self.path, description, _IF_FULL):
            yield self.path
            _make_readable(self.path)

    @contextlib.contextmanager
    def draft(self, description: str) -> Iterator[Path]:
        with new_folder(self.path / draft_name(), description, _IF_FULL) as draft:
            yield draft
        shutil.rmtree(draft, ignore_errors=True)

    def publish(self, draft: Path, replaced: Collection[str]) -> None:
        """Every rename goes through the draft, so `remove_drafts` also stops a writer that is in the middle of this."""
        _make_readable(draft)
        for name in files_in(draft):
            fsync(draft / name)
        entries = sorted(draft.iterdir(), key=Path.is_file)
        done: list[tuple[Path, Path]] = []

        def rename(source: Path, target: Path) -> None:
            source.rename(target)
            done.append((source, target))

        self.guard()
        try:
            for number, name in enumerate(in_removal_order(replaced)):
                rename(self.path / name, draft / f".replaced-{number}")
            for inner in sorted({(self.path / name).parent for name in replaced if "/" in name}, reverse=True):
                with contextlib.suppress(OSError):  # it is not empty
                    inner.rmdir()
            for entry in entries:
                target = self.path / entry.name
                if target.is_dir() and any(target.iterdir()):  # somebody's own files are there, and stay
                    for name in in_write_order(files_in(entry)):
                        (target / name).parent.mkdir(exist_ok=True)
                        rename(entry / name, target / name)
                else:
                    rename(entry, target)
        except OSError as error:
            for source, target in reversed(done):
                with contextlib.suppress(OSError):
                    source.parent.mkdir(parents=True, exist_ok=True)
                    target.rename(source)
            raise StorageFailed(f"could not rename {error.filename} to {error.filename2}: {error.strerror}.") from None

    def remove_drafts(self) -> None:
        for path in self.path.iterdir():
            if DRAFT_NAME.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)


def draft_name() -> str:
    return f".export-{uuid.uuid4().hex}"


def _make_readable(folder: Path) -> None:
    """safetensors writes files that only their owner can read, and a model is mostly served by another user."""
    for path in folder.rglob("*.safetensors"):
        with contextlib.suppress(PermissionError):  # some mounts have no file modes
            path.chmod(folder.stat().st_mode & 0o666)
