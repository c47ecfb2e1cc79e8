"""Shards a model over all ranks with FSDP2, and keeps ranks with unequal work in step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from finetune_trainer.runtime.distributed import World


def blocks_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The transformer's layers: what is cast, gathered or moved at one time."""
    names, found = set(model._no_split_modules or ()), list[torch.nn.Module]()

    def visit(module: torch.nn.Module) -> None:
        for child in module.children():
            is_block = isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in names
            if is_block and isinstance(module, torch.nn.ModuleList):
                found.append(child)
            else:
                visit(child)

    visit(model)
    return list(dict.fromkeys(found))


def unsharded_class(model: PreTrainedModel) -> type[PreTrainedModel]:
    """FSDP gives a module a class of its own."""
    return next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))


def is_fsdp_model(model: PreTrainedModel) -> bool:
    return unsharded_class(model) is not type(model)


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> torch.Tensor:
    """This rank's rows of a sharded tensor, in the same memory."""
    part: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return part


def whole(tensor: Any) -> torch.Tensor:
    """A collective, if the tensor is sharded."""
    gathered: torch.Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


class Sharding:
    """Each parameter is split along its first dimension. A pass gathers one block at a time, and so needs all ranks."""

    def __init__(self, world: World) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        self._world, self._mesh = world, init_device_mesh(world.device.type, (world.size,))
        self._units: list[Any] = []

    def shard(self, unit: torch.nn.Module) -> None:
        """Call it for each block, and last for the model, which has all other parameters."""
        from torch.distributed.fsdp import fully_shard

        self._units.append(fully_shard(unit, mesh=self._mesh))

    def reshard(self) -> None:
        """After a pass with no backward, the model's own parameters would stay gathered, and go stale."""
        for unit in self._units:
            unit.reshard()

    @contextlib.contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """Within this, each rank may take any number of passes with no gradient.

        The ranks agree on each block that is gathered. One that has finished goes on sending its part to the others.
        """
        *blocks, root = self._units
        hooks = [
            block.register_forward_pre_hook(lambda *_, own=number: self._serve_until(own), prepend=True)
            for number, block in enumerate(blocks)
        ]
        try:
            with self._world.waiting():
                root.unshard()
            yield
            self._serve_until(len(blocks))
        finally:
            for hook in hooks:
                hook.remove()
        self.reshard()

    def _serve_until(self, wanted: int) -> None:
        while (agreed := self._world.least(wanted)) != wanted:
            self._units[agreed].unshard()
            self._units[agreed].reshard()
