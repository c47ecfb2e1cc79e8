"""Changes the fields of a job's spec by their paths, for `--set` and `--grid`."""

import copy
import difflib
import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import yaml

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject
from finetune_api.crd import schema_of
from finetune_api.kubectl_yaml import MAX_DEPTH, InvalidYaml, parse_documents
from finetune_api.messages import one_line
from finetune_client.errors import Unusable

_ENDS = yaml.StreamEndToken | yaml.BlockEndToken
_ANYTHING: JsonObject = {"x-kubernetes-preserve-unknown-fields": True}


@dataclass(frozen=True)
class Override:
    path: str
    value: Any
    """None removes the field."""
    text: str
    """The value as it was typed."""
    problem: str | None = None
    """Why that is no YAML, which does not matter for a field that takes only text."""

    @classmethod
    def of(cls, path: str, value: Any) -> Self:
        return cls(path, value, value if isinstance(value, str) else json.dumps(value, default=str))

    @classmethod
    def parse(cls, argument: str) -> Self:
        path, text = _split("--set", argument, "PATH=VALUE")
        try:
            return cls(path, next(iter(_read(text, f"--set {path}")), None), text.strip())
        except Unusable as error:
            return cls(path, text.strip(), text.strip(), str(error))

    @classmethod
    def parse_all(cls, argument: str) -> list[Self]:
        """The values are the items of a YAML list, so one that has commas itself stands in brackets or quotes."""
        path, text = _split("--grid", argument, "PATH=A,B,C")
        values = _read(listing := f"[{text}]", f"--grid {path}")[0]
        root = yaml.compose(listing, yaml.BaseLoader)
        nodes = root.value if isinstance(root, yaml.SequenceNode) else []
        texts = [listing[node.start_mark.index : node.end_mark.index] for node in nodes]
        if not texts:
            raise Unusable(f"--grid {one_line(path)} needs values, as in PATH=A,B,C.")
        return [cls(path, value, typed) for value, typed in zip(values, texts, strict=True)]

    def for_field(self, schema: JsonObject) -> Any:
        is_as_read = self.text in ("null", "~") or (self.text.startswith(("'", '"')) and isinstance(self.value, str))
        if schema.get("type") == "string" and not (is_as_read and not self.problem):
            return self.text
        if self.problem:
            raise Unusable(self.problem)
        return copy.deepcopy(self.value)

    def __str__(self) -> str:
        return one_line(f"{self.path}={self.text}")


def _split(option: str, argument: str, form: str) -> tuple[str, str]:
    path, _, text = argument.partition("=")
    if not (path and text.strip()):
        raise Unusable(f"{option} {one_line(argument)} is not of the form {form}. The value null removes a field.")
    return path.strip(), text


def _read(text: str, place: str) -> list[Any]:
    try:
        documents = parse_documents(text.encode(errors="surrogateescape"))
    except InvalidYaml as error:
        raise Unusable(f"{one_line(place)}: {error}. Put a text in quotes, within the shell's.") from None
    # YAML would take the rest for a comment, and a value would be cut short or a field removed.
    tokens = list(yaml.scan(text))
    is_cut = (
        text[max(token.end_mark.index for token in tokens if not isinstance(token, _ENDS)) :].strip()
        if documents
        else ""
    )
    if documents[1:] or is_cut or not (documents or text.strip() in ("null", "~")):
        raise Unusable(f"{one_line(place)}: put a text with #, & or --- in quotes, within the shell's.")
    return documents


def overridden(spec: JsonObject, overrides: Iterable[Override]) -> JsonObject:
    """In order. The spec need not be valid, before or after."""
    spec = copy.deepcopy(spec)
    for override in overrides:
        dotted = re.sub(r"\[([^\]]*)\]", r".\1", override.path.removeprefix("spec."))
        steps = [step.replace("\\.", ".") for step in re.split(r"(?<!\\)\.", dotted)]
        if "" in steps or len(steps) > MAX_DEPTH:
            raise Unusable(f"{one_line(override.path)} is not a path such as recipe.training.epochs.")
        spec = _assigned(spec, _spec_schema(), steps, "spec", override)
    return spec


@functools.cache
def _spec_schema() -> JsonObject:
    schema: JsonObject = schema_of(FineTuneJob)["properties"]["spec"]
    return schema


def _assigned(parent: Any, schema: JsonObject, steps: list[str], place: str, override: Override) -> Any:
    """Returns what takes the place of `parent`."""
    if not steps:
        return override.for_field(schema)
    if schema.get("type") == "array" or (schema is _ANYTHING and isinstance(parent, list)):
        return _assigned_in_list(parent if isinstance(parent, list) else [], schema, steps, place, override)
    if "additionalProperties" in schema:  # whose keys may have dots, as nvidia.com/gpu has
        steps, inner = [".".join(steps)], schema["additionalProperties"]
    elif steps[0] in schema.get("properties", {}):
        inner = schema["properties"][steps[0]]
    elif schema.get("x-kubernetes-preserve-unknown-fields"):
        inner = _ANYTHING
    else:
        raise Unusable(one_line(f"{override.path}: {place} has no field {steps[0]}. {_advice(steps[0], schema)}"))
    fields = parent if isinstance(parent, dict) else {}
    value = _assigned(fields.get(steps[0]), inner, steps[1:], f"{place}.{steps[0]}", override)
    if value is None:
        return None if parent is None else {name: item for name, item in fields.items() if name != steps[0]}
    return fields | {steps[0]: value}


def _assigned_in_list(items: list[Any], schema: JsonObject, steps: list[str], place: str, override: Override) -> Any:
    """An item is found by its position from 0, or by its `name`. The next position, or a new name, adds one."""
    step, inner, items = steps[0], schema.get("items", _ANYTHING), list(items)
    names = [item.get("name") if isinstance(item, dict) else None for item in items]
    if re.fullmatch("[0-9]{1,9}", step) and int(step) <= len(items):
        position, new = int(step), None
    elif step in names or ("name" in inner.get("properties", {}) and not step.isdecimal()):
        position, new = [*names, step].index(step), {"name": step}
    else:
        raise Unusable(one_line(f"{override.path}: {place} has no item {step}. It has {len(items)}, counted from 0."))
    is_item = override.value is None or (isinstance(override.value, dict) and "name" in override.value)
    is_variable = place.endswith(".env") and new and not steps[1:] and not is_item
    rest = ["value"] if is_variable else steps[1:]
    value = _assigned([*items, new][position], inner, rest, f"{place}[{step}]", override)
    items[position : position + 1] = [] if value is None else [value]
    return items or None


def _advice(unknown: str, schema: JsonObject) -> str:
    def paths(within: JsonObject, start: str) -> Iterable[str]:
        for name, inner in within.get("properties", {}).items():
            yield start + name
            yield from paths(inner, f"{start}{name}.")

    known = [path for path in paths(_spec_schema(), "") if not path.startswith("podTemplate.")]
    if elsewhere := [path for path in known if path.rpartition(".")[2].lower() == unknown.replace("_", "").lower()]:
        return f"Did you mean {min(elsewhere, key=len)}?"
    if close := difflib.get_close_matches(unknown, schema.get("properties", {}), n=1):
        return f"Did you mean {close[0]}?"
    return f"Its fields are {', '.join(schema['properties'])}." if "properties" in schema else "It is one value."
