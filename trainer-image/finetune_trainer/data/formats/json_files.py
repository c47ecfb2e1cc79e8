"""JSON Lines, a JSON list, and nested SQuAD JSON. The content tells them apart, since names often lie."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finetune_trainer.data.columns import ColumnSpec, Record, Table
from finetune_trainer.data.files import TextFile, open_text
from finetune_trainer.runtime.errors import InvalidInput

# One JSON value is parsed in memory, where it takes several times its size.
MAX_VALUE_CHARACTERS = 256 * 2**20


def read_json(path: Path, _: ColumnSpec) -> Table:
    def records() -> Iterator[Record]:
        with open_text(path) as file:
            yield from _read(file, path)
            file.report_encoding()

    return Table(records(), is_ordered=False)


def _read(file: TextFile, path: Path) -> Iterator[Record]:
    lines = ((number, line) for number, line in file.lines(MAX_VALUE_CHARACTERS) if line.strip())
    number, first = next(lines, (0, ""))
    if not first:
        return
    try:
        value = _parse(first, path, number)
    except InvalidInput:
        if _is_whole_value(first):
            raise
        rest = file.read(MAX_VALUE_CHARACTERS + 1 - len(first))
        yield from _records(_parse(first + rest, path, number), "", path)
        return
    yield from _records(value, f"line {number}", path)
    for number, line in lines:
        yield from _records(_parse(line, path, number), f"line {number}", path)


def _is_whole_value(line: str) -> bool:
    """A row that is broken or cut short counts as whole, so that the error stays on its line."""
    if len(line) > MAX_VALUE_CHARACTERS:
        return True
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        text = line.strip()
        return error.pos < len(line.rstrip()) or (text.startswith("{") and text[-1] not in ",:[{")
    except (RecursionError, ValueError):
        return True
    return True


def _parse(text: str, path: Path, first_line: int) -> Any:
    if len(text) > MAX_VALUE_CHARACTERS:
        raise InvalidInput(
            f"{path}, line {first_line}: one JSON value has more than {MAX_VALUE_CHARACTERS:,} characters. "
            "Write the file as JSON Lines, which has no limit."
        )
    try:
        return json.loads(text.rstrip())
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


def _records(value: Any, place: str, path: Path) -> Iterator[Record]:
    if _is_wrapper(value):
        value = value["data"]
    if not isinstance(value, list):
        yield from _flatten(value, place or "the file", path)
        return
    for position, item in enumerate(value, 1):
        yield from _flatten(item, f"item {position}", path)


def _is_wrapper(value: Any) -> bool:
    """Tells `{"data": [rows or articles]}` from a row that happens to have a column called `data`."""
    if not (isinstance(value, dict) and isinstance(value.get("data"), list)):
        return False
    has_articles = any(isinstance(item, dict) and "paragraphs" in item for item in value["data"][:1])
    return has_articles or value.keys() <= {"data", "version", "schema"}


def _flatten(item: Any, place: str, path: Path) -> Iterator[Record]:
    if not isinstance(item, dict):
        raise InvalidInput(f"{path}, {place}: expected an object with columns, found {json.dumps(item)[:40]}.")
    inner = next((key for key in ("paragraphs", "qas") if isinstance(item.get(key), list)), None)
    if inner is None:
        yield Record(place, item)
        return
    # SQuAD nests questions in paragraphs in articles. A question inherits its paragraph's context.
    inherited = {"context": item["context"]} if "context" in item else {}
    for position, child in enumerate(item[inner], 1):
        where = f"{place}, {'paragraph' if inner == 'paragraphs' else 'question'} {position}"
        yield from _flatten(inherited | child if isinstance(child, dict) else child, where, path)
