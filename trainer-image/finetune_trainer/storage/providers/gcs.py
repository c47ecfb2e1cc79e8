"""Google Cloud Storage."""

import json
import os
from collections.abc import Iterator
from http import HTTPStatus
from typing import IO

import google.auth
from google.api_core.exceptions import GoogleAPICallError
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError
from google.cloud.storage import Client
from google.cloud.storage.retry import DEFAULT_RETRY
from google.oauth2 import service_account

from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.base import FileInfo

_KEY_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS_JSON"
_SOURCES = f"{_KEY_VARIABLE}, the file in GOOGLE_APPLICATION_CREDENTIALS, or workload identity"
_BRIEFLY = DEFAULT_RETRY.with_timeout(2)


class Connection:
    credentials = _SOURCES

    def __init__(self) -> None:
        self._storage = Client(project=None, credentials=find_credentials())

    def list(self, bucket: str, prefix: str) -> Iterator[tuple[str, FileInfo]]:
        for blob in self._storage.list_blobs(bucket, prefix=prefix, retry=_BRIEFLY):
            yield blob.name, FileInfo(blob.size, str(blob.generation))

    def download(self, bucket: str, key: str, file: IO[bytes]) -> None:
        self._storage.bucket(bucket).blob(key).download_to_file(file, retry=_BRIEFLY)

    def upload(self, bucket: str, key: str, file: IO[bytes]) -> None:
        size = file.seek(0, os.SEEK_END)  # without it, even a small file takes a resumable upload
        self._storage.bucket(bucket).blob(key).upload_from_file(file, rewind=True, size=size, retry=_BRIEFLY)

    def copy(self, bucket: str, source: str, key: str) -> None:
        handle = self._storage.bucket(bucket)
        handle.copy_blob(handle.blob(source), handle, key, retry=_BRIEFLY)

    def delete(self, bucket: str, key: str) -> None:
        self._storage.bucket(bucket).delete_blob(key, retry=_BRIEFLY)

    def status_of(self, error: BaseException) -> int | None:
        if isinstance(error, RefreshError):
            is_transient = error.retryable or isinstance(error.__cause__, TransportError)
            return HTTPStatus.SERVICE_UNAVAILABLE if is_transient else HTTPStatus.UNAUTHORIZED
        return error.code if isinstance(error, GoogleAPICallError) else None


def find_credentials() -> Credentials:
    found: Credentials
    if key := os.environ.get(_KEY_VARIABLE):
        try:
            found = service_account.Credentials.from_service_account_info(json.loads(key))
        except (ValueError, AttributeError, TypeError):  # whose text may quote the key
            raise InvalidInput(f"{_KEY_VARIABLE} does not hold the JSON of a service account's key.") from None
    elif os.environ.get("STORAGE_EMULATOR_HOST"):
        found = AnonymousCredentials()
    else:
        try:
            found, _ = google.auth.default()
        except DefaultCredentialsError as error:
            cause = str(error.args[0]).partition(". ")[0].rstrip(".")
            raise InvalidInput(f"gs:// has no credentials: {cause}. They come from {_SOURCES}.") from None
    return found
