"""Reduces each kind of object, as the API server returns it, to what the planner needs."""

import logging
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

from finetune_api import FineTuneJob, FineTuneRuntime, names
from finetune_api.base import JsonObject
from finetune_api.kubectl_yaml import MAX_DEPTH
from finetune_api.validation import InvalidResource, parse
from finetune_operator.controller.cluster import REMINDER_ANNOTATION, controller_of
from finetune_operator.planner import reasons
from finetune_operator.planner.observation import Exit, Pod, Problem, Queued
from finetune_operator.pods import scheduling
from finetune_operator.pods.environment import token_of
from finetune_operator.pods.manifests import DEFAULT_REQUESTS_ANNOTATION

log = logging.getLogger(__name__)

Child = TypeVar("Child")
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
# How a kubelet rejects a pod, or ends it as the machine shuts down.
_MACHINES_REASONS = ("OutOf", "UnexpectedAdmissionError", "NodeAffinity", "NodeLost", "NodeShutdown", "Terminated")
_LOST_CONTAINER = ("Unknown", "ContainerStatusUnknown")
_TAKEN_AWAY = ("DisruptionTarget", "TerminationTarget")  # Kubernetes' condition, and Kueue's


@dataclass(frozen=True)
class UnreadableJob:
    uid: str
    problem: str


@dataclass(frozen=True)
class Service:
    name: str
    uid: str
    reminder: str | None


@dataclass(frozen=True)
class Owned(Generic[Child]):
    controller: str | None
    child: Child


def read_job(item: JsonObject) -> FineTuneJob | UnreadableJob:
    try:
        return parse(FineTuneJob, _trimmed(item))
    except InvalidResource as error:
        return UnreadableJob(item["metadata"]["uid"], str(error))


def read_runtime(item: JsonObject) -> FineTuneRuntime | None:
    try:
        return parse(FineTuneRuntime, _trimmed(item))
    except InvalidResource as error:
        log.warning("Skipping the runtime %s: %s", item["metadata"]["name"], error)
        return None


def read_owned_pod(item: JsonObject) -> Owned[Pod] | None:
    """Anyone can make a pod with the operator's labels, or with only some of them."""
    labels = item["metadata"].get("labels", {})
    is_numbered = all(labels.get(label, "").isdecimal() for label in (names.ATTEMPT_LABEL, names.NODE_LABEL))
    has_trainer = any(container["name"] == names.TRAINER_CONTAINER for container in item["spec"]["containers"])
    return Owned(controller_of(item), read_pod(item)) if is_numbered and has_trainer else None


def read_owned_service(item: JsonObject) -> Owned[Service]:
    metadata = item["metadata"]
    reminder = metadata.get("annotations", {}).get(REMINDER_ANNOTATION)
    return Owned(controller_of(item), Service(metadata["name"], metadata["uid"], reminder))


def _trimmed(resource: JsonObject) -> JsonObject:
    """The API server stores deeper nesting than pydantic can write. What is left is deep enough to be refused."""

    def cut(value: Any, levels: int) -> Any:
        if isinstance(value, dict):
            return {key: cut(item, levels - 1) for key, item in value.items() if levels}
        return [cut(item, levels - 1) for item in value if levels] if isinstance(value, list) else value

    # The managed fields are half of a job, and a write without them leaves them as they are.
    metadata = {key: value for key, value in resource["metadata"].items() if key != "managedFields"}
    return {key: metadata if key == "metadata" else cut(value, 2 * MAX_DEPTH) for key, value in resource.items()}


def read_pod(pod: JsonObject) -> Pod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    states = {entry["name"]: entry.get("state", {}) for entry in status.get("containerStatuses", [])}
    trainer = states.get(names.TRAINER_CONTAINER, {})
    containers = {container["name"]: container for container in spec["containers"]}
    all_ended = all("terminated" in states.get(name, {}) for name in containers)
    deadline = metadata.get("deletionTimestamp")
    gates = [gate["name"] for gate in spec.get("schedulingGates", [])]
    failed_init = _failed_init(spec, status)
    has_queue_finalizer = scheduling.KUEUE_FINALIZER in metadata.get("finalizers", [])
    created = metadata.get("creationTimestamp")
    return Pod(
        name=metadata["name"],
        attempt=int(metadata["labels"][names.ATTEMPT_LABEL]),
        node=int(metadata["labels"][names.NODE_LABEL]),
        scheduled="nodeName" in spec,
        started="running" in trainer,
        exit=_exit(trainer["terminated"], metadata) if "terminated" in trainer else None,
        # Kueue goes by the phase alone, and would delete a replacement that came before it.
        active=status.get("phase") not in ("Succeeded", "Failed") and (has_queue_finalizer or not all_ended),
        waiting=_waiting(status, conditions.get("PodScheduled", {}), gates),
        queued=_queued(metadata["labels"], gates),
        scheduler=None if spec.get("schedulerName") == "default-scheduler" else spec.get("schedulerName"),
        failure=_failure(status, trainer, failed_init),
        disruption=_disruption(status, conditions, trainer, failed_init),
        is_evicted_for_own_use=status.get("reason") == "Evicted" and "was using" in status.get("message", ""),
        is_node_silent=_is_node_silent(spec, conditions),
        machine=spec.get("nodeName"),
        deletion_deadline=datetime.fromisoformat(deadline) if deadline else None,
        is_removed=metadata.get("deletionGracePeriodSeconds") == 0,
        has_queue_finalizer=has_queue_finalizer,
        has_default_requests=DEFAULT_REQUESTS_ANNOTATION in metadata.get("annotations", {}),
        memory_limit=containers[names.TRAINER_CONTAINER].get("resources", {}).get("limits", {}).get("memory"),
        progress_address=_progress_address(status.get("podIP")),
        ip=status.get("podIP"),
        token=token_of(containers[names.TRAINER_CONTAINER]),
        creation_time=datetime.fromisoformat(created) if created else None,
        uid=metadata.get("uid", ""),
    )


