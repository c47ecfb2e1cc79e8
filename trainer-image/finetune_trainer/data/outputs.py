"""Writes scored rows as JSON Lines, CSV or Parquet: the input's columns as they were, and ours after them."""

import csv
import json
import math
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from finetune_api.base import JsonObject
from finetune_api.messages import printable
from finetune_trainer.data.arrow_dataset import chunks
from finetune_trainer.data.columns import shown
from finetune_trainer.runtime.errors import InvalidInput

_FORMULA = re.compile(r"\s*(?![-+]?[0-9]*\.?[0-9]+$)[-+=@\uff0b\uff0d\uff1d\uff20]|[\t\r]")


@dataclass(frozen=True)
class Header:
    given: Sequence[str]
    added: Sequence[str]
    types: Mapping[str, Any]
    """Of the given columns, if they came from Arrow or Parquet."""


def json_line(row: JsonObject) -> str:
    """A column that JSON has no type for, such as a time, becomes text, and NaN becomes null."""
    return (
        printable(json.dumps(_finite(row), ensure_ascii=False, default=str)).encode(errors="backslashreplace").decode()
    )


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_json_lines(path: Path, rows: Iterable[JsonObject], _: Header) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json_line(row) + "\n" for row in rows)


def _write_csv(path: Path, rows: Iterable[JsonObject], header: Header) -> None:
    def cell(value: Any) -> str:
        is_json = isinstance(value, list | dict | bool)
        return json.dumps(value, ensure_ascii=False, default=str) if is_json else "" if value is None else str(value)

    def harmless(text: str) -> str:
        return f"'{text}" if _FORMULA.match(text) else text

    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        # The reader has numbered the columns that have no name, or the name of another.
        writer.writerow([*(name.removesuffix(f"#{place}") for place, name in enumerate(header.given)), *header.added])
        for row in rows:
            writer.writerow(
                [*(cell(row.get(x)) for x in header.given), *(harmless(cell(row[x])) for x in header.added)]
            )


def _write_parquet(path: Path, rows: Iterable[JsonObject], header: Header) -> None:
    """A column's type is known only after its last row, so the rows wait in a temporary file."""
    types, count = {name: header.types.get(name, pa.null()) for name in (*header.given, *header.added)}, 0
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        for count, chunk in enumerate(chunks(rows, lambda row: len(str(row)) // 64), 1):  # noqa: B007
            for name in types.keys() - header.types.keys():
                types[name] = _widened(types[name], name, _array(name, chunk, None).type)
            pickle.dump(chunk, spool)
        spool.seek(0)
        for name, kind in types.items():
            if "struct<>" in str(kind):
                raise InvalidInput(f"The column {shown(name)} has empty objects, which Parquet lacks. Write .jsonl.")
        with pq.ParquetWriter(path, schema := pa.schema(types)) as writer:
            for chunk in (pickle.load(spool) for _ in range(count)):
                writer.write(pa.record_batch([_array(name, chunk, kind) for name, kind in types.items()], schema))


def _array(name: str, rows: Sequence[JsonObject], kind: Any) -> Any:
    try:
        return pa.array([row.get(name) for row in rows], kind)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise _of_no_type(name, error) from None


def _widened(kind: Any, name: str, other: Any) -> Any:
    try:
        schemas = [pa.schema({name: one}) for one in (kind, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException as error:
        raise _of_no_type(name, error) from None


def _of_no_type(name: str, error: Exception) -> InvalidInput:
    return InvalidInput(f"The column {shown(name)} fits no one type of Parquet ({shown(str(error))}). Write .jsonl.")


_WRITERS = {".jsonl": _write_json_lines, ".ndjson": _write_json_lines, ".csv": _write_csv, ".parquet": _write_parquet}


def writer_for(path: Path) -> Callable[[Path, Iterable[JsonObject], Header], None]:
    if (writer := _WRITERS.get(path.suffix.lower())) is None:
        raise InvalidInput(f"The name of {path} must end in {', '.join(_WRITERS)}.")
    return writer
