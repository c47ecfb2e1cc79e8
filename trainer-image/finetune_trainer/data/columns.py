"""A data file as records with named columns, and which column plays which role in a task."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from finetune_api.base import JsonObject
from finetune_api.messages import one_line
from finetune_trainer.runtime.errors import InvalidInput


@dataclass(frozen=True)
class Column:
    role: str
    """Its key in `data.columns`."""
    usual_names: tuple[str, ...]
    required: bool = True
    is_text: bool = False
    """It holds free text, which a bare separator can cut in two."""
    certain_names: tuple[str, ...] = ()
    """Under any other name, it may be confused with an unused column."""
    newer_names: tuple[str, ...] = ()
    """The usual names that release 0.3.0 did not know."""
    form: str = ""
    """For a task whose data has several forms: the one that requires this column. The first complete one is read."""
    is_list: bool = False
    beside: tuple[str, ...] = ()
    """An optional column is looked for only if one of these earlier roles is found."""


ID = Column("id", ("id", "idx", "uid", "guid", "qid"), required=False)


@dataclass(frozen=True)
class ColumnSpec:
    """The columns that a task needs, and what the user said about them."""

    columns: Sequence[Column]
    chosen: Mapping[str, int | str]
    header: bool | None = None
    encoding: str | None = None
    legacy: bool = False
    """Read as release 0.3.0 did, so that its checkpoint resumes with the rows that it was made with."""
    keeps_everything: bool = False
    """Blank rows and all columns are read, to be written out again."""
    column_setting: str = "data.columns.{}"
    header_setting: str = "data.header"
    encoding_setting: str = "data.encoding"
    """How messages call the three settings."""

    @classmethod
    def by_options(
        cls, columns: Sequence[Column], chosen: Mapping[str, int | str], header: bool | None, encoding: str | None
    ) -> Self:
        """For a command, whose user has no job file."""
        settings = "--column {}=COLUMN", "--header or --no-header", "--encoding"
        return cls(columns, chosen, header, encoding, False, False, *settings)

    def names_of(self, column: Column) -> Sequence[str]:
        """The names under which a column is looked for, best first."""
        if isinstance(choice := self.chosen.get(column.role), str):
            return [choice]
        return [name for name in column.usual_names if not (self.legacy and name in column.newer_names)]

    @property
    def positions(self) -> list[int]:
        return [choice for choice in self.chosen.values() if isinstance(choice, int)]

    def uncertain_role(self, found: Mapping[str, str]) -> str | None:
        """The role whose column was chosen by a name that may also suit other columns."""
        unchosen = (column for column in self.columns if column.certain_names and column.role not in self.chosen)
        return next((c.role for c in unchosen if c.role in found and not match(c.certain_names, [found[c.role]])), None)

    def wants(self, name: str) -> bool:
        """Whether a field of this name holds one of the task's inputs."""
        return any(match(self.names_of(column), [name]) for column in self.columns if column is not ID)

    @cached_property
    def known_names(self) -> set[str]:
        usual = (name for column in self.columns for name in column.usual_names)
        return {normalised(name) for name in (*usual, *self.chosen.values()) if isinstance(name, str)}

    def names_among(self, cells: Sequence[str]) -> int:
        """Counts the cells that are the name of a wanted column."""
        return len(self.known_names.intersection(map(normalised, cells)))

    @property
    def required_count(self) -> int:
        return sum(column.required for column in self._forms[0].columns)

    @property
    def needs_names(self) -> bool:
        by_name = any(isinstance(choice, str) for choice in self.chosen.values())
        columns = [column for column in self._forms[0].columns if column.required]
        return by_name or any(column.role not in self.chosen for column in columns)

    @cached_property
    def _forms(self) -> list["ColumnSpec"]:
        """One for each form that has all the chosen columns."""
        found = []
        for form in dict.fromkeys(column.form for column in self.columns if column.form):
            own = [
                replace(c, required=c.required or bool(c.form), form="") for c in self.columns if c.form in ("", form)
            ]
            if self.chosen.keys() <= {ID.role, *(column.role for column in own)}:
                found.append(replace(self, columns=own))
        if not found and any(column.form for column in self.columns):
            settings = " and ".join(self.column_setting.format(role) for role in self.chosen if role != ID.role)
            raise InvalidInput(f"{settings} do not go together. Choose {self._described_forms}.")
        return found or [self]

    @property
    def _described_forms(self) -> str:
        forms = dict.fromkeys(column.form for column in self.columns if column.form)
        return ", or ".join(" and ".join(c.role for c in self.columns if c.form == form) for form in forms)

    def find(self, present: Sequence[str], file: str) -> dict[str, str]:
        """Returns the column's name for each role that has one."""
        if not self._forms[1:]:
            return self._forms[0]._find(present, file)
        for form in self._forms:
            with contextlib.suppress(InvalidInput):
                return form._find(present, file)
        raise InvalidInput(
            f"{file} needs the columns {self._described_forms}. Its columns are: {listed(present, 20) or 'none'}. "
            f"Give their names, or their positions from 0, as in {self.column_setting.format(self.columns[0].role)}."
        )

    def _find(self, present: Sequence[str], file: str) -> dict[str, str]:
        listing = f"Its columns are: {listed(present, 20) or 'none'}."
        found: dict[str, str] = {}
        for role, choice in self.chosen.items():
            setting = self.column_setting.format(role)
            if isinstance(choice, int):
                name = present[choice] if choice < len(present) else None
            else:
                name = choice if choice in present else match([choice], present)
            if name is None:
                raise InvalidInput(f"{file} has no column {choice!r}, which {setting} names. {listing}")
            if name in found.values():
                raise InvalidInput(f"{setting} gives the column {name!r} two roles.")
            found[role] = name
        for column in self.columns:
            if column.role in found or (column.beside and found.keys().isdisjoint(column.beside)):
                continue
            name = match(self.names_of(column), [name for name in present if name not in found.values()])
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


def match(candidates: Sequence[str], present: Collection[str]) -> str | None:
    matches = (name for wanted in candidates for name in present if normalised(name) == normalised(wanted))
    return next(matches, None)


def shown(text: str) -> str:
    """A user's text, cut and escaped for a message."""
    return one_line(text[:37] + "..." if text[40:] else text)


def listed(texts: Sequence[str], most: int = 10) -> str:
    return ", ".join(map(shown, texts[:most])) + (", ..." if texts[most:] else "")


@dataclass(slots=True)
class Record:
    place: str
    """For messages, such as `line 7`."""
    fields: JsonObject
    size: int = 0
    """About how many characters it takes in memory."""
    error: str | None = None
    """Why its cells do not match the columns, if they do not."""
    unlabelled: str | None = None
    """Completes "3 rows ...", if the file itself says that the row has no label to use."""


@dataclass(frozen=True)
class Table:
    records: Iterator[Record]
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """What the numbers in a column stand for, where the file says so. It is filled once a record has been read."""
    is_ordered: bool = True
    """Whether the file fixes the order of its columns."""
    types: Mapping[str, Any] = field(default_factory=dict)
    """The Arrow types of the columns, where the file has them. It is filled like `class_names`."""
