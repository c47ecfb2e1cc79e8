"""The `metadata` of a resource."""

from pydantic import Field

from finetune_api.base import DnsLabel, DnsName, JsonObject, Model


class Metadata(Model):
    """Kubernetes' ObjectMeta. All of its fields are listed, so that a misspelt one is refused."""

    name: DnsName
    namespace: DnsLabel = "default"
    uid: str = ""
    generation: int = 1
    resource_version: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    generate_name: str | None = None
    self_link: str | None = None
    finalizers: list[str] | None = None
    owner_references: list[JsonObject] | None = None
    managed_fields: list[JsonObject] | None = None
