"""Reconciles one job: observes it, asks the planner, stores the status, and then carries the plan out."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from finetune_api import FineTuneJob, names
from finetune_api.base import JsonObject
from finetune_api.status import JobStatus
from finetune_operator.controller import metrics
from finetune_operator.controller.cache import Cache
from finetune_operator.controller.cluster import Cluster, plural_of
from finetune_operator.controller.deferred_writes import DnsRefresher, EventPoster, StatusDebouncer
from finetune_operator.controller.launchers import LauncherConnections
from finetune_operator.controller.pending_diagnostics import PendingPodDiagnostics
from finetune_operator.controller.progress import ProgressPoller
from finetune_operator.controller.readers import Service, UnreadableJob
from finetune_operator.kube.client import ApiError, JobKey
from finetune_operator.planner import deadlines, reasons
from finetune_operator.planner.actions import Event, Plan
from finetune_operator.planner.observation import Observation, Pod
from finetune_operator.planner.plan import plan
from finetune_operator.planner.status import MAX_MESSAGE_LENGTH
from finetune_operator.pods.environment import set_token
from finetune_operator.pods.manifests import JobNetworkPolicy
from finetune_operator.policy.allow import Policy

log = logging.getLogger(__name__)

# PodGroups are not watched.
RESYNC_SECONDS = 60.0
FINISHED_RESYNC_SECONDS = 600.0
# Nothing tells the operator that a quota was raised or a namespace relabelled.
REFUSAL_RETRY_SECONDS = 5.0
# An elastic job can train for days with pods that its quota refuses.
SPARE_RETRY_SECONDS = 30.0
# After these, the object certainly does not exist.
_CERTAIN_REFUSALS = (400, 403, 413, 422)
_REFUSALS = (*_CERTAIN_REFUSALS, 409, 500)  # 500 is an admission webhook that is down
_WRITES_AT_ONCE = 16


class _JobChanged(Exception):
    pass


class Reconciler:
    """Does all I/O for a job. Every decision is the planner's."""

    def __init__(
        self,
        cluster: Cluster,
        cache: Cache,
        events: EventPoster,
        poller: ProgressPoller,
        launchers: LauncherConnections,
        policy: Policy,
        network: JobNetworkPolicy,
    ) -> None:
        self._cluster = cluster
        self._cache = cache
        self._events = events
        self._poller, self._launchers = poller, launchers
        self._policy, self._network = policy, network
        self._diagnostics = PendingPodDiagnostics(cluster)
        self.dns_refresher = DnsRefresher()
        self._known: set[JobKey] = set()
        self._debouncer = StatusDebouncer()

    def forget_all(self) -> list[JobKey]:
        """For a replica that is no longer the leader, and must not count or poll the jobs."""
        keys = list(self._known)
        for key in keys:
            self._forget(key)
        return keys

    async def reconcile(self, key: JobKey) -> float | None:
        """Returns the seconds until the next reconcile is due."""
        await self._cache.refresh(key)
        job = self._cache.job(key)
        if isinstance(job, UnreadableJob):
            message = f"This release of the operator cannot read the job: {job.problem}"
            log.warning("%s: %s", key.name, message)
            self._events.add(key, job.uid, Event("Warning", reasons.INVALID_SPEC, message[:MAX_MESSAGE_LENGTH]))
        if not isinstance(job, FineTuneJob):
            self._forget(key)
            return None
        self._known.add(key)
        try:
            return await self._reconcile(key, job)
        except _JobChanged:
            await self._cache.reread(names.JOB_PLURAL, key)
            return 0.1
        except ApiError:
            self._cache.invalidate(key)
            raise

    async def _reconcile(self, key: JobKey, job: FineTuneJob) -> float:
        service = self._cache.service(job)
        seen = await self._observe(key, self._debouncer.applied_to(job), service)
        decided = self._plan(seen)
        if decided.is_irreversible(job.status):
            await self._cache.reread("pods", key)
            seen = await self._observe(key, seen.job, service)
            decided = self._plan(seen)
        if decided.dry_run and (refusal := await self._dry_run(job, decided.dry_run)):
            seen = replace(seen, dry_run_refusal=refusal)
            decided = self._plan(seen)

        metrics.count_devices(key, decided.status, seen.pods)
        must_store = decided.must_store(job.status)
        if must_store and (seconds := self._debouncer.defer(job, decided, time.monotonic())):
            self._talk_to_pods(key, decided)
            return min(seconds, self._requeue_after(seen, decided))

        job = await self._store_status(key, job, decided, must_store)
        self._talk_to_pods(key, decided)
        await self._remove(job, seen, service, decided)
        if refusal := await self._create(key, job, decided.create):
            refused = self._plan(replace(seen, job=job, refusal=refusal))
            await self._store_status(key, job, refused, refused.must_store(job.status))
            return SPARE_RETRY_SECONDS if refused.status.phase == "Running" else REFUSAL_RETRY_SECONDS
        self._refresh_dns(key, job, service)
        if decided.events or self._cache.is_invalid(key):  # a new cause may lead to another
            return 0
        return self._requeue_after(seen, decided)

    def _talk_to_pods(self, key: JobKey, decided: Plan) -> None:
        self._launchers.give(key, decided.orders)
        self._poller.follow(key, decided.poll, decided.status.attempts[-1].number if decided.poll else 0)

    def _refresh_dns(self, key: JobKey, job: FineTuneJob, service: Service | None) -> None:
        status = job.status or JobStatus()
        count = deadlines.dns_refreshes_due(job.spec, status, datetime.now(UTC))
        if not (count and service) or service.reminder == (mark := f"{status.attempts[-1].number}.{count}"):
            return self.dns_refresher.drop(key)

        async def touch() -> None:
            self._cache_write(await self._cluster.touch_service(job, service.uid, mark))

        return self.dns_refresher.add(key, touch)

    def _requeue_after(self, seen: Observation, decided: Plan) -> float:
        now = datetime.now(UTC)
        seconds = FINISHED_RESYNC_SECONDS if decided.status.finished else RESYNC_SECONDS
        seconds = self._diagnostics.seconds_to_next_check(seen, now) or seconds
        if deadlines.dns_refreshes_due(seen.job.spec, decided.status, now) is not None:
            seconds = min(seconds, deadlines.DNS_REFRESH_SECONDS)
        return min(seconds, max(0.0, (decided.wake_at - now).total_seconds())) if decided.wake_at else seconds

    async def _observe(self, key: JobKey, job: FineTuneJob, service: Service | None) -> Observation:
        runtimes, pods = self._cache.runtimes(), self._launchers.with_states(key, self._cache.pods(job))
        groups = await self._cluster.list_pod_groups(job)
        seen = Observation(job, runtimes, pods, bool(service), self._poller.latest(key), groups)
        return await self._diagnostics.diagnose(seen, datetime.now(UTC))

    def _plan(self, seen: Observation) -> Plan:
        return plan(seen, self._policy, datetime.now(UTC), self._network)

    async def _dry_run(self, job: FineTuneJob, pod: JsonObject) -> str | None:
        try:
            await self._cluster.create(job, pod, dry_run=True)
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            # The pods that this one would replace still count against the quota.
            return None if "exceeded quota" in str(error) else str(error)
        return None

    async def _store_status(self, key: JobKey, job: FineTuneJob, decided: Plan, must_store: bool) -> FineTuneJob:
        before = job.status or JobStatus()
        if must_store:
            try:
                job = await self._cluster.write_status(job, decided.status)
            except ApiError as error:
                if error.status in (404, 409):
                    raise _JobChanged from error
                raise
            self._cache.store_own_write(job)
        self._debouncer.drop(key)
        metrics.count_job(key, before, decided.status)
        for event in decided.events:
            log.info("%s: %s: %s", key, event.reason, " ".join(event.message.splitlines()))
            self._events.add(key, job.metadata.uid, event)
        return job

    async def _remove(self, job: FineTuneJob, seen: Observation, service: Service | None, decided: Plan) -> None:
        named = {pod.name: pod for pod in seen.pods}
        changes: list[tuple[Callable[[FineTuneJob, Pod], Awaitable[JsonObject | None]], str]] = [
            *((self._cluster.delete_pod, name) for name in decided.delete),
            *((self._cluster.stop_pod, name) for name in decided.stop),
            *((self._force_delete, name) for name in decided.force_delete),
        ]
        errors: list[BaseException] = []
        for start in range(0, len(changes), _WRITES_AT_ONCE):
            batch = changes[start : start + _WRITES_AT_ONCE]
            errors += await self._write_all(
                [self._invalidate_if_gone(job, change(job, named[name])) for change, name in batch]
            )
        for group in decided.delete_groups:
            await self._cluster.delete_pod_group(job, group)
        if decided.delete_network_policy:
            await self._cluster.delete_network_policy(job)
        if decided.delete_service and service:
            await self._cluster.delete_service(job, service.uid)
        if decided.delete_job:
            await self._cluster.delete_job(job)
        if errors:  # only now, so that a pod which cannot be deleted keeps no other running
            raise errors[0]

    async def _invalidate_if_gone(self, job: FineTuneJob, change: Awaitable[JsonObject | None]) -> JsonObject | None:
        if (changed := await change) is None:
            self._cache.invalidate(JobKey.of(job))
        return changed

    async def _force_delete(self, job: FineTuneJob, pod: Pod) -> JsonObject | None:
        deleted = await self._cluster.force_delete_pod(job, pod)
        if pod.has_queue_finalizer:
            await self._cluster.remove_kueue_finalizer(job, pod)
        return deleted

    async def _create(self, key: JobKey, job: FineTuneJob, manifests: Sequence[JsonObject]) -> str | None:
        """Returns the server's first refusal."""
        for batch in _batches(manifests):
            errors = await self._write_all([self._create_one(job, manifest) for manifest in batch])
            if any(isinstance(error, ApiError) and error.status not in _CERTAIN_REFUSALS for error in errors):
                self._cache.invalidate(key)
            for error in errors:
                if isinstance(error, ApiError) and error.status in _REFUSALS:
                    return str(error)
                raise error
        return None

    async def _create_one(self, job: FineTuneJob, manifest: JsonObject) -> JsonObject | None:
        """Returns the stored object, if it is of a kind that is watched."""
        match manifest["kind"]:
            case "PodGroup":
                await self._cluster.create_pod_group(job, manifest)
            case "NetworkPolicy":
                await self._cluster.apply_network_policy(job, manifest)
            case "Pod":
                set_token(manifest, secrets.token_urlsafe())
                return await self._cluster.create(job, manifest)
            case _:
                return await self._cluster.create(job, manifest)
        return None

    async def _write_all(self, writes: Sequence[Awaitable[JsonObject | None]]) -> list[BaseException]:
        """Returns the errors."""
        results = await asyncio.gather(*writes, return_exceptions=True)
        for result in results:
            if not isinstance(result, BaseException):
                self._cache_write(result)
        return [result for result in results if isinstance(result, BaseException)]

    def _cache_write(self, written: JsonObject | None) -> None:
        if written:
            self._cache.update(plural_of(written), written)

    def _forget(self, key: JobKey) -> None:
        self._known.discard(key)
        self._debouncer.drop(key)
        self.dns_refresher.drop(key)
        self._diagnostics.forget(key)
        metrics.forget_job(key)
        self._poller.follow(key, None)
        self._launchers.give(key, ())


def _batches(manifests: Sequence[JsonObject]) -> Iterator[list[JsonObject]]:
    """Each is of one kind. They start small, so a refused job costs few requests."""
    for _, of_one_kind in itertools.groupby(manifests, key=lambda manifest: manifest["kind"]):
        size = 1
        while batch := list(itertools.islice(of_one_kind, size)):
            yield batch
            size = min(size * 2, _WRITES_AT_ONCE)
