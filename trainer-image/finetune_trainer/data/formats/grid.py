"""Rows of cells, from a CSV file or a spreadsheet: finds the header, and turns the rows below it into records."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from finetune_trainer.data.arrow_dataset import take_chunk
from finetune_trainer.data.columns import ColumnSpec, Record, listed, match, normalised, shown

log = logging.getLogger(__name__)

HEAD_ROWS = 200
HEAD_CHARACTERS = 2**22
TITLE_ROWS = 20
_NUMBER = re.compile(r"\s*[-+]?[0-9]+([.,][0-9]*)?\s*")
_UNNAMED = re.compile(r"\s*(Unnamed: [0-9]+)?\s*")
_LONGEST_NAME = 40
_LONGEST_HEADER = 200
_ROWS_FOR_EVIDENCE = 5


class Row(NamedTuple):
    number: int
    cells: list[str]
    """Empty for an empty line."""
    size: int
    line: str = ""
    """As it is written in a CSV file, where a space after a separator is a clue."""


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def head_of(rows: Iterator[Row]) -> list[Row]:
    return take_chunk(rows, lambda row: row.size, HEAD_ROWS, HEAD_CHARACTERS)


@dataclass(frozen=True)
class Start:
    row: int
    """The table's first row. Those above it are a title."""
    is_header: bool


def find_start(rows: Sequence[Sequence[str]], wanted: ColumnSpec) -> Start:
    """Takes the file's first rows that are not blank."""
    width = Counter(map(len, rows)).most_common(1)[0][0]
    top = rows[:TITLE_ROWS]
    if wanted.header is not False and wanted.needs_names:
        counts = [wanted.names_among(cells) for cells in top]
        if any(counts):
            return Start(counts.index(max(counts)), True)
    first = next((i for i, cells in enumerate(top) if width == 1 or sum(bool(c.strip()) for c in cells) > 1), 0)
    if wanted.header is not None:
        return Start(first, wanted.header)
    if wanted.needs_names or _is_header(rows[first], rows[first + 1 :], wanted):
        return Start(first, True)
    # With no header below it, a row of the full width that fills a chosen column is data that has empty cells.
    positions = [position for position in wanted.positions if position < width]
    sparse = (i for i in range(first) if len(rows[i]) >= width and any(rows[i][p].strip() for p in positions))
    return Start(next(sparse, first), False)


def _is_header(first: Sequence[str], below: Sequence[Sequence[str]], wanted: ColumnSpec) -> bool:
    names = [cell.strip() for cell in first if cell.strip()]
    if len(names) > 1 and names == list(map(str, range(len(names)))):
        return True  # pandas numbers columns that have no names
    if any(len(name) > _LONGEST_NAME or _NUMBER.fullmatch(name) for name in names):
        return False
    columns = [[cells[i] for cells in below if i < len(cells) and cells[i].strip()] for i in range(len(first))]
    if any(name in column for name, column in zip(first, columns, strict=True)) and list(first) not in below:
        return False
    return wanted.names_among(first) > 0 or any(
        name.strip() and _is_of_one_kind(column) for name, column in zip(first, columns, strict=True)
    )


def _is_of_one_kind(values: Sequence[str]) -> bool:
    """Numbers, or a few classes that all recur. A word that is neither does not belong among them."""
    counts = Counter(values)
    are_classes = len(values) >= _ROWS_FOR_EVIDENCE and min(counts.values()) > 1
    return are_classes or (bool(values) and all(map(_NUMBER.fullmatch, counts)))


def read_grid(rows: Iterable[Row], path: Path, wanted: ColumnSpec, separator: str | None) -> Iterator[Record]:
    """A spreadsheet has no `separator`, and so none of its texts can be cut at one."""
    unit = "line" if separator else "row"
    rest = (row for row in rows if wanted.keeps_everything or not is_blank(row.cells))
    head = head_of(rest)
    if not (filled := [row for row in head if not is_blank(row.cells)]):
        return
    start = find_start([row.cells for row in filled], wanted)
    first, below = filled[start.row], filled[start.row + start.is_header :]
    if start.row:
        log.info("%s: the table begins on %s %d, and what is above is taken for a title", path, unit, first.number)
    if wanted.header is None and not wanted.needs_names:
        verdict = "column names" if start.is_header else "data"
        log.info(
            "%s: %s %d is taken for %s; %s overrides that", path, unit, first.number, verdict, wanted.header_setting
        )
    if start.is_header:
        model, names = first, _unique(first.cells)
    else:
        width = Counter(len(row.cells) for row in below).most_common(1)[0][0]
        model, names = next(row for row in below if len(row.cells) == width), list(map(str, range(width)))
    found = wanted.find(names, str(path))
    texts = [found[column.role] for column in wanted.columns if column.is_text and column.role in found]
    layout = _Layout(names, list(found.values()), texts, model, start.is_header, separator, below)
    body = head[head.index(first) + start.is_header :] if start.row or start.is_header else head
    empty_lines: list[int] = []
    for row in itertools.chain(body, rest):
        if not row.cells:  # in a file of one column, that is how a spreadsheet saves an empty cell
            if len(names) == 1 or not separator:
                empty_lines.append(row.number)
            continue
        if empty_lines:
            yield from (Record(f"{unit} {number}", dict.fromkeys(names)) for number in empty_lines)
            empty_lines.clear()
        if start.is_header and len(names) > 1 and (renamed := layout.header_in(row, wanted, found)):
            layout = _Layout(renamed, layout.used, texts, row, True, separator, below if renamed == names else [])
            continue
        fields = dict(itertools.zip_longest(layout.names, row.cells[: len(layout.names)]))
        error = layout.error_in(row) if separator else None
        if (
            start.is_header
            and not wanted.legacy
            and row.size < _LONGEST_HEADER
            and _is_other_header(row, below, wanted)
        ):
            error = f"it looks like a header with other columns: {listed(row.cells)}"
        yield Record(f"{unit} {row.number}", fields, row.size, error)


