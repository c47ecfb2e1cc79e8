"""Chooses the layers that LoRA adapts, injects peft's adapters, and merges them into the weights.

peft is imported only where it is needed, since that takes a second.
"""

import functools
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from finetune_api.recipe import Lora
from finetune_trainer.data.columns import listed, shown
from finetune_trainer.models.adapter_files import StoredAdapter
from finetune_trainer.models.packing.cpu_layers import prefers_onednn
from finetune_trainer.runtime.errors import InvalidInput, first_line
from finetune_trainer.tasks.generative import GenerativeTask
from finetune_trainer.tasks.task import AnyTask

if TYPE_CHECKING:
    from peft import LoraConfig

_ADAPTER = "default"
# An adapter on a router would send tokens to other experts. Other code reads the weights of the rest directly.
_NEVER_ADAPTED = re.compile(r"(^|\.)(gate|shared_expert_gate|router(\..*)?|vision_\w+\..*|mixer\.(out|dt)_proj)$")


def linear_layers(model: PreTrainedModel, head: Collection[str] = ()) -> dict[str, Any]:
    """Those that can be adapted or quantized. `head` names the parameters that are trained in full."""
    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module in body
        if not (_NEVER_ADAPTED.search(name) or f"{name}.weight" in head)
        if not (model is model.base_model and name.startswith("pooler"))  # the task does not use it
    }


def target_layers(layers: Collection[str], wanted: Sequence[str] | None) -> list[str]:
    if wanted is None or list(wanted) == ["all-linear"]:
        return list(layers)
    for ending in wanted:
        if not _ending_with(layers, [ending]):
            raise InvalidInput(
                f"lora.targetModules has {shown(ending)}, which is none of the model's linear layers: "
                f"{listed(_last_parts(layers), 20)}. A head, an embedding and a router get no adapter."
            )
    return _ending_with(layers, wanted)


def _ending_with(names: Collection[str], endings: Collection[str]) -> list[str]:
    return [name for name in names if any(f".{name}".endswith(f".{ending}") for ending in endings)]


