"""Limits on what a job may ask for.

The operator creates pods with its own rights, so without these a job could take over a node.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from finetune_api.base import JsonObject, Model
from finetune_api.names import TRAINER_CONTAINER

Permission = Literal["hostPaths", "hostNamespaces", "privileges", "root", "capabilities", "serviceAccounts"]

_APPARMOR_ANNOTATION = "container.apparmor.security.beta.kubernetes.io/"
# The others reach the node, or mount what the user names with the node's credentials.
_HARMLESS_VOLUME_FIELDS = frozenset(
    {"name", "configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "image"}
    | {"persistentVolumeClaim", "projected", "secret"}
)


class Policy(Model):
    """The chart's `allow` values. In a list, `*` stands for any name."""

    host_paths: bool = False
    host_namespaces: bool = False
    privileges: bool = False
    root: bool = False
    capabilities: list[str] = Field(default_factory=list)
    service_accounts: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class Demand:
    """One thing in a pod that needs a permission."""

    permission: Permission
    what: str
    name: str = ""
    container: str | None = None

    def is_allowed_by(self, policy: Policy) -> bool:
        allowed = policy.model_dump()[self.permission]
        return bool({"*", self.name} & set(allowed)) if isinstance(allowed, list) else allowed

    def __str__(self) -> str:
        place = f" in the container {self.container}" if self.container else ""
        return f"{self.what}{place} (allow.{self.permission})"


def refused_demands(template: JsonObject, granted: JsonObject, policy: Policy) -> list[Demand]:
    """Returns what the template asks for beyond the runtime's own template and the policy."""
    # What a runtime gives its sidecar is for that sidecar as it is, not with a job's image, command or files.
    from_runtime = {
        demand
        for demand in _demands(granted)
        if demand.container is None
        or demand.container == TRAINER_CONTAINER
        or _with_volumes(template, demand.container) == _with_volumes(granted, demand.container)
    }
    return [d for d in _demands(template) if d not in from_runtime and not d.is_allowed_by(policy)]


def _with_volumes(template: JsonObject, name: str) -> list[JsonObject]:
    namesakes = _containers(template).get(name, [])
    mounted = [mount.get("name") for container in namesakes for mount in container.get("volumeMounts", [])]
    return namesakes + [volume for volume in template["spec"]["volumes"] if volume.get("name") in mounted]


def _containers(template: JsonObject) -> dict[str, list[JsonObject]]:
    """A name can stand in both lists. The API server refuses that pod, but both are still checked."""
    by_name: dict[str, list[JsonObject]] = {}
    for container in template["spec"]["containers"] + template["spec"].get("initContainers", []):
        by_name.setdefault(container["name"], []).append(container)
    return by_name


def _demands(template: JsonObject) -> Iterator[Demand]:
    pod = template["spec"]
    for namespace in ("hostNetwork", "hostPID", "hostIPC"):
        if pod.get(namespace):
            yield Demand("hostNamespaces", namespace)
    if (account := pod.get("serviceAccountName", "default")) != "default":
        yield Demand("serviceAccounts", f"the service account {account}", account)
    if (priority := pod.get("priorityClassName", "")).startswith("system-"):
        yield Demand("privileges", f"the priority class {priority}")
    for key, profile in _get(template, "metadata", "annotations", default={}).items():
        if key.startswith(_APPARMOR_ANNOTATION) and profile != "runtime/default":
            yield Demand("privileges", f"the annotation {key}: {profile}")
    host_volumes = []
    for volume in pod["volumes"]:
        for source in sorted(volume.keys() - _HARMLESS_VOLUME_FIELDS):
            host_volumes.append(volume.get("name"))
            yield Demand("hostPaths", f"the {source} volume {volume.get('name')}", repr(volume[source]))
    yield from _security_demands(pod["securityContext"], None)
    for name, namesakes in _containers(template).items():
        for container in namesakes:
            yield from _container_demands(name, container, host_volumes)


def _container_demands(name: str, container: JsonObject, host_volumes: list[Any]) -> Iterator[Demand]:
    context = container["securityContext"]
    yield from _security_demands(context, name)
    added = _get(context, "capabilities", "add", default=[])
    for capability in map(str, added if isinstance(added, list) else [added]):
        yield Demand("capabilities", f"the capability {capability}", capability, name)
    dropped = _get(context, "capabilities", "drop")
    if not (isinstance(dropped, list) and "ALL" in dropped):
        yield Demand("capabilities", "capabilities.drop without ALL", container=name)
    for port in container.get("ports", []):
        if port.get("hostPort"):
            yield Demand("hostNamespaces", f"hostPort {port['hostPort']}", container=name)
    for mount in container.get("volumeMounts", []):
        # A runtime's read-only mount of one folder is no leave to mount the volume in another way.
        if mount.get("name") in host_volumes:
            yield Demand("hostPaths", f"a mount of the volume {mount.get('name')}", repr(mount), name)


def _security_demands(context: JsonObject, container: str | None) -> Iterator[Demand]:
    for path, harmless in (
        ("privileged", [False]),
        ("allowPrivilegeEscalation", [False]),
        ("procMount", ["Default"]),
        ("seccompProfile.type", ["RuntimeDefault"]),
        ("appArmorProfile.type", ["RuntimeDefault"]),
        ("seLinuxOptions", [{}]),
        ("sysctls", [[]]),
        ("windowsOptions.hostProcess", [False]),
    ):
        value = _get(context, *path.split("."))
        if value is not None and value not in harmless:
            yield Demand("privileges", f"securityContext.{path}: {_spelled(value)}", container=container)
    if context.get("runAsUser") == 0:
        yield Demand("root", "securityContext.runAsUser: 0", container=container)
    if context.get("runAsNonRoot") is False:
        yield Demand("root", "securityContext.runAsNonRoot: false", container=container)


def _spelled(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _get(value: Any, *path: str, default: Any = None) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return default if value is None else value
