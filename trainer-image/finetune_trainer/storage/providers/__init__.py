"""One module for each cloud: its credentials, its requests, and the HTTP status behind its SDK's errors.

Each is imported only when its scheme is used, since each SDK is an optional extra.
"""

import importlib
import os
import threading
from collections.abc import Iterator
from typing import IO, Protocol

from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.base import FileInfo

# By scheme. Each is the name of a module here, and of the extra that it needs.
_EXTRAS = {"s3": "s3", "gs": "gcs", "az": "azure"}


class Provider(Protocol):
    credentials: str
    """Completes "Credentials come from ..."."""

    def list(self, bucket: str, prefix: str) -> Iterator[tuple[str, FileInfo]]: ...

    def download(self, bucket: str, key: str, file: IO[bytes]) -> None:
        """An object that is being replaced must never look deleted, since a lease is read with this."""

    def upload(self, bucket: str, key: str, file: IO[bytes]) -> None: ...

    def copy(self, bucket: str, source: str, key: str) -> None: ...

    def delete(self, bucket: str, key: str) -> None: ...

    def status_of(self, error: BaseException) -> int | None:
        """The HTTP status that the error has, or should be treated as."""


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
