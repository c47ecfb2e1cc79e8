"""When a job's deadlines and timers are due. The stall time-out is enforced by the launcher, in the pod."""

from datetime import datetime, timedelta

from finetune_api.job import JobSpec
from finetune_api.status import Attempt, JobStatus
from finetune_operator.planner.status import live_attempt

DNS_REFRESH_SECONDS = 15


def startup_ends(spec: JobSpec, attempt: Attempt, pod_count: int) -> datetime | None:
    """It is for pods that have not started. Once they all have, each launcher watches its own ranks."""
    # A part of a group never gets a node, and yet holds a quota that another job's part may wait for.
    made_in_part = attempt.start_time if 0 < pod_count < attempt.nodes else None
    return _after(attempt.scheduled_time or made_in_part, spec.startup_deadline_seconds)


def active_time_ends(spec: JobSpec, status: JobStatus, attempt: Attempt) -> datetime | None:
    if spec.active_deadline_seconds is None:
        return None
    return _after(attempt.scheduled_time, spec.active_deadline_seconds - (status.active_seconds or 0))


def is_active_time_spent(spec: JobSpec, status: JobStatus) -> bool:
    return spec.active_deadline_seconds is not None and (status.active_seconds or 0) >= spec.active_deadline_seconds


def retention_ends(spec: JobSpec, status: JobStatus) -> datetime | None:
    return None if spec.pod_retention_seconds is None else _after(status.completion_time, spec.pod_retention_seconds)


def time_to_live_ends(spec: JobSpec, status: JobStatus) -> datetime | None:
    seconds = spec.ttl_seconds_after_finished
    return None if seconds is None else _after(status.completion_time, seconds)


def _after(start: datetime | None, seconds: int) -> datetime | None:
    return start + timedelta(seconds=seconds) if start else None


def dns_refreshes_due(spec: JobSpec, status: JobStatus, now: datetime) -> int | None:
    """How often the Service should have been touched by now, or None if the nodes cannot be waiting for a name."""
    attempt = live_attempt(status)
    if not (attempt and attempt.scheduled_time) or status.phase != "Running" or status.progress:
        return None
    waited = (now - attempt.scheduled_time).total_seconds()
    # The pods have one deadline to start, and the ranks another to join. After both, only the progress is hidden.
    return None if waited > 2 * spec.startup_deadline_seconds else max(0, int(waited // DNS_REFRESH_SECONDS))
