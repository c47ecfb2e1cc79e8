"""What the operator knows of jobs, runtimes, pods and Services, so that a reconcile needs to read nothing.

It may lag behind the API server, but shows the operator's own writes. The planner asks for no more.
"""

import logging
from collections.abc import AsyncIterator, Sequence
from typing import Any

from finetune_api import FineTuneJob, FineTuneRuntime, names
from finetune_api.base import JsonObject
from finetune_operator.controller import readers
from finetune_operator.kube.client import NAMESPACED, RUNTIMES, Api, ApiError, JobKey, Scope, scopes_of
from finetune_operator.kube.informer import Informer
from finetune_operator.kube.work_queue import WorkQueue
from finetune_operator.planner.observation import Pod
from finetune_operator.pods.naming import pod_name, service_name

log = logging.getLogger(__name__)

_PAGE_SIZE = "250"
# A reconcile looks at every pod of its job. With one for each change, the work would grow with the square of the nodes.
_PAUSE_FOR_EACH_POD = 0.0002
_CLUSTER = JobKey("", "")


def _jobs_key(metadata: JsonObject) -> JobKey:
    return JobKey(metadata["namespace"], metadata.get("labels", {}).get(names.JOB_LABEL, ""))


class Cache:
    """The informers of the four kinds. A change to any of them queues the job that it belongs to."""

    def __init__(self, api: Api, namespaces: Sequence[str], queue: WorkQueue[JobKey]) -> None:
        self._api, self._queue = api, queue
        self._scopes = scopes_of(namespaces)
        self._jobs = Informer(
            lambda metadata: JobKey(metadata["namespace"], metadata["name"]), readers.read_job, queue.add
        )
        self._runtimes = Informer(lambda _: _CLUSTER, readers.read_runtime, self._runtime_changed)
        self._pods = Informer(_jobs_key, readers.read_owned_pod, self._child_changed)
        self._services = Informer(_jobs_key, readers.read_owned_service, self._child_changed)
        self._informers: dict[str, Informer[JobKey, Any]] = {
            names.JOB_PLURAL: self._jobs,
            names.RUNTIME_PLURAL: self._runtimes,
            "pods": self._pods,
            "services": self._services,
        }
        self._listed: set[Scope] = set()
        self._invalid: set[JobKey] = set()

    def job(self, key: JobKey) -> FineTuneJob | readers.UnreadableJob | None:
        return next(iter(self._jobs.get(key)), None)

    def runtimes(self) -> list[FineTuneRuntime]:
        return self._runtimes.get(_CLUSTER)

    def pods(self, job: FineTuneJob) -> list[Pod]:
        """A copy of a pod has its labels and its owner, but cannot have its name."""
        owned = (pod.child for pod in self._pods.get(JobKey.of(job)) if pod.controller == job.metadata.uid)
        return [pod for pod in owned if pod.attempt > 0 and pod.name == pod_name(job, pod.attempt, pod.node)]

    def service(self, job: FineTuneJob) -> readers.Service | None:
        owned = (item.child for item in self._services.get(JobKey.of(job)) if item.controller == job.metadata.uid)
        return next((service for service in owned if service.name == service_name(job)), None)

    def update(self, plural: str, item: JsonObject, *, is_deleted: bool = False) -> None:
        self._informers[plural].update(item, is_deleted=is_deleted)

    def store_own_write(self, job: FineTuneJob) -> None:
        """Spares parsing the job again, and a reconcile, when the watch tells of it."""
        self._jobs.put(JobKey.of(job), job.metadata.name, int(job.metadata.resource_version or 0), job)

    def invalidate(self, key: JobKey) -> None:
        """For a job with a write that failed, and may have been carried out all the same, or that found no pod."""
        self._invalid.add(key)

    def is_invalid(self, key: JobKey) -> bool:
        return key in self._invalid

    def invalidate_all(self) -> None:
        """For a new leader, whose watches may not show all that the last one wrote."""
        self._listed.clear()

    async def refresh(self, key: JobKey) -> None:
        """Reads whatever was invalidated for this job, which is usually nothing."""
        if RUNTIMES not in self._listed:
            await self._relist(RUNTIMES)
        for plural in NAMESPACED:
            if key in self._invalid or self._listed.isdisjoint({Scope(plural), Scope(plural, key.namespace)}):
                await self.reread(plural, key)
        self._invalid.discard(key)

    async def reread(self, plural: str, key: JobKey) -> None:
        scope = Scope(plural, key.namespace)
        if scope.selector:
            pages = self._pages(scope, labelSelector=f"{scope.selector},{names.JOB_LABEL}={key.name}")
        else:
            pages = self._pages(scope, fieldSelector=f"metadata.name={key.name}")
        await self._informers[plural].replace([key], pages, keeps_deleted=True)

    async def relist(self) -> None:
        """kopf sends no event for an object that vanished while a watch was down."""
        for scope in self._scopes:
            try:
                await self._relist(scope)
            except ApiError as error:
                log.warning("Could not list %s: %s", scope.path, error)

    async def _relist(self, scope: Scope) -> None:
        informer = self._informers[scope.plural]
        covered = [key for key in informer.all_keys() if scope.namespace in ("", key.namespace)]
        await informer.replace(covered, self._pages(scope, labelSelector=scope.selector))
        self._listed.add(scope)

    async def _pages(self, scope: Scope, **query: str) -> AsyncIterator[JsonObject]:
        while True:
            page = await self._api.request("GET", scope.path, None, limit=_PAGE_SIZE, **query)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def _child_changed(self, key: JobKey) -> None:
        if self.job(key):
            self._queue.add_within(key, _PAUSE_FOR_EACH_POD * self._pods.count(key))

    def _runtime_changed(self, _: JobKey) -> None:
        for key in self._jobs.all_keys():
            job = self.job(key)
            if isinstance(job, FineTuneJob) and not (job.status and job.status.finished):
                self._queue.add(key)
