"""Chooses the dtype of mixed precision training from what the hardware of all ranks supports."""

import logging
from collections.abc import Collection

import torch

from finetune_api.recipe import Precision
from finetune_trainer.runtime.distributed import World

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def agree_on_precision(wanted: Precision, world: World) -> Precision:
    """Nodes can differ, and their gradients must be scaled alike."""
    return choose_precision(wanted, set.intersection(*world.gather(native_precisions(world.device))))


def choose_precision(wanted: Precision, native: Collection[Precision]) -> Precision:
    if wanted == "auto":
        return "bf16" if "bf16" in native else "fp16" if "fp16" in native else "fp32"
    if wanted not in native:
        log.warning("This hardware has no native %s, so it will be slower than fp32", wanted)
    return wanted


def native_precisions(device: torch.device) -> set[Precision]:
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability(device)
        return {"fp32", "fp16", "bf16"} if generation >= 8 else {"fp32", "fp16"} if generation == 7 else {"fp32"}
    able = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return {"fp32", "bf16"} if able.get("avx512_bf16") or able.get("amx_bf16") else {"fp32"}
