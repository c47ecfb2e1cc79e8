"""Decides what becomes of pods that no live attempt needs."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from finetune_api.status import JobStatus
from finetune_operator.planner import deadlines, reasons
from finetune_operator.planner import status as transitions
from finetune_operator.planner.actions import Plan
from finetune_operator.planner.observation import Observation, Pod

# A pod on a dead node stays Terminating for ever.
_DELETION_TIMEOUT = timedelta(seconds=30)


def release(status: JobStatus, pods: Sequence[Pod], now: datetime) -> Plan:
    """The plan has a wake-up for as long as one of the pods may still be running and is worth waiting for."""
    pods = [pod for pod in pods if not pod.is_removed or _holds_quota_for_ever(pod)]
    timeouts = {pod.name: _given_up_at(pod, now) for pod in pods}
    return Plan(
        status,
        delete=[pod.name for pod in pods if not pod.deletion_deadline],
        force_delete=[pod.name for pod in pods if timeouts[pod.name] <= now],
        wake_at=min((timeouts[pod.name] for pod in pods if pod.active and timeouts[pod.name] > now), default=None),
    )


def _given_up_at(pod: Pod, now: datetime) -> datetime:
    """When to stop waiting for an old pod. One that has not been told to go yet is waited for until it has been."""
    if pod.is_removed:
        return now  # Kueue's finalizer can stay for as long as it likes
    if pod.deletion_deadline and pod.is_node_silent:
        return now  # if it does live on, the next attempt fences it from the output
    return (pod.deletion_deadline or now) + _DELETION_TIMEOUT


def _holds_quota_for_ever(pod: Pod) -> bool:
    """Kueue keeps a group's quota until each pod has ended, which the node of a removed one will never report."""
    return pod.has_queue_finalizer and pod.scheduled and pod.active


def old_pods(status: JobStatus, pods: Sequence[Pod]) -> list[Pod]:
    """Those of earlier attempts, but for the ones whose logs hold the stacks of the latest stall."""
    live = transitions.live_attempt(status)
    ended = [attempt for attempt in status.attempts if attempt.end_time][-1:]
    stalled = [attempt.number for attempt in ended if attempt.reason == reasons.STALLED]
    return [
        pod
        for pod in pods
        if not (live and pod.attempt == live.number)
        if pod.active or pod.deletion_deadline or pod.attempt not in stalled
    ]


def wind_down(status: JobStatus, seen: Observation, now: datetime) -> Plan:
    """Frees the machines of a finished job, and keeps its pods, and the job itself, for as long as it asks."""
    retention_ends = deadlines.retention_ends(seen.job.spec, status)
    is_over = retention_ends is not None and retention_ends <= now
    deletion_time = deadlines.time_to_live_ends(seen.job.spec, status)
    is_expired = deletion_time is not None and deletion_time <= now
    last_attempt = status.attempts[-1].number if status.attempts else None
    kept = [
        pod
        for pod in seen.pods
        if not is_over and pod.attempt == last_attempt and not pod.deletion_deadline
        if pod.scheduled or not pod.active
    ]
    names = {pod.name for pod in kept}
    released = release(status, [pod for pod in seen.pods if pod.name not in names], now)
    return Plan(
        status,
        stop=[pod.name for pod in kept if pod.active],
        delete=released.delete,
        force_delete=released.force_delete,
        delete_service=is_over and seen.has_service,
        delete_network_policy=is_over and seen.has_service,
        delete_job=is_expired,
        wake_at=earliest(released.wake_at, None if is_over else retention_ends, None if is_expired else deletion_time),
    )


def earliest(*times: datetime | None) -> datetime | None:
    return min(filter(None, times), default=None)
