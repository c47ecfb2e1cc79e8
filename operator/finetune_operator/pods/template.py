"""Builds the pod template that all nodes of an attempt share."""

from dataclasses import dataclass

from finetune_api.base import JsonObject
from finetune_api.job import JobSpec
from finetune_api.names import TRAINER_CONTAINER
from finetune_api.pod_template import PodTemplate
from finetune_api.runtime import Launcher, RuntimeSpec
from finetune_api.status import RecordedRuntime
from finetune_operator.pods.environment import as_literal
from finetune_operator.pods.merge import merge
from finetune_operator.pods.volumes import claims_layer

_BASE: JsonObject = {
    "spec": {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [
            {
                "name": TRAINER_CONTAINER,
                "volumeMounts": [
                    {"name": "finetune-shm", "mountPath": "/dev/shm"},
                    {"name": "finetune-tmp", "mountPath": "/tmp"},
                ],
            }
        ],
        "volumes": [
            {"name": "finetune-shm", "emptyDir": {"medium": "Memory"}},
            {"name": "finetune-tmp", "emptyDir": {}},
        ],
    }
}


@dataclass(frozen=True)
class ResolvedPodSpec:
    """A job merged with its runtime: all that the pods of one attempt share."""

    runtime: RecordedRuntime
    template: JsonObject
    accelerator: str | None
    device_count: int
    processes: int
    launcher: Launcher


def runtime_template(runtime: RuntimeSpec) -> JsonObject:
    """The pod as the platform team gives it, before a job has changed anything."""
    return _restricted(_runtime_layers(runtime))


def job_template(spec: JobSpec, runtime: RuntimeSpec) -> JsonObject:
    layers = _written(spec.pod_template), _spec_layer(spec), claims_layer(spec.volumes or [])
    template = merge(_runtime_layers(runtime), *layers)
    return _restricted(merge(template, _secrets_layer(spec.secrets or [], trainer_of(template))))


def trainer_of(template: JsonObject) -> JsonObject:
    """The trainer is first in the lowest layer, and merging keeps the order."""
    trainer: JsonObject = template["spec"]["containers"][0]
    return trainer


def _runtime_layers(runtime: RuntimeSpec) -> JsonObject:
    image = {"spec": {"containers": [{"name": TRAINER_CONTAINER, "image": runtime.image}]}}
    return merge(_BASE, _written(runtime.pod_template), image)


def _written(template: PodTemplate | None) -> JsonObject:
    return template.as_written() if template else {}


def _spec_layer(spec: JobSpec) -> JsonObject:
    trainer = {
        "name": TRAINER_CONTAINER,
        "image": spec.image,
        "resources": spec.resources and spec.resources.as_written(),
        "env": [
            variable.as_written() | ({"value": as_literal(variable.value)} if variable.value else {})
            for variable in spec.env or []
        ],
    }
    return {"spec": {"serviceAccountName": spec.service_account_name, "containers": [trainer]}}


def _secrets_layer(secrets: list[str], trainer: JsonObject) -> JsonObject:
    """Adds to the sources below it, which merging would replace."""
    sources = [*trainer.get("envFrom", []), *({"secretRef": {"name": name}} for name in secrets)]
    return {"spec": {"containers": [{"name": TRAINER_CONTAINER, "envFrom": sources or None}]}}


def _restricted(template: JsonObject) -> JsonObject:
    """Adds what the `restricted` Pod Security level needs, except where that would contradict a setting."""
    pod = dict(template["spec"])
    pod["securityContext"] = {"runAsNonRoot": pod["securityContext"].get("runAsUser") != 0} | pod["securityContext"]
    if pod.get("hostNetwork"):
        pod.setdefault("dnsPolicy", "ClusterFirstWithHostNet")  # or MASTER_ADDR would not resolve
    for field in ("containers", "initContainers"):
        if field in pod:
            pod[field] = [container | {"securityContext": _container_security(container)} for container in pod[field]]
    return template | {"spec": pod}


def _container_security(container: JsonObject) -> JsonObject:
    given = container.get("securityContext", {})
    floor = {
        "allowPrivilegeEscalation": None if given.get("privileged") else False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": False if given.get("runAsUser") == 0 else None,
    }
    return merge({}, floor, given)