def _is_other_header(row: Row, sample: Sequence[Row], wanted: ColumnSpec) -> bool:
    """Single words that are like nothing else in their columns, of which one is a name such as `label`."""
    names = [name for column in wanted.columns for name in column.certain_names]
    if not any(cell.lower() in names for cell in row.cells) or any(" " in cell.strip() for cell in row.cells):
        return False
    others = (other.cells for other in sample if other.cells != row.cells)
    return not any(ours and ours == theirs for cells in others for ours, theirs in zip(row.cells, cells, strict=False))


class _Layout:
    """The columns that a header sets, and what a row must look like to fit them."""

    def __init__(
        self,
        names: Sequence[str],
        used: Sequence[str],
        texts: Sequence[str],
        model: Row,
        is_header: bool,
        separator: str | None,
        sample: Sequence[Row],
    ) -> None:
        """`model` is the header, or else a row of the usual width. `sample` has rows that show what is usual."""
        self.names, self.used, self._model, self._separator = names, used, model, separator
        self._spellings = {normalised(name): name for name in names}
        self._longest_name = 2 * max(map(len, names)) + _LONGEST_NAME
        self._needed = 1 + max(map(names.index, used))
        # Some programs end each row with a separator. In one row alone, it is the sign of a bare one in a text.
        self._most = max(len(names), min((len(row.cells) for row in sample), default=0))

        def is_usual(facts: Sequence[bool]) -> bool:
            return len(facts) >= _ROWS_FOR_EVIDENCE and sum(facts) >= 0.9 * len(facts)

        places = list(map(names.index, texts))
        is_spaced = separator == "\t" or (is_header and f"{separator} " in model.line)
        self._texts = [
            i for i in places if not (is_spaced or is_usual([self._continues_in_next_cell(row, i) for row in sample]))
        ]
        self._unnamed = [
            i
            for i in range(min(places, default=len(names)) + 1, len(names))
            if is_header and _UNNAMED.fullmatch(model.cells[i]) and names[i] not in used
            if not is_usual([not is_blank(row.cells[i : i + 1]) for row in sample])
        ]

    def header_in(self, row: Row, wanted: ColumnSpec, found: Mapping[str, str]) -> list[str] | None:
        """Files that were joined with `cat` repeat their header, perhaps in another order or with other names."""
        if row.cells == self._model.cells:
            return list(self.names)
        if wanted.legacy or max(map(len, row.cells)) > self._longest_name:
            return None
        keys = list(map(normalised, row.cells))
        if wanted.known_names.isdisjoint(keys) and self._spellings.keys().isdisjoint(keys):
            return None
        names = [self._spellings.get(key, cell) for key, cell in zip(keys, row.cells, strict=True)]
        for column in wanted.columns:
            if column.role in found and found[column.role] not in names and (other := match(column.usual_names, names)):
                names[names.index(other)] = found[column.role]
        return _unique(names) if len(set(names) & set(self.names)) > 1 and set(names) >= set(self.used) else None

    def error_in(self, row: Row) -> str | None:
        cells, count = row.cells, len(self.names)
        if not self._needed <= len(cells) <= self._most or not is_blank(cells[count:]):
            expected = f"expected {count} cell{'s' * (count > 1)}, as on line {self._model.number}"
            return None if is_blank(cells) else f"{expected}, but found {len(cells)}: {str(cells[:20])[:100]}"
        if len(cells) > self._needed:  # only then can a cell too many go unnoticed
            if spilled := next((cells[i] for i in self._unnamed if not is_blank(cells[i : i + 1])), None):
                return f"{shown(spilled)!r} is in a column with no name"
            if not is_blank(cells[self._needed :]) and (
                cut := [i for i in self._texts if self._continues_in_next_cell(row, i)]
            ):
                return f"the text seems to go on in the next cell, {shown(cells[cut[0] + 1])!r}"
        return None

    def _continues_in_next_cell(self, row: Row, position: int) -> bool:
        """A program puts no space after a separator, and a sentence does."""
        return position + 1 < len(row.cells) and (
            f"{row.cells[position]}{self._separator} {row.cells[position + 1]}" in row.line
            and not is_blank(row.cells[position : position + 1])
        )


def _unique(names: Sequence[str]) -> list[str]:
    """A column whose name is missing or taken goes by its position."""
    unique: dict[str, None] = {}
    for position, name in enumerate(map(str.strip, names)):
        unique[f"{name}#{position}" if not name or name in unique else name] = None
    return list(unique)
