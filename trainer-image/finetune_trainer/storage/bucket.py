"""A folder in a bucket. Each object is written atomically, and every request is retried."""

import contextlib
import io
import itertools
import re
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from finetune_api.base import BUCKET_SCHEMES, JsonObject, is_bucket_url
from finetune_api.credentials import redacted
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.base import (
    PROBE_PREFIX,
    UNFINISHED,
    FileInfo,
    Storage,
    in_removal_order,
    in_write_order,
    upload_folder,
)
from finetune_trainer.storage.manifest import MANIFEST, files_in, write_manifest
from finetune_trainer.storage.providers import Provider, provider_for
from finetune_trainer.storage.retries import NotFound, with_retries

T = TypeVar("T")
MAX_OBJECTS = 100_000
PARTIAL_PREFIX = ".download-"
_URL = re.compile(r"(\w+)://([A-Za-z0-9$][A-Za-z0-9._-]*)(?:/(.*))?", re.DOTALL)


def is_safe_path(name: str) -> bool:
    """A key can be any text, and as a local path it could lead out of its folder."""
    return "\0" not in name and not {"", ".", ".."} & set(name.replace("\\", "/").split("/"))


@dataclass(frozen=True)
class Bucket(Storage):
    """A prefix in a bucket of S3, Google Cloud Storage or Azure."""

    scheme: str
    name: str
    folder: str
    guard: Callable[[], None] = field(default=lambda: None, compare=False)
    """Runs before each try to change something, since much can happen between two tries."""
    retries: bool = field(default=True, compare=False)

    @classmethod
    def at(cls, url: str) -> Self:
        parts = _URL.fullmatch(url.rstrip("/")) if is_bucket_url(url) else None
        if not parts or (parts[3] and not is_safe_path(parts[3])):
            shown = redacted(re.sub(r"(?<=://).*@", "****@", url))
            raise InvalidInput(
                f"{shown} is not a bucket URL: {', '.join(BUCKET_SCHEMES)}, then BUCKET/PATH, "
                "with no login and no empty, . or .. part."
            )
        if parts[1] == "s3" and parts[2].endswith("--x-s3"):
            raise InvalidInput(
                f"{url} is in a directory bucket of S3 Express, which cannot list objects by the start of their "
                "names. Use a general purpose bucket."
            )
        return cls(parts[1], parts[2], parts[3] or "")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.name}/{self.folder}".rstrip("/")

    def __truediv__(self, name: str) -> Self:
        return replace(self, folder=self._key(name))

    @property
    def local_path(self) -> None:
        return None

    def contains(self, location: str) -> bool:
        return f"{location}/".startswith(f"{self}/")

    def fenced(self, guard: Callable[[], None]) -> Self:
        return replace(self, guard=guard)

    @contextlib.contextmanager
    def fetch(self, names: Iterable[str]) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="download-") as folder:
            for name in names:
                with contextlib.suppress(NotFound):
                    self.download(name, self.place(name, Path(folder)))
            yield Path(folder)

    @contextlib.contextmanager
    def commit(self, description: str, details: JsonObject) -> Iterator[Path]:
        with self.add(description) as folder:
            yield folder
            write_manifest(folder, details)

    @contextlib.contextmanager
    def add(self, description: str) -> Iterator[Path]:
        with upload_folder(description) as folder:
            yield folder
            for name in sorted(files_in(folder), key=lambda name: name == MANIFEST):
                self.upload(folder / name, name)

    def draft(self, description: str) -> contextlib.AbstractContextManager[Path]:
        return upload_folder(description)

    def publish(self, draft: Path, replaced: Collection[str]) -> None:
        """A bucket cannot rename, so each folder is marked while it changes, and its old files are deleted first."""
        markers = [f"{entry.name}/{UNFINISHED}" for entry in draft.iterdir() if entry.is_dir()]
        nested = [name for name in files_in(draft) if "/" in name]
        for marker in markers:
            self.write(marker, b"export")
        for name in in_removal_order(replaced):
            self.delete(name)
        for name in in_write_order(nested):
            self.upload(draft / name, name)
        for marker in markers:
            self.delete(marker)
        for name in (name for name in files_in(draft) if name not in nested):
            self.upload(draft / name, name)

    def remove_drafts(self) -> None:
        """Drafts are on the writer's own disk."""

    def place(self, name: str, folder: Path) -> Path:
        """Where an object belongs in a local copy of the folder."""
        if not is_safe_path(name):
            raise InvalidInput(f"{self} holds the object {name!r}, whose name is not a path within that folder.")
        return folder / name

    def list(self, prefix: str = "") -> dict[str, FileInfo]:
        """The objects at any depth whose names begin with `prefix`."""
        skipped = len(self._key(""))

        def request(provider: Provider) -> dict[str, FileInfo]:
            found = dict(itertools.islice(provider.list(self.name, self._key(prefix)), MAX_OBJECTS + 1))
            if len(found) > MAX_OBJECTS:
                raise InvalidInput(f"{self / prefix} has more than {MAX_OBJECTS:,} objects, which is the limit.")
            # Consoles show an empty folder by an object whose key ends in a slash.
            return {key[skipped:]: stored for key, stored in sorted(found.items()) if not key.endswith("/")}

        return self._request(f"list {self / prefix}", request)

    def has(self, name: str) -> bool:
        return name in self.list(name)

    def download(self, name: str, path: Path, on_bytes: Callable[[int], None] = lambda _: None) -> None:
        class CountedFile(io.BufferedWriter):
            def write(self, content: Any) -> int:
                on_bytes(written := super().write(content))
                return written

        def request(provider: Provider) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as partial:
                with CountedFile(io.FileIO(Path(partial, "file"), "w")) as file:
                    provider.download(self.name, self._key(name), file)
                Path(partial, "file").replace(path)

        self._request(f"download {self / name}", request)

    def read(self, name: str) -> bytes | None:
        def request(provider: Provider) -> bytes:
            provider.download(self.name, self._key(name), content := io.BytesIO())
            return content.getvalue()

        with contextlib.suppress(NotFound):
            return self._request(f"read {self / name}", request)
        return None

    def upload(self, path: Path, name: str) -> None:
        def request(provider: Provider) -> None:
            if next(provider.list(self.name, f"{self._key(name)}/"), None):  # no disk could hold both
                raise InvalidInput(f"{self / name} is a folder, and a file cannot take its place.")
            with path.open("rb") as file:
                provider.upload(self.name, self._key(name), file)

        self._change(f"upload {self / name}", request)

    def write(self, name: str, content: bytes) -> None:
        self._change(
            f"write {self / name}", lambda cloud: cloud.upload(self.name, self._key(name), io.BytesIO(content))
        )

    def copy(self, source: str, name: str) -> None:
        """Copies on the server."""

        def request(provider: Provider) -> None:
            provider.copy(self.name, self._key(source), self._key(name))

        def confirm(_: Provider) -> None:  # Azure may answer before it has copied
            if self.list(name)[name].size != self.list(source)[source].size:
                raise ConnectionError("the server is still copying")

        self._change(f"write {self / name}", request)
        self._request(f"write {self / name}", confirm)

    def delete(self, name: str) -> None:
        with contextlib.suppress(NotFound):
            self._change(f"delete {self / name}", lambda provider: provider.delete(self.name, self._key(name)))

    def check_writable(self, *subfolders: str) -> None:
        name = f"{PROBE_PREFIX}{uuid.uuid4().hex}"
        self.write(name, b"")
        self.delete(name)

    def _key(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name

    def _change(self, action: str, request: Callable[[Provider], None]) -> None:
        def guarded(provider: Provider) -> None:
            self.guard()
            request(provider)

        self._request(action, guarded)

    def _request(self, action: str, request: Callable[[Provider], T]) -> T:
        provider = provider_for(self.scheme)
        return with_retries(action, provider, lambda: request(provider), retries=self.retries)
