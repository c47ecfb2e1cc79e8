"""Reads files into the values that a task asks for by role, and says how the task parses them into examples."""

import itertools
import json
import re
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple

import numpy as np

from finetune_api.base import JsonObject
from finetune_api.recipe import Data
from finetune_trainer.data.arrow_dataset import T, take_chunk
from finetune_trainer.data.columns import ID, Column, ColumnSpec, Record, Table, listed, match, normalised, shown
from finetune_trainer.data.counts import Misplaced, RowCounts, Tally
from finetune_trainer.data.files import is_unmarked_utf8
from finetune_trainer.data.formats import is_text, read_table
from finetune_trainer.data.validation import Facts, Finding
from finetune_trainer.runtime.errors import InvalidInput

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
MAX_TEXT_CHARACTERS = 2**22
_RECORDS_FOR_COLUMNS = 1000
_MOST_KEYS = 1000
_MAX_CANDIDATE_PAIRS = 200_000
_LONGEST_CLASS = 60


class UnlabelledRow(Exception):
    """The row is left out and counted. The message completes "3 rows ..."."""


class UnusableRow(Exception):
    """The same, for a row that lacks something other than its label."""

    def __init__(self, message: str, *, scorable: Any = None) -> None:
        super().__init__(message)
        self.scorable = scorable
        """The example, if it is good enough for evaluation though not for training."""


class BadValue(Exception):
    """A value is of a kind that cannot be meant, so the job fails."""


@dataclass(frozen=True)
class Parsing:
    """What a task's parser has beside the row."""

    data: Data
    counts: RowCounts
    legacy: bool


@dataclass(frozen=True)
class Reader(Generic[T]):
    """All that a task says about its data. It needs no torch."""

    example: type[T]
    columns: tuple[Column, ...]
    parse: Callable[[str, JsonObject, Parsing], T]
    """Takes the id as JSON, and the values by role."""
    rules: Callable[[Facts], Iterable[Finding]]
    """The task's part of `validation.check`."""
    content: tuple[str, ...]
    """The fields of an example that training depends on. Checkpoints hold their digest, so this never changes."""
    inputs: tuple[str, ...]
    """The fields that the model reads. Two examples that agree in these are the same example."""
    split_by: tuple[str, ...]
    """The fields that decide an example's side under `evalFraction`."""
    stratify_by: str | None = None
    unlabelled: Callable[[Data, Sequence[RowCounts], bool], Collection[str]] = lambda *_: ()
    """The values of `stratify_by` that mean "no label". It takes the counts, and whether the job only evaluates."""
    labels_of: Callable[[T], Iterable[str]] | None = None
    """For a task whose example can have several labels, to count them."""
    head: str = "ForSequenceClassification"
    """How the architecture of a model ends whose head is for this task."""
    model_settings: Callable[[Callable[[str], Any]], JsonObject] | None = None
    """Reads what else the task needs from a pretrained model's JSON files. A file that is missing is None."""

    def spec_for(self, data: Data, *, legacy: bool = False) -> ColumnSpec:
        """A list of columns for one role becomes the roles `labels[0]`, `labels[1]` and so on, in place of `label`."""
        columns = self.columns
        chosen: dict[str, str | int] = {}
        for role, choice in data.columns.as_written().items():
            if isinstance(choice, list):
                each = {f"{role}[{position}]": one for position, one in enumerate(choice)}
                columns = (*(c for c in columns if c.role != "label"), *(Column(name, ()) for name in each))
                chosen |= each
            else:
                chosen[role] = choice
        return ColumnSpec(columns, chosen, data.header, data.encoding, legacy)


def well_formed(text: str) -> str:
    """JSON can hold half an emoji, and Arrow cannot. The length stays, and with it every offset."""
    return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text)


def as_text(value: Any, role: str) -> str | None:
    if isinstance(value, str | bytes) and len(value) > MAX_TEXT_CHARACTERS:
        raise BadValue(f"the {role} has more than {MAX_TEXT_CHARACTERS:,} characters. Shorten or remove the row")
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


class Values(NamedTuple):
    file: Path
    id: str
    """As JSON. Without a column for it, the row's position among all the files."""
    by_role: JsonObject
    record: Record


