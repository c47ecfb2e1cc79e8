"""The PersistentVolumeClaims of a transfer: whether they exist, who else has them, and how a new one looks."""

import contextlib
import re
from collections.abc import Collection, Iterator

from finetune_api.base import JsonObject
from finetune_api.messages import one_line
from finetune_client.backends.base import NewClaims
from finetune_client.backends.kubernetes.api import Absent, Api
from finetune_client.errors import ClusterError, Unreachable, Unusable

_SHARED_MODES = {"ReadWriteMany", "ReadOnlyMany"}
# Other errors of a provisioner, such as a time-out while a file server starts, are transient.
_FINAL = re.compile(
    r"InvalidArgument|access ?mode|ReadWriteOnce|no storage class is set|storageclass\S* \S+ not found", re.IGNORECASE
)


def path_of(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}"


def claims_of(pod: JsonObject) -> list[str]:
    return [
        one["persistentVolumeClaim"]["claimName"] for one in pod.get("volumes", []) if "persistentVolumeClaim" in one
    ]


def find(api: Api, namespace: str, name: str) -> JsonObject | None:
    with contextlib.suppress(Absent):
        return api.call("GET", path_of(namespace, name))
    return None


def manifest(name: str, new: NewClaims) -> JsonObject:
    spec: JsonObject = {"accessModes": [new.access_mode], "resources": {"requests": {"storage": new.size}}}
    spec |= {"storageClassName": new.storage_class} if new.storage_class else {}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


def check_usable(claim: JsonObject, pods: int) -> None:
    name, modes = claim["metadata"]["name"], claim["spec"]["accessModes"]
    if "deletionTimestamp" in claim["metadata"]:
        raise Unusable(f"The claim {name} is being deleted. Wait until it is gone, or name another.")
    if pods > 1 and not _SHARED_MODES & {*modes}:
        raise Unusable(
            f"The claim {name} is {modes[0]}, but {pods} pods would mount it at once. Use a ReadWriteMany claim, or "
            "run one job on one node."
        )


def node_holding(api: Api, namespace: str, names: Collection[str]) -> str | None:
    """A ReadWriteOnce claim that is in use can be mounted again only on the same node."""
    nodes = set[str]()
    for claim, pod in _holders(api, namespace, names):
        name, modes = claim["metadata"]["name"], claim["spec"]["accessModes"]
        nodes.add(pod["spec"]["nodeName"])
        if "ReadWriteOncePod" in modes or len(nodes) > 1:
            raise ClusterError(
                f"The claim {name} is {modes[0]}, and the pod {pod['metadata']['name']} has it. "
                "Try again once that pod has ended."
            )
    return next(iter(nodes), None)


def _holders(api: Api, namespace: str, names: Collection[str]) -> Iterator[tuple[JsonObject, JsonObject]]:
    """A download does not need the right to read claims or to list pods."""
    try:
        found = filter(None, (find(api, namespace, name) for name in names))
        unshared = [claim for claim in found if not _SHARED_MODES & {*claim["spec"]["accessModes"]}]
        active = "status.phase!=Succeeded,status.phase!=Failed,spec.nodeName!="
        pods = (
            api.call("GET", f"/api/v1/namespaces/{namespace}/pods", fieldSelector=active)["items"] if unshared else []
        )
    except Unreachable:
        raise
    except ClusterError:
        return
    for claim in unshared:
        users = (pod for pod in pods if claim["metadata"]["name"] in claims_of(pod["spec"]))
        yield from ((claim, pod) for pod in users if "deletionTimestamp" not in pod["metadata"])


def refuse_unbindable(api: Api, namespace: str, names: Collection[str]) -> None:
    """Most default storage classes are block devices, and never give a ReadWriteMany volume."""
    for name in names:
        events = []
        with contextlib.suppress(ClusterError):
            if (claim := find(api, namespace, name)) and claim["status"].get("phase") == "Pending":
                about = f"involvedObject.uid={claim['metadata']['uid']}"
                events = api.call("GET", f"/api/v1/namespaces/{namespace}/events", fieldSelector=about)["items"]
        if causes := [event["message"] for event in events if _FINAL.search(event.get("message", ""))]:
            raise ClusterError(
                f"The claim {name} gets no volume: {one_line(causes[-1][:300])}. Recreate it with another "
                "--storage-class, or for one job on one node with --access-mode ReadWriteOnce."
            )
