from uuid import uuid4

import pytest

from bucket_servers import azure_server, gcs_server, s3_server
from finetune_trainer.storage.bucket import Bucket


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    with gcs_server(tmp_path_factory.mktemp("gcs")) as server:
        yield server


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    with azure_server(tmp_path_factory.mktemp("azure")) as server:
        yield server


@pytest.fixture
def server(request, monkeypatch):
    """S3, unless the test has other kinds as this fixture's parameters."""
    running = request.getfixturevalue(getattr(request, "param", "s3"))
    for name, value in running.environment.items():
        monkeypatch.setenv(name, value)
    return running


@pytest.fixture
def bucket(server):
    """An empty folder."""
    return Bucket.at(f"{server.url}/{uuid4().hex}")
