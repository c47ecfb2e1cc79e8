"""What each cloud's errors and quirks mean, with no server."""

import os

import pytest
from azure.core.exceptions import ClientAuthenticationError
from botocore.exceptions import ClientError

from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.storage.providers import azure, s3
from finetune_trainer.storage.retries import with_retries

NOWHERE = "http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def _made_up_accounts(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "made-up")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_URL", f"{NOWHERE}/account?sig=made-up")
    monkeypatch.setattr("time.sleep", lambda _: None)


def after(errors, provider):
    def request():
        if errors:
            raise errors.pop()
        return "done"

    return with_retries("read", provider, request)


@pytest.mark.parametrize("code", ["Throttling", "IDPCommunicationError"])
def test_a_busy_sts_is_tried_again(code):
    error = ClientError({"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": 400}}, "AssumeRole")
    assert after([error], s3.Connection()) == "done"


def test_a_first_login_to_azure_is_tried_again_and_a_lasting_failure_names_the_label():
    connection = azure.Connection()
    assert after([ClientAuthenticationError("no token")], connection) == "done"
    with pytest.raises(InvalidInput, match=r"azure\.workload\.identity/use"):
        after([ClientAuthenticationError("no token")] * 9, connection)


def test_another_store_gets_checksums_only_where_they_are_required_or_asked_for(monkeypatch):
    def checksums():
        return s3.Connection()._client.meta.config.request_checksum_calculation

    assert checksums() == "when_supported"
    monkeypatch.setenv("AWS_ENDPOINT_URL", NOWHERE)
    assert checksums() == "when_required"
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    assert checksums() == "when_supported"


def test_a_directory_bucket_is_refused_with_the_cause():
    with pytest.raises(InvalidInput, match="S3 Express"):
        Bucket.at("s3://models--usw2-az1--x-s3/runs")
