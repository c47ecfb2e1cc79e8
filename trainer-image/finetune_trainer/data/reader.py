"""Reads files into the values that a task asks for by role, and says how the task parses them into examples."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic

from finetune_api.base import JsonObject
from finetune_trainer.data.arrow_dataset import T
from finetune_trainer.data.columns import ID, Column, ColumnSpec, Record, normalised
from finetune_trainer.data.formats import read_table
from finetune_trainer.runtime.errors import InvalidInput

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_RECORDS_FOR_COLUMNS = 1000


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


@dataclass(frozen=True)
class Values:
    file: Path
    place: str
    id: str
    """As JSON. Without a column for it, the row's position among all the files."""
    by_role: JsonObject


class ValueReader:
    """Once it has read a file, it knows the columns and holds later files to them."""

    def __init__(self, wanted: ColumnSpec) -> None:
        self._wanted = replace(wanted, columns=[*wanted.columns, ID])
        self._columns: dict[str, str] = {}
        self.unused_columns: list[str] = []
        self.class_names: Sequence[str] | None = None

    def read(self, files: Sequence[Path], name: str) -> Iterator[Values]:
        positions = itertools.count()
        roles: set[str] | None = None
        for file in files:
            records, columns = self._open(file)
            if not columns:
                continue  # Spark writes empty parts
            if roles not in (None, columns.keys()):
                raise InvalidInput(f"{file} has other columns than the files before it: {self.describe_columns()}.")
            roles = set(columns)
            for record in records:
                by_role = {role: _value(record, column) for role, column in columns.items()}
                position, given = next(positions), by_role.pop("id", None)
                identity = json.dumps(position if given in (None, "") else given, ensure_ascii=False, default=str)
                yield Values(file, record.place, well_formed(identity), by_role)
        if roles is None:
            raise InvalidInput(f"{name} has no rows.")

    def describe_columns(self) -> str:
        used = ", ".join(f"{role}={name}" for role, name in self._columns.items())
        return f"{used}; other columns: {', '.join(self.unused_columns[:20]) or 'none'}"

    def _open(self, file: Path) -> tuple[Iterator[Record], dict[str, str]]:
        table = read_table(file, self._wanted)
        head = list(itertools.islice(table.records, _RECORDS_FOR_COLUMNS))
        if not head:
            return iter(()), {}
        present = list(dict.fromkeys(name for record in head for name in record.fields))
        # A position means the first file's column, since JSON objects can list their keys in any order.
        known = {role: name for role, name in self._columns.items() if role in self._wanted.chosen and name in present}
        wanted = self._wanted if table.is_ordered else replace(self._wanted, chosen={**self._wanted.chosen, **known})
        self._columns = wanted.find(present, str(file))
        self.unused_columns = [name for name in present if name not in self._columns.values()]
        if names := table.class_names.get(self._columns.get("label", "")):
            if self.class_names not in (None, names):
                raise InvalidInput(f"{file} numbers its classes differently from the files before it: {names[:10]}.")
            self.class_names = names
        return itertools.chain(head, table.records), self._columns


def _value(record: Record, column: str) -> object:
    """Each JSON row names its columns again, and rows from two sources may spell them differently."""
    if column in record.fields:
        return record.fields[column]
    return next((value for name, value in record.fields.items() if normalised(name) == normalised(column)), None)
