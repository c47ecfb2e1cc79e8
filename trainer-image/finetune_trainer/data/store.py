"""A sequence of dataclass instances in a memory-mapped Arrow file."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Indices = npt.NDArray[np.int64]
CHUNK = 1024


class Storable(Protocol):
    schema: ClassVar[pa.Schema]


T = TypeVar("T", bound=Storable)


class Store(Generic[T]):
    def __init__(self, kind: type[T], table: pa.Table, indices: Indices) -> None:
        self._kind = kind
        self._table = table
        self._indices = indices

    @classmethod
    def write(cls, kind: type[T], items: Iterable[T], path: Path) -> Self:
        with pa.ipc.new_file(str(path), kind.schema) as writer:
            for chunk in chunks(items):
                writer.write_batch(pa.RecordBatch.from_pylist([vars(item) for item in chunk], kind.schema))
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        return cls(kind, table, np.arange(table.num_rows))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> T:
        index = int(self._indices[position])
        return self._kind(**{name: self._table[name][index].as_py() for name in self._table.column_names})

    def __iter__(self) -> Iterator[T]:
        return (self[position] for position in range(len(self)))

    def select(self, positions: Indices) -> "Store[T]":
        return Store(self._kind, self._table, self._indices[positions])

    def column(self, name: str) -> npt.NDArray[Any]:
        values: npt.NDArray[Any] = self._table[name].to_numpy()
        return values[self._indices]


Item = TypeVar("Item")


def chunks(items: Iterable[Item]) -> Iterator[Sequence[Item]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, CHUNK)):
        yield chunk
