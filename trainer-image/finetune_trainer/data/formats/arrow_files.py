"""Parquet, and the Arrow files that `save_to_disk` writes."""

import contextlib
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from finetune_trainer.data.arrow_dataset import CHUNK
from finetune_trainer.data.columns import ColumnSpec, Record, Table
from finetune_trainer.data.files import open_bytes
from finetune_trainer.runtime.errors import InvalidInput

_Choose = Callable[[pa.Schema], list[str]]
_BUFFER_BYTES = 2**20
_BATCH_BYTES = 2**25
_FEWEST_ROWS = 8
# Writers put at least 1,024 values in a page, and a page is unpacked in one piece.
MAX_PAGE_BYTES = 2**29


def read_parquet(path: Path, wanted: ColumnSpec) -> Table:
    def batches(file: IO[bytes], choose: _Choose) -> Iterator[pa.RecordBatch]:
        # Unbuffered, a whole row group is read at once, and that can be the whole file.
        reader = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        columns = choose(reader.schema_arrow)
        for number in range(reader.num_row_groups):
            group = reader.metadata.row_group(number)
            parts = map(group.column, range(group.num_columns))
            prefixes = tuple(f"{name}." for name in columns)
            size = sum(p.total_uncompressed_size for p in parts if f"{p.path_in_schema}.".startswith(prefixes))
            if size * min(1, CHUNK / (group.num_rows or 1)) > MAX_PAGE_BYTES:
                raise InvalidInput(
                    f"{path} has over {MAX_PAGE_BYTES // 2**20} MiB in {CHUNK:,} rows of one row group. "
                    "Write it with a smaller row_group_size."
                )
            # With dictionary encoding, any row may be as large as its whole row group.
            yield from reader.iter_batches(_rows_within(size), [number], columns, use_threads=False)

    return _table(path, wanted, batches)


def read_arrow(path: Path, wanted: ColumnSpec) -> Table:
    def batches(file: IO[bytes], choose: _Choose) -> Iterator[pa.RecordBatch]:
        has_index = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_file(file) if has_index else pa.ipc.open_stream(file)
        columns = choose(reader.schema)
        for whole in map(reader.get_batch, range(reader.num_record_batches)) if has_index else reader:
            batch = whole.select(columns)
            step = _rows_within(batch.nbytes)
            yield from (batch.slice(start, step) for start in range(0, len(batch), step))

    return _table(path, wanted, batches)


def _rows_within(largest_row: int) -> int:
    return min(CHUNK, max(_FEWEST_ROWS, _BATCH_BYTES // (largest_row or 1)))


def _table(path: Path, wanted: ColumnSpec, batches: Callable[[IO[bytes], _Choose], Iterator[pa.RecordBatch]]) -> Table:
    class_names: dict[str, list[str]] = {}
    types: dict[str, pa.DataType] = {}

    def choose(schema: pa.Schema) -> list[str]:
        class_names.update(_class_names(schema))
        types.update(zip(schema.names, schema.types, strict=True))
        found = wanted.find(schema.names, str(path))
        if wanted.keeps_everything:
            return list(types)
        # The other columns may hold anything, such as images.
        others = [field.name for field in schema if _is_plain(field.type)] if wanted.uncertain_role(found) else []
        return list(dict.fromkeys([*found.values(), *others]))

    def records() -> Iterator[Record]:
        with _seekable(path) as file:
            rows = (row for batch in batches(file, choose) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                size = sum([len(value) for value in row.values() if isinstance(value, str | bytes | list)])
                yield Record(f"row {number}", dict.fromkeys(types) | row, size)

    return Table(records(), class_names, types=types)


def _is_plain(kind: pa.DataType) -> bool:
    checks = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_boolean,
        pa.types.is_string,
        pa.types.is_large_string,
    )
    return any(check(kind.value_type if pa.types.is_dictionary(kind) else kind) for check in checks)


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    with open_bytes(path) as file:
        if isinstance(getattr(file, "raw", None), io.FileIO):  # not compressed
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """`datasets` records a ClassLabel's names beside the columns, also for a list of them."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"].items()
        kinds = {name: kind[0] if isinstance(kind, list) else kind.get("feature", kind) for name, kind in features}
        return {name: list(map(str, kind["names"])) for name, kind in kinds.items() if "names" in kind}
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}
