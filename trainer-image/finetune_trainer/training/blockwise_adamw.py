"""AdamW with clipping for a CPU, where a pass over all gradients costs as much as a layer's multiplies."""

from collections.abc import Iterator
from typing import Any

import torch

# Clipped gradients pass through a block of this many numbers, which stays in the processor's cache.
_BLOCK = 768 * 3072


class BlockwiseAdamW(torch.optim.Optimizer):
    """Has the results and the state of torch's. A sparse gradient counts as the dense one, which is never built."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})
        self._factor = 1.0
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for parameter in parameters:  # the kernel reads memory in order, whatever the strides
            parameter.data = parameter.data.contiguous()
        self._block = torch.empty(max(_BLOCK, *(parameter.shape[1:].numel() for parameter in parameters)))

    def clip(self, most: float) -> torch.Tensor:
        """Returns the norm of the gradients. They are scaled down as the next step reads them."""
        squares = []
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
            values = (parameter.grad.values() if parameter.grad.is_sparse else parameter.grad).flatten()
            squares.append(values.dot(values))  # on all cores, where `norm` takes one
        norm = torch.stack(squares).sum().sqrt()
        self._factor = min(1.0, most / (float(norm) + 1e-6))
        return norm

    def step(self, closure: Any = None) -> Any:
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
