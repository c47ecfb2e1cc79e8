"""A job's claims as a layer of the pod template, and where its output lands."""

import posixpath
from collections.abc import Sequence
from pathlib import PurePosixPath

from finetune_api.base import JsonObject
from finetune_api.job import Volume
from finetune_api.names import TRAINER_CONTAINER
from finetune_api.quantity import parse_quantity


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
