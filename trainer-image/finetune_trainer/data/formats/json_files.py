"""JSON Lines, a JSON list, and nested SQuAD JSON. The content tells them apart, since names often lie."""

import functools
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finetune_api.base import JsonObject
from finetune_trainer.data.columns import ColumnSpec, Record, Table, match
from finetune_trainer.data.files import inner_name, read_lines
from finetune_trainer.data.formats import label_studio
from finetune_trainer.runtime.errors import InvalidInput

# One JSON value is parsed in memory, where a character takes up to 8 bytes and an item about 100.
MAX_VALUE_CHARACTERS = 2**27
MAX_VALUE_ITEMS = 8_000_000
_DEEPEST_NESTING = 8
_CHILDREN_TRIED = 100
_QUESTIONS = re.compile("(?i)^qa|questions|queries")


def read_json(path: Path, wanted: ColumnSpec) -> Table:
    return Table(_read(path, wanted), is_ordered=False)


def _read(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    unnest = _Unnester(path, wanted)
    all_lines = read_lines(path, wanted, MAX_VALUE_CHARACTERS)
    lines = ((number, line) for number, line in all_lines if line and not line.isspace())
    number, first = next(lines, (0, ""))
    if not first:
        return
    is_row = first.startswith("{") and not inner_name(path).lower().endswith(".json")
    try:
        value = _parse(first, path, number, is_row=is_row)
    except InvalidInput:
        if _is_too_large(first) or _is_complete_value(first):
            raise
        yield from unnest.records(_parse(_joined(first, all_lines), path, number, is_row=False), "", 0)
        return
    if not (isinstance(value, dict) and value.keys() == {"header"}):  # as MRQA's files begin
        yield from unnest.records(value, f"line {number}", len(first))
    for number, line in lines:
        yield from unnest.records(_parse(line, path, number, is_row=True), f"line {number}", len(line))


def _joined(first: str, rest: Iterator[tuple[int, str]]) -> str:
    """Stops once it is past the limit."""
    text = io.StringIO()
    size = text.write(first)
    for _, line in rest:
        if (size := size + text.write(line[: MAX_VALUE_CHARACTERS + 1 - size])) > MAX_VALUE_CHARACTERS:
            break
    return text.getvalue()


def _is_too_large(text: str) -> bool:
    """Items are counted by their punctuation, which is quick and errs upwards."""
    return len(text) > MAX_VALUE_CHARACTERS or (
        len(text) > MAX_VALUE_ITEMS / 2 and text.count(",") + text.count("[") + 2 * text.count("{") > MAX_VALUE_ITEMS
    )


def _is_complete_value(line: str) -> bool:
    """A row that is broken or cut short counts as complete, so that the error stays on its line."""
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        text = line.strip()
        return error.pos < len(line.rstrip()) or (text.startswith("{") and text[-1] not in ",:[{")
    except (RecursionError, ValueError):
        return True
    return True


def _parse(text: str, path: Path, first_line: int, *, is_row: bool) -> Any:
    if _is_too_large(text):
        advice = "Shorten or remove that row." if is_row else "Write the file as JSON Lines, with one row on each line."
        raise InvalidInput(
            f"{path}, line {first_line}: one JSON value has more than {MAX_VALUE_CHARACTERS:,} characters "
            f"or {MAX_VALUE_ITEMS:,} items. {advice}"
        )
    try:
        return json.loads(text if len(text) > MAX_VALUE_ITEMS else text.rstrip())  # a long one is not worth a copy
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 20].strip()
        raise InvalidInput(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: not valid JSON: "
            f"{error.msg.removesuffix(' at')} (found {repr(found) if found else 'the end'})."
        ) from None
    except RecursionError:
        raise InvalidInput(f"{path}, line {first_line}: the JSON is nested too deeply.") from None
    except ValueError:
        raise InvalidInput(f"{path}, line {first_line}: a number has too many digits.") from None


def _is_wrapper(value: Any) -> bool:
    """Tells `{"data": [rows or articles]}` from a row that happens to have a column called `data`."""
    if not (isinstance(value, dict) and isinstance(value.get("data"), list)):
        return False
    has_articles = any(isinstance(item, dict) and "paragraphs" in item for item in value["data"][:1])
    return has_articles or value.keys() <= {"data", "version", "schema"}


class _Unnester:
    """SQuAD nests questions in paragraphs in articles. A question inherits its context from them."""

    def __init__(self, path: Path, wanted: ColumnSpec) -> None:
        self._path, self._wanted = path, wanted
        self._lists: set[str] = set()
        self._wants = functools.lru_cache(1000)(wanted.wants)
        required = [wanted.names_of(c) for c in wanted.columns if c.required and not wanted.positions]
        self._required_count = len(required)
        self._count_missing = functools.lru_cache(1000)(lambda keys: sum(not match(names, keys) for names in required))

    def records(self, value: Any, place: str, size: int) -> Iterator[Record]:
        if _is_wrapper(value):
            value = value["data"]
        if not isinstance(value, list):
            yield from self._flatten(value, {}, place or "the file", size)
            return
        for position, item in enumerate(value, 1):
            yield from self._flatten(item, {}, f"item {position}", size // len(value))

    def _flatten(self, item: Any, outer: JsonObject, place: str, size: int) -> Iterator[Record]:
        if not isinstance(item, dict):
            raise InvalidInput(
                f"{self._path}, {place}: expected an object with columns, found {json.dumps(item)[:40]}."
            )
        if not outer and label_studio.is_task(item):
            yield label_studio.record_of(item, self._wanted, self._path, place, size)
            return
        if outer:  # positions count from the context, then the question's own fields
            item = {name: outer[name] for name in outer.keys() & {"context"}} | item | outer | item
        inner = next((key for key in ("paragraphs", "qas") if isinstance(item.get(key), list)), None)
        if (inner := inner or self._completing_list(item, ())) is None:
            # A passage with an empty list of questions has no rows. Any other row is kept, and so counted.
            is_empty = any(item[key] == [] and (key in self._lists or _QUESTIONS.search(key)) for key in item)
            if not (is_empty and 1 < self._count_missing(tuple(item)) < self._required_count):
                yield Record(place, item, size)
            return
        self._lists.add(inner)
        inherited = {
            name: value for name, value in item.items() if name != inner and (name == "context" or self._wants(name))
        }
        unit = {"paragraphs": "paragraph", "qas": "question"}.get(inner, "item")
        for position, child in enumerate(item[inner], 1):
            yield from self._flatten(child, inherited, f"{place}, {unit} {position}", size // len(item[inner]))

    def _completing_list(self, item: JsonObject, outer: tuple[str, ...], depth: int = 0) -> str | None:
        """The field whose objects have the required columns that `item` lacks, whatever it is called."""
        keys = (*outer, *item)
        if depth == _DEEPEST_NESTING or not self._count_missing(keys):
            return None
        for name, value in item.items():
            others = tuple(key for key in keys if key != name)
            for child in value[:_CHILDREN_TRIED] if isinstance(value, list) else ():
                if isinstance(child, dict) and (
                    not self._count_missing((*others, *child)) or self._completing_list(child, others, depth + 1)
                ):
                    return name
        return None
