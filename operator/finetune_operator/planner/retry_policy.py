"""Finds the root cause of a failed attempt, and decides whether it is retried, at what cost and after what backoff."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from finetune_api.messages import readable
from finetune_api.status import Attempt, JobStatus
from finetune_operator.planner import reasons
from finetune_operator.planner.membership import suffix_of
from finetune_operator.planner.observation import Exit, Pod
from finetune_operator.planner.status import clipped
from finetune_operator.pods.naming import node_name, pod_suffix

_REPORTED = reasons.FINAL | {
    reasons.OUT_OF_MEMORY,
    reasons.PEER_LOST,
    reasons.STALLED,
    reasons.STARTUP_DEADLINE_EXCEEDED,
    reasons.TRAINER_ERROR,
}
_ENDED_BY_SIGNAL = (137, 143)
_UNKNOWN_TIME = datetime.min.replace(tzinfo=UTC)
# Peers notice a dead node at once, and Kubernetes after about 50 seconds.
CAUSE_WAIT = timedelta(seconds=90)
# A kubelet can report that a container has ended before it says that it evicted the pod.
_EVICTION_WAIT = timedelta(seconds=10)
_LONGEST_DELAY_SECONDS = 300
_PROMPT_DISRUPTIONS = 3
_USAGE_ERROR = 2
_PROCESS = re.compile(r"\b(node-|rank )[0-9]+")
TO_GO_ON = " A new spec.runId starts the job again."


@dataclass(frozen=True)
class Cause:
    reason: str
    message: str
    time: datetime = _UNKNOWN_TIME
    """When the container ended, by the kubelet."""
    order: float = 0
    """When the fault happened, by the trainer if it said so."""
    is_secondary: bool = False
    """The node only suffered from something on another."""
    was_signalled: bool = False
    traceback: str | None = None
    exit_code: int | None = None
    """Of the user's own command."""
    micro_batch_limit: int | None = None
    has_dead_node: bool = False
    is_own_use: bool = False
    """A disruption that the pod brought on itself, and so may meet again at the same step."""

    @property
    def precedence(self) -> tuple[bool, bool, bool, bool, float]:
        """One dead node makes all the others fail too. The least of these explains the rest."""
        is_final, is_disruption = self.reason in reasons.FINAL, self.reason == reasons.DISRUPTED
        return not is_final, not is_disruption, self.is_secondary, self.reason == reasons.PEER_LOST, self.order


def root_cause(attempt: Attempt, pods: Mapping[int, Pod], *, is_recipe: bool) -> Cause | None:
    """Returns None while no node has failed."""
    causes = [_cause(pod, is_recipe) for pod in pods.values()]
    causes += [
        Cause(reasons.DISRUPTED, f"The pod of {node_name(node)} was deleted.")
        for node in range(attempt.nodes)
        if node not in pods and (attempt.launched or suffix_of(attempt, node) != pod_suffix(attempt.number, node))
    ]
    first = min(filter(None, causes), key=lambda cause: cause.precedence, default=None)
    if first and first.is_secondary:
        silent = next((pod for pod in pods.values() if pod.is_node_silent), None)
        return _dead_machine(silent) if silent else late_node(attempt, pods) or _left_early(first, pods) or first
    return first


def _left_early(lost: Cause, pods: Mapping[int, Pod]) -> Cause | None:
    """Every node has either succeeded or lost its connection, so there is no other cause to wait for."""
    finished = [pod for pod in pods.values() if pod.phase == "Succeeded"]
    if lost.reason != reasons.PEER_LOST or not finished or not all(pod.exit for pod in pods.values()):
        return None
    message = f"{node_name(finished[0].node)} exited with code 0 while others still needed it. {lost.message}"
    return Cause(reasons.TRAINER_ERROR, message, lost.time, lost.order, traceback=lost.traceback)


def late_node(attempt: Attempt, pods: Mapping[int, Pod]) -> Cause | None:
    """Explains why the time to start ran out. A lack of room in the cluster is not the job's fault."""
    late = [node for node in range(attempt.nodes) if node not in pods or pods[node].phase == "Pending"]
    late = [node for node in late if node not in pods or not pods[node].is_waiting]
    unscheduled = [node for node in late if node not in pods] or [node for node in late if _is_unscheduled(pods[node])]
    for node in sorted(unscheduled or late, key=lambda node: node in pods and pods[node].waits_for_its_gang):
        waiting = pods[node].waiting if node in pods else None
        why = f": {waiting.message.rstrip('. ')}." if waiting else "."
        if unscheduled:
            return Cause(
                reasons.NODE_NOT_STARTED,
                f"Deleting all pods, because {node_name(node)} was never scheduled{why}",
            )
        advice = "" if waiting else " If its image or an init container needs longer, raise that."
        message = f"{node_name(node)} did not start within startupDeadlineSeconds{why}{advice}"
        return Cause(reasons.STARTUP_DEADLINE_EXCEEDED, message)
    return None


def _is_unscheduled(pod: Pod) -> bool:
    return not pod.scheduled or bool(pod.waiting and pod.waiting.reason == reasons.UNSCHEDULABLE)


def _dead_machine(pod: Pod) -> Cause:
    return Cause(
        reasons.DISRUPTED,
        f"The machine of {node_name(pod.node)}, {pod.machine}, stopped answering.",
        has_dead_node=True,
    )


