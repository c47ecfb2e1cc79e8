"""CSV and TSV. Every cell is text, so `NA` and `007` stay what they are."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from finetune_trainer.data.columns import ColumnSpec, Record, Table
from finetune_trainer.data.compression import inner_name
from finetune_trainer.data.formats.dialect import (
    MAX_CELL_CHARACTERS,
    Dialect,
    choose_delimiter,
    find_start,
    is_blank,
    tabs_are_quoted,
)
from finetune_trainer.data.text_file import open_text
from finetune_trainer.runtime.errors import InvalidInput

log = logging.getLogger(__name__)

_HEAD_ROWS = 200
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n')


def read_delimited(path: Path, wanted: ColumnSpec) -> Table:
    return Table(_records(path, wanted))


def _records(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    rows = _rows(path, _dialect(path, wanted))
    head = list(itertools.islice(rows, _HEAD_ROWS))
    if not head:
        return
    start = find_start([cells for _, cells in head], wanted)
    first_line, first = head[start.row]
    if start.row:
        log.info("%s: the table begins on line %d, and the lines above are taken for a title", path, first_line)
    if wanted.header is None and not wanted.needs_names:
        verdict = "column names" if start.is_header else "data"
        log.info("%s: line %d is taken for %s; %s overrides that", path, first_line, verdict, wanted.header_setting)
    names = _unique(first) if start.is_header else list(map(str, range(len(first))))
    needed = 1 + max(map(names.index, wanted.find(names, str(path)).values()))
    body = head[start.row + start.is_header :]
    # Some programs end each row with a separator. In one row alone, it is the sign of a bare one in a text.
    most = max(len(names), min((len(cells) for _, cells in body), default=0))
    for line, cells in itertools.chain(body, rows):
        if start.is_header and cells == first:
            continue  # files joined with `cat`
        if not needed <= len(cells) <= most or not is_blank(cells[len(names) :]):
            raise InvalidInput(
                f"{path}, line {line}: expected {len(names)} cell{'s' * (len(names) > 1)}, as on line "
                f"{first_line}, but found {len(cells)}: {str(cells)[:100]}. "
                "A text that holds the separator or a line break needs quotes."
            )
        yield Record(f"line {line}", dict(itertools.zip_longest(names, cells[: len(names)])))


def _dialect(path: Path, wanted: ColumnSpec) -> Dialect:
    head = list(itertools.islice(_lines(path), _HEAD_ROWS))
    if head and (hint := _EXCEL_HINT.fullmatch(head[0])):
        delimiter = hint[1]
    else:
        delimiter = choose_delimiter(head, wanted, "," if inner_name(path).lower().endswith(".csv") else "\t")
    return Dialect(delimiter, quoted=delimiter != "\t" or tabs_are_quoted(lambda: _lines(path)))


def _lines(path: Path, *, report: bool = False) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in file.lines(MAX_CELL_CHARACTERS):
            if len(line) > MAX_CELL_CHARACTERS:
                raise InvalidInput(f"{path}, line {number}: has more than {MAX_CELL_CHARACTERS:,} characters.")
            yield line
        if report:
            file.report_encoding()


def _rows(path: Path, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank, each with the line on which it begins."""
    lines_read, row_start = 0, 1

    def lines() -> Iterator[str]:
        nonlocal lines_read
        for lines_read, line in enumerate(_lines(path, report=True), 1):
            yield "\n" if lines_read == 1 and _EXCEL_HINT.fullmatch(line) else line

    try:
        for cells in dialect.split(lines()):
            if not is_blank(cells):
                yield row_start, cells
            row_start = lines_read + 1
    except csv.Error as error:
        raise InvalidInput(
            f"{path}, line {row_start}: a cell opens with a quote, but does not end with one ({error}). "
            'Put the whole cell in quotes, and write a quote inside it as "".'
        ) from None


def _unique(names: Sequence[str]) -> list[str]:
    """A column whose name is missing or taken goes by its position."""
    unique: dict[str, None] = {}
    for position, name in enumerate(map(str.strip, names)):
        unique[f"{name}#{position}" if not name or name in unique else name] = None
    return list(unique)
