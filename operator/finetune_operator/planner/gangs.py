"""Gives each attempt a PodGroup, so that a gang scheduler places all of its pods or none."""

from dataclasses import dataclass

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject
from finetune_api.runtime import GangScheduling
from finetune_api.status import Attempt, JobStatus
from finetune_operator.planner.blueprint import ResolvedPodSpec
from finetune_operator.planner.naming import group_name
from finetune_operator.planner.observation import Observation, PodGroup


@dataclass(frozen=True)
class Dialect:
    api_version: str
    scheduler_name: str
    """As the scheduler's own chart installs it."""
    pod_metadata: str
    """Whether a pod names its group in `labels` or in `annotations`."""
    pod_key: str


DIALECTS: dict[GangScheduling, Dialect] = {
    "coscheduling": Dialect(
        "scheduling.x-k8s.io/v1alpha1", "scheduler-plugins-scheduler", "labels", "scheduling.x-k8s.io/pod-group"
    ),
    "volcano": Dialect("scheduling.volcano.sh/v1beta1", "volcano", "annotations", "scheduling.k8s.io/group-name"),
}
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


def kind_for(blueprint: ResolvedPodSpec) -> GangScheduling | None:
    return blueprint.runtime.spec.get("gangScheduling")


def pod_layer(job: FineTuneJob, blueprint: ResolvedPodSpec, attempt: int) -> JsonObject:
    kind = kind_for(blueprint)
    if kind is None:
        return {}
    dialect = DIALECTS[kind]
    return {
        "metadata": {dialect.pod_metadata: {dialect.pod_key: group_name(job, attempt)}},
        "spec": {"schedulerName": blueprint.template["spec"].get("schedulerName") or dialect.scheduler_name},
    }


def group_spec(job: FineTuneJob, blueprint: ResolvedPodSpec) -> JsonObject:
    template = blueprint.template
    spec: JsonObject = {"minMember": job.spec.nodes}
    if kind_for(blueprint) == "volcano":  # which takes these two from the group, and not from its pods
        spec["queue"] = template["metadata"].get("annotations", {}).get(_VOLCANO_QUEUE)
        spec["priorityClassName"] = template["spec"].get("priorityClassName")
    return {field: value for field, value in spec.items() if value}


def kinds_in_use(status: JobStatus | None) -> list[GangScheduling]:
    """The kinds of PodGroup that a shell must look for. Most jobs have none, and so cost no request."""
    used = {attempt.gang_scheduling for attempt in status.attempts} if status else set()
    return [kind for kind in DIALECTS if kind in used]


def lacks_group(attempt: Attempt, seen: Observation) -> bool:
    """Once all pods have a node, the group has done its work."""
    placed = sum(pod.scheduled for pod in seen.pods if pod.attempt == attempt.number)
    return placed < attempt.nodes and all(group.attempt != attempt.number for group in seen.pod_groups)


def spent_groups(status: JobStatus, seen: Observation) -> list[PodGroup]:
    """A group outlives its attempt while pods of it run, since the scheduler counts their resources by it."""
    needed = {attempt.number for attempt in status.attempts if attempt.end_time is None}
    needed |= {pod.attempt for pod in seen.pods if pod.active and not pod.is_removed}
    return [group for group in seen.pod_groups if group.attempt not in needed]