def _last_parts(names: Collection[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def new_config(model: PreTrainedModel, task: AnyTask, settings: Lora, head: Collection[str]) -> "LoraConfig":
    from peft import LoraConfig

    layers = linear_layers(model, head)
    if not (targets := target_layers(layers, settings.target_modules)):
        raise InvalidInput(f"The model ({type(model).__name__}) has no linear layer for lora to adapt.")
    # Servers know the short names. But they may match other layers, and peft extends them to fused experts.
    are_exact = _ending_with([name for name, _ in model.named_modules()], short := _last_parts(targets)) == targets
    return LoraConfig(
        r=settings.rank,
        lora_alpha=int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,  # type: ignore[arg-type]
        lora_dropout=settings.dropout,
        target_modules=short if are_exact and all(parameter.ndim < 3 for parameter in model.parameters()) else targets,
        fan_in_fan_out=isinstance(layers[targets[0]], Conv1D),
        trainable_token_indices=_token_layers(model, task),
    )


def _token_layers(model: PreTrainedModel, task: AnyTask) -> dict[str, list[int]] | None:
    """Adapters on linear layers cannot teach a token that was never trained. peft follows a tied head by itself."""
    if not (isinstance(task, GenerativeTask) and task.untrained_tokens):
        return None
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [inputs] if outputs.weight is inputs.weight else [inputs, outputs]
    return {name: list(task.untrained_tokens) for name, module in model.named_modules() if module in layers}


def stored_config(model: PreTrainedModel, task: AnyTask, adapter: StoredAdapter, wanted: Lora | None) -> "LoraConfig":
    """With `wanted`, the adapter is trained further. Its head and its token embeddings are in the model already."""
    from peft import LoraConfig

    with warnings.catch_warnings(action="ignore"):  # about the keys of a later peft
        config: Any = LoraConfig.from_peft_type(**adapter.config)
    layers = sorted({name.partition(".lora_")[0] for name in adapter.weights if ".lora_" in name})
    if others := [name for name in layers if name not in linear_layers(model)]:
        raise InvalidInput(
            f"The adapter {adapter.folder} adapts {shown(others[0])}, which is not a linear layer in the body of "
            f"{type(model).__name__}. If it is for this task, merge it with peft, and give the merged model."
        )
    config.modules_to_save, config.task_type, config.inference_mode = None, None, False
    if wanted is None:
        config.trainable_token_indices = None
        return config  # type: ignore[no-any-return]
    targets = sorted(target_layers(linear_layers(model), wanted.target_modules))
    pairs = {"rank": (wanted.rank, config.r), "alpha": (wanted.alpha, config.lora_alpha)}
    for field, (ours, theirs) in (pairs | {"targetModules": (targets, layers)}).items():
        if field in wanted.as_written() and ours != theirs:
            raise InvalidInput(
                f"lora.{field} differs from that of the adapter {adapter.folder}, which would be trained further. "
                "Leave it out, or give the merged model to train a new adapter."
            )
    config.lora_dropout = wanted.dropout
    config.trainable_token_indices = config.trainable_token_indices or _token_layers(model, task)
    return config  # type: ignore[no-any-return]


def inject(model: PreTrainedModel, config: "LoraConfig") -> None:
    """Freezes all but the adapters, which are in fp32 whatever the layers are in."""
    import peft

    try:
        with warnings.catch_warnings(action="ignore"):
            peft.inject_adapter_in_model(config, model, _ADAPTER)
    except ValueError as error:
        raise InvalidInput(f"peft cannot adapt the model: {first_line(str(error))[:300]}") from None
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data = parameter.data.float()
    for module in model.modules():
        if type(module) is peft.tuners.lora.Linear and isinstance(module.base_layer, torch.nn.Linear):
            module.forward = functools.partial(_adapted_linear, module)  # type: ignore[method-assign]


def _adapted_linear(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """As peft's own, but adds each update within its multiplication, which spares passes over inputs and outputs."""
    flat, base, scale = inputs.flatten(0, -2), layer.base_layer, layer.scaling[_ADAPTER]
    down, up, dtype = layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER].weight, base.weight.dtype
    is_plain = isinstance(dropout := layer.lora_dropout[_ADAPTER], torch.nn.Identity)
    if is_plain and not (flat.is_cpu and prefers_onednn(dtype)):
        outputs = _with_update(flat.to(dtype), base.weight, base.bias, down.weight.to(dtype), up.to(dtype), scale)
    else:
        low = down(dropout(flat))
        outputs = base(flat).addmm_(low, up.T.to(low.dtype), alpha=scale)
    return outputs.unflatten(0, inputs.shape[:-1])  # type: ignore[no-any-return]


class _WithUpdate(torch.autograd.Function):
    """The weight and the bias are frozen."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Any:
        inputs, weight, bias, down, up, context.scale = arguments
        low = (inputs @ down.T).mul_(context.scale)
        context.save_for_backward(inputs, weight, down, up, low)
        return torch.nn.functional.linear(inputs, weight, bias).addmm_(low, up.T)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        (inputs, weight, down, up, low), (gradient,) = context.saved_tensors, gradients
        of_low = (gradient @ up).mul_(context.scale)
        of_inputs = (gradient @ weight).addmm_(of_low, down) if context.needs_input_grad[0] else None
        return of_inputs, None, None, of_low.T @ inputs, gradient.T @ low, None


_with_update: Callable[..., torch.Tensor] = _WithUpdate.apply


def merge_in_place(unit: torch.nn.Module) -> None:
    """Replaces each adapted layer within the module by a plain one."""
    from peft.tuners.lora import LoraLayer

    for name, module in list(unit.named_modules()):
        if isinstance(module, LoraLayer):
            base = module.get_base_layer()
            base.weight.data = merged_weight(module, "weight", lambda tensor: tensor)
            unit.set_submodule(name, base)


@torch.no_grad()
def merged_weight(module: Any, name: str, whole: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The tensor that the plain form of a module has under `name`. `whole` gathers one that is sharded."""
    layer = getattr(module, "token_adapter", module)
    stored = getattr(base := getattr(layer, "base_layer", layer), name)
    if state := getattr(stored, "quant_state", None):
        import bitsandbytes

        weight = bitsandbytes.functional.dequantize_4bit(stored.data, state)
    else:
        weight = whole(stored.detach())
    if name != "weight" or base is layer:
        return weight.T if state and getattr(base, "was_transposed", False) else weight
    if layer is not module:
        rows = torch.tensor(layer.token_indices[_ADAPTER], device=weight.device)
        return weight.float().index_copy(0, rows, whole(layer.trainable_tokens_delta[_ADAPTER].detach()))
    down, up = (whole(part[_ADAPTER].weight.detach()) for part in (layer.lora_A, layer.lora_B))
    update = up @ down * layer.scaling[_ADAPTER]
    merged: torch.Tensor = weight.float() + (update.T if isinstance(base, Conv1D) else update)
    return merged.T if getattr(base, "was_transposed", False) else merged
