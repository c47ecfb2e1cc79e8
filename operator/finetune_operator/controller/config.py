"""The configuration file that the chart writes, and the runtimes in it.

The operator creates those runtimes, because Helm cannot in the release that creates their CRD.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from finetune_api import FineTuneRuntime, names
from finetune_api.base import DnsLabel, DnsName, JsonObject, Model
from finetune_api.kubectl_yaml import parse_documents
from finetune_api.validation import InvalidResource, parse
from finetune_operator.kube.client import MANAGER, Api
from finetune_operator.pods.manifests import JobNetworkPolicy
from finetune_operator.pods.template import merge
from finetune_operator.policy.allow import Policy

log = logging.getLogger(__name__)

_RELEASE_ANNOTATION = f"{names.GROUP}/release"
_COLLECTION = f"/apis/{names.API_VERSION}/{names.RUNTIME_PLURAL}"


class Lease(Model):
    namespace: DnsLabel = "default"
    name: DnsName = "finetune-operator"


class Config(Model):
    lease: Lease = Field(default_factory=Lease)
    namespaces: list[DnsLabel] = Field(default_factory=list)
    """Empty, the operator watches all."""
    watch_check_seconds: Annotated[float, Field(gt=0)] = 20
    relist_seconds: Annotated[float, Field(gt=0)] = 60
    api_requests_per_second: Annotated[int, Field(ge=0)] = 0
    allow: Policy = Field(default_factory=Policy)
    job_network_policy: JobNetworkPolicy = Field(default_factory=JobNetworkPolicy)
    progress_interval_seconds: Annotated[float, Field(gt=0)] = 15
    runtimes: list[FineTuneRuntime] = Field(default_factory=list)
    """The bundled ones."""
    runtime_specs: dict[DnsName, JsonObject] = Field(default_factory=dict)
    """Each is merged over the bundled runtime of its name, if there is one. Helm could not merge lists by name."""
    disabled_runtimes: list[DnsName] = Field(default_factory=list)

    def wanted_runtimes(self) -> list[FineTuneRuntime]:
        bundled = {runtime.metadata.name: runtime.spec.as_written() for runtime in self.runtimes}
        return [
            _runtime(name, merge(bundled.get(name, {}), self.runtime_specs.get(name, {})))
            for name in bundled | self.runtime_specs
        ]


def _runtime(name: str, spec: JsonObject) -> FineTuneRuntime:
    document = {"apiVersion": names.API_VERSION, "kind": "FineTuneRuntime", "metadata": {"name": name}, "spec": spec}
    try:
        return parse(FineTuneRuntime, document)
    except InvalidResource as error:
        raise InvalidResource([f"the runtime {name}: {problem}" for problem in error.problems]) from None


def load_config(path: Path) -> Config:
    documents = parse_documents(path.read_bytes())
    config = parse(Config, documents[0] if documents else {})
    config.wanted_runtimes()  # so that a wrong one stops the operator before it writes any
    return config


@dataclass
class Changes:
    apply: list[JsonObject] = field(default_factory=list)
    delete: list[JsonObject] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def decide(config: Config, stored: Sequence[JsonObject]) -> Changes:
    """Touches only what this release wrote, and deletes only what its values turn off."""
    release = f"{config.lease.namespace}/{config.lease.name}"
    others = {runtime["metadata"]["name"]: runtime for runtime in stored}
    owners = {name: found["metadata"].get("annotations", {}).get(_RELEASE_ANNOTATION) for name, found in others.items()}
    ours = {name: others.pop(name) for name, owner in owners.items() if owner == release}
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
