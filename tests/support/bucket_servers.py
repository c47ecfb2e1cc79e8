"""Real bucket servers, each with one empty bucket, and with endpoints and credentials that keep clients at home."""

import base64
import contextlib
import json
import random
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from waiting import eventually

BUCKET = "bucket"
_WORK = Path(__file__).parents[2] / ".work"
_LOOPBACK = "127.0.0.1"
_WEED_PARTS = ("s3", "master", "volume", "filer")


class Server:
    """`stop` kills it, and `start` brings it back."""

    def __init__(self, folder, scheme, command, environment, make_bucket):
        folder.mkdir(parents=True, exist_ok=True)
        self.url, self.environment = f"{scheme}://{BUCKET}", environment
        self._folder, self._command, self._make_bucket = folder, list(map(str, command)), make_bucket
        self._process = None

    def start(self):
        with (self._folder / "server.log").open("a") as log:
            self._process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)
        eventually(self._is_ready, 180)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "server.log").read_text()[-3000:]
        with contextlib.suppress(Exception):
            self._make_bucket()
            return True
        return False


@contextlib.contextmanager
def _running(server, litter=()):
    try:
        server.start()
        yield server
    finally:
        server.stop()
        for path in litter:
            path.unlink(missing_ok=True)


def free_ports(count):
    """Below those that the kernel hands out, or a client could take one while the server is stopped."""
    ports = []
    for port in random.SystemRandom().sample(range(20_000, 29_000), 200):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((_LOOPBACK, port))
            ports.append(port)
        if len(ports) == count:
            break
    return ports


def _program(name):
    found = shutil.which(name, path=f"{_WORK}/tools/bin:{_WORK}/azurite/node_modules/.bin")
    assert found, f"{name} is missing. `make test-integration` installs it."
    return found


def s3_server(folder, host=_LOOPBACK):
    """SeaweedFS. Only its S3 ports listen on `host`."""
    import boto3
    from botocore.config import Config

    key, secret = "test-access-key", "test-secret-0123456789"
    parts = [f"-{part}.port{kind}" for part in _WEED_PARTS for kind in ("", ".grpc")]
    ports = dict(zip(parts, free_ports(len(parts)), strict=True))
    endpoint = f"http://{host}:{ports['-s3.port']}"
    identity = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [_program("weed"), "-logtostderr", "server", "-dir=.", f"-ip={_LOOPBACK}", f"-ip.bind={_LOOPBACK}"]
    command += ["-s3", "-s3.config=s3.json", f"-s3.ip.bind={host}", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.peers=none", "-master.volumeSizeLimitMB=1000", "-volume.max=100", "-volume.minFreeSpace=0"]
    command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
    command += [f"{flag}={port}" for flag, port in ports.items()]
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    config = Config(retries={"total_max_attempts": 1}, proxies={})
    client = boto3.Session(key, secret, region_name="us-east-1").client("s3", endpoint_url=endpoint, config=config)

    def make_bucket():
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket=BUCKET)
        client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
        client.delete_object(Bucket=BUCKET, Key="ready")

    sockets = [Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'-{part}.port.grpc']}.sock") for part in _WEED_PARTS]
    return _running(Server(folder, "s3", command, environment, make_bucket), sockets)


def gcs_server(folder):
    """gcp-storage-emulator, which checks no credentials. It comes back empty, since on disk it is slow."""
    (port,) = free_ports(1)
    endpoint = f"http://{_LOOPBACK}:{port}"
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--quiet"]
    command += ["--host", _LOOPBACK, "--port", port, "--default-bucket", BUCKET]

    def find_bucket():
        urllib.request.urlopen(f"{endpoint}/storage/v1/b/{BUCKET}").close()

    return _running(Server(folder, "gs", command, {"STORAGE_EMULATOR_HOST": endpoint}, find_bucket))


def azure_server(folder):
    """Azurite, with an account of our own in place of its well-known one."""
    from azure.storage.blob import ContainerClient

    (port,) = free_ports(1)
    key = base64.b64encode(b"test-secret-0123456789").decode()
    connection = f"AccountName=tests;AccountKey={key};BlobEndpoint=http://{_LOOPBACK}:{port}/tests"
    command = ["env", f"AZURITE_ACCOUNTS=tests:{key}", _program("node"), _program("azurite-blob"), "--disableTelemetry"]
    command += ["--silent", "--skipApiVersionCheck", "--location", folder, "--blobHost", _LOOPBACK, "--blobPort", port]
    container = ContainerClient.from_connection_string(connection, BUCKET, retry_total=0)

    def make_bucket():
        if not container.exists():
            container.create_container()
        # Azurite saves every five seconds. Killed before that, it would come back without the container.
        assert f'"name":"{BUCKET}"' in (folder / "__azurite_db_blob__.json").read_text()

    return _running(Server(folder, "az", command, {"AZURE_STORAGE_CONNECTION_STRING": connection}, make_bucket))
