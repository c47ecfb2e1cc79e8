"""A classifier's last layer, for the first token of each row alone. Its head reads no other."""

import functools
import math
from typing import Any

import torch

from finetune_trainer.models.packing.dropout import dropout
from finetune_trainer.models.packing.layout import Layout


class FirstTokens(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module, key_name: str, value_name: str) -> None:
        super().__init__()
        self.layer = layer
        self._names = key_name, value_name

    def forward(self, hidden: torch.Tensor, *arguments: Any, layout: Layout, **options: Any) -> Any:
        """(1, tokens, width) to (rows, 1, width)"""
        rows = layout.unpack(hidden)
        key, value = map(self.layer.get_submodule, self._names)
        attend = functools.partial(_attend, rows, layout.is_token, key, value)
        return self.layer(hidden[0, layout.cu_seqlens[:-1], None], *arguments, attend_from_first=attend, **options)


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
