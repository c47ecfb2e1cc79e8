"""The writes that no reconcile waits for: debounced status updates, Events, and the touches that refresh DNS names."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from finetune_api import FineTuneJob, names
from finetune_api.base import JsonObject
from finetune_api.status import JobStatus
from finetune_operator.kube import logs
from finetune_operator.kube.client import MANAGER, Api, ApiError, JobKey
from finetune_operator.planner.actions import Event, Plan

log = logging.getLogger(__name__)

MOST_WAITING = 10_000
_PAUSE_SECONDS = 0.5
SHORTEST_SECONDS = 1.0
LONGEST_SECONDS = 15.0
# When many jobs change at once, their pods and phases come first.
_SECONDS_FOR_EACH_OTHER = 0.1


@dataclass(frozen=True)
class _Pending:
    status: JobStatus
    uid: str
    stored: JobStatus | None
    due: float


class StatusDebouncer:
    """Holds the status that each job would have, until it is due or something more urgent changes."""

    def __init__(self) -> None:
        self._pending: dict[JobKey, _Pending] = {}

    def applied_to(self, job: FineTuneJob) -> FineTuneJob:
        """The next plan starts from the held status, or it could forget that a pod was there, and create it again."""
        held = self._of(job)
        return job.model_copy(update={"status": held.status}) if held else job

    def defer(self, job: FineTuneJob, decided: Plan, now: float) -> float | None:
        """Returns the seconds until the status is due, or None if it must be stored now."""
        held = self._of(job)
        delay = min(SHORTEST_SECONDS + _SECONDS_FOR_EACH_OTHER * len(self._pending), LONGEST_SECONDS)
        due = held.due if held else now + delay
        if due <= now or not decided.can_wait(job.status):
            return None
        self._pending[JobKey.of(job)] = _Pending(decided.status, job.metadata.uid, job.status, due)
        return due - now

    def drop(self, key: JobKey) -> None:
        self._pending.pop(key, None)

    def _of(self, job: FineTuneJob) -> _Pending | None:
        held = self._pending.get(JobKey.of(job))
        return held if held and (held.uid, held.stored) == (job.metadata.uid, job.status) else None


class EventPoster:
    """Posts Events one by one. They repeat the status, so a lost one is only logged."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._waiting: asyncio.Queue[tuple[JobKey, JsonObject]] = asyncio.Queue(MOST_WAITING)

    def add(self, key: JobKey, uid: str, event: Event) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        body = {
            "metadata": {"generateName": f"{key.name}-"},
            "involvedObject": {"apiVersion": names.API_VERSION, "kind": "FineTuneJob", "uid": uid, **key._asdict()},
            "type": event.type,
            "reason": event.reason,
            "message": event.message,
            "source": {"component": MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            self._waiting.put_nowait((key, body))
        except asyncio.QueueFull:
            log.warning("Could not post the Event %s for %s: too many wait already", event.reason, key.name)

    async def post(self) -> None:
        """Runs for ever."""
        while True:
            key, body = await self._waiting.get()
            try:
                await self._api.request("POST", f"/api/v1/namespaces/{key.namespace}/events", body)
            except ApiError as error:
                with logs.about(key):
                    log.warning("Could not post the Event %s for %s: %s", body["reason"], key.name, error)


class DnsRefresher:
    """Touches, one by one, the Services of jobs whose pods may be waiting for their DNS names.

    After an outage of the API server, the EndpointSlice controller can back off for minutes. Any change to a Service
    makes it retry at once. When many jobs start together it is behind already, so the touches are spaced out.
    """

    def __init__(self, pause: float = _PAUSE_SECONDS) -> None:
        self._pause = pause
        self._due: dict[JobKey, Callable[[], Awaitable[None]]] = {}

    def add(self, key: JobKey, touch: Callable[[], Awaitable[None]]) -> None:
        """A job that is already queued keeps its place."""
        self._due[key] = touch

    def drop(self, key: JobKey) -> None:
        self._due.pop(key, None)

    async def send(self) -> None:
        """Runs for ever. The job's next reconcile queues a failed touch again."""
        while True:
            await asyncio.sleep(self._pause)
            if key := next(iter(self._due), None):
                try:
                    await self._due.pop(key)()
                except ApiError as error:
                    with logs.about(key):
                        log.warning("%s: Could not touch the Service: %s", key, error)
