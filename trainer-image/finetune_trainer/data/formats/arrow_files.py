"""Parquet, and the Arrow files that `save_to_disk` writes."""

import contextlib
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from finetune_trainer.data.arrow_dataset import CHUNK
from finetune_trainer.data.columns import ColumnSpec, Record, Table
from finetune_trainer.data.files import open_bytes

_Batches = tuple[pa.Schema, Iterable[pa.RecordBatch]]
_BUFFER_BYTES = 2**20


def read_parquet(path: Path, wanted: ColumnSpec) -> Table:
    def batches(file: IO[bytes]) -> _Batches:
        # Unbuffered, a whole row group is read at once, and that can be the whole file.
        reader = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        return reader.schema_arrow, reader.iter_batches(CHUNK, use_threads=False)

    return _table(path, wanted, batches)


def read_arrow(path: Path, wanted: ColumnSpec) -> Table:
    def batches(file: IO[bytes]) -> _Batches:
        has_index = file.read(6) == b"ARROW1"
        file.seek(0)
        if not has_index:
            stream = pa.ipc.open_stream(file)
            return stream.schema, stream
        reader = pa.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))

    return _table(path, wanted, batches)


def _table(path: Path, wanted: ColumnSpec, open_batches: Callable[[IO[bytes]], _Batches]) -> Table:
    class_names: dict[str, list[str]] = {}

    def records() -> Iterator[Record]:
        with _seekable(path) as file:
            schema, batches = open_batches(file)
            class_names.update(_class_names(schema))
            # The other columns may hold anything, such as images.
            used = list(wanted.find(schema.names, str(path)).values())
            blank = dict.fromkeys(schema.names)
            chunks = (batch.slice(start, CHUNK) for batch in batches for start in range(0, len(batch), CHUNK))
            rows = (row for chunk in chunks for row in chunk.select(used).to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(f"row {number}", blank | row)

    return Table(records(), class_names)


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
    """`datasets` records a ClassLabel's names beside the columns."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"].items()
        return {name: list(map(str, kind["names"])) for name, kind in features if "names" in kind}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
