"""One row of a data file, before any task has looked at it."""

from dataclasses import dataclass

from finetune_api.base import JsonObject


@dataclass(frozen=True)
class Record:
    place: str
    """For messages, such as `line 7`."""
    fields: JsonObject
