"""Builds the pod through which a folder on a job's volume is read."""

from finetune_api.base import JsonObject
from finetune_api.job import JobSpec
from finetune_api.runtime import RuntimeSpec
from finetune_api.validation import InvalidResource, parse
from finetune_client.errors import Unusable
from finetune_client.types import Job
from finetune_operator.planning import job_template, mount_of, trainer_of

CONTAINER = "reader"
# Ends the pod if the client is killed before it can.
_LIFETIME_SECONDS = 3 * 3600
_IDLE = f"import signal, sys, time; signal.signal(15, lambda *_: sys.exit()); time.sleep({_LIFETIME_SECONDS})"
_AMOUNTS = {"cpu": "500m", "memory": "128Mi"}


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
