"""Reduces each kind of object to what a pass needs of it."""

import logging
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from finetune_api import FineTuneJob, FineTuneRuntime, names
from finetune_api.base import JsonObject
from finetune_api.kubectl_yaml import MAX_DEPTH
from finetune_api.validation import InvalidResource, parse
from finetune_operator.planner.observation import Pod
from finetune_operator.shell.cluster import REMINDER_ANNOTATION, controller_of
from finetune_operator.shell.pods import read_pod

log = logging.getLogger(__name__)

Child = TypeVar("Child")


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
        log.warning("Passing over the runtime %s: %s", item["metadata"]["name"], error)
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
