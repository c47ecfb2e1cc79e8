"""Attention within each row of a packed batch, and a classifier's last layer, which needs only each first token."""

import functools
import math
from typing import Any

import torch

from finetune_trainer.models.packing.cpu_layers import dropout
from finetune_trainer.models.packing.layout import FlashLayout, Layout


def attend(
    layout: Layout | FlashLayout,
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
    if isinstance(layout, FlashLayout) or has_flash_kernel(value.device, value.dtype, value.shape[-1]):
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


@functools.cache
def has_flash_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and head_size in (16, 32, 64, 128)
        and torch.version.hip is None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def flash_attention(
    layout: Layout | FlashLayout,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    dropout_rate: float,
    window_size: int | None,
) -> torch.Tensor:
    """The kernel behind torch's `varlen_attn`, which does not pass dropout on to it."""
    attended: torch.Tensor = torch.ops.aten._flash_attention_forward(
        *(query.contiguous(), key.contiguous(), value.contiguous()),
        *(layout.cu_seqlens, layout.cu_seqlens, layout.longest, layout.longest),
        dropout_p=dropout_rate,
        is_causal=False,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window_size,
        window_size_right=window_size,
    )[0]
    return attended


class FirstTokens(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module, key_name: str, value_name: str) -> None:
        super().__init__()
        self.layer = layer
        self._names = key_name, value_name

    def forward(self, hidden: torch.Tensor, layout: Layout) -> Any:
        """(1, tokens, width) to (rows, 1, width)"""
        rows = layout.unpack(hidden)
        key, value = map(self.layer.get_submodule, self._names)
        attend = functools.partial(_attend, rows, layout.is_token, key, value)
        firsts = hidden.squeeze(0).index_select(0, layout.cu_seqlens[:-1])
        return self.layer(firsts[:, None], attend_from_first=attend)


def _attend(
    rows: torch.Tensor,
    is_token: torch.Tensor,
    key: Any,
    value: Any,
    query: torch.Tensor,
    scale: float,
    dropout_rate: float,
) -> torch.Tensor:
    """With one query in a row, it is cheaper to apply both projections to that than to every token.

    n rows, t tokens, w width, h heads, s size of a head
    """
    heads = query.shape[1]
    query, rows = query[:, :, 0] * scale, rows.to(query.dtype)
    sought = torch.einsum("nhs,hsw->nhw", query, key.weight.unflatten(0, (heads, -1)))
    scores = torch.einsum("nhw,ntw->nht", sought, rows) + (query * key.bias.view(heads, -1)).sum(-1, keepdim=True)
    weights = dropout(scores.masked_fill(~is_token[:, None], -math.inf).softmax(-1), dropout_rate)
    mixed = torch.einsum("nht,ntw->nhw", weights, rows)
    attended = torch.einsum("nhw,hsw->nhs", mixed, value.weight.unflatten(0, (heads, -1)))
    return attended.addcmul(weights.sum(-1, keepdim=True), value.bias.view(heads, -1))[:, None]
