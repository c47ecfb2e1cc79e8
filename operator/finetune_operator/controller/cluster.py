"""The operator's writes, and its few reads of what it does not watch."""

import contextlib
import logging
from collections.abc import Iterator

from finetune_api import FineTuneJob, names
from finetune_api.base import JsonObject
from finetune_api.status import JobStatus
from finetune_operator.kube.client import MANAGER, Api, ApiError, Scope
from finetune_operator.planner.observation import Claim, Pod, PodGroup
from finetune_operator.planner.pending import explain_workload, pod_group_kinds
from finetune_operator.pods import scheduling
from finetune_operator.pods.naming import service_name
from finetune_operator.pods.scheduling import DIALECTS

log = logging.getLogger(__name__)

_FORBIDDEN, _NOT_FOUND = 403, 404
REMINDER_ANNOTATION = f"{names.GROUP}/reminder"
_ONLY_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != 404:
            raise


class Cluster:
    """The requests that a reconcile makes. A write returns the stored object, or None if that is gone."""

    def __init__(self, api: Api) -> None:
        self.api = api

    async def latest_warning(self, job: FineTuneJob, pod: str) -> str | None:
        """The pod's latest Event, if that is a warning. A volume that cannot be mounted shows nowhere else."""
        selector = f"involvedObject.kind=Pod,involvedObject.name={pod},reason!=Scheduled,reason!=FailedScheduling"
        events = (await self.api.request("GET", _core_path(job, "events"), fieldSelector=selector, limit="100"))[
            "items"
        ]
        latest: JsonObject = max(
            events, key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "", default={}
        )
        return str(latest.get("message")) if latest.get("type") == "Warning" else None

    async def unshared_claim(self, job: FineTuneJob, name: str) -> Claim | None:
        with _unless_gone():
            claim = await self.api.request("GET", _core_path(job, f"persistentvolumeclaims/{name}"))
            modes = claim["spec"]["accessModes"]
            return None if {"ReadWriteMany", "ReadOnlyMany"} & set(modes) else Claim(name, modes[0])
        return None

    async def why_queued(self, job: FineTuneJob, group: str) -> str | None:
        """From the group's Workload. Without the right to read that, there is no answer."""
        for version in ("v1beta2", "v1beta1"):
            path = f"/apis/{scheduling.KUEUE_PREFIX}{version}/namespaces/{job.metadata.namespace}/workloads/{group}"
            try:
                return explain_workload(await self.api.request("GET", path))
            except ApiError as error:
                if error.status != _NOT_FOUND:
                    return None
        return explain_workload(None)

    async def delete_job(self, job: FineTuneJob) -> None:
        """Spares a job that was edited meanwhile, perhaps to run again."""
        path = f"{Scope(names.JOB_PLURAL, job.metadata.namespace).path}/{job.metadata.name}"
        await self.delete(path, job.metadata.uid, job.metadata.resource_version)

    async def write_status(self, job: FineTuneJob, status: JobStatus) -> FineTuneJob:
        """Fails with 409 if the job has changed since it was read."""
        path = f"{Scope(names.JOB_PLURAL, job.metadata.namespace).path}/{job.metadata.name}"
        body = job.model_copy(update={"status": None}).as_written() | {"status": status.to_json()}
        stored = await self.api.request("PUT", f"{path}/status", body, accept=_ONLY_METADATA, fieldManager=MANAGER)
        metadata = job.metadata.model_copy(update={"resource_version": stored["metadata"]["resourceVersion"]})
        return job.model_copy(update={"metadata": metadata, "status": status})

    async def create(self, job: FineTuneJob, manifest: JsonObject, *, dry_run: bool = False) -> JsonObject:
        query = {"fieldManager": MANAGER, "fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return await self.api.request("POST", _core_path(job, plural_of(manifest)), manifest, **query)

    async def delete_pod(self, job: FineTuneJob, pod: Pod) -> JsonObject | None:
        return await self.delete(pod_path(job, pod), pod.uid)

    async def force_delete_pod(self, job: FineTuneJob, pod: Pod) -> JsonObject | None:
        return await self.delete(pod_path(job, pod), pod.uid, gracePeriodSeconds=0)

    async def stop_pod(self, job: FineTuneJob, pod: Pod) -> JsonObject | None:
        """A deadline in the past makes the kubelet end the containers and keep their logs."""
        return await self.patch(pod_path(job, pod), pod.uid, spec={"activeDeadlineSeconds": 1})

    async def delete_service(self, job: FineTuneJob, uid: str) -> None:
        await self.delete(_service_path(job), uid)

    async def touch_service(self, job: FineTuneJob, uid: str, mark: str) -> JsonObject | None:
        return await self.patch(_service_path(job), uid, metadata={"annotations": {REMINDER_ANNOTATION: mark}})

    async def apply_network_policy(self, job: FineTuneJob, manifest: JsonObject) -> None:
        """An apply needs no read, and also undoes an edit of the policy since the last attempt."""
        options = {"content_type": "application/apply-patch+yaml", "fieldManager": MANAGER, "force": "true"}
        await self.api.request("PATCH", _network_policy_path(job), manifest, **options)

    async def delete_network_policy(self, job: FineTuneJob) -> None:
        with _unless_gone():
            await self.api.request("DELETE", _network_policy_path(job))

    async def list_pod_groups(self, job: FineTuneJob) -> list[PodGroup]:
        """Without the CRD or the right there are none to see, and creating one then tells the user why."""
        selector = f"{names.JOB_UID_LABEL}={job.metadata.uid},{names.ATTEMPT_LABEL}>0"  # only numbers match
        groups = []
        for kind in pod_group_kinds(job.status):
            try:
                listed = await self.api.request(
                    "GET", _groups_path(job, DIALECTS[kind].api_version), labelSelector=selector
                )
            except ApiError as error:
                if error.status not in (_FORBIDDEN, _NOT_FOUND):
                    raise
                continue
            groups += [
                PodGroup(kind, metadata["name"], int(metadata["labels"][names.ATTEMPT_LABEL]), metadata["uid"])
                for metadata in (
                    item["metadata"] for item in listed["items"] if controller_of(item) == job.metadata.uid
                )
            ]
        return groups

    async def create_pod_group(self, job: FineTuneJob, manifest: JsonObject) -> None:
        """A missing CRD or right is raised as a refusal that says who can fix it."""
        api_version = manifest["apiVersion"]
        try:
            await self.api.request("POST", _groups_path(job, api_version), manifest)
        except ApiError as error:
            kind = next(kind for kind, dialect in DIALECTS.items() if dialect.api_version == api_version)
            if error.status == _NOT_FOUND:
                why = f"but the cluster has no such CRD. Install {kind}, or name another runtime."
            elif error.status == _FORBIDDEN and "cannot create resource" in str(error):
                why = f"which the operator may not create. Set gangScheduling.{kind} in the chart's values."
            else:
                raise
            raise ApiError(
                _FORBIDDEN, f"The runtime's gangScheduling needs a PodGroup of {api_version}, {why}"
            ) from error

    async def delete_pod_group(self, job: FineTuneJob, group: PodGroup) -> None:
        await self.delete(f"{_groups_path(job, DIALECTS[group.kind].api_version)}/{group.name}", group.uid)

    async def remove_kueue_finalizer(self, job: FineTuneJob, pod: Pod) -> None:
        """Makes Kueue free a force-deleted pod's quota. After a failure, the next reconcile tries again."""
        removal = {"$deleteFromPrimitiveList/finalizers": [scheduling.KUEUE_FINALIZER]}
        try:
            await self.patch(pod_path(job, pod), pod.uid, metadata=removal)
        except ApiError as error:
            log.warning("Kueue's finalizer stays on the pod %s for now: %s", pod.name, error)

    async def delete(self, path: str, uid: str, version: str | None = None, **options: int) -> JsonObject | None:
        """Leaves alone another object that has taken the name since the read."""
        preconditions = {"uid": uid} | ({"resourceVersion": version} if version else {})
        with _unless_gone():
            try:
                return await self.api.request("DELETE", path, {"preconditions": preconditions, **options})
            except ApiError as error:
                if error.status != 409:
                    raise
        return None

    async def patch(self, path: str, uid: str, **changes: JsonObject) -> JsonObject | None:
        """A patch has no preconditions, but a UID cannot change, so it fails on a namesake all the same."""
        changes["metadata"] = changes.get("metadata", {}) | {"uid": uid}
        with _unless_gone():
            try:
                return await self.api.request(
                    "PATCH", path, changes, content_type="application/strategic-merge-patch+json"
                )
            except ApiError as error:
                if not (error.status == 422 and "metadata.uid" in str(error)):
                    raise
        return None


def controller_of(item: JsonObject) -> str | None:
    """Anyone can copy a label, so this UID decides whose an object is."""
    return next(
        (owner["uid"] for owner in item["metadata"].get("ownerReferences", []) if owner.get("controller")), None
    )


def plural_of(item: JsonObject) -> str:
    return f"{item['kind'].lower()}s"


def pod_path(job: FineTuneJob, pod: Pod) -> str:
    return _core_path(job, f"pods/{pod.name}")


def _service_path(job: FineTuneJob) -> str:
    return _core_path(job, f"services/{service_name(job)}")


def _network_policy_path(job: FineTuneJob) -> str:
    return f"/apis/networking.k8s.io/v1/namespaces/{job.metadata.namespace}/networkpolicies/{service_name(job)}"


def _core_path(job: FineTuneJob, tail: str) -> str:
    return f"/api/v1/namespaces/{job.metadata.namespace}/{tail}"


def _groups_path(job: FineTuneJob, api_version: str) -> str:
    return f"/apis/{api_version}/namespaces/{job.metadata.namespace}/podgroups"
