"""Copies a folder out of a job's volume, through a pod that lives for as long as that takes."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from finetune_api.base import JsonObject
from finetune_api.job import JobSpec
from finetune_api.runtime import RuntimeSpec
from finetune_api.validation import InvalidResource, parse
from finetune_client.backends.kubernetes.api import Api
from finetune_client.display import Display
from finetune_client.errors import ClientError, ClusterError, Unusable
from finetune_client.types import Job
from finetune_operator.planning import job_template, mount_of, trainer_of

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
CONTAINER = "reader"
# Ends the pod if the client is killed before it can.
_LIFETIME_SECONDS = 3 * 3600
_IDLE = f"import signal, sys, time; signal.signal(15, lambda *_: sys.exit()); time.sleep({_LIFETIME_SECONDS})"
_AMOUNTS = {"cpu": "500m", "memory": "128Mi"}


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
    """Always raises at its end, which a complete copy never reaches."""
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


def reader_pod(job: Job, folder: str) -> JsonObject:
    """It has the job's image and user, and the one volume read-only, but none of its variables, GPUs or privileges."""
    runtime = job.stored_status.runtime
    assert runtime, "a job that has a model has had a runtime"
    try:
        template = job_template(parse(JobSpec, job.resource["spec"]), parse(RuntimeSpec, runtime.spec))
    except InvalidResource as error:
        raise Unusable(f"{job.name} is of a later release, so upgrade this package: {error}") from None
    pod, trainer = template["spec"], trainer_of(template)
    mount = mount_of(folder, trainer)
    if mount is None:
        raise Unusable(f"The model of {job.name} is in {folder}, which is on none of its volumes.")
    container = {
        "name": CONTAINER,
        **_only(trainer, "image", "imagePullPolicy"),
        "command": ["python", "-c", _IDLE],
        "resources": {"limits": _AMOUNTS, "requests": _AMOUNTS | {"cpu": "50m"}},
        "volumeMounts": [mount | {"readOnly": True}],
        "securityContext": {
            **_only(trainer["securityContext"], "runAsUser", "runAsGroup", "runAsNonRoot"),
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    owner = {**_only(job.resource, "apiVersion", "kind"), "name": job.name, "uid": job.uid}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": f"{job.name[:40].rstrip('.-')}-download-",
            "annotations": template["metadata"].get("annotations", {}),  # Parallelstore's driver reads them
            "ownerReferences": [owner],
        },
        "spec": {
            # A service account may be what the image or the volume is granted to.
            **_only(pod, "securityContext", "imagePullSecrets", "serviceAccountName", "tolerations", "nodeSelector"),
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": _LIFETIME_SECONDS,
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": [volume for volume in pod["volumes"] if volume["name"] == mount["name"]],
        },
    }


def _only(fields: JsonObject, *wanted: str) -> JsonObject:
    return {field: fields[field] for field in wanted if field in fields}