class ValueReader:
    """Once it has read a file, it knows the columns and holds later files to them."""

    def __init__(self, wanted: ColumnSpec) -> None:
        self._wanted = replace(wanted, columns=[*wanted.columns, ID])
        self._inputs = [column.role for column in wanted.columns if column.required or column.is_text or column.form]
        self._columns: dict[str, str] = {}
        self._class_names: Sequence[str] | None = None
        self._uncertain: str | None = None

    def read(self, files: Sequence[Path], counts: RowCounts) -> Iterator[Values]:
        """`counts` is complete once the last row has been taken."""
        ids, usually_filled, roles = array("q"), set[str](), None
        for file in files:
            prefix, before = f"{shown(file.name)}, " if files[1:] else "", counts.total
            for record in self._records(file, counts, roles):
                counts.total += 1
                counts.place = prefix + record.place
                if record.error:
                    counts.malformed = counts.malformed or Tally(0, f"{counts.place}: {record.error}")
                    counts.malformed.count += 1
                    continue
                by_role = {role: _value(record, column) for role, column in self._columns.items()}
                identity = _identity(by_role.pop("id", None), counts)
                if "id" in self._columns:
                    ids.append(hash(identity.strip('"')))
                if counts.unused_columns and not record.unlabelled:
                    self._inspect_unused(record, by_role, counts, usually_filled)
                yield Values(file, identity, by_role, record)
            counts.rows_by_file.append(counts.total - before)
            roles = set(counts.columns) or None  # Spark writes empty parts
        if not counts.total:
            raise InvalidInput(f"{counts.name} has no rows.")
        counts.elsewhere = {pair: tally for pair, tally in counts.elsewhere.items() if pair[1] not in usually_filled}
        if repeats := len(ids) - len(np.unique(ids)):
            counts.odd_ids["whose id an earlier row has"] = Tally(repeats, "")

    def _records(self, file: Path, counts: RowCounts, roles: Collection[str] | None) -> Iterator[Record]:
        """Keeps the columns up to date, since a JSON file can bring a new one in any row."""
        table = read_table(file, self._wanted)
        head = take_chunk(table.records, lambda record: record.size, _RECORDS_FOR_COLUMNS, MAX_TEXT_CHARACTERS)
        if not head:
            return
        present = dict.fromkeys(name for record in head for name in record.fields)
        wanted = self._wanted_in(table, present)
        has_other_encoding = wanted.encoding and not re.fullmatch("(?i)u(tf)?[-_]?8.*", wanted.encoding)
        if has_other_encoding and is_text(file) and is_unmarked_utf8(file):
            counts.utf8_files.append(file.name)
        # An optional column that the user has named may still come.
        awaited = [
            c.role for c in wanted.columns if not (table.is_ordered or c.required or c.form) and c.role in wanted.chosen
        ]

        def find_columns(*, is_last: bool = False) -> None:
            absent = [r for r in awaited if isinstance(name := wanted.chosen[r], str) and not match([name], present)]
            chosen = {role: choice for role, choice in wanted.chosen.items() if is_last or role not in absent}
            columns = [column for column in wanted.columns if is_last or column.role not in absent]
            found = replace(wanted, columns=columns, chosen=chosen | settled).find(list(present), str(file))
            settled.update(found)
            counts.columns = self._columns = found
            used = set(map(normalised, found.values()))
            counts.unused_columns = [name for name in present if normalised(name) not in used]

        settled: dict[str, str] = {}
        find_columns()
        self._uncertain = self._wanted.uncertain_role(self._columns)
        counts.types = dict(table.types) | counts.types
        if names := table.class_names.get(self._columns.get("label") or self._columns.get("tags", "")):
            if self._class_names not in (None, names):
                raise InvalidInput(f"{file} numbers its classes differently from the files before it: {listed(names)}.")
            counts.class_names = self._class_names = names
        yield from head
        for record in table.records:
            if not (wanted.legacy or record.fields.keys() <= present.keys() or len(present) > _MOST_KEYS):
                present |= dict.fromkeys(record.fields)
                find_columns()
            yield record
        find_columns(is_last=True)
        if roles and set(roles) != self._columns.keys():
            raise InvalidInput(f"{file} has other columns than the files before it: {describe_columns(counts)}.")

    def _wanted_in(self, table: Table, present: Collection[str]) -> ColumnSpec:
        """A position means the first file's column, since JSON objects can list their keys in any order."""
        known = {role: name for role, name in self._columns.items() if role in self._wanted.chosen and name in present}
        return self._wanted if table.is_ordered else replace(self._wanted, chosen={**self._wanted.chosen, **known})

    def _inspect_unused(self, record: Record, by_role: JsonObject, counts: RowCounts, usually_filled: set[str]) -> None:
        """Looks for signs that a value which the task needs is in a column that it does not read."""
        filled = {name: value for name in counts.unused_columns if is_filled(value := record.fields.get(name))}
        missing = [role for role in self._inputs if role in by_role and not is_filled(by_role[role])]
        if not missing:
            usually_filled.update(filled)
        for role, name in itertools.product(missing, filled):
            first = Misplaced(0, counts.place, filled[name], self._columns[role] not in record.fields)
            counts.elsewhere.setdefault((role, name), first).count += 1
        for name, value in filled.items() if self._uncertain else ():
            if (pairs := counts.label_candidates.setdefault(name, set())) is not None:
                value = value[0] if isinstance(value, list) and len(value) == 1 else value
                is_short = not isinstance(value, list | dict) and len(text := str(value)) <= _LONGEST_CLASS
                if is_short and len(pairs) * len(counts.label_candidates) < _MAX_CANDIDATE_PAIRS:
                    pairs.add((text, str(by_role[self._uncertain or ""])[:_LONGEST_CLASS]))
                else:
                    counts.label_candidates[name] = None


def describe_columns(counts: RowCounts) -> str:
    used = ", ".join(f"{role}={shown(name)}" for role, name in counts.columns.items())
    return f"{used}; other columns: {listed(counts.unused_columns, 20) or 'none'}"


def is_filled(value: object) -> bool:
    return value is not None and value == value and not (isinstance(value, str) and (not value or value.isspace()))


def _identity(given: object, counts: RowCounts) -> str:
    if given is not None and given != "":
        try:
            return well_formed(json.dumps(given, ensure_ascii=False, allow_nan=False, default=str))
        except ValueError:
            counts.odd_ids.add("whose id JSON cannot hold, so that its position stands in", counts.place)
    return str(counts.total - 1)


def _value(record: Record, column: str) -> object:
    """Each JSON row names its columns again, and rows from two sources may spell them differently."""
    if column in record.fields:
        return record.fields[column]
    return next((value for name, value in record.fields.items() if normalised(name) == normalised(column)), None)
