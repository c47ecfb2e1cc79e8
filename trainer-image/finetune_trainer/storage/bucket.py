"""A folder in a bucket. Each object appears whole or not at all, and every request is retried."""

import contextlib
import itertools
import os
import re
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, TypeVar

from finetune_api.base import BUCKET_SCHEMES, is_bucket_url
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.runtime.redaction import redacted
from finetune_trainer.storage.providers import Provider, Stored, provider_for
from finetune_trainer.storage.retries import NotFound, patiently

T = TypeVar("T")
MAX_OBJECTS = 100_000
PARTIAL_PREFIX, PROBE_PREFIX = ".download-", ".probe-"
_URL = re.compile(r"(\w+)://([A-Za-z0-9$][A-Za-z0-9._-]*)(?:/(.*))?", re.DOTALL)


def is_plain(name: str) -> bool:
    """A key is any text, and as a path it could lead anywhere."""
    return "\0" not in name and not {"", ".", ".."} & set(name.replace("\\", "/").split("/"))


@dataclass(frozen=True)
class Bucket:
    """The methods take names within the folder."""

    scheme: str
    name: str
    folder: str
    guard: Callable[[], None] = field(default=lambda: None, compare=False)
    """Runs before each try to change something, since much can happen between two tries."""
    waits: bool = field(default=True, compare=False)

    @classmethod
    def at(cls, url: str) -> Self:
        parts = _URL.fullmatch(url.rstrip("/")) if is_bucket_url(url) else None
        if not parts or (parts[3] and not is_plain(parts[3])):
            shown = redacted(re.sub(r"(?<=://).*@", "****@", url), os.environ)
            raise InvalidInput(
                f"{shown} is not a bucket URL: {', '.join(BUCKET_SCHEMES)}, then BUCKET/PATH, "
                "with no login and no empty, . or .. part."
            )
        return cls(parts[1], parts[2], parts[3] or "")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.name}/{self.folder}".rstrip("/")

    def __truediv__(self, name: str) -> Self:
        return replace(self, folder=self._key(name))

    def split(self) -> tuple[Self, str]:
        """The folder above, and this one's name in it."""
        above, _, name = self.folder.rpartition("/")
        return replace(self, folder=above), name

    def is_within(self, other: "Bucket") -> bool:
        return f"{self}/".startswith(f"{other}/")

    def place(self, name: str, folder: Path) -> Path:
        """Where an object belongs in a local copy of the folder."""
        if not is_plain(name):
            raise InvalidInput(f"{self} holds the object {name!r}, whose name is not a path within that folder.")
        return folder / name

    def list(self, start: str = "") -> dict[str, Stored]:
        """The objects at any depth whose names begin with `start`."""
        skipped = len(self._key(""))

        def request(provider: Provider) -> dict[str, Stored]:
            found = dict(itertools.islice(provider.list(self.name, self._key(start)), MAX_OBJECTS + 1))
            if len(found) > MAX_OBJECTS:
                raise InvalidInput(f"{self / start} has more than {MAX_OBJECTS:,} objects, which is the limit.")
            # Consoles show an empty folder by an object whose key ends in a slash.
            return {key[skipped:]: stored for key, stored in sorted(found.items()) if not key.endswith("/")}

        return self._ask(f"list {self / start}", request)

    def has(self, name: str) -> bool:
        return name in self.list(name)

    def download(self, name: str, path: Path) -> None:
        def request(provider: Provider) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as partial:
                if not any(key == self._key(name) for key, _ in provider.list(self.name, self._key(name))):
                    raise NotFound(f"{self / name} does not exist.")
                file = provider.path(str(self / name)).download_to(Path(partial, "file"))
                if not file.is_file():
                    raise ConnectionError("the server lists it, but does not find it")
                file.replace(path)

        self._ask(f"download {self / name}", request)

    def read(self, name: str) -> bytes | None:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(NotFound):
            self.download(name, Path(folder, "file"))
            return Path(folder, "file").read_bytes()
        return None

    def upload(self, path: Path, name: str) -> None:
        def request(provider: Provider) -> None:
            target = provider.path(str(self / name))
            if next(provider.list(self.name, f"{self._key(name)}/"), None):  # cloudpathlib would upload into it
                raise InvalidInput(f"{target} is a folder, and a file cannot take its place.")
            target.upload_from(path, force_overwrite_to_cloud=True)

        self._change(f"upload {self / name}", request)

    def write(self, name: str, content: bytes) -> None:
        self._change(f"write {self / name}", lambda provider: provider.write(self.name, self._key(name), content))

    def copy(self, source: str, name: str) -> None:
        """Within the server."""

        def request(provider: Provider) -> None:
            provider.path(str(self / source)).copy(provider.path(str(self / name)), force_overwrite_to_cloud=True)

        def confirm(_: Provider) -> None:  # Azure may answer before it has copied
            if self.list(name)[name].size != self.list(source)[source].size:
                raise ConnectionError("the server is still copying")

        self._change(f"write {self / name}", request)
        self._ask(f"write {self / name}", confirm)

    def delete(self, name: str) -> None:
        with contextlib.suppress(NotFound):
            self._change(f"delete {self / name}", lambda provider: provider.delete(self.name, self._key(name)))

    def check_writable(self) -> None:
        name = f"{PROBE_PREFIX}{uuid.uuid4().hex}"
        self.write(name, b"")
        self.delete(name)

    def _key(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name

    def _change(self, action: str, request: Callable[[Provider], None]) -> None:
        def guarded(provider: Provider) -> None:
            self.guard()
            request(provider)

        self._ask(action, guarded)

    def _ask(self, action: str, request: Callable[[Provider], T]) -> T:
        provider = provider_for(self.scheme)
        return patiently(action, provider, lambda: request(provider), waits=self.waits)
