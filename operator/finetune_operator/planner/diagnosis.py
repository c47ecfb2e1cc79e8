"""Finds the root cause when an attempt's pods fail."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from finetune_api.status import Attempt
from finetune_operator.planner import reasons
from finetune_operator.planner.naming import node_name
from finetune_operator.planner.observation import Exit, Pod

_REPORTED = reasons.FINAL | {reasons.OUT_OF_MEMORY, reasons.PEER_LOST, reasons.TRAINER_ERROR}
# One dead node makes all the others fail too. The lowest number explains the rest.
_PRECEDENCE = dict.fromkeys(reasons.FINAL, 0) | {reasons.DISRUPTED: 1, reasons.PEER_LOST: 3}
_OWN_FAULT = 2
_UNKNOWN_TIME = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class Cause:
    reason: str
    message: str
    time: datetime = _UNKNOWN_TIME
    """When the container ended, by the kubelet."""
    order: float = 0
    """When the fault happened, by the trainer if it said so."""


def root_cause(attempt: Attempt, pods: Mapping[int, Pod]) -> Cause | None:
    """Returns None while no node has failed."""
    causes = [_cause(pod) for pod in pods.values()]
    if attempt.launched:
        causes += [
            Cause(reasons.DISRUPTED, f"The pod of {node_name(node)} was deleted.")
            for node in range(attempt.nodes)
            if node not in pods
        ]
    first = min(
        filter(None, causes),
        key=lambda cause: (_PRECEDENCE.get(cause.reason, _OWN_FAULT), cause.order),
        default=None,
    )
    if first and first.reason == reasons.PEER_LOST:
        return _absent_node(attempt, pods) or first
    return first


def _absent_node(attempt: Attempt, pods: Mapping[int, Pod]) -> Cause | None:
    """Explains a node that gave up waiting for the others."""
    for node in range(attempt.nodes):
        pod = pods.get(node)
        if pod is None or pod.phase == "Pending":
            why = f": {pod.waiting.message}" if pod and pod.waiting else "."
            return Cause(reasons.NODE_NOT_STARTED, f"The others gave up on {node_name(node)}, which never started{why}")
    return None


def _cause(pod: Pod) -> Cause | None:
    node = node_name(pod.node)
    if pod.phase == "Succeeded":
        outcome = pod.exit and pod.exit.outcome
        if pod.node == 0 and not (outcome and outcome.result):
            return Cause(reasons.TRAINER_ERROR, f"{node} exited with code 0 but reported no result.")
        return None
    if pod.disruption:
        return Cause(reasons.DISRUPTED, f"The pod of {node} was taken away: {pod.disruption}")
    if pod.deletion_deadline:
        return Cause(reasons.DISRUPTED, f"The pod of {node} was deleted.")
    if pod.failure:
        return Cause(reasons.POD_FAILED, f"The pod of {node} failed: {pod.failure}")
    return _exit_cause(node, pod.exit, pod.memory_limit) if pod.exit else None


def _exit_cause(node: str, ended: Exit, memory_limit: str | None) -> Cause:
    fault = ended.outcome and ended.outcome.fault
    order = fault.time if fault else ended.time.timestamp()
    if ended.out_of_memory:
        limit = f"its limit of {memory_limit}" if memory_limit else "no limit set"
        advice = "Raise resources.limits.memory, or lower training.microBatchSize."
        return Cause(reasons.OUT_OF_MEMORY, f"{node} ran out of memory, with {limit}. {advice}", ended.time, order)
    if fault:
        reason = fault.reason if fault.reason in _REPORTED else reasons.TRAINER_ERROR
        # Bad input is the same on every node, so naming one would mislead.
        place = "" if reason in reasons.FINAL else f"On {node}, "
        return Cause(reason, place + fault.message, ended.time, order)
    last_words = ended.message.strip().rpartition("\n")[2][-300:]
    message = f"{node} exited with code {ended.code}" + (f": {last_words}" if last_words else ".")
    return Cause(reasons.TRAINER_ERROR, message, ended.time, order)
