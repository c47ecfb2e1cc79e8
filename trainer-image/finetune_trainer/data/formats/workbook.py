"""An Excel workbook. It gives the same records as its sheet would, saved as CSV."""

import itertools
import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from finetune_trainer.data.columns import ColumnSpec, Record, Table, listed
from finetune_trainer.data.files import explaining_read_errors, refuse_lfs_pointer
from finetune_trainer.data.formats.grid import TITLE_ROWS, Row, head_of, is_blank, read_grid
from finetune_trainer.runtime.errors import InvalidInput

log = logging.getLogger(__name__)

_SIDE_SHEET_SHARE = 0.2
# A sheet is streamed, but the workbook's texts are all held in memory.
MAX_UNPACKED_BYTES = 256 * 2**20


def read_workbook(path: Path, wanted: ColumnSpec) -> Table:
    return Table(_records(path, wanted))


def _records(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    import openpyxl  # which most jobs do not need

    with explaining_read_errors(path):
        refuse_lfs_pointer(path)
        if not zipfile.is_zipfile(path):
            raise InvalidInput(
                f"{path} is not an .xlsx workbook, or has a password. Save it again, as .xlsx or as CSV."
            )
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InvalidInput(f"{path} unpacks to more than {MAX_UNPACKED_BYTES // 2**20} MiB. Save it as CSV.")
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
        try:
            with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                if sheet := _choose_sheet(book, path, wanted):
                    yield from read_grid(_even(_rows(sheet)), path, wanted, None)
        except (KeyError, IndexError, SyntaxError, TypeError, ValueError) as error:  # as its XML happens to break
            raise InvalidInput(f"{path} is damaged, or is no workbook: {error}.") from None


def _choose_sheet(book: Any, path: Path, wanted: ColumnSpec) -> Any:
    """The visible sheet that has the wanted columns, or else by far the most rows. Others often hold notes."""
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    heads = {sheet.title: head for sheet in visible if (head := head_of(row for row in _rows(sheet) if row.cells))}
    if len(heads) < 2:
        return next((book[title] for title in heads), None)
    names = {title: max(wanted.names_among(row.cells) for row in head[:TITLE_ROWS]) for title, head in heads.items()}
    complete = [title for title in heads if names[title] >= wanted.required_count]
    best = max(complete or heads, key=lambda title: len(heads[title]))
    large = [title for title in heads if len(heads[title]) > _SIDE_SHEET_SHARE * len(heads[best])]
    candidates = [title for title in heads if title in complete or (title in large and (names[title] or not complete))]
    if len(candidates) > 1:
        raise InvalidInput(
            f"{path} has several sheets that may be the data: {listed(candidates)}. Save one as a file of its own."
        )
    log.info("%s: reading the sheet %s", path, listed([best]))
    return book[best]


def _rows(sheet: Any) -> Iterator[Row]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # many programs state them wrongly
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = ["" if value is None else unescape(str(value)).replace("\r\n", "\n") for value in values]
        yield Row(number, [] if is_blank(cells) else cells, sum(map(len, cells)))


def _even(rows: Iterator[Row]) -> Iterator[Row]:
    """A sheet leaves out the empty cells at the end of a row."""
    head = head_of(rows)
    width = max((len(row.cells) for row in head), default=0)
    for row in itertools.chain(head, rows):
        yield row._replace(cells=row.cells + [""] * (width - len(row.cells))) if row.cells else row
