"""A sequence of dataclass instances in a memory-mapped Arrow file."""

import itertools
import mmap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from finetune_trainer.runtime.heartbeat import heartbeat

Indices = npt.NDArray[np.int64]
CHUNK = 1024


class Example(Protocol):
    """A dataclass with an `id`, and the schema by which it is stored."""

    schema: ClassVar[pa.Schema]


T = TypeVar("T", bound=Example)
Item = TypeVar("Item")


class _Mapping:
    """The file's batches, of CHUNK rows each but for the last."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._reader = pa.ipc.open_file(pa.py_buffer(self._memory))
        self._reads = 0
        self.batch_count: int = self._reader.num_record_batches

    def batch(self, number: int, rows_read: int) -> pa.RecordBatch:
        # Pages that were read would count as this process's memory for good. The system's cache keeps them.
        self._reads += rows_read
        if self._reads >= CHUNK:
            self._reads = 0
            self._memory.madvise(mmap.MADV_DONTNEED)
        return self._reader.get_batch(number)


class ArrowDataset(Generic[Item]):
    """A read-only view of the file, or of some of its rows. It holds no more than their indices in memory."""

    def __init__(self, kind: type[Item], mapping: _Mapping, indices: Indices) -> None:
        self._kind = kind
        self._mapping = mapping
        self._indices = indices

    @classmethod
    def write(cls, kind: type[Item], items: Iterable[Item], path: Path, schema: pa.Schema) -> Self:
        with pa.ipc.new_file(str(path), schema) as writer:
            for chunk in chunks(items):
                writer.write_batch(pa.RecordBatch.from_pylist([vars(item) for item in chunk], schema))
        return cls.open(kind, path)

    @classmethod
    def open(cls, kind: type[Item], path: Path) -> Self:
        mapping = _Mapping(path)
        count = sum(len(mapping.batch(number, CHUNK)) for number in range(mapping.batch_count))
        return cls(kind, mapping, np.arange(count))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> Item:
        return self._kind(**self.take([position]).to_pylist()[0])

    def take(self, positions: Sequence[int]) -> pa.RecordBatch:
        places = (divmod(int(self._indices[position]), CHUNK) for position in positions)
        return pa.concat_batches([self._mapping.batch(number, 1).slice(row, 1) for number, row in places])

    def __iter__(self) -> Iterator[Item]:
        return (self._kind(**values) for batch, rows in self._runs() for values in batch.take(rows).to_pylist())

    def select(self, positions: Indices | slice) -> "ArrowDataset[Item]":
        return ArrowDataset(self._kind, self._mapping, self._indices[positions])

    def values(self, name: str) -> Iterator[Any]:
        return (value for batch, rows in self._runs() for value in batch[name].take(rows).to_pylist())

    def numbers(self, name: str) -> Indices:
        return np.fromiter(self.values(name), np.int64, len(self))

    def _runs(self) -> Iterator[tuple[pa.RecordBatch, Indices]]:
        """Yields each run of rows that lie in one batch."""
        if len(self):
            for run in np.split(self._indices, np.flatnonzero(np.diff(self._indices // CHUNK)) + 1):
                yield self._mapping.batch(int(run[0]) // CHUNK, CHUNK), run % CHUNK


def chunks(items: Iterable[Item]) -> Iterator[Sequence[Item]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, CHUNK)):
        heartbeat.beat()
        yield chunk
