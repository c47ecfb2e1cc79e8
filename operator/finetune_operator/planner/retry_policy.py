"""Decides whether a failed attempt is retried, whether it counts against backoffLimit, and the backoff."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from finetune_api.status import JobStatus
from finetune_operator.planner import reasons
from finetune_operator.planner.root_cause import Cause

# Peers notice a dead node at once, and Kubernetes after about 50 seconds.
CAUSE_WAIT = timedelta(seconds=90)
# A kubelet can report that a container has ended before it says that it evicted the pod.
_EVICTION_WAIT = timedelta(seconds=10)
_LONGEST_DELAY_SECONDS = 300
_PROMPT_DISRUPTIONS = 3
TO_GO_ON = "A new spec.runId starts the job again."


@dataclass(frozen=True)
class AwaitCause:
    until: datetime


@dataclass(frozen=True)
class Retry:
    failures: int
    setbacks: int
    not_before: datetime


@dataclass(frozen=True)
class GiveUp:
    failures: int
    reason: str
    message: str


def decide(cause: Cause, status: JobStatus, backoff_limit: int, now: datetime) -> AwaitCause | Retry | GiveUp:
    failures, setbacks = status.failures, (status.setbacks or 0) + 1
    if cause.reason == reasons.DISRUPTED:
        return Retry(failures, setbacks, now + _delay(setbacks - _PROMPT_DISRUPTIONS))
    if cause.reason == reasons.NODE_NOT_STARTED:
        # Trying again at once would take back the nodes that another job is waiting for.
        return Retry(failures, setbacks, now + _delay(setbacks + 2))
    if cause.reason in reasons.FINAL:
        return GiveUp(failures, cause.reason, cause.message)
    wait = CAUSE_WAIT if cause.is_secondary else _EVICTION_WAIT * cause.was_told_to_stop
    if wait and now < cause.time + wait:
        return AwaitCause(cause.time + wait)
    if failures >= backoff_limit:
        message = f"{cause.message} No retry is left (backoffLimit is {backoff_limit}). {TO_GO_ON}"
        return GiveUp(failures + 1, reasons.BACKOFF_LIMIT_EXCEEDED, message)
    return Retry(failures + 1, setbacks, now + _delay(setbacks - 1))


def _delay(doublings: int) -> timedelta:
    return timedelta(seconds=min(5 * (2 ** min(max(doublings, 0), 16) - 1), _LONGEST_DELAY_SECONDS))
