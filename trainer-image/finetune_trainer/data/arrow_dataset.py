"""A sequence of dataclass instances in a memory-mapped Arrow file."""

import hashlib
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from finetune_trainer.runtime.heartbeat import heartbeat

Indices = npt.NDArray[np.int64]
CHUNK = 1024
# Tokenising takes several hundred bytes for each character, so a chunk also ends at this many characters or tokens.
CHUNK_SIZE = 2**18


class Example(Protocol):
    """A dataclass with an `id`, and the schema by which it is stored."""

    schema: ClassVar[pa.Schema]


T = TypeVar("T", bound=Example)
Item = TypeVar("Item")


class _Mapping:
    """The file's batches, each of one chunk."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._reader = pa.ipc.open_file(pa.py_buffer(self._memory))
        self._reads = 0
        sizes = (len(self.batch(number, CHUNK)) for number in range(self._reader.num_record_batches))
        self._starts = np.cumsum([0, *sizes])
        self.row_count = int(self._starts[-1])

    def locate(self, indices: Indices) -> tuple[Indices, Indices]:
        """Returns each row's batch, and its position there."""
        numbers = np.searchsorted(self._starts, indices, side="right") - 1
        return numbers, indices - self._starts[numbers]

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
            for chunk in chunks(items, size_of):
                writer.write_batch(pa.RecordBatch.from_pylist([vars(item) for item in chunk], schema))
        return cls.open(kind, path)

    @classmethod
    def open(cls, kind: type[Item], path: Path) -> Self:
        mapping = _Mapping(path)
        return cls(kind, mapping, np.arange(mapping.row_count))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> Item:
        return self._kind(**self.take([position]).to_pylist()[0])

    def take(self, positions: Sequence[int]) -> pa.RecordBatch:
        places = zip(*(part.tolist() for part in self._mapping.locate(self._indices[list(positions)])), strict=True)
        return pa.concat_batches([self._mapping.batch(number, 1).slice(row, 1) for number, row in places])

    def __iter__(self) -> Iterator[Item]:
        return (self._kind(**values) for batch, rows in self._runs() for values in batch.take(rows).to_pylist())

    def select(self, positions: Indices | slice) -> "ArrowDataset[Item]":
        return ArrowDataset(self._kind, self._mapping, self._indices[positions])

    def values(self, name: str) -> Iterator[Any]:
        return (value for batch, rows in self._runs() for value in batch[name].take(rows).to_pylist())

    def numbers(self, name: str) -> Indices:
        return np.fromiter(self.values(name), np.int64, len(self))

    def digest(self, name: str) -> str:
        """Of a column of lists of numbers, end to end."""
        digest = hashlib.sha256()
        for batch, rows in self._runs():
            digest.update(batch[name].take(rows).flatten().to_numpy().tobytes())
        return digest.hexdigest()

    def _runs(self) -> Iterator[tuple[pa.RecordBatch, Indices]]:
        """Yields each run of rows that lie in one batch."""
        for start in range(0, len(self), CHUNK * CHUNK):
            numbers, rows = self._mapping.locate(self._indices[start : start + CHUNK * CHUNK])
            firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
            for first, run in zip(firsts, np.split(rows, firsts[1:]), strict=True):
                yield self._mapping.batch(int(numbers[first]), CHUNK), run


def size_of(item: object) -> int:
    """The characters and list items in a dataclass."""
    return sum([len(value) for value in vars(item).values() if isinstance(value, str | list)])


def take_chunk(
    items: Iterator[Item], size: Callable[[Item], int], count: int = CHUNK, total: int = CHUNK_SIZE
) -> list[Item]:
    """The next items, until there are `count` of them or their sizes reach `total`."""
    chunk: list[Item] = []
    for item in items:
        chunk.append(item)
        total -= size(item)
        if total <= 0 or len(chunk) == count:
            break
    return chunk


def chunks(items: Iterable[Item], size: Callable[[Item], int] = lambda _: 0) -> Iterator[Sequence[Item]]:
    iterator = iter(items)
    while chunk := take_chunk(iterator, size):
        heartbeat.beat()
        yield chunk
