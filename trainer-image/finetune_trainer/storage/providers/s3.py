"""Amazon S3, and servers that speak its protocol."""

from collections.abc import Iterator
from http import HTTPStatus

import botocore.session
from botocore import exceptions
from botocore.config import Config
from cloudpathlib import CloudPath, S3Client

from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.providers import Stored

# Their own status, 400 or 404, does not say whether another try can help.
_STATUS_BY_CODE = {
    "RequestTimeout": HTTPStatus.REQUEST_TIMEOUT,
    "IncompleteBody": HTTPStatus.REQUEST_TIMEOUT,
    "BadDigest": HTTPStatus.REQUEST_TIMEOUT,
    "NoSuchUpload": HTTPStatus.REQUEST_TIMEOUT,
    "ExpiredToken": HTTPStatus.UNAUTHORIZED,
    "InvalidToken": HTTPStatus.UNAUTHORIZED,
}


class Connection:
    credentials = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the service account's role"

    def __init__(self) -> None:
        session = botocore.session.get_session()
        retries = {"mode": "standard", "total_max_attempts": 2}
        session.set_default_client_config(Config(connect_timeout=10, read_timeout=60, retries=retries))
        try:
            # A guessed type would mark a .gz file as compressed for transport, and readers would unpack it.
            self._client = S3Client(botocore_session=session, content_type_method=None)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise InvalidInput(f"The AWS_ variables cannot be used: {error}") from None

    def path(self, url: str) -> CloudPath:
        path: CloudPath = self._client.CloudPath(url)
        return path

    def list(self, bucket: str, prefix: str) -> Iterator[tuple[str, Stored]]:
        for page in self._client.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for item in page.get("Contents", []):
                yield item["Key"], Stored(item["Size"], item.get("ETag", ""))

    def write(self, bucket: str, key: str, content: bytes) -> None:
        self._client.client.put_object(Bucket=bucket, Key=key, Body=content)

    def delete(self, bucket: str, key: str) -> None:
        self._client.client.delete_object(Bucket=bucket, Key=key)

    def status_of(self, error: BaseException) -> int | None:
        if isinstance(error, exceptions.ClientError):
            status: int | None = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return _STATUS_BY_CODE.get(error.response.get("Error", {}).get("Code"), status)
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return HTTPStatus.UNAUTHORIZED
        return HTTPStatus.BAD_REQUEST if isinstance(error, exceptions.ParamValidationError) else None
