"""CSV and TSV: finds a file's separator and its quoting, and splits its lines into cells."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune_trainer.data.arrow_dataset import take_chunk
from finetune_trainer.data.columns import ColumnSpec, Record, Table
from finetune_trainer.data.files import inner_name, read_lines
from finetune_trainer.data.formats import conll, fasttext
from finetune_trainer.data.formats.grid import HEAD_CHARACTERS, HEAD_ROWS, TITLE_ROWS, Row, is_blank, read_grid
from finetune_trainer.runtime.errors import InvalidInput

_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n')
MAX_ROW_CHARACTERS = 2**24
MAX_COLUMNS = 16_384
_DELIMITERS = ",\t;|"
_WELL_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
# Learning how a file quotes takes several passes, which end after this much in lines of over a megabyte.
_CHARACTERS_FOR_QUOTING = 2**26
csv.field_size_limit(MAX_ROW_CHARACTERS)
Lines = Callable[[], Iterable[str]]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str | None = '"'
    escape: str | None = None

    def split(self, lines: Iterable[str], *, strict: bool = True) -> Iterator[list[str]]:
        if self.quote is None:
            return (line.removesuffix("\n").split(self.delimiter, MAX_COLUMNS) for line in lines)
        # A space after a comma must not hide the quote that follows it.
        skips_spaces = self.delimiter != "\t"
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote,
            escapechar=self.escape,
            strict=strict,
            skipinitialspace=skips_spaces,
        )

    def count_malformed(self, lines: Iterable[str]) -> float:
        """Counts the rows whose number of cells is not the usual one."""
        try:
            widths = Counter(len(cells) for cells in self.split(lines) if not is_blank(cells))
        except csv.Error:
            return float("inf")
        return widths.total() - max(widths.values(), default=0)


def choose_delimiter(head: Sequence[str], wanted: ColumnSpec, usual: str) -> str:
    """Prefers the one that finds column names, then the one that gives even rows, then the name's own."""
    least = max(wanted.required_count, 1 + max(wanted.positions, default=0))

    def merit(dialect: Dialect) -> tuple[int, float, bool]:
        try:
            rows = [cells[:MAX_COLUMNS] for cells in dialect.split(head, strict=False) if not is_blank(cells)]
        except csv.Error:
            return 0, 0, False
        names = max((wanted.names_among(cells) for cells in rows[:TITLE_ROWS] if len(cells) >= least), default=0)
        widths = Counter(len(cells) for cells in rows if len(cells) >= max(2, least))
        evenness = max(widths.values(), default=0) / max(1, len(rows))
        if least == 1 and evenness < 1:
            evenness = 0  # one column of texts, some of which hold the character
        return names, round(evenness, 1), dialect.delimiter == usual

    candidates = [*map(Dialect, _DELIMITERS), Dialect("\t", None)]
    if not wanted.legacy and any("'" in (line[:1], line.rstrip()[-1:]) for line in head):
        candidates += [Dialect(delimiter, "'") for delimiter in _DELIMITERS]
    return max(candidates, key=merit).delimiter


def tabs_are_quoted(lines: Lines) -> bool:
    """pandas and Excel quote a TSV's cells, and most corpora do not. The first rows alone cannot tell."""
    plain = Dialect("\t", None)
    opens = stray = False
    for cells in plain.split(line for line in lines() if '"' in line):
        for cell in (cell for cell in cells if '"' in cell):
            opens = opens or cell.startswith('"')
            stray = stray or not _WELL_QUOTED.fullmatch(cell)
    # Quotes that do not pair up within a cell are text, unless reading them as quotes evens out the rows.
    return opens and (not stray or Dialect("\t").count_malformed(lines()) < plain.count_malformed(lines()))


