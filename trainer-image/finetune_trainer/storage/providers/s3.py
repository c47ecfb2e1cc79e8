"""Amazon S3, and servers that speak its protocol."""

import os
from collections.abc import Iterator
from http import HTTPStatus
from io import BytesIO
from typing import IO

import boto3
from botocore import exceptions
from botocore.config import Config

from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.base import FileInfo

# Their own status, 400 or 404, does not say whether another try can help.
_STATUS_BY_CODE = {
    "RequestTimeout": HTTPStatus.REQUEST_TIMEOUT,
    "IncompleteBody": HTTPStatus.REQUEST_TIMEOUT,
    "BadDigest": HTTPStatus.REQUEST_TIMEOUT,
    "NoSuchUpload": HTTPStatus.REQUEST_TIMEOUT,
    "Throttling": HTTPStatus.TOO_MANY_REQUESTS,  # these two are from STS
    "IDPCommunicationError": HTTPStatus.SERVICE_UNAVAILABLE,
    "ExpiredToken": HTTPStatus.UNAUTHORIZED,
    "InvalidToken": HTTPStatus.UNAUTHORIZED,
}
_CHECKSUM_OPTIONS = ("request_checksum_calculation", "response_checksum_validation")


class Connection:
    credentials = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the service account's role"

    def __init__(self) -> None:
        config = Config(connect_timeout=10, read_timeout=60, retries={"mode": "standard", "total_max_attempts": 2})
        if os.environ.keys() & {"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"}:  # many other stores refuse the checksums
            unset = [name for name in _CHECKSUM_OPTIONS if f"AWS_{name.upper()}" not in os.environ]
            config = config.merge(Config(**dict.fromkeys(unset, "when_required")))
        try:
            self._client = boto3.Session().client("s3", config=config)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise InvalidInput(f"The AWS_ variables cannot be used: {error}") from None

    def list(self, bucket: str, prefix: str) -> Iterator[tuple[str, FileInfo]]:
        for page in self._client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for item in page.get("Contents", []):
                yield item["Key"], FileInfo(item["Size"], item.get("ETag", ""))

    def download(self, bucket: str, key: str, file: IO[bytes]) -> None:
        if isinstance(file, BytesIO):  # a small object, such as a lease, takes one request and no threads
            file.write(self._client.get_object(Bucket=bucket, Key=key)["Body"].read())
        else:
            self._client.download_fileobj(bucket, key, file)

    def upload(self, bucket: str, key: str, file: IO[bytes]) -> None:
        self._client.upload_fileobj(file, bucket, key)

    def copy(self, bucket: str, source: str, key: str) -> None:
        self._client.copy({"Bucket": bucket, "Key": source}, bucket, key)

    def delete(self, bucket: str, key: str) -> None:
        self._client.delete_object(Bucket=bucket, Key=key)

    def status_of(self, error: BaseException) -> int | None:
        if isinstance(error, exceptions.ClientError):
            status: int | None = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return _STATUS_BY_CODE.get(error.response.get("Error", {}).get("Code"), status)
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return HTTPStatus.UNAUTHORIZED
        return HTTPStatus.BAD_REQUEST if isinstance(error, exceptions.ParamValidationError) else None
