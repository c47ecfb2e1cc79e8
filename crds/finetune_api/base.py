"""What every model of the API shares. A field's docstring is its text in `kubectl explain`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel, to_snake

JsonObject = dict[str, Any]
BUCKET_SCHEMES = ("s3://", "gs://", "az://")

# For error messages, where a regular expression would be a riddle.
PATTERN_MEANINGS: dict[str, str] = {}


def matching(pattern: str, meaning: str, max_length: int) -> Any:
    """The constraints of a text. `meaning` completes "should be ..."."""
    PATTERN_MEANINGS[pattern] = meaning
    return Field(max_length=max_length, pattern=pattern)


_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DNS_MEANING = "lower-case letters and digits, with dashes between them"
DnsLabel = Annotated[str, matching(f"^{_DNS_LABEL}$", _DNS_MEANING, 63)]
DnsName = Annotated[str, matching(rf"^{_DNS_LABEL}(\.{_DNS_LABEL})*$", _DNS_MEANING, 253)]
ShortText = Annotated[str, Field(min_length=1, max_length=253)]
Location = Annotated[str, Field(min_length=1, max_length=1024)]


@dataclass(frozen=True)
class Rule:
    """One constraint, in CEL for the API server and in Python for everywhere else."""

    message: str
    cel: str
    holds: Callable[[Any], bool] | None
    """None for a rule that compares with the stored object, which only the API server has."""
    guard: str | None = None
    """A condition in CEL. Where it is false, the rule holds, and `cel` is not evaluated."""


class Model(BaseModel):
    """Input from a user: as strict about types and spelling as the API server is."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if rule.holds and not rule.holds(self):
                raise ValueError(rule.message)
        return self

    def as_written(self) -> JsonObject:
        """Returns the JSON form, with only the fields that were set."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)


class Record(Model):
    """Written by a program that may be of a later release, so unknown fields are ignored."""

    model_config = ConfigDict(extra="ignore", strict=False)

    def to_json(self) -> JsonObject:
        return self.model_dump(mode="json", exclude_none=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def is_bucket_url(location: str) -> bool:
    return location.startswith(BUCKET_SCHEMES)


def no_url(field: str, *, but: tuple[str, ...] = ()) -> Rule:
    """A URL would otherwise be taken for a folder called `https:`."""

    def holds(model: Model) -> bool:
        location = getattr(model, to_snake(field)) or ""
        return "://" not in location or location.startswith(but)

    others = f" other than {', '.join(but)}" if but else ""
    return Rule(
        f"{field} cannot be a URL{others}: put the files on a volume",
        f"!has(self.{field}) || !self.{field}.contains('://')"
        + "".join(f" || self.{field}.startsWith('{scheme}')" for scheme in but),
        holds,
    )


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
