"""The changes that a status can go through."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime

from finetune_api import FineTuneJob
from finetune_api.messages import printable
from finetune_api.status import Attempt, Condition, JobStatus, JobWarning, NodeStatus, Phase, Progress
from finetune_operator.planner import reasons
from finetune_operator.planner.membership import suffix_of
from finetune_operator.planner.observation import Pod
from finetune_operator.planner.pod_spec import spec_digest
from finetune_operator.pods.naming import node_name, pod_suffix, service_name
from finetune_operator.pods.scheduling import gang_scheduler_of
from finetune_operator.pods.template import ResolvedPodSpec

KEPT_ATTEMPTS = 5
LISTED_NODES = 16
MAX_MESSAGE_LENGTH = 1000  # an Event's message ends at 1,024
_DIGITS = re.compile(r"[0-9]+")
_HEALTH = ("Reconciling", "Stalled")
_TROUBLED_FIRST = {"Failed": 0, "Pending": 1, "Running": 2, "Succeeded": 3}


def live_attempt(status: JobStatus) -> Attempt | None:
    return next((attempt for attempt in status.attempts[-1:] if attempt.end_time is None), None)


def with_generation(status: JobStatus, generation: int) -> JobStatus:
    """`kubectl wait` ignores a condition that is about an older generation."""
    conditions = [condition.replace(observed_generation=generation) for condition in status.conditions]
    return status.replace(observed_generation=generation, conditions=conditions)


def with_phase(status: JobStatus, phase: Phase, reason: str, message: str, now: datetime) -> JobStatus:
    previous = {condition.type: condition for condition in status.conditions}

    def condition(kind: str) -> Condition:
        holds = kind == phase
        before = previous.get(kind)
        unchanged = before is not None and (before.status == "True") == holds
        return Condition(
            type=kind,
            status="True" if holds else "False",
            reason=reason,
            message=clipped(message),
            last_transition_time=before.last_transition_time if before and unchanged else now,
            observed_generation=status.observed_generation,
        )

    kinds = ["Running", "Suspended"] if phase == "Suspended" or "Suspended" in previous else ["Running"]
    health = [previous[kind] for kind in _HEALTH if kind in previous]  # for the time of its transition
    status = status.replace(phase=phase, conditions=[*map(condition, kinds), *health])
    if not status.finished:
        return status
    return status.replace(conditions=[*status.conditions, condition(phase)], completion_time=now)


def waiting(status: JobStatus, reason: str, message: str, now: datetime) -> JobStatus:
    is_first_attempt = status.start_time is None or (status.restarts == 0 and live_attempt(status))
    return with_phase(status, "Pending" if is_first_attempt else "Restarting", reason, message, now)


def standing_refusal(stored: str | None, latest: str | None) -> str | None:
    """A refusal stands until the pods exist. One that differs in its numbers alone is not worth a write."""
    if latest is None or (stored and _DIGITS.sub("", stored) == _DIGITS.sub("", latest)):
        return stored
    return latest


def with_health(status: JobStatus, now: datetime) -> JobStatus:
    """Adds the condition by which Flux and Helm judge a resource. By their convention it is absent unless true."""
    kept = [condition for condition in status.conditions if condition.type not in _HEALTH]
    if (cause := status.cause) is None or status.phase == "Complete" or cause.reason == reasons.SUSPENDED:
        return status.replace(conditions=kept)
    kind = "Stalled" if status.phase == "Failed" or cause.reason in reasons.NEEDS_A_PERSON else "Reconciling"
    since = next((one.last_transition_time for one in status.conditions if one.type == kind), now)
    health = cause.replace(type=kind, status="True", last_transition_time=since)
    return status.replace(conditions=[kept[0], health, *kept[1:]])  # scripts read the first condition, or the last


def with_attempt(status: JobStatus, **changes: object) -> JobStatus:
    """Changes the latest attempt."""
    return status.replace(attempts=[*status.attempts[:-1], status.attempts[-1].replace(**changes)])


def begin_attempt(
    status: JobStatus, job: FineTuneJob, pod_spec: ResolvedPodSpec, kept: Sequence[Pod], now: datetime
) -> JobStatus:
    number, by_slot = status.attempts[-1].number + 1 if status.attempts else 1, {pod.node: pod.attempt for pod in kept}
    is_fixed_in_place = kept and not job.spec.is_elastic
    attempt = Attempt(
        number=number,
        keeps_pods_of=status.attempts[-1].group if kept else None,
        pods=[pod_suffix(by_slot.get(n, number), n) for n in range(job.spec.nodes)] if is_fixed_in_place else None,
        is_waiting_for_nodes=job.spec.is_elastic or None,
        nodes=job.spec.nodes,
        device=pod_spec.accelerator or "cpu",
        device_count=pod_spec.device_count,
        spec_digest=spec_digest(job.spec),
        gang_scheduling=gang_scheduler_of(pod_spec),
        start_time=now,
    )
    if status.attempts:
        status = with_attempt(status, pods=None, offers_pods=None)
    return status.replace(
        attempts=[*status.attempts, attempt][-KEPT_ATTEMPTS:],
        runtime=pod_spec.runtime,
        restarts=status.restarts + (status.start_time is not None),
        start_time=status.start_time or now,
        retry_time=None,
        progress=None,
    )


def end_attempt(status: JobStatus, reason: str, message: str, now: datetime) -> JobStatus:
    """The attempt's nodes that have not ended are about to be stopped, so they are no longer listed."""
    ended = status.attempts[-1].replace(end_time=now, reason=reason, message=clipped(message))
    nodes = [node for node in status.nodes if node.phase in ("Succeeded", "Failed")]
    held = max(0, int((now - (ended.scheduled_time or now)).total_seconds()))
    return status.replace(
        attempts=[*status.attempts[:-1], ended],
        nodes=nodes,
        ready_nodes=0,
        active_seconds=(status.active_seconds or 0) + held,
    )


