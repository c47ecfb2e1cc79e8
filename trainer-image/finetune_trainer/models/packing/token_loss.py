"""The cross-entropy of a language model, for which only a few tokens' logits exist at a time.

All logits of a micro-batch would take more memory than its activations. Each chunk's gradient is computed straight
after its loss, so the head runs forward only once.
"""

from collections.abc import Callable
from typing import Any

import torch

from finetune_trainer.tasks.generative import TokenLosses

_LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**27}


def token_losses(logits: torch.Tensor, labels: torch.Tensor) -> TokenLosses:
    each = torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")
    is_right = labels.new_zeros(0, dtype=torch.bool) if each.requires_grad else logits.argmax(-1) == labels
    return TokenLosses(each.sum(), each.detach(), is_right)


def chunked_losses(
    head: torch.nn.Module, hidden: torch.Tensor, labels: torch.Tensor, vocabulary: int, softcap: float | None
) -> TokenLosses:
    """`hidden` is (labels, width)."""

    def losses_of(chunk: torch.Tensor, own: torch.Tensor) -> TokenLosses:
        logits = head(chunk)
        return token_losses(torch.tanh(logits / softcap) * softcap if softcap else logits, own)

    size = max(1, _LOGITS_AT_ONCE[hidden.device.type] // vocabulary)
    if not hidden.requires_grad:
        totals, each, is_right = zip(*map(losses_of, hidden.split(size), labels.split(size)), strict=True)
        return TokenLosses(torch.stack(totals).sum(), torch.cat(each), torch.cat(is_right))
    weights = [weight for weight in head.parameters() if weight.requires_grad]
    total, losses = _with_gradients(losses_of, size, labels, hidden, *weights)
    return TokenLosses(total, losses, labels.new_zeros(0, dtype=torch.bool))


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, losses_of: Any, size: int, labels: torch.Tensor, hidden: torch.Tensor, *weights: Any
    ) -> Any:
        each, of_hidden, of_weights = [], [], list[torch.Tensor]()
        for chunk, own in zip(hidden.detach().split(size), labels.split(size), strict=True):
            with torch.enable_grad():
                losses = losses_of(inputs := chunk.detach().requires_grad_(), own)
            first, *others = torch.autograd.grad(losses.total, [inputs, *weights])
            each.append(losses.each)
            of_hidden.append(first)
            of_weights = list(map(torch.Tensor.add_, of_weights, others)) if of_weights else others
        context.save_for_backward(torch.cat(of_hidden), *of_weights)
        context.mark_non_differentiable(joined := torch.cat(each))
        return joined.sum(), joined

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return None, None, None, *(saved.mul_(gradients[0]) for saved in context.saved_tensors)


_with_gradients: Callable[..., tuple[torch.Tensor, torch.Tensor]] = _WithGradients.apply