def _cause(pod: Pod, is_recipe: bool) -> Cause | None:
    node = node_name(pod.node)
    outcome = pod.exit and pod.exit.outcome
    # With no launcher to say otherwise, a command that exits with 0 when it is told to stop has only saved its work.
    was_interrupted = not (is_recipe or outcome) and (pod.disruption or pod.deletion_deadline)
    if pod.phase == "Succeeded" and not was_interrupted:
        if is_recipe and pod.node == 0 and not (outcome and outcome.result):
            return Cause(reasons.TRAINER_ERROR, f"{node} exited with code 0 but reported no result.")
        return None
    if pod.disruption and pod.is_node_silent:
        return _dead_machine(pod)
    if pod.disruption:
        message = f"The pod of {node} was evicted or preempted: {_with_resource_advice(pod.disruption)}"
        return Cause(reasons.DISRUPTED, message, is_own_use=pod.is_evicted_for_own_use)
    if pod.deletion_deadline:
        return Cause(reasons.DISRUPTED, f"The pod of {node} was deleted.")
    if pod.has_given_up:
        return Cause(reasons.DISRUPTED, f"The launcher of {node} ended before the operator could start its ranks.")
    if pod.failure:
        return Cause(reasons.POD_FAILED, f"The pod of {node} failed: {_with_resource_advice(pod.failure)}")
    return _exit_cause(node, pod.exit, pod.memory_limit, is_recipe) if pod.exit else None


def _with_resource_advice(message: str) -> str:
    if re.search("ephemeral[- ](local )?storage|EmptyDir", message, re.IGNORECASE):
        return f"{message.rstrip('. ')}. Raise ephemeral-storage in spec.resources."
    return f"{message.rstrip('. ')}. Raise memory in spec.resources." if "resource: memory" in message else message


def _exit_cause(node: str, ended: Exit, memory_limit: str | None, is_recipe: bool) -> Cause:
    fault = ended.outcome and ended.outcome.fault
    order = fault.time if fault else ended.time.timestamp()
    was_signalled = ended.code in _ENDED_BY_SIGNAL
    if ended.out_of_memory:
        limit = f"its limit of {memory_limit}" if memory_limit else "no limit set"
        advice = (
            f"Raise resources.limits.memory, or lower {'training.microBatchSize' if is_recipe else 'the batch size'}."
        )
        return Cause(reasons.OUT_OF_MEMORY, f"{node} ran out of memory, with {limit}. {advice}", ended.time, order)
    if fault:
        reason = fault.reason if fault.reason in _REPORTED else reasons.TRAINER_ERROR
        # Bad input is the same on every node, so naming one would mislead.
        place = "" if reason in reasons.FINAL else f"On {node}, "
        is_secondary = fault.is_secondary or reason == reasons.PEER_LOST
        details = is_secondary, was_signalled, fault.traceback, fault.exit_code, fault.micro_batch_limit
        return Cause(reason, place + fault.message, ended.time, order, *details)
    last_line = _last_line(readable(_last_line(ended.message)))[-300:]
    message = f"{node} exited with code {ended.code}" + (f": {last_line}" if last_line else ".")
    return Cause(reasons.TRAINER_ERROR, message, ended.time, order, was_signalled=was_signalled, exit_code=ended.code)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


@dataclass(frozen=True)
class AwaitCause:
    until: datetime


@dataclass(frozen=True)
class Retry:
    failures: int
    setbacks: int
    not_before: datetime
    micro_batch_limit: int | None = None


@dataclass(frozen=True)
class GiveUp:
    failures: int
    reason: str
    message: str


def decide(
    cause: Cause, status: JobStatus, backoff_limit: int, now: datetime, *, is_local: bool = False
) -> AwaitCause | Retry | GiveUp:
    failures, setbacks = status.failures, (status.setbacks or 0) + 1
    has_advanced = status.furthest_step and not status.setbacks
    if cause.reason == reasons.DISRUPTED and (has_advanced or not cause.is_own_use):
        return Retry(failures, setbacks, now + _delay(setbacks - _PROMPT_DISRUPTIONS))
    if cause.reason == reasons.NODE_NOT_STARTED:
        # Trying again at once would take back the nodes that another job is waiting for.
        return Retry(failures, setbacks, now + _delay(setbacks + 2))
    # Each must halve the last, so that no image can restart for ever in this way.
    if (limit := cause.micro_batch_limit) and 2 * limit <= (status.micro_batch_limit or 2 * limit):
        return Retry(failures, setbacks, now, limit)
    if cause.reason in reasons.FINAL:
        return GiveUp(failures, cause.reason, cause.message)
    wait = CAUSE_WAIT if cause.is_secondary else _EVICTION_WAIT * (cause.was_signalled and not is_local)
    if wait and now < cause.time + wait:
        return AwaitCause(cause.time + wait)
    # On a cluster the next attempt may get another machine. Here it gets the same one, and somebody is waiting.
    if is_local and cause.exit_code == _USAGE_ERROR:
        return GiveUp(failures + 1, cause.reason, cause.message)
    if is_local and _has_recurred(cause, status):
        return GiveUp(failures + 1, cause.reason, f"{cause.message} It happened twice at the same step.")
    if failures >= backoff_limit:
        message = f"{cause.message} No retry is left (backoffLimit is {backoff_limit}).{TO_GO_ON * (not is_local)}"
        return GiveUp(failures + 1, reasons.BACKOFF_LIMIT_EXCEEDED, message)
    return Retry(failures + 1, setbacks, now + _delay(setbacks - 1))


def _has_recurred(cause: Cause, status: JobStatus) -> bool:
    """Ranks race to report an error that they all have, so which of them is named does not count."""
    if not (status.setbacks and status.attempts[1:]) or cause.is_secondary:
        return False
    earlier = status.attempts[-2]
    return earlier.reason == cause.reason and _PROCESS.sub("", earlier.message or "") == _PROCESS.sub(
        "", clipped(cause.message)
    )


def _delay(doublings: int) -> timedelta:
    return timedelta(seconds=min(5 * (2 ** min(max(doublings, 0), 16) - 1), _LONGEST_DELAY_SECONDS))
