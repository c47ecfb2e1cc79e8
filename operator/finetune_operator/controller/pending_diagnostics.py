"""Looks up what a pod's own status does not say about why it has not started."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, TypeVar

from finetune_api import FineTuneJob
from finetune_operator.controller.cluster import Cluster
from finetune_operator.kube.client import JobKey
from finetune_operator.planner import reasons
from finetune_operator.planner.observation import Observation, Problem

# No event reaches the operator when a mount fails or a PVC appears, so it asks.
_FIRST_CHECK = timedelta(seconds=5)
_LONGEST_PAUSE_SECONDS = 60
_LOOKS_A_SECOND = 10
_KEPT_SECONDS = 3  # less than any pause, so that the next look is a new one
T = TypeVar("T")


def _is_starting(seen: Observation) -> bool:
    return not (seen.job.status and seen.job.status.finished) and any(pod.phase == "Pending" for pod in seen.pods)


class PendingPodDiagnostics:
    """Reads Events, PVCs and Workloads. It caches them briefly, since each pod's change causes a reconcile."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._answers: dict[Hashable, asyncio.Future[Any]] = {}
        self._starting: set[JobKey] = set()

    def seconds_to_next_check(self, seen: Observation, now: datetime) -> float | None:
        """The longer a job has waited, and the more jobs do, the less often it is asked about."""
        if not (seen.job.status and seen.job.status.attempts and _is_starting(seen)):
            self.forget(JobKey.of(seen.job))
            return None
        self._starting.add(JobKey.of(seen.job))
        waited = (now - seen.job.status.attempts[-1].start_time).total_seconds()
        pause = max(_FIRST_CHECK.total_seconds(), waited / 4, len(self._starting) / _LOOKS_A_SECOND)
        return min(pause, _LONGEST_PAUSE_SECONDS)

    def forget(self, key: JobKey) -> None:
        self._starting.discard(key)

    async def diagnose(self, seen: Observation, now: datetime) -> Observation:
        job = seen.job
        attempts = job.status.attempts if job.status else []
        if not (_is_starting(seen) and attempts and attempts[-1].start_time + _FIRST_CHECK <= now):
            return seen
        attempt = attempts[-1]
        pending = [pod for pod in seen.pods if pod.phase == "Pending" and pod.attempt == attempt.number]
        silent = min((pod for pod in pending if pod.scheduled and not pod.waiting), key=lambda p: p.node, default=None)
        is_overdue = (attempt.scheduled_time or now) + _FIRST_CHECK <= now
        if silent and is_overdue and (warning := await self._ask(self._cluster.latest_warning, job, silent.name)):
            explained = replace(silent, waiting=Problem(reasons.CONTAINER_WAITING, warning))
            seen = replace(seen, pods=[explained if pod is silent else pod for pod in seen.pods])
        held = next((pod for pod in pending if pod.queued and pod.queued.is_taken), None)
        if held and held.queued and held.queued.group and len(pending) == attempt.nodes:  # Kueue waits for all pods
            why = await self._ask(self._cluster.why_queued, job, held.queued.group)
            explained = replace(held, queued=replace(held.queued, explanation=why))
            seen = replace(seen, pods=[explained if pod is held else pod for pod in seen.pods])
        names = sorted({volume.claim_name for volume in job.spec.volumes or []}) if attempt.nodes > 1 else []
        claims = [await self._ask(self._cluster.unshared_claim, job, name) for name in names]
        return replace(seen, unshared_claims=list(filter(None, claims)))

    async def _ask(self, look_up: Callable[[FineTuneJob, str], Awaitable[T]], job: FineTuneJob, name: str) -> T:
        question = look_up, job.metadata.namespace, name
        if question not in self._answers:
            self._answers[question] = asyncio.ensure_future(look_up(job, name))
            asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._answers.pop, question)
        answer: T = await asyncio.shield(self._answers[question])
        return answer