def with_chosen_nodes(status: JobStatus, chosen: Sequence[Pod]) -> JobStatus:
    suffixes = [pod_suffix(pod.attempt, pod.node) for pod in chosen]
    return with_attempt(status, pods=suffixes, nodes=len(chosen), launched=True, is_waiting_for_nodes=None)


def with_nodes(status: JobStatus, job: FineTuneJob, pods: Mapping[int, Pod], now: datetime) -> JobStatus:
    attempt = status.attempts[-1]
    phases = [
        pods[node].phase if node in pods else "Failed" if attempt.launched else "Pending"
        for node in range(attempt.nodes)
    ]
    listed = sorted(range(attempt.nodes), key=lambda node: _TROUBLED_FIRST[phases[node]])[:LISTED_NODES]
    nodes = [
        NodeStatus(
            name=node_name(node),
            pod=pods[node].name if node in pods else f"{service_name(job)}-{suffix_of(attempt, node)}",
            phase=phases[node],
            device=attempt.device,
            device_count=attempt.device_count,
        )
        for node in listed
    ]
    if status.runtime and any(pod.started or pod.exit or pod.launcher for pod in pods.values()):
        status = status.replace(runtime=status.runtime.replace(pinned=True))
    if len(pods) == attempt.nodes and not attempt.is_waiting_for_nodes:
        attempt = attempt.replace(launched=True)
    if any(pod.scheduled or pod.started for pod in pods.values()):
        attempt = attempt.replace(scheduled_time=attempt.scheduled_time or now)
    return status.replace(nodes=nodes, ready_nodes=phases.count("Running"), attempts=[*status.attempts[:-1], attempt])


def with_progress(status: JobStatus, progress: Progress | None, warnings: list[JobWarning] | None) -> JobStatus:
    """An earlier attempt's warnings stand until the trainer has read the data again, and so has progress to report."""
    if progress is None:
        return status.replace(warnings=warnings or status.warnings)
    status = status.replace(warnings=warnings)
    attempt = status.attempts[-1].replace(resumed_from_step=progress.resumed_from_step)
    if progress.step > (status.furthest_step or 0):
        # An ended attempt's last report can come after its backoff was worked out.
        status = status.replace(furthest_step=progress.step, setbacks=None, retry_time=None)
    summary = f"{progress.step}/{progress.total_steps}" if progress.total_steps >= progress.step else str(progress.step)
    return status.replace(progress=progress.replace(summary=summary), attempts=[*status.attempts[:-1], attempt])


def clipped(message: str) -> str:
    """Keeps both ends, since the cause comes first and the advice last."""
    message = printable(message)
    if len(message) <= MAX_MESSAGE_LENGTH:
        return message
    return f"{message[: MAX_MESSAGE_LENGTH - 203]}...{message[-200:]}"
