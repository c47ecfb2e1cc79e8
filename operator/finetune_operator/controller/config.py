"""The operator's configuration file, which the chart writes."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from finetune_api import FineTuneRuntime, names
from finetune_api.base import DnsLabel, DnsName, JsonObject, Model
from finetune_api.kubectl_yaml import parse_documents
from finetune_api.validation import InvalidResource, parse
from finetune_operator.pods.merge import merge
from finetune_operator.policy.allow import Policy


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
