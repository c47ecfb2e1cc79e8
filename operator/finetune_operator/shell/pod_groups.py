"""Lists, creates and deletes the PodGroups of gang schedulers."""

from finetune_api import FineTuneJob, names
from finetune_api.base import JsonObject
from finetune_operator.planner.gangs import DIALECTS, kinds_in_use
from finetune_operator.planner.observation import PodGroup
from finetune_operator.shell.api import ApiError
from finetune_operator.shell.cluster import Cluster, controller_of

_FORBIDDEN, _NOT_FOUND = 403, 404


async def owned_by(cluster: Cluster, job: FineTuneJob) -> list[PodGroup]:
    """Without the CRD or the right there are none to see, and creating one then tells the user why."""
    selector = f"{names.JOB_UID_LABEL}={job.metadata.uid},{names.ATTEMPT_LABEL}>0"  # only numbers match
    groups = []
    for kind in kinds_in_use(job.status):
        try:
            listed = await cluster.api.request("GET", _path(job, DIALECTS[kind].api_version), labelSelector=selector)
        except ApiError as error:
            if error.status not in (_FORBIDDEN, _NOT_FOUND):
                raise
            continue
        groups += [
            PodGroup(kind, metadata["name"], int(metadata["labels"][names.ATTEMPT_LABEL]), metadata["uid"])
            for metadata in (item["metadata"] for item in listed["items"] if controller_of(item) == job.metadata.uid)
        ]
    return groups


async def create(cluster: Cluster, job: FineTuneJob, manifest: JsonObject) -> None:
    """A missing CRD or right is raised as a refusal that says who can mend it."""
    api_version = manifest["apiVersion"]
    try:
        await cluster.api.request("POST", _path(job, api_version), manifest)
    except ApiError as error:
        kind = next(kind for kind, dialect in DIALECTS.items() if dialect.api_version == api_version)
        if error.status == _NOT_FOUND:
            why = f"but the cluster has no such CRD. Install {kind}, or name another runtime."
        elif error.status == _FORBIDDEN and "cannot create resource" in str(error):
            why = f"which the operator may not create. Set gangScheduling.{kind} in the chart's values."
        else:
            raise
        raise ApiError(_FORBIDDEN, f"The runtime's gangScheduling needs a PodGroup of {api_version}, {why}") from error


async def delete(cluster: Cluster, job: FineTuneJob, group: PodGroup) -> None:
    await cluster.delete(f"{_path(job, DIALECTS[group.kind].api_version)}/{group.name}", group.uid)


def _path(job: FineTuneJob, api_version: str) -> str:
    return f"/apis/{api_version}/namespaces/{job.metadata.namespace}/podgroups"
