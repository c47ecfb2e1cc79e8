"""Attention within each row of a packed batch."""

import torch

from finetune_trainer.models.packing.dropout import dropout
from finetune_trainer.models.packing.layout import Layout


def attend(
    layout: Layout,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    scale: float,
    dropout_rate: float,
    window_size: int | None,
) -> torch.Tensor:
    """All are (tokens, heads, size). With a `window_size`, a token sees that many others on each side."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # rotary positions leave them in fp32
    if _has_flash_kernel(value):
        return flash_attention(layout, query, key, value, scale, dropout_rate, window_size)
    results = []
    groups = map(layout.to_groups, (query, key, value))
    for mask, queries, keys, values in zip(layout.group_masks(window_size, value.dtype), *groups, strict=True):
        if dropout_rate and value.is_cpu:
            # Given dropout, torch's own computes in fp32 on a CPU, and draws a number for each score.
            scores = (queries * scale) @ keys.mT
            scores.detach().add_(mask)  # in place and unknown to autograd: a weight of 0 passes no gradient anyway
            results.append(dropout(scores.softmax(-1), dropout_rate) @ values)
        else:
            results.append(
                torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, dropout_rate, scale=scale)
            )
    return layout.from_groups(results)


def _has_flash_kernel(value: torch.Tensor) -> bool:
    return (
        value.is_cuda
        and value.dtype != torch.float32
        and value.shape[-1] in (16, 32, 64, 128)
        and torch.version.hip is None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
    )


def flash_attention(
    layout: Layout,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    dropout_rate: float,
    window_size: int | None,
) -> torch.Tensor:
    """The kernel behind torch's `varlen_attn`, which does not pass dropout on to it."""
    longest = max(layout.lengths)
    attended: torch.Tensor = torch.ops.aten._flash_attention_forward(
        *(query.contiguous(), key.contiguous(), value.contiguous()),
        *(layout.cu_seqlens, layout.cu_seqlens, longest, longest),
        dropout_p=dropout_rate,
        is_causal=False,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window_size,
        window_size_right=window_size,
    )[0]
    return attended
