"""The parts of a pod that a job or a runtime can set.

The fields of the pod and of its containers are listed, so that a misspelt one is refused on apply and a
field that a later Kubernetes adds cannot slip past the operator's limits. What lies deeper is checked by
the API server when the operator creates the pod.
"""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from finetune_api.base import DnsLabel, DnsName, JsonObject, Model, Rule, ShortText
from finetune_api.names import RESERVED_VARIABLES
from finetune_api.quantity import Quantity


def _names_differ(items: list[Any]) -> list[Any]:
    names = [item.name for item in items]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"the name {repeated!r} is used twice")
    return items


KEYED_BY_NAME = Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]})
NAMES_DIFFER = AfterValidator(_names_differ)

Objects = Annotated[list[JsonObject], Field(max_length=128)]
Amounts = Annotated[dict[str, Quantity], Field(max_length=32)]
Image = Annotated[str, Field(max_length=512, pattern=r"^[!-~]+$")]


class Resources(Model):
    limits: Amounts | None = None
    """The most that a node may use, such as `cpu`, `memory` and `nvidia.com/gpu`."""
    requests: Amounts | None = None
    """What the scheduler reserves for a node."""


class KeyRef(Model):
    name: DnsName
    """The object's name."""
    key: ShortText
    """The key to read."""
    optional: bool | None = None
    """Lets the pod start without the object or the key."""


class EnvSource(Model):
    secret_key_ref: KeyRef | None = None
    """A key of a Secret."""
    config_map_key_ref: KeyRef | None = None
    """A key of a ConfigMap."""
    field_ref: JsonObject | None = None
    """A field of the pod."""
    resource_field_ref: JsonObject | None = None
    """A limit or request of the container."""


class EnvVar(Model):
    name: Annotated[str, Field(max_length=253, pattern=r"^[-._a-zA-Z][-._a-zA-Z0-9]*$")]
    """The variable's name."""
    value: Annotated[str, Field(max_length=32_768, pattern=r"^[^\x00]*$")] | None = None
    """Its value."""
    value_from: EnvSource | None = None
    """Where the kubelet reads its value."""

    rules = (
        Rule(
            "name is one that the operator sets, for the rendezvous or the trainer",
            f"!(self.name in {list(RESERVED_VARIABLES)})",
            lambda variable: variable.name not in RESERVED_VARIABLES,
        ),
        Rule(
            "set value or valueFrom, not both",
            "!(has(self.value) && has(self.valueFrom))",
            lambda variable: variable.value is None or variable.value_from is None,
        ),
    )


Env = Annotated[list[EnvVar], Field(max_length=128), KEYED_BY_NAME, NAMES_DIFFER]


class Container(Model):
    name: DnsLabel
    image: Image | None = None
    image_pull_policy: str | None = None
    command: list[str] | None = None
    args: list[str] | None = None
    working_dir: str | None = None
    env: Env | None = None
    env_from: Objects | None = None
    ports: Objects | None = None
    resources: Resources | None = None
    volume_mounts: Objects | None = None
    security_context: JsonObject | None = None
    lifecycle: JsonObject | None = None
    liveness_probe: JsonObject | None = None
    readiness_probe: JsonObject | None = None
    startup_probe: JsonObject | None = None


class InitContainer(Container):
    restart_policy: str | None = None


class PodSpec(Model):
    containers: Annotated[list[Container], Field(max_length=16), KEYED_BY_NAME, NAMES_DIFFER] | None = None
    init_containers: Annotated[list[InitContainer], Field(max_length=16), KEYED_BY_NAME, NAMES_DIFFER] | None = None
    volumes: Objects | None = None
    affinity: JsonObject | None = None
    node_selector: dict[str, str] | None = None
    tolerations: Objects | None = None
    topology_spread_constraints: Objects | None = None
    priority_class_name: str | None = None
    scheduler_name: str | None = None
    scheduling_gates: Objects | None = None
    runtime_class_name: str | None = None
    image_pull_secrets: Objects | None = None
    service_account_name: DnsName | None = None
    automount_service_account_token: bool | None = None
    enable_service_links: bool | None = None
    security_context: JsonObject | None = None
    share_process_namespace: bool | None = None
    dns_config: JsonObject | None = None
    dns_policy: str | None = None
    host_aliases: Objects | None = None
    host_network: bool | None = None
    host_pid: bool | None = Field(None, alias="hostPID")
    host_ipc: bool | None = Field(None, alias="hostIPC")
    host_users: bool | None = None


class PodMetadata(Model):
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class PodTemplate(Model):
    metadata: PodMetadata | None = None
    """Labels and annotations for every pod."""
    spec: PodSpec | None = None
    """As in a pod. The main container is called `trainer`."""
