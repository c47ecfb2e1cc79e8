"""Causal attention over packed rows that start with the same tokens, which are computed once.

The sequence is that shared prefix, and then the rest of each row. A row sees the prefix and itself.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from finetune_trainer.models.packing.attention import has_flash_kernel
from finetune_trainer.models.packing.cpu_layers import dropout
from finetune_trainer.tasks.batch import Batch, to_device
from finetune_trainer.tasks.generative import labelled_positions

# A shorter prefix saves less than its mask costs.
_LEAST_SHARED = 8


def rows_of(batch: Batch) -> list[Any]:
    return np.split(batch.on_host("input_ids"), np.cumsum(batch.lengths)[:-1])


def shared_length(rows: list[Any]) -> int:
    """Each row keeps at least one token of its own."""
    length = min(map(len, rows)) - 1 if rows[1:] else 0
    for row in rows[1:]:
        if length > 0 and len(differing := np.flatnonzero(row[:length] != rows[0][:length])):
            length = int(differing[0])
    return length if length >= _LEAST_SHARED else 0


class CausalLayout:
    """The inputs, labels and attention masks of one micro-batch, computed once for all layers."""

    def __init__(self, batch: Batch) -> None:
        whole, labelled, self._device = rows_of(batch), labelled_positions(batch), batch.device
        rows = [row[:-1] for row in whole]  # the last token predicts nothing
        self.shared = shared = shared_length(rows)
        self.spans = [len(row) - shared for row in rows]
        self._starts = np.cumsum([shared, *self.spans[:-1]])
        self.input_ids = self._joined([rows[0][:shared], *(row[shared:] for row in rows)])
        self.positions = self._joined([np.arange(shared), *(np.arange(shared, len(row)) for row in rows)])
        self.labels = self._joined([row[own] for row, own in zip(whole, labelled, strict=True)])
        starts = zip(labelled, self._starts, strict=True)
        before = np.concatenate([own - 1 + (own > shared) * (start - shared) for own, start in starts])
        # The place of the token before each label, and each such place once.
        self.predicting, self.needed = self._joined([before]), self._joined([np.unique(before)])
        self._masks: dict[tuple[object, ...], torch.Tensor] = {}

    def _joined(self, parts: list[Any], dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return to_device(torch.tensor(np.concatenate(parts), dtype=dtype), self._device)

    def mask(self, queries: int, keys: int, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        """(queries, keys), to add to the scores. The queries are the last of the keys."""
        if (key := (queries, keys, window, dtype)) not in self._masks:
            is_seen = torch.ones(queries, keys, dtype=torch.bool, device=self._device).tril_(keys - queries)
            is_seen = is_seen.triu_(keys - queries - window + 1) if window else is_seen
            self._masks[key] = torch.full_like(is_seen, -math.inf, dtype=dtype).masked_fill_(is_seen, 0)
        return self._masks[key]

    @functools.cached_property
    def for_flash(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, int]:
        """The places of each sequence's keys, `cu_seqlens` of the queries and the keys, and the longest of each."""
        prefix = [self.shared] if self.shared else []
        queries, keys = [*prefix, *self.spans], [*prefix, *(self.shared + span for span in self.spans)]
        own = map(np.arange, self._starts, self._starts + self.spans)
        places = [np.arange(self.shared), *(part for row in own for part in (np.arange(self.shared), row))]
        ends = (self._joined([[0, *itertools.accumulate(lengths)]], torch.int32) for lengths in (queries, keys))
        return self._joined(places), next(ends), next(ends), max(queries), max(keys)


def causal_attention(
    _: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    __: object,
    *,
    layout: CausalLayout,
    scaling: float | None = None,
    dropout: float = 0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """transformers gives (1, heads, tokens, size), and takes (1, tokens, heads, size)."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # rotary positions leave them in fp32
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if not softcap and has_flash_kernel(value.device, value.dtype, value.shape[-1]):
        vectors = (part[0].transpose(0, 1) for part in (query, key, value))
        return _flash(layout, next(vectors), next(vectors), next(vectors), scale, dropout, sliding_window)[None], None
    if softcap or not value.is_cpu:  # a GPU's kernel for masks wants a key for each head
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    # Split along the tokens as they lie in memory, so that the gradients are joined with no transposition.
    queries, keys, values = (
        part.transpose(1, 2).split([layout.shared, *layout.spans], 1) for part in (query, key, value)
    )
    results = []
    for number in range(0 if layout.shared else 1, len(queries)):
        seen = (torch.cat([x[0], x[number]], 1) if number and layout.shared else x[number] for x in (keys, values))
        own = (part.transpose(1, 2) for part in (queries[number], *seen))
        attended = _attend(layout, next(own), next(own), next(own), scale, dropout, sliding_window, softcap)
        results.append(attended.transpose(1, 2))
    return torch.cat(results, 1), None


def _attend(
    layout: CausalLayout,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    dropout_rate: float,
    window: int | None,
    softcap: float | None,
) -> torch.Tensor:
    queries, keys = query.shape[2], key.shape[2]
    window = window if window and window < keys else None
    is_causal = queries == keys and not (window or softcap)
    mask = None if is_causal else layout.mask(queries, keys, window, query.dtype)
    if softcap and mask is not None:
        scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap + mask
        return dropout(scores.softmax(-1, torch.float32).to(value.dtype), dropout_rate) @ value
    is_grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, dropout_rate, is_causal, scale=scale, enable_gqa=is_grouped
    )


def _flash(
    layout: CausalLayout,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    dropout_rate: float,
    window: int | None,
) -> torch.Tensor:
    """All are (tokens, heads, size). With more keys than queries, the kernel takes the queries for the last keys."""
    places, *sequences = layout.for_flash
    if layout.shared:
        key, value = key.index_select(0, places), value.index_select(0, places)
    attended: torch.Tensor = torch.ops.aten._flash_attention_forward(
        *(query.contiguous(), key.contiguous(), value.contiguous(), *sequences),
        dropout_p=dropout_rate,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window and window - 1,
        window_size_right=window and 0,
    )[0]
    return attended
