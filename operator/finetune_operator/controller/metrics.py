"""The Prometheus metrics about jobs, and the server for /metrics and /healthz.

Each label has a fixed set of values. All of them are there from the start, because `increase()` misses the
event that creates a series.
"""

from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from typing import get_args

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Counter, Gauge, generate_latest

from finetune_api.status import JobStatus, Phase
from finetune_operator.planner import reasons

JOBS = Gauge("finetune_operator_jobs", "FineTuneJobs in each phase.", ["phase"])
WAITING = Gauge("finetune_operator_waiting_jobs", "FineTuneJobs that cannot start, by why.", ["reason"])
RESTARTS = Counter("finetune_operator_restarts", "New attempts, by why the one before ended.", ["reason"])
ENDINGS = Counter("finetune_operator_finished_jobs", "Jobs that completed or failed, by why.", ["reason"])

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
)

for _metric, _values in (
    (JOBS, get_args(Phase)),
    (WAITING, _WAITS),
    (RESTARTS, (*_RESTARTS, _OTHER)),
    (ENDINGS, (*_ENDINGS, _OTHER)),
):
    for _value in _values:
        _metric.labels(_value)

_counted_in: dict[Hashable, list[Gauge]] = {}


def count_job(key: Hashable, before: JobStatus, after: JobStatus) -> None:
    """To be called once `after` is stored, so that a reconcile which is repeated counts nothing twice."""
    reason = after.cause.reason if after.cause else None
    forget_job(key)
    _counted_in[key] = [JOBS.labels(after.phase), *([WAITING.labels(reason)] if reason in _WAITS else [])]
    for gauge in _counted_in[key]:
        gauge.inc()
    if after.restarts > before.restarts:
        RESTARTS.labels(_one_of(_RESTARTS, after.attempts[-2].reason)).inc()
    if after.finished and not before.finished:
        ENDINGS.labels(_one_of(_ENDINGS, reason)).inc()


def forget_job(key: Hashable) -> None:
    for gauge in _counted_in.pop(key, []):
        gauge.dec()


def _one_of(known: tuple[str, ...], value: str | None) -> str:
    return value if value in known else _OTHER


async def _metrics(_: web.Request) -> web.Response:
    return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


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
