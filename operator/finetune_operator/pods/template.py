"""Merges the pod template that all nodes of an attempt share: the defaults, the runtime, the job and its volumes."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from finetune_api.base import JsonObject
from finetune_api.job import JobSpec, Volume
from finetune_api.names import TRAINER_CONTAINER
from finetune_api.pod_template import PodTemplate, parse_quantity
from finetune_api.runtime import Launcher, RuntimeSpec
from finetune_api.status import RecordedRuntime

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
# One volume can be mounted at several paths, and a port needs no name.
_LIST_KEYS = {"volumeMounts": "mountPath", "ports": "containerPort"}
# Merged field by field, a variable could end up with two values and a volume with two sources.
_REPLACED_WHOLE = frozenset({"env", "volumes", "volumeMounts"})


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
    layers = _with_equal_devices(_written(spec.pod_template)), _with_equal_devices(_spec_layer(spec))
    template = merge(_runtime_layers(runtime), *layers, claims_layer(spec.volumes or []))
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


def _with_equal_devices(layer: JsonObject) -> JsonObject:
    """Kubernetes wants a device's request and limit to be equal, so a layer that sets one must replace both."""
    containers = layer.get("spec", {}).get("containers", [])
    amounts = next((one.get("resources") for one in containers if one["name"] == TRAINER_CONTAINER), None) or {}
    given = amounts.get("requests", {}) | amounts.get("limits", {})
    if not (devices := {name: amount for name, amount in given.items() if "/" in name}):
        return layer
    both = {kind: devices | amounts.get(kind, {}) for kind in ("limits", "requests")}
    return merge(layer, {"spec": {"containers": [{"name": TRAINER_CONTAINER, "resources": both}]}})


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


def claims_layer(volumes: Sequence[Volume]) -> JsonObject:
    # The kubelet never starts a pod that lists one claim twice, so such mounts share a volume.
    name_by_claim: dict[str, str] = {}
    mounts = [
        {
            "name": name_by_claim.setdefault(volume.claim_name, volume.name),
            **volume.model_dump(include={"mount_path", "sub_path", "read_only"}, exclude_none=True),
        }
        for volume in volumes
    ]
    claims = [{"name": name, "persistentVolumeClaim": {"claimName": claim}} for claim, name in name_by_claim.items()]
    return {
        "metadata": {"annotations": _parallelstore_annotations(volumes)},
        "spec": {"volumes": claims, "containers": [{"name": TRAINER_CONTAINER, "volumeMounts": mounts}]},
    }


def _parallelstore_annotations(volumes: Sequence[Volume]) -> dict[str, str]:
    stores = [volume.parallelstore for volume in volumes if volume.parallelstore]
    if not stores:
        return {}
    annotations = {"gke-parallelstore/volumes": "true"}
    for resource, limits in (
        ("cpu", [store.cpu_limit for store in stores]),
        ("memory", [store.memory_limit for store in stores]),
    ):
        if given := [limit for limit in limits if limit is not None]:
            # One sidecar serves all volumes, so it gets the widest limit. 0 is the widest.
            widest = max(given, key=lambda limit: parse_quantity(limit) or float("inf"))
            annotations[f"gke-parallelstore/{resource}-limit"] = str(widest)
    return annotations


def mount_of(path: str, container: JsonObject) -> JsonObject | None:
    """The innermost of the container's mounts that the path lies under."""
    target = PurePosixPath(posixpath.normpath(path))
    mounts = [mount for mount in container["volumeMounts"] if target.is_relative_to(str(mount.get("mountPath")))]
    return max(mounts, key=lambda mount: len(str(mount.get("mountPath"))), default=None)


def outlives_pod(path: str, pod_spec: JsonObject, container: JsonObject) -> bool:
    """Tells whether what the container writes at the path is still there when the pod is gone."""
    mount = mount_of(path, container)
    return mount is not None and any(
        volume.get("name") == mount.get("name") and not {"emptyDir", "ephemeral"} & volume.keys()
        for volume in pod_spec["volumes"]
    )


def merge(base: JsonObject, *layers: JsonObject) -> JsonObject:
    """Mappings merge by key and lists by `name`. Other lists are replaced, and null changes nothing."""
    merged = dict(base)
    for layer in layers:
        for field, value in layer.items():
            if value is not None:
                merged[field] = _merge_value(field, merged.get(field), value)
    return merged


def key_of(field: str) -> str:
    """What tells the items of this list apart."""
    return _LIST_KEYS.get(field, "name")


def has_key(item: Any, key: str) -> bool:
    return isinstance(item, dict) and isinstance(item.get(key), str | int)


def _merge_value(field: str, below: Any, above: Any) -> Any:
    if isinstance(above, dict):
        return merge(below if isinstance(below, dict) else {}, above)
    key = key_of(field)
    if not (_is_keyed(below, key) and _is_keyed(above, key)):
        return above
    items = {item[key]: item for item in below}
    for item in above:
        items[item[key]] = item if field in _REPLACED_WHOLE else merge(items.get(item[key], {}), item)
    return list(items.values())


def _is_keyed(value: Any, key: str) -> bool:
    return isinstance(value, list) and all(has_key(item, key) for item in value)


def as_literal(text: str) -> str:
    """Keeps the kubelet from expanding `$(NAME)` and `$$` in a user's text."""
    return text.replace("$", "$$")
