"""Files and models, to and from real servers."""

import base64
import itertools
import json
import os
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from bucket_files import Killed, dying_after, files_in, fill, on, on_every_kind, put, upload_file
from finetune_trainer.runtime.errors import InvalidInput, StorageFailed
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.storage import retries
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.storage.model_download import download_model
from finetune_trainer.storage.providers.gcs import find_credentials
from finetune_trainer.storage.sync import BucketSync
from waiting import eventually

pytestmark = pytest.mark.integration

CONFIG = {"config.json": b'{"model_type": "bert"}'}
WRONG = "wrong-secret-0123456789"


@on_every_kind
def test_a_file_arrives_unchanged(bucket, tmp_path):
    odd = "ä +$(HOME)" + "#?%20" * (bucket.scheme != "gs")  # the emulator does not quote those in its links
    content, url = os.urandom(9 * 2**20), f"{bucket}/{odd}.jsonl.gz"  # S3 takes it in parts
    upload_file(fill(tmp_path, {"a.gz": content}) / "a.gz", url)
    bucket.download(f"{odd}.jsonl.gz", tmp_path / "new/b")
    assert files_in(tmp_path / "new") == {"b": content}
    with pytest.raises(InvalidInput, match="is a folder"):
        upload_file(tmp_path / "a.gz", str(bucket))


@on_every_kind
def test_a_missing_bucket_or_object_is_named(server, bucket, tmp_path):
    with pytest.raises(InvalidInput, match=f"{server.url}-typo.* does not exist"):
        download_model(f"{server.url}-typo/model", tmp_path / "model")
    with pytest.raises(InvalidInput, match=f"{bucket}/a, as the bucket or the object does not exist"):
        bucket.download("a", tmp_path / "a")
    with pytest.raises(InvalidInput, match=f"There is no model at {bucket}"):
        download_model(str(bucket), tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("server", "variable", "value", "message"),
    [
        ("s3", "AWS_SECRET_ACCESS_KEY", WRONG, "Not allowed to .*SignatureDoesNotMatch.*AWS_ACCESS_KEY_ID"),
        ("s3", "AWS_ACCESS_KEY_ID", WRONG, "Not allowed to .*InvalidAccessKeyId"),
        ("s3", "AWS_SECRET_ACCESS_KEY", "", "missing: AWS_SECRET_ACCESS_KEY"),
        ("s3", "AWS_ENDPOINT_URL", "no scheme", "Invalid endpoint"),
        ("gcs", "GOOGLE_APPLICATION_CREDENTIALS_JSON", f'{{"private_key": "{WRONG}', "does not hold the JSON"),
        ("azure", "AZURE_STORAGE_CONNECTION_STRING", "{};AccountKey=" + base64.b64encode(b"x").decode(), "Not allowed"),
        ("azure", "AZURE_STORAGE_CONNECTION_STRING", WRONG, "AZURE_STORAGE_CONNECTION_STRING cannot be used"),
        ("azure", "AZURE_STORAGE_CONNECTION_STRING", "", "has no account.*AZURE_STORAGE_ACCOUNT_URL"),
    ],
    indirect=["server"],
)
def test_wrong_credentials_fail_at_once_and_are_not_shown(
    bucket, tmp_path, monkeypatch, caplog, variable, value, message
):
    monkeypatch.setenv(variable, value.replace("{}", os.environ.get(variable, "")))
    with pytest.raises(InvalidInput, match=message) as raised:
        upload_file(fill(tmp_path, {"a": b""}) / "a", f"{bucket}/a")
    assert "Trying" not in caplog.text
    assert "secret-0123456789" not in caplog.text + "".join(traceback.format_exception(raised.value))


def test_a_google_key_is_read_from_its_variable(monkeypatch):
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    key = {"client_email": "job@example.com", "private_key": pem.decode(), "token_uri": "http://127.0.0.1/unused"}
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS_JSON", json.dumps(key))
    assert find_credentials().service_account_email == "job@example.com"


def test_a_missing_extra_is_named_and_torch_is_not_needed():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['google', 'torch', 'pyarrow']))\n"
        "from finetune_trainer.storage import model_download, sync\n"
        "model_download.download_model('gs://bucket/model', None)"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "InvalidInput: gs:// needs the extra [gcs] of finetune-operator" in run.stderr


