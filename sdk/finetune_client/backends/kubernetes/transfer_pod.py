"""The manifest of the pod through which the client reaches a job's volumes. It lives as long as the transfer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from finetune_api import names
from finetune_api.base import JsonObject
from finetune_api.job import JobSpec, Volume
from finetune_api.runtime import RuntimeSpec
from finetune_client.errors import Unusable
from finetune_client.transfer.agent import ALIVE_FILE
from finetune_client.types import Job
from finetune_operator.planning import claims_layer, job_template, mount_of, runtime_template, trainer_of

CONTAINER, LABEL = "files", f"{names.GROUP}/transfer"
_IDLE_SECONDS, _LIFETIME_SECONDS = 180, 24 * 3600
_IDLE = f"""import os, signal, sys, time
signal.signal(15, lambda *_: sys.exit())
open("{ALIVE_FILE}", "w").close()
while time.time() - os.path.getmtime("{ALIVE_FILE}") < {_IDLE_SECONDS}: time.sleep(5)"""
_AMOUNTS = {"cpu": "500m", "memory": "128Mi"}
_OF_GPU_NODES = re.compile("gpu|tpu|nvidia|accelerator|neuron|gaudi")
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


def needs_cpu_runtime(runtime: RuntimeSpec) -> bool:
    return bool(runtime.accelerator) or runtime.launcher == "none"


def reader_pod(job: Job, spec: JobSpec, folder: str, runtimes: Runtimes) -> JsonObject:
    """It has the one volume read-only and where the job has it, so that links lead to the same files."""
    template = job_template(spec, runtimes.own)
    if (mount := mount_of(folder, trainer_of(template))) is None:
        raise Unusable(f"{folder} is on none of the volumes that {job.name} has now.")
    volumes = [volume for volume in template["spec"]["volumes"] if volume["name"] == mount["name"]]
    pod = _pod(f"{_stem(job.name)}-download-", template, runtimes, [mount | {"readOnly": True}], volumes)
    pod["metadata"]["ownerReferences"] = [owner_reference(job.resource)]
    return pod


def writer_pod(name: str, spec: JobSpec, volumes: Sequence[Volume], runtimes: Runtimes) -> JsonObject:
    apart = [one.model_copy(update={"mount_path": writer_path(one), "read_only": None}) for one in volumes]
    layer = claims_layer(apart)
    mounts, claims = trainer_of(layer)["volumeMounts"], layer["spec"]["volumes"]
    return _pod(f"{_stem(name)}-upload-", job_template(spec, runtimes.own), runtimes, mounts, claims)


def writer_path(volume: Volume) -> str:
    """Not the job's own mountPath, where one volume can hide a folder of another."""
    return f"/volumes/{volume.name}"


def owner_reference(job: JsonObject) -> JsonObject:
    return {**_only(job, "apiVersion", "kind"), **_only(job["metadata"], "name", "uid")}


def _stem(name: str) -> str:
    return name[:40].rstrip(".-")


def _pod(
    stem: str, template: JsonObject, runtimes: Runtimes, mounts: list[JsonObject], volumes: list[JsonObject]
) -> JsonObject:
    """It has the job's user and image, but none of its variables, GPUs or privileges."""
    pod, trainer = template["spec"], trainer_of(template)
    for_cpus = runtime_template(runtimes.for_cpus) if runtimes.for_cpus else None
    if for_cpus:
        trainer |= _only(trainer_of(for_cpus), "image")
        secrets = [*pod.get("imagePullSecrets", []), *for_cpus["spec"].get("imagePullSecrets", [])]
        pod |= {"imagePullSecrets": list({secret["name"]: secret for secret in secrets}.values())}
    if runtimes.own.accelerator:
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
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": stem,
            "labels": {LABEL: "true"},
            "annotations": template["metadata"].get("annotations", {}),  # Parallelstore's driver reads them
        },
        "spec": {
            # A service account may be what the image or the volume is granted to.
            **_only(pod, "securityContext", "imagePullSecrets", "serviceAccountName", "tolerations", "nodeSelector"),
            "affinity": {"nodeAffinity": preferred},
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": _LIFETIME_SECONDS,
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": volumes,
        },
    }


def _off_gpu_nodes(pod: JsonObject, for_cpus: JsonObject) -> JsonObject:
    """So that the pod neither lands on a GPU node nor has an autoscaler start one."""
    selector = _only(pod.get("nodeSelector", {}), "kubernetes.io/arch", "kubernetes.io/os")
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
