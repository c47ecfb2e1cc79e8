"""Copies a folder out of a job's volume, through a pod that lives for as long as that takes."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from finetune_api.base import JsonObject
from finetune_client.backends.kubernetes.api import Api
from finetune_client.backends.kubernetes.reader_pod import CONTAINER, reader_pod
from finetune_client.display import Display
from finetune_client.errors import ClientError, ClusterError
from finetune_client.types import Job

_START_SECONDS = 600
_STDOUT, _STDERR = 1, 2
# Sends a line with the names and sizes, and then the contents. Unlike a tar archive, that cannot be cut short unseen.
# It then waits for the connection to close, since a container runtime can drop what is unsent when a command ends.
_SENDER = """
import json, os, pathlib, shutil, sys
def fail(error): raise error
os.chdir(sys.argv[1])
walk = os.walk(".", onerror=fail, followlinks=True)
files = [pathlib.Path(folder, name) for folder, _, names in walk for name in names]
print(json.dumps([[str(file), file.stat().st_size] for file in files]), flush=True)
for file in files:
    with file.open("rb") as content:
        shutil.copyfileobj(content, sys.stdout.buffer)
sys.stdout.flush()
sys.stdin.read()
"""


def copy_folder(api: Api, pods: str, job: Job, folder: str, destination: Path) -> None:
    pod = f"{pods}/{api.call('POST', pods, reader_pod(job, folder))['metadata']['name']}"
    try:
        _await_start(api, pod, job)
        query = [("container", CONTAINER), *((stream, "true") for stream in ("stdin", "stdout", "stderr"))]
        query += [("command", word) for word in ("python", "-c", _SENDER, folder)]
        with contextlib.closing(api.frames(f"{pod}/exec", query)) as frames:
            unpack(_output(frames, folder), destination)
    finally:
        with contextlib.suppress(ClientError):  # it also ends by itself, and goes with the job
            api.call("DELETE", pod)


def _await_start(api: Api, pod: str, job: Job) -> None:
    deadline, display = time.monotonic() + _START_SECONDS, Display()
    while (status := api.call("GET", pod)["status"])["phase"] != "Running":
        cause = _hindrance(status)
        if status["phase"] != "Pending" or time.monotonic() > deadline:
            advice = f"See `kubectl events --for pod/{pod.rpartition('/')[2]}`."
            raise ClusterError(f"The pod that reads the volume of {job.name} did not start. {cause or advice}")
        if cause:
            display.say_once(f"Waiting for a pod that reads the volume of {job.name}. {cause}")
        time.sleep(0.5)


def _hindrance(status: JsonObject) -> str | None:
    states = [state for container in status.get("containerStatuses", []) for state in container["state"].values()]
    scheduling = [condition for condition in status.get("conditions", []) if condition["type"] == "PodScheduled"]
    return next((part["message"] for part in (status, *states, *scheduling) if part.get("message")), None)


def _output(frames: Iterable[tuple[int, bytes]], folder: str) -> Iterator[bytes]:
    """Always raises at its end, which a whole copy never reaches."""
    complaint = b""
    for channel, content in frames:
        if channel == _STDOUT:
            yield content
        elif channel == _STDERR or not complaint:
            complaint += content
    cause = complaint.decode(errors="replace").strip().rpartition("\n")[2] or "the connection ended"
    raise ClusterError(f"{folder} cannot be read from the volume: {cause}")


def unpack(blocks: Iterator[bytes], destination: Path) -> None:
    received = b""
    while b"\n" not in received:
        received += next(blocks)
    listing, _, received = received.partition(b"\n")
    destination.mkdir()
    for name, size in json.loads(listing):
        path = destination / name
        if not path.resolve().is_relative_to(destination.resolve()):
            raise ClusterError(f"The job's image sent {name}, which is outside the model's folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            while missing := size - file.tell():
                received = received or next(blocks)
                file.write(received[:missing])
                received = received[missing:]
