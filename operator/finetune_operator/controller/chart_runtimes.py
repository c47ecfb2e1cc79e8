"""Writes the runtimes of the chart's values: Helm cannot, in the release that creates their CRD."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from finetune_api import FineTuneRuntime, names
from finetune_api.base import JsonObject
from finetune_operator.controller.config import Config
from finetune_operator.kube.client import MANAGER, Api

log = logging.getLogger(__name__)

_RELEASE_ANNOTATION = f"{names.GROUP}/release"
_COLLECTION = f"/apis/{names.API_VERSION}/{names.RUNTIME_PLURAL}"


@dataclass
class Changes:
    apply: list[JsonObject] = field(default_factory=list)
    delete: list[JsonObject] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def decide(config: Config, stored: Sequence[JsonObject]) -> Changes:
    """Touches only what this release wrote, and deletes only what its values turn off."""
    release = f"{config.lease.namespace}/{config.lease.name}"
    others = {runtime["metadata"]["name"]: runtime for runtime in stored}
    ours = {name: others.pop(name) for name in list(others) if _was_written_by(release, others[name]["metadata"])}
    changes = Changes()
    for runtime in config.wanted_runtimes():
        name = runtime.metadata.name
        if name in others:
            changes.warnings.append(
                f"The runtime {name} is left as it is, since this release did not write it. "
                "To replace it, delete it and restart the operator."
            )
        else:
            ours.pop(name, None)
            changes.apply.append(_marked(runtime, release))
    for name, leftover in ours.items():
        if name in config.disabled_runtimes:
            changes.delete.append(leftover["metadata"])
        else:
            changes.warnings.append(
                f"The runtime {name} is no longer in the chart's values. runtimes.{name}.enabled: false deletes it."
            )
    return changes


def _was_written_by(release: str, metadata: JsonObject) -> bool:
    return bool(metadata.get("annotations", {}).get(_RELEASE_ANNOTATION) == release)


def _marked(runtime: FineTuneRuntime, release: str) -> JsonObject:
    metadata = {"name": runtime.metadata.name, "annotations": {_RELEASE_ANNOTATION: release}}
    return runtime.as_written() | {"metadata": metadata}


async def write_runtimes(api: Api, config: Config) -> None:
    changes = decide(config, (await api.request("GET", _COLLECTION))["items"])
    for runtime in changes.apply:
        await api.request(
            "PATCH",
            f"{_COLLECTION}/{runtime['metadata']['name']}",
            runtime,
            content_type="application/apply-patch+yaml",
            fieldManager=MANAGER,
            force="true",
        )
    for metadata in changes.delete:
        await api.request("DELETE", f"{_COLLECTION}/{metadata['name']}", {"preconditions": {"uid": metadata["uid"]}})
        log.info("Deleted the runtime %s, which the chart's values turn off", metadata["name"])
    for warning in changes.warnings:
        log.warning(warning)
