"""Tokenised rows as they are stored, and how a batch of them is built: flat arrays and lengths, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy.typing as npt
import pyarrow as pa
import torch


@dataclass(frozen=True)
class Row:
    """One sequence of tokens. An example can have several."""

    example: int
    length: int
    input_ids: list[int]
    type_ids: list[int] | None
    targets: list[Any]
    """Of the task's `target_type`. Rows may have different numbers of them."""
    offsets: list[int] = field(default_factory=list)
    """For a task that points into its text: where its tokens or words lie there. Training rows have none."""


def row_schema(target_type: pa.DataType) -> pa.Schema:
    lists = {"input_ids": pa.int32(), "type_ids": pa.int8(), "targets": target_type, "offsets": pa.int32()}
    return pa.schema({"example": pa.int64(), "length": pa.int64()} | {name: pa.list_(of) for name, of in lists.items()})


def to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, so that the host does not wait for the kernels that are queued on the GPU."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


@dataclass(frozen=True)
class Batch:
    """Rows in Arrow's own layout. A column becomes a tensor only when it is asked for, and never a Python list."""

    rows: pa.RecordBatch
    device: torch.device
    _columns: dict[str, torch.Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, rows: Sequence[Row], target_type: pa.DataType, device: torch.device) -> Self:
        return cls(pa.RecordBatch.from_pylist([vars(row) for row in rows], row_schema(target_type)), device)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | list[int]) -> "Batch":
        return Batch(self.rows[rows] if isinstance(rows, slice) else self.rows.take(rows), self.device)

    @cached_property
    def lengths(self) -> list[int]:
        return list(self.rows["length"].to_pylist())

    @cached_property
    def is_token(self) -> torch.Tensor:
        """(rows, longest), on the CPU: where a padded batch has tokens."""
        return torch.arange(max(self.lengths)) < torch.tensor(self.lengths)[:, None]

    @cached_property
    def mask(self) -> torch.Tensor:
        """`is_token` on the device."""
        return to_device(self.is_token, self.device)

    def on_host(self, column: str) -> npt.NDArray[Any]:
        """The values of all rows, end to end. Reading them does not wait for the device."""
        values: npt.NDArray[Any] = self.rows[column].flatten().to_numpy()
        return values

    def flat(self, column: str) -> torch.Tensor:
        """The same on the device. Integers become int64, which torch needs for indices."""
        if column not in self._columns:
            values = torch.tensor(self.on_host(column))
            self._columns[column] = to_device(values if values.is_floating_point() else values.long(), self.device)
        return self._columns[column]

    def inputs(self) -> dict[str, torch.Tensor]:
        """The model's arguments, each of shape (tokens,)."""
        types = {} if self.rows["type_ids"].null_count else {"token_type_ids": self.flat("type_ids")}
        return {"input_ids": self.flat("input_ids")} | types

    def padded_inputs(self, pad_id: int, *, on_the_left: bool = False) -> dict[str, torch.Tensor]:
        """The model's arguments, each of shape (rows, longest), for a model that cannot be packed."""
        mask = self.mask.flip(1) if on_the_left else self.mask
        padded = {
            name: values.new_full(mask.shape, pad_id if name == "input_ids" else 0).masked_scatter_(mask, values)
            for name, values in self.inputs().items()
        }
        return padded | {"attention_mask": mask.long()}
