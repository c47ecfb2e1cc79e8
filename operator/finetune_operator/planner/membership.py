"""Says which pod is which node of an attempt.

A pod keeps its name and its labels over restarts in place, so they only say when it was created, and for which of the
job's `spec.nodes` slots. An elastic job may also have spare pods, which are no node yet.
"""

from collections.abc import Iterable
from dataclasses import replace

from finetune_api.messages import Outcome
from finetune_api.status import Attempt
from finetune_operator.planner.observation import Exit, Pod
from finetune_operator.pods.naming import pod_suffix


def suffix_of(attempt: Attempt, node: int) -> str:
    return attempt.pods[node] if attempt.pods else pod_suffix(attempt.number, node)


def members(attempt: Attempt, pods: Iterable[Pod]) -> dict[int, Pod]:
    """The attempt's pods by node, each as if it had been created for this attempt alone.

    So a pod whose launcher still waits to start it is Pending, and one whose ranks have ended has an exit.
    """
    if attempt.is_waiting_for_nodes:
        return _candidates(attempt, pods)
    if attempt.pods is None:
        return {pod.node: _as_node(pod, pod.node, attempt) for pod in pods if pod.attempt == attempt.number}
    nodes = {suffix: node for node, suffix in enumerate(attempt.pods)}
    found = ((nodes.get(pod_suffix(pod.attempt, pod.node)), pod) for pod in pods)
    return {node: _as_node(pod, node, attempt) for node, pod in found if node is not None}


def _candidates(attempt: Attempt, pods: Iterable[Pod]) -> dict[int, Pod]:
    """By slot. A lost one is left out. A new one that has failed stays, since too many of those end the attempt."""
    return {
        pod.node: replace(pod, started=False)
        for pod in sorted(pods, key=lambda pod: pod.attempt)
        if pod.attempt >= attempt.group
        if pod.is_healthy or (pod.attempt == attempt.number and not (pod.is_leaving or _gave_up(pod, attempt)))
    }


def _as_node(pod: Pod, node: int, attempt: Attempt) -> Pod:
    if pod.node != node:
        pod = replace(pod, node=node)
    if attempt.pods and _gave_up(pod, attempt):
        assert pod.exit
        return replace(pod, exit=Exit(pod.exit.code, pod.exit.time), has_given_up=True)
    if not (pod.launcher and pod.is_waiting):
        return pod
    if pod.launcher.state.attempt < attempt.number:
        return replace(pod, started=False)
    return replace(pod, exit=Exit(1, pod.launcher.time, (pod.launcher.state.outcome or Outcome()).encode()))


def _gave_up(pod: Pod, attempt: Attempt) -> bool:
    """The launcher ended before this attempt reached it. A fault that it reports has been counted already."""
    outcome = pod.exit and pod.exit.outcome
    return bool(outcome and outcome.attempt is not None and outcome.attempt < attempt.number)


def spares(attempt: Attempt, pods: Iterable[Pod]) -> list[Pod]:
    """The pods of an elastic attempt that are none of its nodes, but may become one. They run no ranks."""
    if not attempt.pods:
        return []
    suffixes = set(attempt.pods)
    return [
        pod
        for pod in pods
        if pod.attempt >= attempt.group and pod.is_healthy and pod_suffix(pod.attempt, pod.node) not in suffixes
    ]
