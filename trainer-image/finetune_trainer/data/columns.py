"""A data file as records with named columns, and which column plays which role in a task."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from finetune_api.base import JsonObject
from finetune_trainer.runtime.errors import InvalidInput


@dataclass(frozen=True)
class Column:
    role: str
    """Its key in `data.columns`."""
    usual_names: tuple[str, ...]
    required: bool = True


ID = Column("id", ("id", "idx", "uid", "guid", "qid"), required=False)


@dataclass(frozen=True)
class ColumnSpec:
    """The columns that a task needs, and what the user said about them."""

    columns: Sequence[Column]
    chosen: Mapping[str, int | str]
    header: bool | None = None
    column_setting: str = "data.columns.{}"
    header_setting: str = "data.header"
    """How messages call the two settings."""

    @classmethod
    def by_options(cls, columns: Sequence[Column], chosen: Mapping[str, int | str], header: bool | None) -> Self:
        """For a command, whose user has no job file."""
        return cls(columns, chosen, header, "--column {}=COLUMN", "--header or --no-header")

    def names_among(self, cells: Sequence[str]) -> int:
        """Counts the cells that are the name of a wanted column."""
        usual = (name for column in self.columns for name in column.usual_names)
        names = {normalised(name) for name in (*usual, *self.chosen.values()) if isinstance(name, str)}
        return len(names & set(map(normalised, cells)))

    @property
    def needs_names(self) -> bool:
        by_name = any(isinstance(choice, str) for choice in self.chosen.values())
        return by_name or any(column.required and column.role not in self.chosen for column in self.columns)

    def find(self, present: Sequence[str], file: str) -> dict[str, str]:
        """Returns the column's name for each role that has one."""
        listing = f"Its columns are: {', '.join(name[:40] for name in present[:20]) or 'none'}."
        found: dict[str, str] = {}
        for role, choice in self.chosen.items():
            setting = self.column_setting.format(role)
            if isinstance(choice, int):
                name = present[choice] if choice < len(present) else None
            else:
                name = choice if choice in present else _match([choice], present)
            if name is None:
                raise InvalidInput(f"{file} has no column {choice!r}, which {setting} names. {listing}")
            if name in found.values():
                raise InvalidInput(f"{setting} gives the column {name!r} two roles.")
            found[role] = name
        for column in self.columns:
            if column.role in found:
                continue
            name = _match(column.usual_names, [name for name in present if name not in found.values()])
            if name is not None:
                found[column.role] = name
            elif column.required:
                raise InvalidInput(
                    f"{file} has no {column.role} column. {listing} Give its name, or its position from 0, "
                    f"in {self.column_setting.format(column.role)}."
                )
        return found


def normalised(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", name).casefold()


def _match(candidates: Sequence[str], present: Sequence[str]) -> str | None:
    matches = (name for wanted in candidates for name in present if normalised(name) == normalised(wanted))
    return next(matches, None)


@dataclass(frozen=True)
class Record:
    place: str
    """For messages, such as `line 7`."""
    fields: JsonObject


@dataclass(frozen=True)
class Table:
    records: Iterator[Record]
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """What the numbers in a column stand for, where the file says so. It is filled once a record has been read."""
    is_ordered: bool = True
    """Whether the file fixes the order of its columns."""
