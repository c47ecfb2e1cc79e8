"""Makes the pods of an attempt one unit for Kueue, or for a gang scheduler, which places all of them or none."""

from dataclasses import dataclass

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject
from finetune_api.runtime import GangScheduling
from finetune_operator.pods.naming import group_name
from finetune_operator.pods.template import ResolvedPodSpec

KUEUE_PREFIX = "kueue.x-k8s.io/"
KUEUE_QUEUE_LABEL = f"{KUEUE_PREFIX}queue-name"
KUEUE_GROUP_LABEL = f"{KUEUE_PREFIX}pod-group-name"
KUEUE_MANAGED_LABEL = KUEUE_FINALIZER = f"{KUEUE_PREFIX}managed"
_GATE = {"name": f"{KUEUE_PREFIX}admission"}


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


def gang_scheduler_of(pod_spec: ResolvedPodSpec) -> GangScheduling | None:
    return pod_spec.runtime.spec.get("gangScheduling")


def gang_layer(job: FineTuneJob, pod_spec: ResolvedPodSpec, attempt: int) -> JsonObject:
    kind = gang_scheduler_of(pod_spec)
    if kind is None:
        return {}
    dialect = DIALECTS[kind]
    return {
        "metadata": {dialect.pod_metadata: {dialect.pod_key: group_name(job, attempt)}},
        "spec": {"schedulerName": pod_spec.template["spec"].get("schedulerName") or dialect.scheduler_name},
    }


def group_spec(job: FineTuneJob, pod_spec: ResolvedPodSpec) -> JsonObject:
    template = pod_spec.template
    spec: JsonObject = {"minMember": job.spec.nodes}
    if gang_scheduler_of(pod_spec) == "volcano":  # which takes these two from the group, and not from its pods
        spec["queue"] = template["metadata"].get("annotations", {}).get(_VOLCANO_QUEUE)
        spec["priorityClassName"] = template["spec"].get("priorityClassName")
    return {field: value for field, value in spec.items() if value}


def queue_of(job: FineTuneJob, template: JsonObject) -> str | None:
    return job.spec.queue or template["metadata"].get("labels", {}).get(KUEUE_QUEUE_LABEL)


def kueue_layer(job: FineTuneJob, template: JsonObject, attempt: int) -> JsonObject:
    """Pods that name no queue are a group too, or a LocalQueue called `default` would admit them one by one."""
    return {
        "metadata": {
            "labels": {KUEUE_QUEUE_LABEL: queue_of(job, template), KUEUE_GROUP_LABEL: group_name(job, attempt)},
            "annotations": {
                f"{KUEUE_PREFIX}pod-group-total-count": str(job.spec.nodes),
                # The group then ends with its last pod, and until then it takes replacements. A retriable one would
                # keep its quota for ever if the job were deleted, since nothing would be left to end it.
                f"{KUEUE_PREFIX}retriable-in-group": "false",
            },
        },
        # Kueue adds this gate itself. Ours keeps the pods from jumping the queue where Kueue does not see them.
        "spec": {"schedulingGates": [_GATE] if job.spec.queue else None},
    }
