"""CSV and TSV: finds a file's separator, its quoting and its header, and reads its rows."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune_trainer.data.columns import ColumnSpec, Record, Table
from finetune_trainer.data.files import inner_name, open_text
from finetune_trainer.runtime.errors import InvalidInput

log = logging.getLogger(__name__)

_HEAD_ROWS = 200
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n')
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
    first = next((i for i, cells in enumerate(top) if width == 1 or sum(bool(c.strip()) for c in cells) > 1), 0)
    if wanted.header is not None:
        return Start(first, wanted.header)
    if wanted.needs_names or _is_header(rows[first], rows[first + 1 :], wanted):
        return Start(first, True)
    # With no header below it, a row of the full width that fills a chosen column is data that has empty cells.
    positions = [choice for choice in wanted.chosen.values() if isinstance(choice, int) and choice < width]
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
