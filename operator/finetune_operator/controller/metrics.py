"""The Prometheus metrics about jobs, and the server for /metrics and /healthz.

Where a label has a fixed set of values, all of them are there from the start, because `increase()` misses the event
that creates a series. A job's namespace is `job_namespace`, since Prometheus gives `namespace` the operator's own.
"""

import time
from collections import Counter as Tally
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import get_args

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Counter, Gauge, generate_latest

from finetune_api.status import JobStatus, Phase
from finetune_operator.kube.client import JobKey
from finetune_operator.planner import reasons
from finetune_operator.planner.observation import Pod

JOBS = Gauge("finetune_operator_jobs", "FineTuneJobs in each phase.", ["phase"])
WAITING = Gauge("finetune_operator_waiting_jobs", "FineTuneJobs that cannot start, by why.", ["reason"])
RESTARTS = Counter("finetune_operator_restarts", "New attempts, by why the one before ended.", ["reason"])
ENDINGS = Counter("finetune_operator_finished_jobs", "Jobs that completed or failed, by why.", ["reason"])
FAILURES = Gauge(
    "finetune_operator_job_failure_timestamp_seconds",
    "When a job failed, for an hour after it did.",
    ["job_namespace", "finetune_job", "reason"],
)
USAGE = Counter(
    "finetune_operator_device_seconds",
    "Accelerators or CPUs that jobs' pods have held, times the seconds.",
    ["job_namespace", "resource"],
)
LOST = Counter(
    "finetune_operator_lost_seconds", "The time that restarts and repeated steps have cost jobs.", ["job_namespace"]
)

_FAILURE_SECONDS = 3600
_OTHER = "other"
_BLOCKED = (reasons.RUNTIME_UNUSABLE, reasons.NOT_ALLOWED, reasons.INVALID_SPEC, reasons.QUEUE_UNAVAILABLE)
_WAITS = (*_BLOCKED, reasons.QUEUED, reasons.POD_REFUSED, reasons.UNSCHEDULABLE, reasons.CONTAINER_WAITING)
_ENDINGS = (reasons.SUCCEEDED, *reasons.FINAL, reasons.DEADLINE_EXCEEDED, reasons.BACKOFF_LIMIT_EXCEEDED)
_RESTARTS = (
    *_BLOCKED,
    reasons.OUT_OF_MEMORY,
    reasons.TRAINER_ERROR,
    reasons.STALLED,
    reasons.STARTUP_DEADLINE_EXCEEDED,
    reasons.POD_FAILED,
    reasons.PEER_LOST,
    reasons.DISRUPTED,
    reasons.NODE_NOT_STARTED,
    reasons.RUNTIME_CHANGED,
    reasons.SUSPENDED,
    reasons.SPEC_CHANGED,
    reasons.QUEUED,
    reasons.NODES_JOINED,
)

for _metric, _values in (
    (JOBS, get_args(Phase)),
    (WAITING, _WAITS),
    (RESTARTS, (*_RESTARTS, _OTHER)),
    (ENDINGS, (*_ENDINGS, _OTHER)),
):
    for _value in _values:
        _metric.labels(_value)

_counted_in: dict[JobKey, list[Gauge]] = {}
_held: dict[JobKey, tuple[float, Tally[str]]] = {}
_failed_at: dict[tuple[str, str, str], float] = {}


def count_job(key: JobKey, before: JobStatus, after: JobStatus) -> None:
    """To be called once `after` is stored, so that a reconcile which is repeated counts nothing twice."""
    reason = after.cause.reason if after.cause else None
    _uncount(key)
    _counted_in[key] = [JOBS.labels(after.phase), *([WAITING.labels(reason)] if reason in _WAITS else [])]
    for gauge in _counted_in[key]:
        gauge.inc()
    if after.restarts > before.restarts:
        RESTARTS.labels(_one_of(_RESTARTS, after.attempts[-2].reason)).inc()
    lost_before = before.lost_seconds if before.start_time == after.start_time else None  # a new run counts from 0
    LOST.labels(key.namespace).inc(max(0, (after.lost_seconds or 0) - (lost_before or 0)))
    if after.finished and not before.finished:
        ENDINGS.labels(_one_of(_ENDINGS, reason)).inc()
    # It outlasts the job, which a time to live may delete before the next scrape.
    if after.phase == "Failed" and after.completion_time:
        _failed_at[key.namespace, key.name, _one_of(_ENDINGS, reason)] = after.completion_time.timestamp()
        _expire_failures()


def count_devices(key: JobKey, status: JobStatus, pods: Sequence[Pod]) -> None:
    """A pod holds its devices from when it has a node until it has ended."""
    counts = Tally(pod.attempt for pod in pods if pod.scheduled and pod.active and not pod.is_removed)
    devices: Tally[str] = Tally()
    for number, count in counts.items():
        # A pod that restarts in place can outlast its attempt's entry, and later attempts have the same devices.
        if attempt := next((attempt for attempt in status.attempts if attempt.number >= number), None):
            devices[attempt.device] += attempt.device_count * count
    _hold(key, +devices)


def _hold(key: JobKey, devices: Tally[str]) -> None:
    now = time.monotonic()
    since, before = _held.pop(key, (now, devices))
    for resource, count in before.items():
        USAGE.labels(key.namespace, resource).inc(count * (now - since))
    if devices:
        _held[key] = now, devices


def forget_job(key: JobKey) -> None:
    _uncount(key)
    _hold(key, Tally())


def _uncount(key: JobKey) -> None:
    for gauge in _counted_in.pop(key, []):
        gauge.dec()


def exposition() -> bytes:
    for key, (_, devices) in list(_held.items()):
        _hold(key, devices)
    FAILURES.clear()
    _expire_failures()
    for labels, failed_at in _failed_at.items():
        FAILURES.labels(*labels).set(failed_at)
    return generate_latest()


def _expire_failures() -> None:
    for labels in [labels for labels, failed_at in _failed_at.items() if time.time() - failed_at > _FAILURE_SECONDS]:
        del _failed_at[labels]


def _one_of(known: tuple[str, ...], value: str | None) -> str:
    return value if value in known else _OTHER


async def _metrics(_: web.Request) -> web.Response:
    return web.Response(body=exposition(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


@asynccontextmanager
async def serve(port: int, dead_watches: Callable[[], list[str]]) -> AsyncIterator[None]:
    async def health(_: web.Request) -> web.Response:
        """It shares the event loop with the workers, so it also falls silent if they block."""
        dead = dead_watches()
        return web.Response(status=503, text=f"dead watches: {', '.join(dead)}") if dead else web.Response(text="ok")

    app = web.Application()
    app.add_routes([web.get("/metrics", _metrics), web.get("/healthz", health)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=port).start()
        yield
    finally:
        await runner.cleanup()
