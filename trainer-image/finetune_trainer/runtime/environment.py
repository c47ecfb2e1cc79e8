"""Reads what the operator asks of this node. It may be of a later release than the image."""

import contextlib
import json
from collections.abc import Iterator, Mapping

from finetune_api.messages import Assignment
from finetune_api.names import ASSIGNMENT_VARIABLE, SCRIPT_VARIABLE_PREFIX
from finetune_api.recipe import Recipe
from finetune_api.script import Script
from finetune_api.validation import parse
from finetune_trainer.runtime.errors import InvalidInput


def read_assignment(environment: Mapping[str, str]) -> Assignment:
    with _understood():
        return Assignment.model_validate_json(environment[ASSIGNMENT_VARIABLE])


def read_recipe(assignment: Assignment) -> Recipe:
    with _understood():
        return parse(Recipe, assignment.recipe)


def read_script(assignment: Assignment, environment: Mapping[str, str]) -> Script | None:
    parts = [environment[f"{SCRIPT_VARIABLE_PREFIX}{index}"] for index in range(assignment.script_parts or 0)]
    with _understood():
        return parse(Script, json.loads("".join(parts))) if parts else None


@contextlib.contextmanager
def _understood() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidInput(f"The trainer image is too old for this job. Use a newer one. ({error})") from None
