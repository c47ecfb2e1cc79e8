"""AdamW, and its learning rate at each step."""

import math

import torch

from finetune_api.recipe import Training
from finetune_trainer.training.blockwise_adamw import BlockwiseAdamW


class _AdamW(torch.optim.AdamW):
    def clip(self, most: float) -> torch.Tensor:
        return torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], most)


def build_optimizer(model: torch.nn.Module, settings: Training, device: torch.device) -> BlockwiseAdamW | _AdamW:
    # Biases and normalisation weights are the parameters with one dimension.
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return BlockwiseAdamW(groups) if device.type == "cpu" else _AdamW(groups, fused=True)


def learning_rate(step: int, total_steps: int, settings: Training) -> float:
    """Steps count from 0. The rate is never 0, which would waste a step."""
    warmup = math.ceil(settings.warmup_ratio * total_steps)
    if step < warmup:
        return settings.learning_rate * (step + 1) / warmup
    done = (step - warmup) / (total_steps - warmup)
    factor = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
    return settings.learning_rate * factor[settings.schedule]
