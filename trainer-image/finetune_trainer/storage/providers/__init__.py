"""One file for each kind of bucket: its credentials, and the few requests that cloudpathlib does not make for us.

cloudpathlib moves the files. Its listing has no sizes, and its `exists` and `unlink` take some failed requests
for a missing object, which will not do where a checkpoint or a claim depends on the answer.
"""

import importlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from finetune_trainer.runtime.errors import InvalidInput

if TYPE_CHECKING:
    from cloudpathlib import CloudPath

# By scheme. Each is the name of a module here, and of the extra that it needs.
_EXTRAS = {"s3": "s3", "gs": "gcs", "az": "azure"}


@dataclass(frozen=True)
class Stored:
    size: int
    version: str


class Provider(Protocol):
    credentials: str
    """Completes "Credentials come from ..."."""

    def path(self, url: str) -> "CloudPath": ...

    def list(self, bucket: str, prefix: str) -> Iterator[tuple[str, Stored]]: ...

    def write(self, bucket: str, key: str, content: bytes) -> None: ...

    def delete(self, bucket: str, key: str) -> None: ...

    def status_of(self, error: BaseException) -> int | None:
        """The HTTP status that the error has, or is as good as."""


_lock = threading.Lock()
_connected: dict[tuple[str, frozenset[tuple[str, str]]], Provider] = {}


def provider_for(scheme: str) -> Provider:
    """A client is slow to make and may fetch a token, so it is kept for as long as its variables stay the same."""
    settings = frozenset(
        item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "STORAGE_", "AZURE_"))
    )
    with _lock:
        if (scheme, settings) not in _connected:
            _connected[scheme, settings] = _connect(scheme)
        return _connected[scheme, settings]


def _connect(scheme: str) -> Provider:
    extra = _EXTRAS[scheme]
    try:
        module = importlib.import_module(f"{__name__}.{extra}")
    except ImportError as error:
        raise InvalidInput(
            f"{scheme}:// needs the extra [{extra}] of finetune-operator, which is not installed ({error})."
        ) from None
    provider: Provider = module.Connection()
    return provider
