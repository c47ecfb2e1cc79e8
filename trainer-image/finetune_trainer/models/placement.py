"""Brings a loaded model onto its device, one block at a time: cast, quantized, adapted and sharded."""

import contextlib
import importlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from finetune_api.recipe import Lora
from finetune_trainer.models import lora
from finetune_trainer.models.loading import LoadedModel, head_parameters
from finetune_trainer.models.memory import MemoryPlan
from finetune_trainer.models.sharding import Sharding, blocks_of
from finetune_trainer.models.source import ModelLocation
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.tasks.task import AnyTask

if TYPE_CHECKING:
    from peft import LoraConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlacedModel:
    model: PreTrainedModel
    base: ModelLocation
    plan: MemoryPlan
    sharding: Sharding | None = None
    adapter: "LoraConfig | None" = None
    head: tuple[str, ...] = ()
    """The parameters that are trained in full beside an adapter."""
    unquantized: tuple[str, ...] | None = None
    """If the model is quantized: the linear layers that are not."""

    def in_lockstep(self) -> contextlib.AbstractContextManager[None]:
        """For passes with no gradient, of which the ranks may take different numbers."""
        return self.sharding.in_lockstep() if self.sharding else contextlib.nullcontext()


def place(
    loaded: LoadedModel,
    task: AnyTask,
    plan: MemoryPlan,
    world: World,
    settings: Lora | None = None,
    *,
    is_quantized: bool = False,
    seed: int = 0,
) -> PlacedModel:
    """Changes the model in place. Without `settings`, an adapter that the job starts from is merged into it."""
    model, device, stored = loaded.model, world.device, loaded.adapter
    head = tuple(dict(head_parameters(model, task, {*loaded.new_weights, *(stored.weights if stored else ())})))
    trainable = WeakIdKeyDictionary({parameter: parameter.requires_grad for parameter in model.parameters()})
    config = unquantized = None
    if stored:
        config = lora.stored_config(model, task, stored, settings)
    elif settings:
        config = lora.new_config(model, task, settings, head)
    if is_quantized:
        unquantized = _quantize(model, lora.linear_layers(model, head), plan.frozen_dtype, device)
    if config:
        torch.manual_seed(seed)
        lora.inject(model, config)
        if stored:
            stored.fill_adapters(model)
    for name, parameter in model.named_parameters():
        if not settings:
            parameter.requires_grad_(trainable.get(parameter, False) and plan.frozen_dtype == torch.float32)
        elif name in head:
            parameter.requires_grad_()
    if plan.uses_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})

    sharding, done, moved = Sharding(world) if plan.is_sharded else None, set[torch.nn.Module](), WeakIdKeyDictionary()
    for unit in (*blocks_of(model), model):
        heartbeat.beat()
        if stored and not settings:
            lora.merge_in_place(unit)
        for module in (module for module in unit.modules() if module not in done):
            _move(module, device, plan.frozen_dtype, moved)
        done.update(unit.modules())
        if sharding:
            with world.waiting():
                sharding.shard(unit)
    _log_method(model, plan, world, is_quantized=is_quantized, has_adapter=bool(settings))
    return PlacedModel(model, loaded.location, plan, sharding, config if settings else None, head, unquantized)


def _move(module: torch.nn.Module, device: torch.device, frozen_dtype: torch.dtype, moved: Any) -> None:
    """`moved` keeps tied weights tied. A later write to the model's file would change a tensor that is not a copy."""
    for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
        if old.is_floating_point():
            if old not in moved:
                values = old.detach().to(device, torch.float32 if old.requires_grad else frozen_dtype, copy=True)
                moved[old] = torch.nn.Parameter(values, old.requires_grad)
            setattr(module, name, moved[old])
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        setattr(module, name, buffer.to(device, torch.float32 if buffer.is_floating_point() else None, copy=True))


def _quantize(model: Any, layers: dict[str, Any], dtype: torch.dtype, device: torch.device) -> tuple[str, ...]:
    """As transformers does with a `BitsAndBytesConfig`. Returns the linear layers that it leaves."""
    four_bit: Any = importlib.import_module("bitsandbytes.nn")

    others = tuple(n for n, layer in model.named_modules() if isinstance(layer, torch.nn.Linear) and n not in layers)
    for name, layer in layers.items():
        heartbeat.beat()
        is_transposed = not isinstance(layer, torch.nn.Linear)
        weight = (layer.weight.T if is_transposed else layer.weight).detach().to(dtype).contiguous()
        options = {"compress_statistics": False, "quant_type": "nf4"}
        small = four_bit.Linear4bit(*weight.shape[::-1], False, dtype, device="meta", **options)
        small.weight = four_bit.Params4bit(weight, requires_grad=False, module=small, **options).to(device)
        small.bias, small.was_transposed = layer.bias, is_transposed
        model.set_submodule(name, small)
    keep_4_bit_layout(model)
    model.is_loaded_in_4bit = True  # by which peft chooses its layers
    return others


def keep_4_bit_layout(model: torch.nn.Module) -> None:
    """On a CPU with bf16, a first pass with no gradient would repack the weights for a kernel that cannot train."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def _log_method(
    model: PreTrainedModel, plan: MemoryPlan, world: World, *, is_quantized: bool, has_adapter: bool
) -> None:
    if has_adapter:
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        frozen = "nf4" if is_quantized else str(plan.frozen_dtype).removeprefix("torch.")
        log.info("LoRA trains %s parameters. The others are frozen, in %s", f"{trained:,}", frozen)
    if plan.is_sharded:
        log.info("The model is sharded over %d processes, so no checkpoint can be saved once one has died", world.size)
    if plan.uses_checkpointing:
        log.info("Gradient checkpointing is on, which saves memory and takes about a third more time")


@contextlib.contextmanager
def streamed(model: PreTrainedModel, device: torch.device) -> Iterator[None]:
    """Runs a memory-mapped model in fp32 on the device, which holds one block of it at a time."""

    def fetch(unit: torch.nn.Module, *_: object) -> None:
        heartbeat.beat()
        for module in (module for module in unit.modules() if unit is not model or module not in in_blocks):
            for name, parameter in list(module.named_parameters(recurse=False)):
                stored.append((module, name, parameter))
                setattr(module, name, torch.nn.Parameter(parameter.to(device, torch.float32), requires_grad=False))

    def release(*_: object) -> None:
        while stored:
            setattr(*stored.pop())

    blocks, stored = blocks_of(model), list[tuple[torch.nn.Module, str, torch.Tensor]]()
    in_blocks = {module for block in blocks for module in block.modules()}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    fetch(model)
    stored.clear()
    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(fetch))
            hooks.enter_context(block.register_forward_hook(release))
        yield
