"""The manifest of the pod through which the client reaches a job's volumes. It lives as long as the transfer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from finetune_api import FineTuneJob, names
from finetune_api.base import JsonObject
from finetune_api.job import JobSpec, Volume
from finetune_api.runtime import RuntimeSpec
from finetune_client.errors import Unusable
from finetune_client.transfer.agent import ALIVE_FILE
from finetune_client.types import Job
from finetune_operator.planning import (
    claims_layer,
    job_template,
    mount_of,
    runtime_template,
    trainer_of,
    written_by_people,
)

CONTAINER, LABEL = "files", f"{names.GROUP}/transfer"
_IDLE_SECONDS, _LIFETIME_SECONDS = 180, 24 * 3600
_IDLE = f"""import os, signal, sys, time
signal.signal(15, lambda *_: sys.exit())
open("{ALIVE_FILE}", "w").close()
while time.time() - os.path.getmtime("{ALIVE_FILE}") < {_IDLE_SECONDS}: time.sleep(5)"""
_AMOUNTS = {"cpu": "500m", "memory": "128Mi"}
_OF_GPU_NODES = re.compile("gpu|tpu|nvidia|accelerator|neuron|gaudi")
_TOPOLOGY_OR_PLATFORM = re.compile(r"topology\.|kubernetes\.io/(arch|os)$")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_GPU_LABELS = (
    "nvidia.com/gpu.present",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-count",
    "kubernetes.azure.com/accelerator",
)


@dataclass(frozen=True)
class Runtimes:
    own: RuntimeSpec
    """The job's."""
    for_cpus: RuntimeSpec | None = None
    """The default one, if the job's is for GPUs or may have no Python."""


class TransferPod(NamedTuple):
    manifest: JsonObject
    fallback_tolerations: list[JsonObject]
    """The job's tolerations that it lacks, for a cluster or a volume that has only GPU nodes."""


def needs_cpu_runtime(runtime: RuntimeSpec) -> bool:
    return bool(runtime.accelerator) or runtime.launcher == "none"


def reader_pod(job: Job, spec: JobSpec, folder: str, runtimes: Runtimes) -> TransferPod:
    """It has the one volume read-only and where the job has it, so that links lead to the same files."""
    template = job_template(spec, runtimes.own)
    if (mount := mount_of(folder, trainer_of(template))) is None:
        raise Unusable(f"{folder} is on none of the volumes that {job.name} has now.")
    volumes = [volume for volume in template["spec"]["volumes"] if volume["name"] == mount["name"]]
    pod = _pod(f"{_stem(job.name)}-download-", job.labels, template, runtimes, [mount | {"readOnly": True}], volumes)
    pod.manifest["metadata"]["ownerReferences"] = [owner_reference(job.resource)]
    return pod


def writer_pod(job: FineTuneJob, volumes: Sequence[Volume], runtimes: Runtimes) -> TransferPod:
    apart = [one.model_copy(update={"mount_path": writer_path(one), "read_only": None}) for one in volumes]
    layer = claims_layer(apart)
    mounts, claims = trainer_of(layer)["volumeMounts"], layer["spec"]["volumes"]
    return _pod(
        f"{_stem(job.metadata.name)}-upload-",
        job.metadata.labels,
        job_template(job.spec, runtimes.own),
        runtimes,
        mounts,
        claims,
    )


def writer_path(volume: Volume) -> str:
    """Not the job's own mountPath, where one volume can hide a folder of another."""
    return f"/volumes/{volume.name}"


def owner_reference(job: JsonObject) -> JsonObject:
    return {**_only(job, "apiVersion", "kind"), **_only(job["metadata"], "name", "uid")}


def _stem(name: str) -> str:
    return name[:40].rstrip(".-")


def _pod(
    stem: str,
    labels: dict[str, str],
    template: JsonObject,
    runtimes: Runtimes,
    mounts: list[JsonObject],
    volumes: list[JsonObject],
) -> TransferPod:
    """It has the job's user and image, but none of its variables, GPUs or privileges."""
    pod, trainer = template["spec"], trainer_of(template)
    for_cpus = runtime_template(runtimes.for_cpus) if runtimes.for_cpus else None
    if for_cpus:
        trainer |= _only(trainer_of(for_cpus), "image")
        secrets = [*pod.get("imagePullSecrets", []), *for_cpus["spec"].get("imagePullSecrets", [])]
        pod |= {"imagePullSecrets": list({secret["name"]: secret for secret in secrets}.values())}
    tolerations, required = pod.get("tolerations", []), pod.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED)
    if runtimes.own.accelerator:
        required = _zones_of(required or {})
        pod |= _off_gpu_nodes(pod, for_cpus["spec"] if for_cpus else {})
    container = {
        "name": CONTAINER,
        **_only(trainer, "image", "imagePullPolicy"),
        "command": ["python", "-c", _IDLE],
        "resources": {"limits": _AMOUNTS, "requests": _AMOUNTS | {"cpu": "50m"}},
        "volumeMounts": mounts,
        "securityContext": {
            **_only(trainer["securityContext"], "runAsUser", "runAsGroup", "runAsNonRoot"),
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    has_no_gpu = {"matchExpressions": [{"key": label, "operator": "DoesNotExist"} for label in _GPU_LABELS]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": has_no_gpu}]}
    # An admission policy may ask for the job's labels. Istio's sidecar would keep the pod from ending.
    labels = written_by_people(labels | template["metadata"].get("labels", {})) | {"sidecar.istio.io/inject": "false"}
    manifest = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": stem,
            "labels": labels | {LABEL: "true"},
            "annotations": template["metadata"].get("annotations", {}),  # Parallelstore's driver reads them
        },
        "spec": {
            # A service account may be what the image or the volume is granted to.
            **_only(pod, "securityContext", "imagePullSecrets", "serviceAccountName", "tolerations", "nodeSelector"),
            "affinity": {"nodeAffinity": preferred | ({_REQUIRED: required} if required else {})},
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": _LIFETIME_SECONDS,
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": volumes,
        },
    }
    return TransferPod(manifest, [one for one in tolerations if one not in pod.get("tolerations", [])])


def _zones_of(required: JsonObject) -> JsonObject | None:
    """A new volume binds where this pod runs, which must be where the job can."""
    terms = [
        [one for one in term.get("matchExpressions", []) if _TOPOLOGY_OR_PLATFORM.match(one["key"])]
        for term in required.get("nodeSelectorTerms", [])
    ]
    return {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]} if terms and all(terms) else None


def _off_gpu_nodes(pod: JsonObject, for_cpus: JsonObject) -> JsonObject:
    """So that the pod neither lands on a GPU node nor has an autoscaler start one."""
    selector = {key: value for key, value in pod.get("nodeSelector", {}).items() if _TOPOLOGY_OR_PLATFORM.match(key)}
    tolerations = [
        one
        for one in pod.get("tolerations", [])
        if one.get("key") and not _OF_GPU_NODES.search(f"{one['key']} {one.get('value')}".lower())
    ]
    return {
        "nodeSelector": for_cpus.get("nodeSelector", {}) | selector,
        "tolerations": [*tolerations, *for_cpus.get("tolerations", [])],
    }


def _only(fields: JsonObject, *wanted: str) -> JsonObject:
    return {field: fields[field] for field in wanted if field in fields}