@pytest.mark.parametrize("url", ["s3://", "s3:///a", "gs://b/a/../c", "az://b//c", f"s3://me:{WRONG}/x@b/c", "/a"])
def test_a_url_that_names_no_place_is_refused(url):
    with pytest.raises(InvalidInput, match="is not a bucket URL") as raised:
        Bucket.at(url)
    assert WRONG not in str(raised.value)


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "/escaped", "..\\escaped"])
def test_a_key_cannot_lead_out_of_the_destination(tmp_path, name):
    with pytest.raises(InvalidInput, match="not a path within that folder"):
        Bucket.at("s3://bucket").place(name, tmp_path)


@on("azure")
def test_a_folder_with_such_a_key_is_not_downloaded(bucket, tmp_path):
    url = put(bucket, {"weights.pt": b"1", f"{tmp_path}/escaped": b"2"})
    for fetch in (lambda: download_model(url, tmp_path / "a"), BucketSync(url, tmp_path / "b").restore):
        with pytest.raises(InvalidInput, match="escaped', whose name is not a path within that folder"):
            fetch()
    assert files_in(tmp_path) == {}


@on("gcs")
@pytest.mark.parametrize("files", [CONFIG | {"model.safetensors": b"1", "sub/a.json": b"2"}, {"model.keras": b"1"}])
def test_a_model_that_was_uploaded_by_hand_is_downloaded(bucket, tmp_path, files):
    download_model(put(bucket, files) + "/", tmp_path)
    assert files_in(tmp_path) == files
    with pytest.raises(InvalidInput, match="is not empty"):
        download_model(str(bucket), tmp_path)
    assert files_in(tmp_path) == files


@on("gcs")
@pytest.mark.parametrize(
    ("files", "message"),
    [
        (CONFIG | {"vocab.txt": b""}, "is incomplete: it has no weights"),
        ({"finetune.json": b'{"files": ["model.safetensors"]}'}, "is incomplete: model.safetensors is missing"),
        ({"model.safetensors.index.json": b'{"weight_map": {"w": "2.safetensors"}}'}, "2.safetensors is missing"),
        ({"model/finetune.json": b"{}"}, "Did you mean gs://.*/model"),
    ],
)
def test_a_model_that_lacks_something_is_refused(bucket, tmp_path, files, message):
    with pytest.raises(InvalidInput, match=message):
        download_model(put(bucket, files), tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


@on("gcs")
def test_an_export_that_is_interrupted_anywhere_never_looks_complete(bucket, tmp_path):
    def model(version):
        files = {"config.json": version, "model.safetensors": version, version.decode(): version}
        return files | {"finetune.json": json.dumps({"files": [*files, "finetune.json"]}).encode()}

    old, new = model(b"old"), model(b"new")
    draft = fill(fill(tmp_path / "draft/model", new).parent, {"history.jsonl": b"new"})
    seen = []
    for count in itertools.count():
        output, copy = bucket / str(count), tmp_path / str(count)
        put(output / "model", old)
        output.write("history.jsonl", b"old")
        try:
            output.fenced(dying_after(count)).publish(draft, output.list())
            break
        except Killed:
            pass
        left = {name: output.read(f"model/{name}") for name in (output / "model").list() if name != ".unfinished"}
        assert left.items() <= old.items() or left.items() <= new.items()
        assert "config.json" not in left or "model.safetensors" in left
        assert output.read("history.jsonl") in (None, left.get("config.json"))
        try:
            download_model(f"{output}/model", copy)
            seen.append(files_in(copy))
        except InvalidInput as error:
            seen.append(str(error).partition("is incomplete: ")[2])
    assert [state for state, _ in itertools.groupby(seen)] == [
        old,
        "its upload is in progress, or was interrupted.",
        new,
    ]


@pytest.mark.parametrize("server", ["gcs", "azure"], indirect=True)
def test_a_transfer_outlasts_an_outage(server, bucket, tmp_path, caplog):
    """test_jobs.py has S3's."""
    server.stop()
    beaten_at = heartbeat._last_beat
    with ThreadPoolExecutor() as pool:
        try:
            upload = pool.submit(upload_file, fill(tmp_path, {"a": b"1"}) / "a", f"{bucket}/a")
            eventually(lambda: "Trying for" in caplog.text)
        finally:
            server.start()
        upload.result()
    assert bucket.read("a") == b"1"
    assert heartbeat._last_beat == beaten_at, "a tracker's thread must not hide that the rank hangs"


@on("gcs")
def test_waiting_is_no_stall_and_has_an_end(server, bucket, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0.001)
    beaten_at = heartbeat._last_beat
    server.stop()
    try:
        with pytest.raises(StorageFailed, match=rf"could not list {bucket} in \d+ s of trying: .*refused"):
            bucket.list()
    finally:
        server.start()
    assert heartbeat._last_beat > beaten_at
