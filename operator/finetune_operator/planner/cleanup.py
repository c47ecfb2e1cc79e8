"""Decides what becomes of pods that no live attempt needs."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from finetune_api.status import JobStatus
from finetune_operator.planner import deadlines, elastic, in_place, reasons
from finetune_operator.planner.actions import Plan
from finetune_operator.planner.membership import members, spares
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


def release_unused(status: JobStatus, seen: Observation, now: datetime) -> Plan:
    """Releases the pods that no attempt needs, but for ended ones whose logs hold the stacks of the latest stall."""
    if not status.attempts:
        return release(status, seen.pods, now)
    last, spec, failed = status.attempts[-1], seen.job.spec, {}
    if last.end_time:
        used = in_place.kept_pods(spec, last, seen.pods, now)
    else:
        used = [*members(last, seen.pods).values(), *spares(last, seen.pods)]
        failed = elastic.failed_spares(last, seen.pods, now) if spec.is_elastic else {}
    names = {pod.name for pod in used} | failed.keys()
    ended = [attempt for attempt in status.attempts if attempt.end_time][-1:]
    stalled = next((range(one.group, one.number + 1) for one in ended if one.reason == reasons.STALLED), ())
    unused = [
        pod
        for pod in seen.pods
        if pod.name not in names and (pod.active or pod.deletion_deadline or pod.attempt not in stalled)
    ]
    # A launcher that waits for a restart in place has to be ended first.
    deadline = in_place.stop_deadline(spec, last) if last.reason == reasons.STALLED else now
    is_stoppable = now < deadline and not last.offers_pods
    stop = [pod.name for pod in unused if is_stoppable and pod.token and pod.started and pod.is_healthy]
    released = release(status, [pod for pod in unused if pod.name not in stop], now)
    wake_at = earliest(released.wake_at, *failed.values(), deadline if stop else None)
    return replace(released, stop=stop, wake_at=wake_at)


def wind_down(status: JobStatus, seen: Observation, now: datetime) -> Plan:
    """Frees the machines of a finished job, and keeps its pods, and the job itself, for as long as it asks."""
    retention_ends = deadlines.retention_ends(seen.job.spec, status)
    is_over = retention_ends is not None and retention_ends <= now
    deletion_time = deadlines.time_to_live_ends(seen.job.spec, status)
    is_expired = deletion_time is not None and deletion_time <= now
    nodes = {pod.name for attempt in status.attempts[-1:] for pod in members(attempt, seen.pods).values()}
    kept = [
        pod
        for pod in seen.pods
        if not is_over and pod.name in nodes and not pod.deletion_deadline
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
