"""Writes and reads the rows that a rank has of each tensor, with `torch.distributed.checkpoint`.

The files are its safetensors kind. The default kind has a pickle, which would let whoever can write to an output run
code in the job.
"""

import itertools
import math
import re
import tempfile
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from finetune_trainer.runtime.distributed import World

Shapes = Mapping[str, Sequence[int]]
FILE = re.compile(r"shard-[0-9]{5}-model-[0-9]{5}-of-[0-9]{5}\.safetensors")
# The writer builds each file in memory, so a shard is split.
_LEAST_FILE_BYTES, _FILES_FOR_A_SHARD = 2**25, 16


def rows_of(count: int, rank: int, ranks: int) -> range:
    """As FSDP2 splits a first dimension of this size. The last ranks may have none."""
    size = math.ceil(count / ranks)
    return range(count)[rank * size : (rank + 1) * size]


def needed_files(files: Collection[str], shapes: Shapes, saved_ranks: int, world: World | None) -> list[str]:
    """Those of the ranks whose rows overlap this one's, so that no node fetches all of a checkpoint."""
    ranks = set[int]()
    for count in {shape[0] for shape in shapes.values()}:
        if rows := rows_of(count, world.rank, world.size) if world else range(count):
            size = len(rows_of(count, 0, saved_ranks))
            ranks.update(range(rows[0] // size, rows[-1] // size + 1))
    return [name for name in files if FILE.fullmatch(name) and name.startswith(tuple(map(_prefix, ranks)))]


def _prefix(rank: int) -> str:
    return f"shard-{rank + 1:05}-"


def write(tensors: Mapping[str, torch.Tensor], shapes: Shapes, folder: Path, world: World) -> list[str]:
    """All ranks must call this. Returns the files that this one wrote."""
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    ends = dict(zip(tensors, itertools.accumulate(tensor.nbytes for tensor in tensors.values()), strict=True))
    size, numbers = max(_LEAST_FILE_BYTES, max(ends.values()) // _FILES_FOR_A_SHARD), dict[int, int]()
    files = {name: numbers.setdefault(end // size, len(numbers) + 1) for name, end in ends.items()}
    # With one thread, the writer would wait for the GPU.
    writer = HuggingFaceStorageWriter(str(folder), files, thread_count=2, save_distributed=True)
    own = {name: rows.cpu() for name, rows in tensors.items() if len(rows)}
    _call(save, _distributed(own, shapes, world), storage_writer=writer, process_group=world.on_cpu)
    return sorted(path.name for path in folder.glob(f"{_prefix(world.rank)}*"))


def read(files: Sequence[Path], shapes: Shapes, world: World | None) -> dict[str, torch.Tensor]:
    """This rank's rows, or without `world` the whole tensors. It runs no collective."""
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
    from torch.distributed.checkpoint.state_dict_loader import load

    class Reader(HuggingFaceStorageReader):
        def read_metadata(self) -> Any:
            """It would work out each shape from these files, which are only some."""
            metadata: Any = super().read_metadata()
            for name, stored in metadata.state_dict_metadata.items():
                stored.size = torch.Size(shapes[name])
            return metadata

    rank, ranks = (world.rank, world.size) if world else (0, 1)
    tensors = {name: torch.empty(len(rows_of(count, rank, ranks)), *rest) for name, (count, *rest) in shapes.items()}
    wanted = {name: rows for name, rows in tensors.items() if len(rows)}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for path in files:
            Path(folder, path.name).symlink_to(path)
        targets = _distributed(wanted, shapes, world) if world else wanted
        _call(load, targets, storage_reader=Reader(folder), no_dist=True)
    return tensors


def _distributed(tensors: Mapping[str, torch.Tensor], shapes: Shapes, world: World) -> dict[str, Any]:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    assert world.on_cpu
    mesh = DeviceMesh.from_group(world.on_cpu, "cpu")
    wholes = {name: torch.empty(shapes[name], device="meta") for name in tensors}
    return {
        name: DTensor.from_local(rows, mesh, [Shard(0)], shape=wholes[name].shape, stride=wholes[name].stride())
        for name, rows in tensors.items()
    }


def _call(function: Any, *arguments: Any, **options: Any) -> None:
    """torch wraps each rank's error in one that is no `Exception`."""
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        function(*arguments, **options)
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
