"""Turns a JSON object into a model, or into errors that name the fields."""

import difflib
import reprlib
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from finetune_api.base import PATTERN_MEANINGS, Model

M = TypeVar("M", bound=Model)


class InvalidResource(ValueError):
    def __init__(self, problems: list[str]) -> None:
        super().__init__("; ".join(problems))
        self.problems = problems


def parse(model: type[M], document: object) -> M:
    try:
        # By name, `learning_rate` would pass here and be refused by the API server.
        return model.model_validate(document, by_name=False)
    except ValidationError as error:
        complaints: dict[str, list[str]] = {}
        for detail in error.errors():
            path = _path(detail, document)
            complaints.setdefault(path, []).append(_complaint(detail, model))
        raise InvalidResource(
            [(f"{path}: " if path else "") + ", or ".join(texts) for path, texts in complaints.items()]
        ) from None


def _path(detail: ErrorDetails, value: Any) -> str:
    """Walks the document, because pydantic's location also names the members of unions."""
    path = ""
    for step in detail["loc"]:
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or detail["type"] == "missing"):
            path, value = f"{path}.{step}", value.get(step)
    return path.lstrip(".")


def _complaint(detail: ErrorDetails, model: type[Model]) -> str:
    found = reprlib.repr(detail["input"])
    match detail["type"]:
        case "missing":
            return "is required"
        case "extra_forbidden":
            known = _fields_at(model, detail["loc"][:-1])
            close = difflib.get_close_matches(str(detail["loc"][-1]), known, n=1)
            return "unknown field" + (f"; did you mean {close[0]}?" if close else "")
        case "value_error":
            return detail["msg"].removeprefix("Value error, ")
        case "model_type" | "dict_type":
            return f"should be a mapping of fields (found {found})"
        case "string_pattern_mismatch":
            return f"should be {PATTERN_MEANINGS[detail['ctx']['pattern']]} (found {found})"
        case "string_type" if isinstance(detail["input"], int | float):
            return f"should be a string (found {found}; put it in quotes)"
        case _:
            return f"{detail['msg'].split(' ', 1)[1]} (found {found})"


def _model_in(annotation: Any) -> type[Model] | None:
    if isinstance(annotation, type) and issubclass(annotation, Model):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)


def _fields_at(model: type[Model], location: tuple[int | str, ...]) -> list[str]:
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    steps = tuple(step for step in location if isinstance(step, str))
    if not steps:
        return list(fields)
    inner = _model_in(fields[steps[0]].annotation)
    return _fields_at(inner, steps[1:]) if inner else []
