"""Reads the start of the data, with the readers that training uses, to tell which column is which."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from finetune_api.base import JsonObject
from finetune_api.recipe import TaskName
from finetune_trainer.data.columns import ID, ColumnSpec, Record, normalised
from finetune_trainer.data.files import read_lines
from finetune_trainer.data.formats import format_of, read_table
from finetune_trainer.data.formats.delimited import MAX_ROW_CHARACTERS
from finetune_trainer.data.reader import Reader
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.embedding import examples as embedding
from finetune_trainer.tasks.multi_label_classification import examples as multi_label
from finetune_trainer.tasks.question_answering import examples as question_answering
from finetune_trainer.tasks.text_classification import examples as classification
from finetune_trainer.tasks.text_generation import examples as generation
from finetune_trainer.tasks.text_regression import examples as regression
from finetune_trainer.tasks.token_classification import examples as tokens

Choices = Mapping[str, int | str]

# In the order in which they are tried on the names of the columns.
READERS: dict[TaskName, Reader[Any]] = {
    "question-answering": question_answering.READER,
    "token-classification": tokens.READER,
    "text-classification": classification.READER,
    "multi-label-classification": multi_label.READER,
    "text-regression": regression.READER,
    "embedding": embedding.READER,
    "text-generation": generation.READER,
}
MAX_ROWS = 20_000
MAX_CHARACTERS = 20_000_000
_TEXT = (".csv", ".tsv", ".txt")
_DELIMITED = (*_TEXT, ".xlsx")
_LINES_IN_A_CELL = 1000
_MOST_COLUMNS = 1000


@dataclass(frozen=True)
class Start:
    """The data's files, of which a long CSV or TSV file is cut short."""

    name: str
    files: Sequence[Path]
    is_cut: bool
    encoding: str | None

    @property
    def is_delimited(self) -> bool:
        return format_of(self.files[0]) in _DELIMITED


@dataclass(frozen=True)
class Survey:
    values: dict[str, list[Any]]
    """Of each column."""
    has_names: bool
    is_complete: bool
    """All rows of the data were read."""


class _AllColumns(ColumnSpec):
    """Takes the columns as they come."""

    @property
    def needs_names(self) -> bool:
        return any(isinstance(choice, str) for choice in self.chosen.values())

    def wants(self, name: str) -> bool:
        return normalised(name) not in ID.usual_names

    def find(self, present: Sequence[str], file: str) -> dict[str, str]:
        # A row of a CSV file may leave out its last cells, unless they are asked for.
        return {name: name for name in (present[:1] if format_of(Path(file)) in _DELIMITED else present)}


@contextmanager
def start_of(name: str, files: Sequence[Path], encoding: str | None) -> Iterator[Start]:
    """The reader of a TSV file goes through all of it to learn how it quotes, so it is given a short copy."""
    suffix = format_of(files[0])
    text = _first_lines(files[0], encoding) if suffix in _TEXT else None
    if text is None:
        yield Start(name, files, is_cut=False, encoding=encoding)
        return
    with tempfile.TemporaryDirectory(prefix="finetune-") as folder:
        copy = Path(folder, f"start{suffix}")
        copy.write_text(text, encoding="utf-8")
        try:
            yield Start(name, [copy], is_cut=True, encoding=None)
        except InvalidInput as error:
            raise InvalidInput(str(error).replace(str(copy), str(files[0]))) from None


def wanted_for(task: TaskName, chosen: Choices, header: bool | None, encoding: str | None = None) -> ColumnSpec:
    return ColumnSpec.by_options(READERS[task].columns, chosen, header, encoding)


def survey(start: Start, chosen: Choices, header: bool | None) -> Survey:
    """Reads every column, for when their names do not say what they are."""
    # Other tasks have names such as `positive`, which in a first row may as well be a label.
    usual = [*question_answering.READER.columns, *classification.READER.columns]
    # Two are required, so that a separator is looked for.
    columns = [replace(column, required=i < 2) for i, column in enumerate(usual)]
    wanted = _AllColumns.by_options(columns, chosen, header, start.encoding)
    for file in start.files:
        rows, is_complete = _bounded(read_table(file, wanted).records, MAX_ROWS)
        if rows:
            values = _by_column(rows)
            has_names = not start.is_delimited or header or list(values) != list(map(str, range(len(values))))
            if not has_names and header is None:  # or pandas has numbered them
                has_names = next(read_table(file, replace(wanted, header=False)).records).fields != rows[0]
            is_complete = is_complete and not start.is_cut and len(start.files) == 1
            return Survey(values, has_names, is_complete)
    raise InvalidInput(f"{start.name} has no rows.")


def first_values(start: Start, wanted: ColumnSpec) -> dict[str, list[Any]]:
    """Finds the table as training does, by the names of its columns."""
    for file in start.files:
        if head := _bounded(read_table(file, wanted).records, 1000)[0]:
            return _by_column(head)
    raise InvalidInput(f"{start.name} has no rows.")


def _by_column(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = list(dict.fromkeys(name for row in rows for name in row))
    return {name: [row.get(name) for row in rows] for name in names[:_MOST_COLUMNS]}


def _bounded(records: Iterable[Record], most: int) -> tuple[list[JsonObject], bool]:
    """Returns the fields of the first rows that fit their columns, and whether those are all."""
    taken: list[JsonObject] = []
    size = 0
    for record in records:
        if len(taken) == most or size > MAX_CHARACTERS:
            return taken, False
        if not (record.error and taken):
            taken.append(record.fields)
        size += record.size
    return taken, True


def _first_lines(path: Path, encoding: str | None) -> str | None:
    """Returns None if the file is short."""
    lines: list[str] = []
    size = quotes = extra = 0
    for _, line in read_lines(path, ColumnSpec.by_options([], {}, None, encoding), MAX_ROW_CHARACTERS):
        if size > MAX_CHARACTERS or len(lines) > 5 * MAX_ROWS:
            extra += 1
            # An odd number of quotes may mean that a cell is still open.
            if quotes % 2 == 0 or extra > _LINES_IN_A_CELL or size > 2 * MAX_CHARACTERS:
                return "".join(lines)
        lines.append(line)
        size, quotes = size + len(line), quotes + line.count('"')
    return None