def _queued(labels: dict[str, str], gates: list[str]) -> Queued | None:
    queue, is_taken = labels.get(scheduling.KUEUE_QUEUE_LABEL), scheduling.KUEUE_MANAGED_LABEL in labels
    is_held = (queue or is_taken) and any(gate.startswith(scheduling.KUEUE_PREFIX) for gate in gates)
    return Queued(queue, labels.get(scheduling.KUEUE_GROUP_LABEL), is_taken) if is_held else None


def _disruption(status: JsonObject, conditions: JsonObject, trainer: JsonObject, failed_init: str | None) -> str | None:
    for kind in _TAKEN_AWAY:
        if conditions.get(kind, {}).get("status") == "True":
            return _message_of(conditions[kind])
    if status.get("reason"):
        return _message_of(status) if status["reason"].startswith(_MACHINES_REASONS) else None
    is_lost = trainer.get("terminated", {}).get("reason") in _LOST_CONTAINER
    return "its machine restarted, or lost the container." if is_lost and not failed_init else None


def _is_node_silent(spec: JsonObject, conditions: JsonObject) -> bool:
    """The node controller marks such a pod as not ready. A kubelet would mark its containers too."""
    if conditions.get("Ready", {}).get("reason") == "Evict":
        return False  # Volcano marks a pod that it preempts in the same way, and that one still saves its work
    ready, containers = (conditions.get(kind, {}).get("status") for kind in ("Ready", "ContainersReady"))
    return (ready, containers) == ("False", "True") and not spec.get("readinessGates")


def _exit(terminated: JsonObject, metadata: JsonObject) -> Exit:
    return Exit(
        code=terminated["exitCode"],
        time=datetime.fromisoformat(terminated.get("finishedAt") or metadata["creationTimestamp"]),
        message=terminated.get("message", ""),
        out_of_memory=terminated.get("reason") == "OOMKilled",
    )


def _waiting(status: JsonObject, scheduled: JsonObject, gates: list[str]) -> Problem | None:
    if gates:
        return Problem(reasons.UNSCHEDULABLE, f"held by the scheduling gate {gates[0]}, until its owner lifts it.")
    # The condition keeps blaming the gates after they are lifted, until a scheduler updates it.
    if scheduled.get("status") == "False" and scheduled.get("reason") != "SchedulingGated":
        return Problem(reasons.UNSCHEDULABLE, _message_of(scheduled))
    for entry in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting = entry.get("state", {}).get("waiting")
        if waiting and waiting.get("reason") not in _ORDINARY_WAITS:
            return Problem(reasons.CONTAINER_WAITING, f"container {entry['name']}: {_message_of(waiting)}")
    return None


def _failure(status: JsonObject, trainer: JsonObject, failed_init: str | None) -> str | None:
    if status.get("phase") != "Failed":
        return None
    if status.get("reason"):
        return _message_of(status)
    if "terminated" in trainer:
        return None
    return failed_init or "Kubernetes gives no reason."


def _failed_init(spec: JsonObject, status: JsonObject) -> str | None:
    """A sidecar among the init containers is killed when the pod ends, so its exit code is no cause."""
    sidecars = {entry["name"] for entry in spec.get("initContainers", []) if entry.get("restartPolicy") == "Always"}
    for entry in status.get("initContainerStatuses", []):
        ended = entry.get("state", {}).get("terminated", {})
        if entry["name"] not in sidecars and ended.get("exitCode") and ended.get("reason") not in _LOST_CONTAINER:
            return f"the init container {entry['name']} exited with code {ended['exitCode']}."
    return None


def _message_of(state: JsonObject) -> str:
    return str(state.get("message") or state.get("reason") or "Kubernetes gives no reason.")


def _progress_address(ip: str | None) -> str | None:
    if not ip:
        return None
    return f"[{ip}]:{names.PROGRESS_PORT}" if ":" in ip else f"{ip}:{names.PROGRESS_PORT}"