def choose_quote(head: Sequence[str], lines: Lines, usual: Dialect) -> Dialect:
    """An apostrophe that opens a cell is text, unless most rows have one, or it evens out the rows as a quote."""

    def opens(line: str, quote: str) -> bool:
        return line.startswith(quote) or usual.delimiter + quote in line

    singles, doubles = (sum(opens(line, quote) for line in head) for quote in "'\"")
    if doubles > singles or not any(opens(line, "'") for line in lines()):
        return usual
    # One inside a cell is doubled, or as Python and Weka write it, follows a backslash.
    candidates = [Dialect(usual.delimiter, "'", escape) for escape in (None, "\\")]
    malformed = {one: one.count_malformed(lines()) for one in candidates}
    single, theirs = min(malformed, key=lambda one: malformed[one]), usual.count_malformed(lines())
    is_common = singles > len(head) / 2
    # If that reading fails, its error is still better than labels with quotes around them.
    if malformed[single] < theirs or (is_common and malformed[single] in (theirs, float("inf"))):
        return single
    return usual


def read_delimited(path: Path, wanted: ColumnSpec) -> Table:
    return Table(_records(path, wanted))


def _records(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    head = take_chunk(_lines(path, wanted), len, HEAD_ROWS, HEAD_CHARACTERS)
    if not wanted.positions and fasttext.is_fasttext(head):
        return fasttext.records(_lines(path, wanted))
    if not inner_name(path).lower().endswith(".csv") and conll.is_conll(head, wanted):
        return conll.records(path, wanted)
    dialect = _dialect(path, head, wanted)
    return read_grid(_rows(path, dialect, wanted), path, wanted, dialect.delimiter)


def _dialect(path: Path, head: Sequence[str], wanted: ColumnSpec) -> Dialect:
    def lines() -> Iterator[str]:
        size = 0
        for line in _lines(path, wanted):
            yield line
            if len(line) > 2**20 and (size := size + len(line)) > _CHARACTERS_FOR_QUOTING:
                return

    if head and (hint := _EXCEL_HINT.fullmatch(head[0])):
        delimiter = hint[1]
    else:
        delimiter = choose_delimiter(head, wanted, "," if inner_name(path).lower().endswith(".csv") else "\t")
    dialect = Dialect(delimiter, '"' if delimiter != "\t" or tabs_are_quoted(lines) else None)
    return dialect if wanted.legacy else choose_quote(head, lines, dialect)


def _lines(path: Path, wanted: ColumnSpec) -> Iterator[str]:
    for number, line in read_lines(path, wanted, MAX_ROW_CHARACTERS):
        if len(line) > MAX_ROW_CHARACTERS:
            raise _too_long(path, number)
        yield line


def _too_long(path: Path, line: int) -> InvalidInput:
    return InvalidInput(
        f"{path}, line {line}: has more than {MAX_ROW_CHARACTERS:,} characters. Shorten or remove the row."
    )


def _rows(path: Path, dialect: Dialect, wanted: ColumnSpec) -> Iterator[Row]:
    """Each row has the number of the line on which it begins."""
    lines_read, row_start, size, line = 0, 1, 0, ""

    def lines() -> Iterator[str]:
        nonlocal lines_read, size, line
        for lines_read, line in enumerate(_lines(path, wanted), 1):
            if lines_read == 1 and _EXCEL_HINT.fullmatch(line):
                line = "\n"
            if (size := size + len(line)) > 2 * MAX_ROW_CHARACTERS:  # one endless cell fails sooner, as an open quote
                raise _too_long(path, row_start)
            yield line

    try:
        for cells in dialect.split(lines()):
            if len(cells) > MAX_COLUMNS:
                raise InvalidInput(f"{path}, line {row_start}: has more than {MAX_COLUMNS:,} cells.")
            yield Row(row_start, [] if line == "\n" else cells, size, line)
            row_start, size = lines_read + 1, 0
    except csv.Error as error:
        raise InvalidInput(
            f"{path}, line {row_start}: a cell opens with a quote, but does not end with one ({error}). "
            f"Put the whole cell in quotes, and write a quote inside it as {dialect.quote}{dialect.quote}."
        ) from None
