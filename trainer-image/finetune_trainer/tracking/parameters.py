"""The parameters that a run is given."""

import json
from collections.abc import Iterator, Mapping

from finetune_api.base import JsonObject
from finetune_api.recipe import Recipe
from finetune_api.validation import InvalidResource, parse
from finetune_trainer.runtime.redaction import redacted
from finetune_trainer.tracking.desk import TrackerConfig


def parameters_of(order: TrackerConfig, environment: Mapping[str, str]) -> dict[str, str]:
    given = dict(_flattened(_with_defaults(order.recipe))) if order.recipe else order.script_parameters
    return {name: redacted(value, environment) for name, value in given.items()}


def _with_defaults(written: JsonObject) -> JsonObject:
    try:
        recipe = parse(Recipe, written)
    except InvalidResource:  # a worker fails the job for it
        return written
    return recipe.model_dump(mode="json", exclude_none=True) | {"training": recipe.training.with_defaults()}


def _flattened(fields: JsonObject, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
