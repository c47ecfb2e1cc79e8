"""The size of a job with `minNodes`: with which pods an attempt starts, when the job grows, and which pods it lacks."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from finetune_api.job import JobSpec
from finetune_api.status import Attempt, JobStatus
from finetune_operator.planner import deadlines, reasons
from finetune_operator.planner.membership import spares
from finetune_operator.planner.observation import Pod
from finetune_operator.planner.status import standing_refusal

# Pods that start together seldom become ready together, and each that came later would cost a restart.
_TIME_TO_GATHER = timedelta(seconds=60)
# For a script that reports no steps.
_TIME_BEFORE_GROWING = timedelta(seconds=60)
_TIME_BEFORE_REPLACING = timedelta(seconds=30)
_WHY = " The next one waits: "


def gathering_ends(spec: JobSpec, candidates: Mapping[int, Pod]) -> datetime | None:
    """It counts from when `minNodes` were ready."""
    ready_times = sorted(pod.launcher.time for pod in candidates.values() if pod.launcher and pod.is_waiting)
    needed = spec.min_nodes or spec.nodes
    return ready_times[needed - 1] + _TIME_TO_GATHER if len(ready_times) >= needed else None


def choose_nodes(spec: JobSpec, status: JobStatus, candidates: Mapping[int, Pod], now: datetime) -> list[Pod]:
    """Returns none while the attempt should wait. After a restart in place, it waits for no more than `minNodes`."""
    attempt, ends = status.attempts[-1], gathering_ends(spec, candidates)
    if ends is None:
        return []
    is_refused = status.cause is not None and status.cause.reason == reasons.POD_REFUSED
    are_more_coming = (len(candidates) < spec.nodes and not is_refused) or any(
        pod.is_healthy and not (pod.is_waiting or pod.waiting) for pod in candidates.values()
    )
    ends = min(ends, deadlines.startup_ends(spec, attempt, len(candidates)) or ends)
    if are_more_coming and now < ends and not attempt.keeps_pods_of:
        return []
    return [pod for _, pod in sorted(candidates.items()) if pod.is_waiting]


def without_tolerated_failures(spec: JobSpec, candidates: Mapping[int, Pod]) -> Mapping[int, Pod]:
    """While `minNodes` can still be reached, a pod that fails before the nodes are chosen ends no attempt."""
    healthy = {slot: pod for slot, pod in candidates.items() if pod.is_healthy}
    return healthy if spec.nodes - (len(candidates) - len(healthy)) >= (spec.min_nodes or spec.nodes) else candidates


def time_to_grow(
    spec: JobSpec, status: JobStatus, nodes: Mapping[int, Pod], pods: Sequence[Pod], now: datetime
) -> datetime | None:
    """Not before the attempt has done some work, not after its last step, and not while more pods are about to join."""
    started, progress = [pod for pod in spares(status.attempts[-1], pods) if pod.launcher], status.progress
    if not started or not all(pod.is_waiting for pod in started):
        return None
    if any(pod.is_node_silent for pod in nodes.values()):
        return None  # the pod may well be training, and a restart would delete it before it has saved
    if progress:
        return now if progress.has_advanced and not 0 < progress.total_steps <= progress.step else None
    began = [pod.launcher.time for pod in nodes.values() if pod.launcher and not pod.launcher.state.is_setting_up]
    return max(began) + _TIME_BEFORE_GROWING if spec.script and len(began) == len(nodes) else None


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


def growth_note(spec: JobSpec, status: JobStatus, pods: Sequence[Pod], refusal: str | None, *, lacks_pods: bool) -> str:
    attempt = status.attempts[-1]
    if attempt.nodes >= spec.nodes:
        return ""
    said = status.cause.message.partition(_WHY)[2] if status.cause else None
    why = standing_refusal(said, refusal) if lacks_pods else None
    why = why or next((pod.waiting.message for pod in spares(attempt, pods) if pod.waiting), None)
    return f" It grows to {spec.nodes} when more are ready." + (f"{_WHY}{why}" if why else "")
