"""Finds how a CSV or TSV file is laid out: its separator, its quoting, and whether it has a header."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from finetune_trainer.data.columns import ColumnSpec

MAX_CELL_CHARACTERS = 2**24
TITLE_ROWS = 20
_DELIMITERS = ",\t;|"
_WELL_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
csv.field_size_limit(MAX_CELL_CHARACTERS)
_NUMBER = re.compile(r"\s*[-+]?[0-9]+([.,][0-9]*)?\s*")
_LONGEST_NAME = 40
_ROWS_FOR_EVIDENCE = 5


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True

    def split(self, lines: Iterable[str], *, strict: bool = True) -> Iterator[list[str]]:
        if not self.quoted:
            return (line.removesuffix("\n").split(self.delimiter) for line in lines)
        # A space after a comma must not hide the quote that follows it.
        return csv.reader(lines, delimiter=self.delimiter, strict=strict, skipinitialspace=self.delimiter != "\t")


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def choose_delimiter(head: Sequence[str], wanted: ColumnSpec, usual: str) -> str:
    """Prefers the one that finds column names, then the one that gives even rows, then the name's own."""
    positions = [choice for choice in wanted.chosen.values() if isinstance(choice, int)]
    least = max(sum(column.required for column in wanted.columns), 1 + max(positions, default=0))

    def merit(dialect: Dialect) -> tuple[int, float, bool]:
        try:
            rows = [cells for cells in dialect.split(head, strict=False) if not is_blank(cells)]
        except csv.Error:
            return 0, 0, False
        names = max((wanted.names_among(cells) for cells in rows[:TITLE_ROWS] if len(cells) >= least), default=0)
        widths = Counter(len(cells) for cells in rows if len(cells) >= max(2, least))
        evenness = max(widths.values(), default=0) / max(1, len(rows))
        if least == 1 and evenness < 1:
            evenness = 0  # one column of texts, some of which hold the character
        return names, round(evenness, 1), dialect.delimiter == usual

    candidates = [*map(Dialect, _DELIMITERS), Dialect("\t", quoted=False)]
    return max(candidates, key=merit).delimiter


def tabs_are_quoted(read_lines: Callable[[], Iterable[str]]) -> bool:
    """pandas and Excel quote a TSV's cells, and most corpora do not. Only the whole file can tell."""
    widths: Counter[int] = Counter()
    opens = stray = False
    for cells in Dialect("\t", quoted=False).split(read_lines()):
        widths[len(cells)] += not is_blank(cells)
        for cell in (cell for cell in cells if '"' in cell):
            opens = opens or cell.startswith('"')
            stray = stray or not _WELL_QUOTED.fullmatch(cell)
    if not (opens and stray):
        return opens
    # Quotes that do not pair up within a cell are text, unless reading them as quotes evens out the rows.
    try:
        quoted = Counter(len(cells) for cells in Dialect("\t").split(read_lines()) if not is_blank(cells))
    except csv.Error:
        return False
    return _misfits(quoted) < _misfits(widths)


def _misfits(widths: Counter[int]) -> int:
    return widths.total() - max(widths.values())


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
    first = next((i for i, cells in enumerate(top) if width == 1 or _filled(cells) > 1), 0)
    if wanted.header is not None:
        return Start(first, wanted.header)
    if wanted.needs_names or _is_header(rows[first], rows[first + 1 :], wanted):
        return Start(first, True)
    # With no header below it, a row of the full width that fills a chosen column is data that has empty cells.
    positions = [choice for choice in wanted.chosen.values() if isinstance(choice, int) and choice < width]
    sparse = (i for i in range(first) if len(rows[i]) >= width and any(rows[i][p].strip() for p in positions))
    return Start(next(sparse, first), False)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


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
