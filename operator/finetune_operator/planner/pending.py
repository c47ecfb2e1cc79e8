"""An attempt whose pods have not all started: why it waits, and what it needs from Kueue or a gang scheduler."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from finetune_api.base import JsonObject
from finetune_api.runtime import GangScheduling
from finetune_api.status import Attempt, JobStatus
from finetune_operator.planner import reasons
from finetune_operator.planner.membership import members
from finetune_operator.planner.observation import Claim, Observation, Pod, PodGroup, Problem
from finetune_operator.pods.naming import node_name
from finetune_operator.pods.scheduling import DIALECTS

# Kueue takes a pod only as it is created, so one that it has missed must be created again.
_KUEUE_RETRY = timedelta(minutes=5)
# By a word in what Kubernetes says. The first that is found counts.
_ADVICE = {
    "exceeded quota": "The job starts once the quota has room, or with lower spec.resources.",
    "must specify": "The namespace has a quota, so set those amounts in spec.resources.",
    "must be less than or equal to": "Set both the request and the limit in spec.resources.",
    "security context constraint": "On OpenShift, set runtimeUser: false in the chart's values.",
    "violates PodSecurity": "Change podTemplate, or the namespace's Pod Security level.",
    "already exists": "The operator takes over nothing that is not the job's own. The job starts once that is gone.",
    ' image "': "Check the image's name, and imagePullSecrets in podTemplate.",
    "not found": "The job starts once that exists.",
    "Insufficient": "The job starts once there is room, or with lower spec.resources.",
    "nodes are available": "The job starts once a node fits.",
}


def explain_start(
    attempt: Attempt, pods: Mapping[int, Pod], refusal: str | None, unshared_claims: Sequence[Claim]
) -> Problem:
    waiting = (pod for pod in pods.values() if pod.waiting)
    stuck = min(waiting, key=lambda pod: (pod.waits_for_its_gang, pod.node), default=None)
    if refusal:
        return Problem(reasons.POD_REFUSED, refusal)
    if queued := _explain_kueue_wait(attempt, pods.values()):
        problem = queued
    elif stuck and stuck.waiting:
        problem = Problem(stuck.waiting.reason, f"{node_name(stuck.node)}: {with_advice(stuck.waiting.message)}")
    else:
        # A scheduler that does not run leaves no trace on a pod.
        scheduler = next((pod.scheduler for pod in pods.values() if not pod.scheduled), None)
        note = f" It waits for the scheduler {scheduler}." if scheduler else ""
        how = " in place" if attempt.keeps_pods_of else ""
        problem = Problem(reasons.STARTING, f"Attempt {attempt.number} is starting {size_of(attempt)}{how}.{note}")
    return Problem(problem.reason, problem.message + claim_note(attempt, unshared_claims))


def claim_note(attempt: Attempt, unshared_claims: Sequence[Claim]) -> str:
    if attempt.nodes == 1 or not unshared_claims:
        return ""
    claim = unshared_claims[0]
    return (
        f" The PVC {claim.name} is {claim.access_mode}, so {size_of(attempt)} cannot share it across machines."
        " Use a ReadWriteMany PVC, or one node."
    )


def with_advice(message: str) -> str:
    advice = next((advice for word, advice in _ADVICE.items() if word in message), None)
    return f"{message.rstrip('. ')}. {advice}" if advice else message


def size_of(attempt: Attempt) -> str:
    return f"{attempt.nodes} node{'s' if attempt.nodes > 1 else ''}"


def _explain_kueue_wait(attempt: Attempt, pods: Iterable[Pod]) -> Problem | None:
    place = max((pod.queued for pod in pods if pod.queued), key=lambda one: bool(one.explanation), default=None)
    if place is None:
        return None
    if not place.is_taken:
        return Problem(
            reasons.QUEUE_UNAVAILABLE,
            f"Kueue has not taken the pods, so they cannot join the queue {place.queue}. "
            "Install Kueue with its pod integration for this namespace, or remove spec.queue.",
        )
    look_up = f"describe workload {place.group}" if place.group else "describe workloads"
    queue = f"the queue {place.queue}" if place.queue else "Kueue"
    why = f"{place.explanation.rstrip('. ')}." if place.explanation else f"`kubectl {look_up}` says why."
    return Problem(reasons.QUEUED, f"Attempt {attempt.number} waits in {queue}. {why}")


def explain_workload(workload: JsonObject | None) -> str | None:
    """Kueue's own words for why it has not admitted a Workload."""
    if workload is None:
        return "Kueue has made no Workload for it, as happens when its priority class does not exist"
    status = workload.get("status", {})
    unmet = [one for one in status.get("conditions", []) if (one["type"], one["status"]) == ("QuotaReserved", "False")]
    checks = [check for check in status.get("admissionChecks", []) if check.get("state") != "Ready"]
    return next((f"Kueue says: {one['message']}" for one in (*unmet, *checks) if one.get("message")), None)


def kueue_retry_time(attempt: Attempt, pods: Iterable[Pod]) -> datetime | None:
    """When to replace pods that Kueue has not taken, in case it is there by then."""
    is_untaken = any(pod.queued and not pod.queued.is_taken for pod in pods)
    return attempt.start_time + _KUEUE_RETRY if is_untaken else None


def pod_group_kinds(status: JobStatus | None) -> list[GangScheduling]:
    """The kinds of PodGroup that the controller must look for. Most jobs have none, and so cost no request."""
    used = {attempt.gang_scheduling for attempt in status.attempts} if status else set()
    return [kind for kind in DIALECTS if kind in used]


def lacks_pod_group(attempt: Attempt, seen: Observation) -> bool:
    """Once all pods have a node, the group has done its work."""
    placed = sum(pod.scheduled for pod in members(attempt, seen.pods).values())
    return placed < attempt.nodes and all(group.attempt != attempt.group for group in seen.pod_groups)


def unused_pod_groups(status: JobStatus, seen: Observation) -> list[PodGroup]:
    """A group outlives its attempt while pods of it run, since the scheduler counts their resources by it."""
    if not seen.pod_groups:
        return []
    needed = {attempt.group for attempt in status.attempts if attempt.end_time is None}
    starts = [0, *(group.attempt for group in seen.pod_groups)]
    for pod in seen.pods:
        if pod.active and not pod.is_removed:
            needed.add(max(start for start in starts if start <= pod.attempt))
    return [group for group in seen.pod_groups if group.attempt not in needed]
