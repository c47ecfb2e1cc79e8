"""CoNLL: a word and its tags on each line, and a blank line after each sentence."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune_trainer.data.arrow_dataset import take_chunk
from finetune_trainer.data.columns import ColumnSpec, Record, Table, shown
from finetune_trainer.data.files import read_lines
from finetune_trainer.runtime.errors import InvalidInput

log = logging.getLogger(__name__)

MAX_WORDS = 100_000
_LONGEST_LINE = 2**16
_HEAD_LINES, _HEAD_CHARACTERS = 5000, 2**20
_ENTITY_TAG = re.compile("O|[A-Z]-.+")
_COMMENT = re.compile(r"# ?[\w. ]+=|# [a-z]")
# CoNLL-U lists a contraction before its words, and numbers a word that is only implied like a decimal.
_NO_WORD = re.compile("[0-9]+[-.][0-9]+")
_CONLL_U_WIDTH, _CONLL_U_TAG = 10, 3


@dataclass(frozen=True)
class _Layout:
    separator: str | None
    width: int
    is_numbered: bool
    """Its first column counts a sentence's words."""
    words: int
    tags: int | None

    @property
    def names(self) -> list[str]:
        named = {self.tags: "tags", self.words: "tokens"}
        return [named.get(position, str(position)) for position in range(self.width)]


def _cells(line: str, separator: str | None) -> list[str]:
    """A word may be a no-break space, at which `str.split` would split."""
    return line.rstrip(" \t\n").split(separator) if separator else re.split("[ \t]+", line.strip(" \t\n"))


def _is_break(line: str) -> bool:
    return line.isspace() or not line or line.startswith("-DOCSTART-")


def _layout_of(head: Sequence[str]) -> _Layout:
    lines = [line for line in head if not (_is_break(line) or line.startswith("#"))]
    separator = "\t" if sum("\t" in line.strip() for line in lines) > len(lines) / 2 else None
    split = [_cells(line, separator) for line in lines]
    width = Counter(map(len, split)).most_common(1)[0][0] if split else 1
    columns = list(zip(*(cells for cells in split if len(cells) == width), strict=True)) or [()]
    numbers = [i for i, own in enumerate(columns) if all(cell.isdecimal() or _NO_WORD.fullmatch(cell) for cell in own)]
    tagged = [i for i, own in enumerate(columns) if _are_entity_tags(own)]
    # A document's name or the tags may come before the words, and have far fewer different values.
    variety = {i: len(set(own)) for i, own in enumerate(columns) if i not in (*numbers, *tagged)}
    words = next(
        (i for i, count in variety.items() if count > max(1, max(variety.values()) / 4)), min(variety, default=0)
    )
    is_numbered = words == 1 and 0 in numbers
    others = [*range(words + 1, width)] or [i for i in range(words) if i not in numbers]
    if is_numbered:  # GermEval has nested entities in a later column
        tags = next(iter(tagged), _CONLL_U_TAG if width == _CONLL_U_WIDTH else max(others, default=None))
    else:  # CoNLL-2003 has chunks in an earlier one
        tags = max({*tagged} - {words} or others, default=None)
    return _Layout(separator, width, is_numbered, words, tags)


def _are_entity_tags(cells: Sequence[str]) -> bool:
    return sum(map(bool, map(_ENTITY_TAG.fullmatch, cells))) > 0.9 * len(cells)


def is_conll(head: Sequence[str], wanted: ColumnSpec) -> bool:
    """For a file named `.txt` or `.tsv`, which may also be a table with a sentence in each row."""
    lines = [line for line in head if not (_is_break(line) or line.startswith("#"))]
    wants_words = any(column.role == "tokens" for column in wanted.columns) and "text" not in wanted.chosen
    if not (lines and wants_words) or wanted.header or (layout := _layout_of(head)).tags is None:
        return False
    split = [_cells(line, layout.separator) for line in lines]
    fitting = [
        cells for cells in split if len(cells) == layout.width and not any(" " in cell.strip() for cell in cells)
    ]
    tags = [cells[layout.tags] for cells in fitting]
    are_tags = _are_entity_tags(tags) or (any(map(_is_break, head)) and len(set(tags)) < len(tags) / 2)
    return are_tags and len(fitting) > 0.9 * len(lines) and wanted.names_among(split[0]) < 2


def read_conll(path: Path, wanted: ColumnSpec) -> Table:
    return Table(records(path, wanted))


def records(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    lines = (line for _, line in read_lines(path, wanted, _LONGEST_LINE))
    layout = _layout_of(take_chunk(lines, len, _HEAD_LINES, _HEAD_CHARACTERS))
    if (layout.words, layout.width) != (0, 2) and "tags" not in wanted.chosen:
        columns = f"the words are taken from column {layout.words} and the tags from {layout.tags}, counted from 0"
        log.info("%s: %s; %s overrides that", path, columns, wanted.column_setting.format("tags"))
    for number, rows in _sentences(read_lines(path, wanted, _LONGEST_LINE), layout, path):
        cells = map(list, zip(*rows, strict=True))
        yield Record(f"line {number}", dict(zip(layout.names, cells, strict=True)), 8 * layout.width * len(rows))


def _sentences(lines: Iterable[tuple[int, str]], layout: _Layout, path: Path) -> Iterator[tuple[int, list[list[str]]]]:
    first, rows = 0, list[list[str]]()
    for number, line in lines:
        if _is_break(line):
            if rows:
                yield first, rows
            rows = []
            continue
        cells = _cells(line, layout.separator)
        is_comment = line.startswith("#") and not rows and (len(cells) != layout.width or _COMMENT.match(line))
        if is_comment or (layout.is_numbered and (line.startswith("#") or _NO_WORD.fullmatch(cells[0]))):
            continue
        if len(line) > _LONGEST_LINE or len(cells) != layout.width:
            raise InvalidInput(
                f"{path}, line {number}: expected {layout.width} columns, as the other lines have, "
                f"but found {len(cells)}: {shown(line.rstrip())}."
            )
        first = first if rows else number
        rows.append(cells)
        if len(rows) > MAX_WORDS:
            raise InvalidInput(
                f"{path}, line {first}: a sentence has over {MAX_WORDS:,} words. End each with a blank line."
            )
    if rows:
        yield first, rows
