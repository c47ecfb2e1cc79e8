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
from finetune_client.errors import ClientError, ClusterError, NoSuchFolder, Unusable
from finetune_client.types import Job
from finetune_operator.planning import job_template, mount_of, trainer_of

_START_SECONDS = 600
_STDOUT, _STDERR = 1, 2
# Sends each file after a line with its name and size, and then `null`. Unlike a tar archive, that cannot be cut unseen.
# It then waits for the connection to close, since a container runtime can drop what is unsent when a command ends.
_SENDER = """
import json, os, pathlib, sys
def fail(error): raise error
def line(value): sys.stdout.buffer.write(json.dumps(value).encode() + b"\\n")
if not os.path.lexists(sys.argv[1]): sys.exit("no such folder")
os.chdir(sys.argv[1])
for folder, _, names in os.walk(".", onerror=fail, followlinks=True):
    for name in (name for name in names if not name.startswith(".export-")):
        with pathlib.Path(folder, name).open("rb") as file:
            line([str(pathlib.Path(folder, name)), left := os.fstat(file.fileno()).st_size])
            while left:
                left -= sys.stdout.buffer.write(file.read(min(left, 2**20)) or sys.exit(name + " has shrunk"))
line(None)
sys.stdout.flush()
sys.stdin.read()
"""
CONTAINER = "reader"
# Ends the pod if the client is killed before it can.
_LIFETIME_SECONDS = 3 * 3600
_IDLE = f"import signal, sys, time; signal.signal(15, lambda *_: sys.exit()); time.sleep({_LIFETIME_SECONDS})"
_AMOUNTS = {"cpu": "500m", "memory": "128Mi"}


def copy_folder(api: Api, pods: str, job: Job, manifest: JsonObject, folder: str, destination: Path) -> None:
    pod = f"{pods}/{api.call('POST', pods, manifest)['metadata']['name']}"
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
    kind = NoSuchFolder if cause == "no such folder" else ClusterError
    raise kind(f"{folder} cannot be read from the volume: {cause}")


def unpack(blocks: Iterator[bytes], destination: Path) -> None:
    received = b""
    destination.mkdir()
    while True:
        while b"\n" not in received:
            received += next(blocks)
        header, _, received = received.partition(b"\n")
        if (entry := json.loads(header)) is None:
            return
        name, size = entry
        path = destination / name
        if not path.resolve().is_relative_to(destination.resolve()):
            raise ClusterError(f"The job's image sent {name}, which is outside the model's folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            while missing := size - file.tell():
                received = received or next(blocks)
                file.write(received[:missing])
                received = received[missing:]


def reader_pod(job: Job, folder: str, cpu_runtime: JsonObject | None) -> JsonObject:
    """It has the job's image and user, and the one volume read-only, but none of its variables, GPUs or privileges.

    For a job on GPUs it has the image of `cpu_runtime` and no node selector, so that it starts no GPU node.
    """
    runtime = recorded.spec if (recorded := job.stored_status.runtime) else cpu_runtime
    if runtime is None:
        raise Unusable(f"{job.name} has no runtime yet, and so no image to read its volume with. {job.message}")
    try:
        template = job_template(parse(JobSpec, job.resource["spec"]), parse(RuntimeSpec, runtime))
    except InvalidResource as error:
        raise Unusable(f"{job.name} is of a later release, so upgrade this package: {error}") from None
    pod, trainer = template["spec"], trainer_of(template)
    if runtime.get("accelerator"):
        trainer |= _only(cpu_runtime or {}, "image")
        pod["nodeSelector"] = _only(pod.get("nodeSelector", {}), "kubernetes.io/arch", "kubernetes.io/os")
    mount = mount_of(folder, trainer)
    if mount is None:
        raise Unusable(f"{folder} is on none of the volumes that {job.name} has now.")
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
