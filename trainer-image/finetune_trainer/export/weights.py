"""Writes the trained weights: the model in its plain form, and any adapter.

A sharded or adapted model is gathered and merged one tensor at a time, into scratch files. transformers then saves
those, memory-mapped, so that no rank ever holds the whole model.
"""

import copy
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from finetune_api.base import JsonObject
from finetune_trainer.models.adapter_files import write_adapter
from finetune_trainer.models.lora import merged_weight
from finetune_trainer.models.placement import PlacedModel
from finetune_trainer.models.sharding import unsharded_class, whole
from finetune_trainer.runtime.distributed import World
from finetune_trainer.tasks.generative import GenerativeTask
from finetune_trainer.tasks.task import AnyTask


def save_model(placed: PlacedModel, task: AnyTask, world: World, folders: tuple[Path, Path] | None) -> None:
    """Rank 0 gives the target and a scratch folder. If the model is sharded, the other ranks must call this too."""
    if not (placed.sharding or placed.adapter):
        assert folders
        return task.save(placed.model, folders[0])
    plain = _empty_copy(placed.model)
    # An encoder is small, and its head may be on a scale that half precision cannot hold.
    dtype = placed.plan.frozen_dtype if isinstance(task, GenerativeTask) else torch.float32
    stored: dict[str, torch.Tensor] = {}
    for number, names in enumerate(_names_by_tensor(plain)):
        owner, _, leaf = names[0].rpartition(".")
        with world.waiting():
            tensor = merged_weight(placed.model.get_submodule(owner), leaf, whole)
        if folders:
            tensor = tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype).contiguous()
            save_file({"tensor": tensor}, path := folders[1] / f"{number}.safetensors")
            stored |= dict.fromkeys(names, load_file(path)["tensor"])
    if folders:
        plain.load_state_dict(stored, assign=True)
        plain.tie_weights()
        task.save(plain, folders[0])
    return None


def _empty_copy(model: PreTrainedModel) -> PreTrainedModel:
    with torch.device("meta"):
        plain = unsharded_class(model)(copy.deepcopy(model.config))
    for name in ("generation_config", "_weight_conversions"):  # the second gives the weights their names in the files
        if hasattr(model, name):
            setattr(plain, name, getattr(model, name))
    return plain


def _names_by_tensor(model: PreTrainedModel) -> Iterator[list[str]]:
    """A tied weight has several."""
    names: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)
    return iter(names.values())


def save_adapter(placed: PlacedModel, task: AnyTask, world: World, folder: Path | None) -> None:
    """Only rank 0 has the folder. If the model is sharded, the other ranks must call this too."""
    assert placed.adapter
    with world.waiting():
        named = placed.model.named_parameters()
        weights = {name: whole(weight.detach()).cpu().clone() for name, weight in named if weight.requires_grad}
    if folder:
        base, body = placed.base, f"{placed.model.base_model_prefix}."
        # peft takes whole modules: those beside the base model, and a pooler within it.
        heads = {".".join(name.split(".")[: 1 + name.startswith(body)]) for name in placed.head}
        changes: JsonObject = {
            "base_model_name_or_path": str(Path(base.name).absolute()) if os.path.lexists(base.name) else base.name,
            "revision": base.commit or base.revision,
            "task_type": task.peft_task,
            "modules_to_save": sorted(heads) or None,
            "inference_mode": True,
        }
        write_adapter(folder, placed.adapter.to_dict() | changes, weights)
