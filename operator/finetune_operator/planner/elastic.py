"""The size of a job with `minNodes`: with which pods an attempt starts, when the job grows, and which pods it lacks."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from finetune_api.job import JobSpec
from finetune_api.status import Attempt, JobStatus
from finetune_operator.planner import reasons
from finetune_operator.planner.membership import spares
from finetune_operator.planner.observation import Pod

# Pods that start together seldom become ready together, and each that came later would cost a restart.
_TIME_TO_GATHER = timedelta(seconds=60)
# For a script that reports no steps.
_TIME_BEFORE_GROWING = timedelta(seconds=60)
_TIME_BEFORE_REPLACING = timedelta(seconds=30)


def gathering_ends(attempt: Attempt) -> datetime | None:
    return attempt.scheduled_time and attempt.scheduled_time + _TIME_TO_GATHER


def choose_nodes(spec: JobSpec, status: JobStatus, candidates: Mapping[int, Pod], now: datetime) -> list[Pod]:
    """Returns none while the attempt should wait. After a restart in place, it waits for no more than `minNodes`."""
    attempt, ready = status.attempts[-1], [pod for _, pod in sorted(candidates.items()) if pod.is_waiting]
    if len(ready) < (spec.min_nodes or spec.nodes):
        return []
    is_refused = status.cause is not None and status.cause.reason == reasons.POD_REFUSED
    are_more_coming = (len(candidates) < spec.nodes and not is_refused) or any(
        not (pod.is_waiting or pod.waiting) for pod in candidates.values()
    )
    is_patient = not attempt.keeps_pods_of and now < (gathering_ends(attempt) or now)
    return [] if are_more_coming and is_patient else ready


def time_to_grow(status: JobStatus, pods: Sequence[Pod], now: datetime) -> datetime | None:
    """Not before the attempt has done some work, not after its last step, and not while more pods are about to join."""
    attempt, progress = status.attempts[-1], status.progress
    started = [pod for pod in spares(attempt, pods) if pod.started and pod.launcher]
    if not started or not all(pod.is_waiting for pod in started):
        return None
    if progress is None:
        return attempt.start_time + _TIME_BEFORE_GROWING
    is_done = 0 < progress.total_steps <= progress.step
    return now if progress.has_advanced and not is_done else None


def failed_spares(attempt: Attempt, pods: Sequence[Pod], now: datetime) -> dict[str, datetime]:
    """Until when each stays. Its replacement takes its name, and would otherwise fail again without a pause."""
    ends = {
        pod.name: pod.creation_time + _TIME_BEFORE_REPLACING
        for pod in pods
        if pod.attempt == attempt.number and pod.creation_time and pod.phase == "Failed" and not pod.deletion_deadline
    }
    return {name: end for name, end in ends.items() if end > now}


def empty_slots(spec: JobSpec, attempt: Attempt, pods: Sequence[Pod]) -> list[int]:
    """A pod that is on its way out keeps its slot, so the job never has more than `spec.nodes` that run."""
    taken = {
        pod.node
        for pod in pods
        if pod.attempt == attempt.number or (pod.attempt >= attempt.group and pod.active and not pod.is_removed)
    }
    return [slot for slot in range(spec.nodes) if slot not in taken]


def growth_note(spec: JobSpec, attempt: Attempt, pods: Sequence[Pod]) -> str:
    if attempt.nodes >= spec.nodes:
        return ""
    why = next((pod.waiting.message for pod in spares(attempt, pods) if pod.waiting), None)
    return f" It grows to {spec.nodes} when more are ready." + (f" The next one waits: {why}" if why else "")
