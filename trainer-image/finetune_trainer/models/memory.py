"""Estimates the memory that a job needs, and from that chooses sharding, gradient checkpointing and batch limits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from transformers import PreTrainedModel

from finetune_api.recipe import Lora, Recipe
from finetune_trainer.models.loading import head_parameters
from finetune_trainer.models.lora import linear_layers, target_layers
from finetune_trainer.models.sharding import blocks_of
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.generative import GenerativeTask
from finetune_trainer.tasks.task import AnyTask

# In fp32: the weight, its gradient, and AdamW's two moments.
_TRAINED_BYTES = 16
# Four bits, and a scale in fp32 for each 64 weights.
_NF4_BYTES = 0.5625
# For each number that enters or leaves a linear layer. An estimate, with room for the allocator's waste.
_ACTIVATIONS_FOR_A_NUMBER = 1.5
_USABLE_SHARE = 0.9
# In fp32, BERT-large keeps 1.7 MB of activations for each token.
_GPU_BYTES_FOR_A_TOKEN = 2**22
# A CPU is no faster with more.
_TOKENS_ON_A_CPU, _CACHE_BYTES_ON_A_CPU = 2048, 2**30
_LEAST_TOKENS, _MOST_DEVICES = 256, 1024


@dataclass(frozen=True)
class Hardware:
    """What all ranks have agreed on."""

    device_type: str
    memory: int
    """Of the smallest device. For CPUs, a rank's share of its node's limit."""
    ranks: int
    dtype: torch.dtype
    """Of the training passes."""


@dataclass(frozen=True)
class ModelSize:
    """In elements, not in bytes."""

    parameters: int
    linear: int
    adapted: int
    """What LoRA would train."""
    gathered: int
    """The most parameters that sharding holds whole: two blocks, and those outside the blocks."""
    blocks: int
    width: int
    activations: int
    """For each token."""
    cached: int
    """The KV cache of one token."""
    is_decoder: bool

    @classmethod
    def of(cls, model: PreTrainedModel, task: AnyTask, lora: Lora | None) -> Self:
        def count(module: torch.nn.Module) -> int:
            return sum(parameter.numel() for parameter in module.parameters())

        layers, config = linear_layers(model), model.config.get_text_config()
        blocks = list(map(count, blocks_of(model)))
        sides = {name: sum(layer.weight.shape) for name, layer in layers.items()}
        targets = target_layers(layers, lora.target_modules if lora else None)
        adapted = (lora or Lora()).rank * sum(sides[name] for name in targets)
        width, heads = getattr(config, "hidden_size", 0), getattr(config, "num_attention_heads", None) or 1
        head_size = getattr(config, "head_dim", None) or width // heads
        return cls(
            parameters=count(model),
            linear=sum(layer.weight.numel() for layer in layers.values()),
            adapted=adapted + sum(parameter.numel() for _, parameter in head_parameters(model, task, ())),
            gathered=count(model) - sum(blocks) + sum(sorted(blocks)[-2:]),
            blocks=len(blocks) if model.supports_gradient_checkpointing else 0,
            width=width,
            activations=sum(sides.values()),
            cached=2 * len(blocks) * head_size * (getattr(config, "num_key_value_heads", None) or heads),
            is_decoder=isinstance(task, GenerativeTask),
        )


@dataclass(frozen=True)
class Method:
    """What a recipe fixes of how the model is held."""

    is_trained: bool
    has_lora: bool = False
    is_quantized: bool = False
    sharding: str = "none"
    checkpointing: bool | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        training, has_lora = recipe.training, recipe.lora is not None
        choices = training.sharding, training.gradient_checkpointing
        return cls(not training.only_evaluates, has_lora, recipe.quantization is not None, *choices)


@dataclass(frozen=True)
class MemoryPlan:
    frozen_dtype: torch.dtype = torch.float32
    is_sharded: bool = False
    uses_checkpointing: bool = False
    max_tokens: int = _TOKENS_ON_A_CPU
    """In a micro-batch."""
    max_cached_tokens: int = 0
    """In a batch of answers that are generated together."""


def state_bytes(size: ModelSize, method: Method, hardware: Hardware, *, is_sharded: bool) -> float:
    """Of one device: the weights, the gradients and the optimizer."""
    each = _frozen_dtype(size, method, hardware).itemsize
    total: float = each * size.parameters
    if method.is_quantized:
        total -= (each - _NF4_BYTES) * size.linear
    if method.is_trained and method.has_lora:
        total += _TRAINED_BYTES * size.adapted
    elif method.is_trained:
        total, each = _TRAINED_BYTES * size.parameters, 8  # a gathered weight has a whole gradient too
    return total / hardware.ranks + each * size.gathered if is_sharded else total


def _frozen_dtype(size: ModelSize, method: Method, hardware: Hardware) -> torch.dtype:
    return hardware.dtype if method.has_lora or (size.is_decoder and not method.is_trained) else torch.float32


def _token_bytes(size: ModelSize, hardware: Hardware, *, keeps_all: bool) -> float:
    whole = _ACTIVATIONS_FOR_A_NUMBER * size.activations * hardware.dtype.itemsize
    return max(1, whole if keeps_all or not size.blocks else 4 * size.width * size.blocks + 2 * whole / size.blocks)


def plan_memory(size: ModelSize, method: Method, hardware: Hardware, longest_row: int, name: str) -> MemoryPlan:
    """Raises InvalidInput if the weights and the optimizer alone are too much."""
    usable, least = _USABLE_SHARE * hardware.memory, longest_row * _token_bytes(size, hardware, keeps_all=False)
    whole, split = (state_bytes(size, method, hardware, is_sharded=choice) for choice in (False, True))
    needs_it = method.sharding == "auto" and whole + least > usable and split < whole
    is_sharded = hardware.ranks > 1 and not method.is_quantized and (method.sharding == "full" or needs_it)
    state = split if is_sharded else whole
    # On a CPU the gradient of the embeddings is sparse, so up to a quarter of that may never be needed.
    if state * (0.75 if hardware.device_type == "cpu" and method.is_trained else 1) > hardware.memory:
        raise InvalidInput(_too_large(size, method, hardware, state, name))
    if method.checkpointing and not size.blocks:
        raise InvalidInput(f"{name} does not support training.gradientCheckpointing. Leave it out.")

    spare = max(0, usable - state)
    is_needed = (
        size.blocks > 0 and max(longest_row, _LEAST_TOKENS) * _token_bytes(size, hardware, keeps_all=True) > spare
    )
    checkpoints = method.is_trained and (is_needed if method.checkpointing is None else method.checkpointing)
    fitting = spare / _token_bytes(size, hardware, keeps_all=method.is_trained and not checkpoints)
    if hardware.device_type == "cuda":  # by its whole memory, so that a resumed job splits as before
        most, cache = hardware.memory // _GPU_BYTES_FOR_A_TOKEN, spare / 2
    else:
        most, cache = _TOKENS_ON_A_CPU, min(spare / 2, _CACHE_BYTES_ON_A_CPU)
    frozen_dtype = _frozen_dtype(size, method, hardware)
    # Reading the prompts also takes the activations of one block.
    for_a_token = max(1, (size.cached + size.activations / max(1, size.blocks)) * frozen_dtype.itemsize)
    return MemoryPlan(
        frozen_dtype, is_sharded, checkpoints, min(most, max(_LEAST_TOKENS, int(fitting))), int(cache / for_a_token)
    )


def _too_large(size: ModelSize, method: Method, hardware: Hardware, state: float, name: str) -> str:
    unit = "process" if hardware.device_type == "cpu" else "GPU"
    what = "weights, gradients and optimizer" if method.is_trained else "weights"
    options = list(_what_would_fit(size, method, hardware, "processes" if unit == "process" else "GPUs"))
    return (
        f"{name} has {size.parameters / 1e9:.3g} billion parameters. Its {what} need {_in_gib(state)} for each {unit}, "
        f"which has {_in_gib(hardware.memory)}. "
        + (f"It would fit with {', or with '.join(options)}. " if options else "")
    ) + "Or choose a smaller model, or more memory."


def _what_would_fit(size: ModelSize, method: Method, hardware: Hardware, units: str) -> Iterator[str]:
    def fits(other: Method, ranks: int) -> bool:
        need = state_bytes(size, other, replace(hardware, ranks=ranks), is_sharded=ranks > 1)
        return need < 0.8 * hardware.memory  # the rest is for activations

    plain = replace(method, is_quantized=False)
    if ranks := next((2**n for n in range(1, int(math.log2(_MOST_DEVICES)) + 1) if fits(plain, 2**n)), None):
        changes = [f"{ranks} such {units}"]
        if method.sharding == "none":
            changes.append("training.sharding: auto")
        if method.is_quantized:
            changes.append("no quantization")
        yield " and ".join(changes)
    lora = replace(plain, has_lora=True)
    if not method.has_lora and (fits(lora, 1) or fits(lora, hardware.ranks)):
        yield "lora: {}"
    elif not method.is_quantized and fits(replace(lora, is_quantized=True), 1):
        yield "quantization: nf4" if method.has_lora else "quantization: nf4 and lora: {}"


def _in_gib(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"
