"""This process's place among the ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune_trainer.errors import InvalidInput

T = TypeVar("T")
# Ranks wait this long for a peer that is still downloading, tokenising or exporting.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def total(self, value: torch.Tensor) -> float:
        if self.size > 1:
            dist.all_reduce(value)
        return float(value)

    def gather(self, value: T) -> list[T]:
        """Gives every rank the values of all ranks."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier()

    def __str__(self) -> str:
        threads = torch.get_num_threads()
        each = f"{threads} CPU thread{'s' * (threads > 1)}" if self.device.type == "cpu" else "one GPU"
        return f"{self.size} processes with {each} each" if self.size > 1 else f"one process with {each}"


@contextmanager
def joined_world(accelerator: str | None) -> Iterator[World]:
    device = _device(accelerator)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", timeout=_COLLECTIVE_TIMEOUT, device_id=device)
    else:
        dist.init_process_group("gloo", timeout=_COLLECTIVE_TIMEOUT)
    yield World(dist.get_rank(), dist.get_world_size(), device)
    # Not after an error: peers would then report a lost connection before this rank reports its cause.
    dist.destroy_process_group()


def _device(accelerator: str | None) -> torch.device:
    if accelerator is None:
        return torch.device("cpu")
    needed, found = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if found < needed:
        raise InvalidInput(
            f"The job needs {needed} of {accelerator} on each node, but torch {torch.__version__} finds {found}."
        )
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
