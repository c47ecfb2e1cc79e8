"""This process's place among the ranks, and what they do together."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune_trainer.runtime.devices import open_device
from finetune_trainer.runtime.heartbeat import State, heartbeat

T = TypeVar("T")
# A collective cannot tell a slow peer from one that hangs. The launcher can, and a dead peer closes its connection.
_TIMEOUT = timedelta(days=20)
_PIECE_BYTES = 2**24
_LAST_MESSAGE_TAG, _HOPELESS_SECONDS = 1, 0.5


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    local_rank: int = 0
    on_cpu: dist.ProcessGroup | None = None
    """The group for everything but the sums of a training step. None is the default group."""
    is_in_background: bool = False
    """Its waiting says nothing about the rank's progress."""

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce(self, values: torch.Tensor) -> torch.Tensor:
        """Sums in place. On a GPU it only queues the sum."""
        self._together(dist.all_reduce, values)
        return values

    def least(self, value: int) -> int:
        self._together(dist.all_reduce, values := torch.tensor(value), dist.ReduceOp.MIN, self.on_cpu)
        return int(values)

    def with_own_group(self) -> "World":
        """For another thread, whose collectives must not mix with these. All ranks must call this."""
        with self.waiting():
            group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        return replace(self, on_cpu=group, is_in_background=True)

    def gather(self, value: T) -> list[T]:
        """Gives every rank the values of all ranks."""
        values: list[Any] = [value] * self.size
        self._together(dist.all_gather_object, values, value, self.on_cpu)
        return values

    def broadcast_object(self, produce: Callable[[], T]) -> T:
        """Runs `produce` on the first rank, while the others wait for its result."""
        box: list[Any] = [produce() if self.is_rank_zero else None]
        self._together(dist.broadcast_object_list, box, 0, self.on_cpu)
        result: T = box[0]
        return result

    def broadcast_tensors(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        """Gives every rank the first rank's tensors, which are on the CPU. All ranks must take all of them."""
        layout = self.broadcast_object(lambda: {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
        for name, (shape, dtype) in layout.items():
            tensor = tensors[name] if self.is_rank_zero else torch.empty(shape, dtype=dtype)
            self._together(dist.broadcast, tensor, 0, self.on_cpu)
            yield name, tensor

    def broadcast_files(self, folder: Path) -> None:
        """Copies the files in the first rank's folder to the other nodes. The ranks of a node have one between them."""
        if not any(self.gather(self.local_rank == 0)[1:]):
            return
        sizes = self.broadcast_object(lambda: {p.name: p.stat().st_size for p in folder.iterdir() if p.is_file()})
        for name, size in sizes.items():
            with ExitStack() as stack:
                mode = "rb" if self.is_rank_zero else "wb"
                file: Any = stack.enter_context((folder / name).open(mode)) if self.local_rank == 0 else None
                for start in range(0, size, _PIECE_BYTES):
                    piece = torch.empty(min(_PIECE_BYTES, size - start), dtype=torch.uint8)
                    if self.is_rank_zero:
                        file.readinto(piece.numpy())
                    self._together(dist.broadcast, piece, 0, self.on_cpu)
                    if file and not self.is_rank_zero:
                        file.write(piece.numpy())
        self.barrier()

    def barrier(self) -> None:
        self._together(dist.barrier, self.on_cpu)

    def waiting(self) -> AbstractContextManager[None]:
        """Marks code that waits for the other ranks, so that a stall is not blamed on this one."""
        if self.is_in_background:
            return nullcontext()
        heartbeat.beat()
        return heartbeat.waiting() if self.size > 1 else nullcontext()

    def _together(self, collective: Callable[..., object], *arguments: object) -> None:
        with self.waiting():
            if self.size > 1:
                collective(*arguments)

    def __str__(self) -> str:
        threads = torch.get_num_threads()
        each = f"{threads} CPU thread{'s' * (threads > 1)}" if self.device.type == "cpu" else "one GPU"
        return f"{self.size} processes with {each} each" if self.size > 1 else f"one process with {each}"


@contextmanager
def joined_world(accelerator: str | None, on_lost_peer: Callable[[Exception], None]) -> Iterator[World]:
    """`on_lost_peer` must end the process. It is called where a collective would wait for a dead rank in vain."""
    device, on_cpu = open_device(accelerator), None
    heartbeat.beat(State.JOINING)
    if device.type == "cuda":
        dist.init_process_group("nccl", timeout=_TIMEOUT, device_id=device)
        on_cpu = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    else:
        dist.init_process_group("gloo", timeout=_TIMEOUT)
    heartbeat.beat(State.WORKING)
    world = World(dist.get_rank(), dist.get_world_size(), device, int(os.environ["LOCAL_RANK"]), on_cpu)
    with watching_peers(world, on_lost_peer) if on_cpu and world.size > 1 else nullcontext():
        yield world
    # Not after an error: peers would then report a lost connection before this rank reports its cause.
    dist.destroy_process_group()


@contextmanager
def watching_peers(world: World, on_lost_peer: Callable[[Exception], None]) -> Iterator[None]:
    """NCCL does not report a dead peer, and gloo does. So each rank awaits a last message from the one before it."""
    last_message = dist.irecv(torch.zeros(1), (world.rank - 1) % world.size, world.on_cpu, _LAST_MESSAGE_TAG)

    def watch() -> None:
        try:
            assert last_message
            last_message.wait()
        except RuntimeError as error:
            # A rank that is saving or exporting may finish that.
            while not (heartbeat.is_waiting and heartbeat.silent_seconds > _HOPELESS_SECONDS):
                time.sleep(0.1)
            on_lost_peer(error)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield
    with world.waiting():
        dist.send(torch.zeros(1), (world.rank + 1) % world.size, world.on_cpu, _LAST_MESSAGE_TAG)
        watcher.join()
