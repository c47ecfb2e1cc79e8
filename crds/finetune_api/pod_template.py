"""The parts of a pod that a job or a runtime can set.

The fields of the pod and of its containers are listed, so that a misspelt one is refused on apply and a
field that a later Kubernetes adds cannot slip past the operator's limits. What lies deeper is checked by
the API server when the operator creates the pod.
"""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema

from finetune_api.base import DnsLabel, DnsName, JsonObject, Model, Rule, ShortText, matching
from finetune_api.names import RESERVED_VARIABLES

_PATTERN = r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$"
_MAX_LENGTH = 32
_MAX_NUMBER = 2**53
_SCALES = {
    "": 1.0,
    **{suffix: 1000.0**-power for power, suffix in enumerate("mun", 1)},
    **{suffix: 1000.0**power for power, suffix in enumerate("kMGTPE", 1)},
    **{f"{suffix}i": 1024.0**power for power, suffix in enumerate("KMGTPE", 1)},
}


def parse_quantity(quantity: object) -> float:
    if isinstance(quantity, int | float) and not isinstance(quantity, bool):
        if not 0 <= quantity <= _MAX_NUMBER:
            raise ValueError(f"should be from 0 to {_MAX_NUMBER}")
        return quantity
    text = str(quantity)
    match = re.fullmatch(_PATTERN, text) if len(text) <= _MAX_LENGTH else None
    if not match:
        raise ValueError(f"{text[:_MAX_LENGTH]!r} is not a quantity such as 2, 500m or 12Gi")
    suffix = match[2] or ""
    return float(match[1]) * _SCALES[suffix] if suffix in _SCALES else float(text)


def _checked(quantity: object) -> object:
    parse_quantity(quantity)
    return quantity


# A CRD has no type for "number or string", and int-or-string would refuse `cpu: 0.5`, which a pod
# takes. So the schema has no type, and the other types are ruled out by bounds that cannot be met.
_SCHEMA = {
    "x-kubernetes-preserve-unknown-fields": True,
    "pattern": _PATTERN,
    "maxLength": _MAX_LENGTH,
    "minimum": 0,
    "maximum": _MAX_NUMBER,
    "allOf": [
        {"not": {"enum": [True, False]}},
        {"minItems": 1, "maxItems": 0, "minProperties": 1, "maxProperties": 0},
    ],
}

Quantity = Annotated[int | float | str, PlainValidator(_checked), WithJsonSchema(_SCHEMA)]


def _names_differ(items: list[Any]) -> list[Any]:
    names = [item.name for item in items]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"the name {repeated!r} is used twice")
    return items


KEYED_BY_NAME = Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]})
NAMES_DIFFER = AfterValidator(_names_differ)

Objects = Annotated[list[JsonObject], Field(max_length=128)]
Amounts = Annotated[dict[str, Quantity], Field(max_length=32)]
Image = Annotated[str, matching(r"^[!-~]+$", "the name of an image, with no spaces", 512)]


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
    name: Annotated[
        str, matching(r"^[-._a-zA-Z][-._a-zA-Z0-9]*$", "letters, digits, _, - and ., and not begin with a digit", 253)
    ]
    """The variable's name."""
    value: Annotated[str, matching(r"^[^\x00]*$", "text with no NUL character", 32_768)] | None = None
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
