"""Azure Blob Storage. A URL names the container, and the variables name the account."""

import os
from collections.abc import Iterator
from http import HTTPStatus
from typing import IO

from azure.core.exceptions import (
    ClientAuthenticationError,
    HttpResponseError,
    ServiceRequestError,
    ServiceResponseError,
)
from azure.identity import DefaultAzureCredential
from azure.storage.blob import BlobServiceClient, LinearRetry

from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.base import FileInfo

_CONNECTION_STRING, _ACCOUNT_URL = "AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT_URL"
_SOURCES = f"{_CONNECTION_STRING}, or {_ACCOUNT_URL} with workload identity or a service principal"
_RETRIED_LOGINS = 4


class Connection:
    credentials = f'{_SOURCES}. On AKS, the job needs the label azure.workload.identity/use: "true"'

    def __init__(self) -> None:
        self._service = _service()
        self._failed_logins = 0

    def list(self, bucket: str, prefix: str) -> Iterator[tuple[str, FileInfo]]:
        for blob in self._service.get_container_client(bucket).list_blobs(prefix or None, include=["metadata"]):
            if not (blob.metadata or {}).get("hdi_isfolder"):
                yield blob.name, FileInfo(blob.size, blob.etag)

    def download(self, bucket: str, key: str, file: IO[bytes]) -> None:
        self._service.get_blob_client(bucket, key).download_blob().readinto(file)

    def upload(self, bucket: str, key: str, file: IO[bytes]) -> None:
        self._service.get_blob_client(bucket, key).upload_blob(file, overwrite=True)

    def copy(self, bucket: str, source: str, key: str) -> None:
        url = self._service.get_blob_client(bucket, source).url
        self._service.get_blob_client(bucket, key).start_copy_from_url(url)

    def delete(self, bucket: str, key: str) -> None:
        self._service.get_blob_client(bucket, key).delete_blob()

    def status_of(self, error: BaseException) -> int | None:
        if isinstance(error, ClientAuthenticationError):
            is_transient = isinstance(error.__cause__, ServiceRequestError | ServiceResponseError)
            if error.status_code is None:  # no token was had, and a new pod's identity may not be ready yet
                self._failed_logins += 1
                is_transient |= self._failed_logins <= _RETRIED_LOGINS
            return HTTPStatus.SERVICE_UNAVAILABLE if is_transient else HTTPStatus.UNAUTHORIZED
        return error.status_code if isinstance(error, HttpResponseError) else None


def _service() -> BlobServiceClient:
    briefly = LinearRetry(backoff=1, retry_total=1, random_jitter_range=0)
    text, url = (os.environ.get(name, "").strip() for name in (_CONNECTION_STRING, _ACCOUNT_URL))
    try:
        if text:
            return BlobServiceClient.from_connection_string(text, retry_policy=briefly)
        if url:
            return BlobServiceClient(url, None if "sig=" in url else DefaultAzureCredential(), retry_policy=briefly)
    except ValueError as error:
        raise InvalidInput(f"{_CONNECTION_STRING if text else _ACCOUNT_URL} cannot be used: {error}") from None
    raise InvalidInput(f"az:// has no account. It comes from {_SOURCES}.")
