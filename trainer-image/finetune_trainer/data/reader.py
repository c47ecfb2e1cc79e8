"""How a task turns the values of a record into one of its examples."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from finetune_api.base import JsonObject
from finetune_trainer.data.arrow_dataset import T
from finetune_trainer.data.columns import Column

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class SkipRow(Exception):
    """The record is left out and counted. The message completes "skipped 3 rows ..."."""


class SuspectRow(SkipRow):
    """A skip of which there may be only a few, since many mean that the file is misread."""

    def __init__(self, message: str, *, scorable: Any = None) -> None:
        super().__init__(message)
        self.scorable = scorable
        """The example, if it is good enough for evaluation though not for training."""


class BadValue(Exception):
    """A value is of a kind that cannot be meant, so the job fails."""


@dataclass(frozen=True)
class Reader(Generic[T]):
    example: type[T]
    columns: tuple[Column, ...]
    parse: Callable[[str, JsonObject, Callable[[str], None]], T]
    """Takes the id as JSON, the values by role, and a function that counts a repair."""
    content: tuple[str, ...]
    """The fields of an example that training depends on. Checkpoints hold their digest, so this never changes."""
    stratify_by: str | None = None


def well_formed(text: str) -> str:
    """JSON can hold half an emoji, and Arrow cannot. The length stays, and with it every offset."""
    return _LONE_SURROGATE.sub("\ufffd", text)


def as_text(value: Any, role: str) -> str | None:
    if isinstance(value, list | dict):
        raise BadValue(f"the {role} should be text, but is {json.dumps(value, default=str)[:40]}")
    if value is None or value != value:  # NaN is how pandas writes a missing text
        return None
    if isinstance(value, bytes):  # as older Parquet writers store text
        try:
            return value.decode()
        except UnicodeError:
            raise BadValue(f"the {role} should be text, but is binary") from None
    return json.dumps(value) if isinstance(value, bool | float) else well_formed(str(value))
