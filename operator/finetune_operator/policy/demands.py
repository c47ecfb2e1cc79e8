"""Finds the things in a pod that need a permission.

Below a container's own fields nothing has checked the types yet, so any value can be anything. A wrong type
may pass here, because the API server refuses that pod.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from finetune_api.base import JsonObject

Permission = Literal["hostPaths", "hostNamespaces", "privileges", "root", "capabilities", "serviceAccounts"]

APPARMOR_ANNOTATION = "container.apparmor.security.beta.kubernetes.io/"
# Both sets name what is known to be safe, so that what a later Kubernetes adds needs a permission.
_HARMLESS_VOLUME_FIELDS = frozenset(
    {"name", "configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "image"}
    | {"persistentVolumeClaim", "projected", "secret"}
)
_HARMLESS_SECURITY_FIELDS = frozenset(
    {"fsGroup", "fsGroupChangePolicy", "readOnlyRootFilesystem", "runAsGroup", "seLinuxChangePolicy"}
    | {"supplementalGroups", "supplementalGroupsPolicy"}
)
_UNPRIVILEGED: dict[str, list[Any]] = {
    "privileged": [False],
    "allowPrivilegeEscalation": [False],
    "procMount": ["Default"],
    "seccompProfile": [{"type": "RuntimeDefault"}],
    "appArmorProfile": [{"type": "RuntimeDefault"}],
    "seLinuxOptions": [{}],
    "sysctls": [[]],
    "windowsOptions": [{}, {"hostProcess": False}],
}
_ACTIONS = ("livenessProbe", "readinessProbe", "startupProbe", "lifecycle.postStart", "lifecycle.preStop")
_VARIABLE = re.compile(r"\$\(([^$()]+)\)")


@dataclass(frozen=True)
class Demand:
    """A runtime grants a demand only by making an equal one."""

    permission: Permission
    what: str
    container: str | None = None
    name: str | None = None
    """What the permission's list must hold, where it is a list."""
    detail: str = ""
    """Whatever else decides how far the demand reaches."""
    confines: bool = False
    """It names a security profile on the node, which in a runtime is there to restrict."""
    is_forfeited: bool = False
    """The runtime grants it to a sidecar on which the job has gained influence."""

    def __str__(self) -> str:
        place = f" in the container {self.container}" if self.container else ""
        return f"{self.what}{place} (allow.{self.permission})"


def demands_of(template: JsonObject) -> Iterator[Demand]:
    pod = template["spec"]
    for namespace in ("hostNetwork", "hostPID", "hostIPC"):
        if pod.get(namespace):
            yield Demand("hostNamespaces", namespace)
    if (account := pod.get("serviceAccountName", "default")) != "default":
        yield Demand("serviceAccounts", f"the service account {account}", name=account)
    if (priority := pod.get("priorityClassName", "")).startswith("system-"):
        yield Demand("privileges", f"the priority class {priority}")
    for key, profile in (value_at(template, "metadata.annotations") or {}).items():
        if key.startswith(APPARMOR_ANNOTATION) and profile != "runtime/default":
            what, confines = f"the annotation {key}: {profile}", profile.startswith("localhost/")
            yield Demand("privileges", what, key.removeprefix(APPARMOR_ANNOTATION), confines=confines)
    host_volumes = []
    for volume in pod["volumes"]:
        for source in sorted(volume.keys() - _HARMLESS_VOLUME_FIELDS):
            host_volumes.append(volume.get("name"))
            yield Demand("hostPaths", f"the {source} volume {volume.get('name')}", detail=_spelled(volume[source]))
    yield from security_demands(pod["securityContext"], None)
    for container in containers_of(template):
        yield from security_demands(container["securityContext"], container["name"])
        yield from _capability_demands(container)
        yield from _network_demands(container)
        yield from _mount_demands(container, host_volumes)


def security_demands(context: JsonObject, container: str | None) -> Iterator[Demand]:
    for field, value in context.items():
        what = f"securityContext.{field}: {_spelled(value)}"
        if field in _UNPRIVILEGED:
            if value not in _UNPRIVILEGED[field]:
                yield Demand("privileges", what, container, confines=value_at(value, "type") == "Localhost")
        elif field in ("runAsUser", "runAsNonRoot"):
            if value == 0:  # which False is too
                yield Demand("root", what, container, detail=field)
        elif field not in _HARMLESS_SECURITY_FIELDS and not (container and field == "capabilities"):
            yield Demand("privileges", f"the unknown field {what}", container)


def _capability_demands(container: JsonObject) -> Iterator[Demand]:
    for capability in capabilities(container, "add"):
        yield Demand("capabilities", f"the capability {capability}", container["name"], capability)
    if "ALL" not in capabilities(container, "drop"):
        yield Demand("capabilities", "capabilities.drop without ALL", container["name"])


def _network_demands(container: JsonObject) -> Iterator[Demand]:
    for port in container.get("ports", []):
        if port.get("hostPort"):
            binding = [port.get("hostIP"), port.get("protocol") or "TCP"]
            yield Demand("hostNamespaces", f"hostPort {port['hostPort']}", container["name"], detail=_spelled(binding))
    # The kubelet makes these requests, from the node's network and past the pod's network policies.
    for path in (f"{action}.{kind}" for action in _ACTIONS for kind in ("httpGet", "tcpSocket")):
        if host := value_at(container, f"{path}.host"):
            request = _spelled(value_at(container, path))
            yield Demand("hostNamespaces", f"{path}.host: {host}", container["name"], detail=request)


def _mount_demands(container: JsonObject, host_volumes: list[Any]) -> Iterator[Demand]:
    """A runtime's read-only mount of one folder is no permission to mount the volume in another way."""
    mounts = [mount for mount in container.get("volumeMounts", []) if mount.get("name") in host_volumes]
    if not mounts:
        return
    # Once for all mounts, as the variables can be a megabyte.
    sources = _sources_of(" ".join(str(mount.get("subPathExpr")) for mount in mounts), container)
    digest = hashlib.sha256(_spelled(sources).encode()).hexdigest()
    for mount in mounts:
        reach = _spelled([mount, digest])
        yield Demand("hostPaths", f"a mount of the volume {mount.get('name')}", container["name"], detail=reach)


def _sources_of(expression: str, container: JsonObject) -> JsonObject:
    """What gives each `$(NAME)` in the expression its value, directly or through other variables."""
    defined = {variable["name"]: variable for variable in container.get("env", [])}
    sources: JsonObject = {}
    pending = _VARIABLE.findall(expression)
    while pending:
        if (name := pending.pop()) in sources:
            continue
        if name in defined:
            sources[name] = defined[name]
            pending += _VARIABLE.findall(defined[name].get("value", ""))
        else:
            sources["(envFrom)"] = container.get("envFrom")
    return sources


def containers_of(template: JsonObject) -> list[JsonObject]:
    return [*template["spec"]["containers"], *template["spec"].get("initContainers", [])]


def capabilities(container: JsonObject, verb: Literal["add", "drop"]) -> list[str]:
    listed = value_at(container, f"securityContext.capabilities.{verb}") or []
    return list(map(str, listed if isinstance(listed, list) else [listed]))


def value_at(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)
