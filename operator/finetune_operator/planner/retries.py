"""Decides what an ended attempt costs, and when the next one may start."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from finetune_operator.planner import reasons
from finetune_operator.planner.diagnosis import Cause
from finetune_operator.planner.observation import Pod

# Peers notice a dead node at once, and Kubernetes after about 50 seconds.
CAUSE_PATIENCE = timedelta(seconds=90)
# A pod on a dead node stays Terminating for ever.
DELETION_PATIENCE = timedelta(seconds=30)
_LONGEST_DELAY_SECONDS = 300


@dataclass(frozen=True)
class AwaitCause:
    until: datetime


@dataclass(frozen=True)
class Retry:
    failures: int
    not_before: datetime | None = None


@dataclass(frozen=True)
class GiveUp:
    failures: int
    reason: str
    message: str


def decide(cause: Cause, failures: int, backoff_limit: int, now: datetime) -> AwaitCause | Retry | GiveUp:
    if cause.reason in (reasons.DISRUPTED, reasons.NODE_NOT_STARTED):
        return Retry(failures)
    if cause.reason in reasons.FINAL:
        return GiveUp(failures, cause.reason, cause.message)
    if cause.reason == reasons.PEER_LOST and now < cause.time + CAUSE_PATIENCE:
        return AwaitCause(cause.time + CAUSE_PATIENCE)
    failures += 1
    if failures > backoff_limit:
        message = f"{cause.message} No retry is left (backoffLimit is {backoff_limit})."
        return GiveUp(failures, reasons.BACKOFF_LIMIT_EXCEEDED, message)
    delay = min(5 * (2 ** (failures - 1) - 1), _LONGEST_DELAY_SECONDS)
    return Retry(failures, now + timedelta(seconds=delay))


def earliest_start(old_pods: Sequence[Pod], retry_time: datetime | None, now: datetime) -> datetime:
    """An old pod that has not been told to go holds the next attempt back until it has been."""
    gone_by = [(pod.deletion_deadline or now) + DELETION_PATIENCE for pod in old_pods if pod.active]
    return max([now, retry_time or now, *gone_by])
