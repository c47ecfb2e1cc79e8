"""AdamW with gradient clipping, for a CPU and for a GPU, and its learning rate schedule."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from finetune_api.recipe import Training

# Clipped gradients pass through a block of this many numbers, which stays in the processor's cache.
_BLOCK = 768 * 3072
# For sharded gradients: takes the squared norm of this rank's, and gives that of all.
Total = Callable[[torch.Tensor], torch.Tensor]


class BlockwiseAdamW(torch.optim.Optimizer):
    """For a CPU, where a separate pass to clip all gradients costs as much as a layer's matrix multiplications.

    Its results and its state are those of torch's AdamW. A sparse gradient is never made dense.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})
        self._factor, self._is_finite = 1.0, True
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for parameter in parameters:  # the kernel reads memory in order, whatever the strides
            parameter.data = parameter.data.contiguous()
        self._block = torch.empty(max(_BLOCK, *(parameter.shape[1:].numel() for parameter in parameters)))

    def clip(self, max_norm: float, total: Total | None = None) -> torch.Tensor:
        """Returns the norm of the gradients. The next step scales them down, or is skipped if it is not finite."""
        squares = []
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
            values = (parameter.grad.values() if parameter.grad.is_sparse else parameter.grad).flatten()
            squares.append(values.dot(values))  # on all cores, where `norm` takes one
        own = torch.stack(squares).sum()
        norm = (total(own) if total else own).sqrt()
        self._factor, self._is_finite = min(1.0, max_norm / (float(norm) + 1e-6)), math.isfinite(norm)
        return norm

    def step(self, closure: Any = None) -> Any:
        if not self._is_finite:
            return
        for group in self.param_groups:
            settings = {"lr": group["lr"], "weight_decay": group["weight_decay"], "beta1": 0.9, "beta2": 0.999}
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                state = self.state[parameter]
                if not state:
                    state |= {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                    state["step"] = torch.zeros(())
                state["step"] += 1
                tensors = torch.atleast_1d(parameter.detach(), state["exp_avg"], state["exp_avg_sq"])
                for rows, gradient in self._clipped_blocks(parameter.grad):
                    weight, mean, square = ([tensor[rows]] for tensor in tensors)
                    torch._fused_adamw_(
                        *(weight, [gradient], mean, square, [], [state["step"]]),
                        **settings,
                        eps=1e-8,
                        amsgrad=False,
                        maximize=False,
                    )

    def _clipped_blocks(self, gradient: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        gradient = gradient if gradient.ndim else gradient[None]
        width = gradient.shape[1:].numel()
        height = len(self._block) // width
        for start in range(0, len(gradient), height):
            rows = slice(start, min(start + height, len(gradient)))
            block = self._block[: (rows.stop - start) * width].view(-1, *gradient.shape[1:])
            if gradient.is_sparse:
                (used,) = gradient.indices()
                first, last = torch.searchsorted(used, torch.tensor([start, rows.stop])).tolist()
                block.zero_().index_copy_(0, used[first:last] - start, gradient.values()[first:last] * self._factor)
            else:
                torch.mul(gradient[rows], self._factor, out=block)
            yield rows, block


class FusedAdamW(torch.optim.AdamW):
    """For a GPU. Its kernel clips, and skips a step whose gradient is not finite, so the host need not wait to know."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, fused=True)
        self._parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        # Now and not in the first step, so that it is a pass which runs out of memory, and that can be made smaller.
        for parameter in self._parameters:
            self.state[parameter] = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.state[parameter]["step"] = parameter.new_zeros(())

    def clip(self, max_norm: float, total: Total | None = None) -> torch.Tensor:
        """As in `BlockwiseAdamW`. torch's AdamW reads these two attributes, which it has for a loss scaler."""
        norms = torch._foreach_norm([parameter.grad for parameter in self._parameters if parameter.grad is not None])
        norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms))
        norm = total(norm.square()).sqrt() if total else norm
        self.grad_scale, self.found_inf = ((norm + 1e-6) / max_norm).clamp(min=1), (~norm.isfinite()).float()
        return norm


class PlainAdamW(FusedAdamW):
    """For Apple's GPUs, where the fused kernel is not known to scale a gradient or to skip a step."""

    def clip(self, max_norm: float, total: Total | None = None) -> torch.Tensor:
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, max_norm)
        if not norm.isfinite():
            self.zero_grad()  # a parameter with no gradient is skipped
        return norm


def build_optimizer(
    parameters: Sequence[torch.Tensor], settings: Training, device: torch.device
) -> BlockwiseAdamW | FusedAdamW:
    # Biases and normalisation weights are the parameters with one dimension.
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if device.type == "cpu":
        return BlockwiseAdamW(groups)
    return PlainAdamW(groups) if device.type == "mps" else FusedAdamW(groups)


def learning_rate(step: int, total_steps: int, settings: Training) -> float:
    """Steps count from 0. The rate is never 0, which would waste a step."""
    warmup = math.ceil(settings.warmup_ratio * total_steps)
    if step < warmup:
        return settings.learning_rate * (step + 1) / warmup
    done = (step - warmup) / (total_steps - warmup)
    factor = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
    return settings.learning_rate * factor[settings.schedule]
