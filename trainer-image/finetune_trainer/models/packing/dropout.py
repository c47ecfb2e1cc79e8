"""Dropout that draws one random number for a whole tensor. A CPU draws them one at a time, on one core."""

import functools

import numpy as np
import torch

# Each mask is a stretch of one long random sequence, from a random start. So it costs no memory either.
_SEQUENCE, _MOST_AT_ONCE = 2**23, 2**22


def dropout(values: torch.Tensor, rate: float) -> torch.Tensor:
    if not rate:
        return values
    if not values.is_cpu or rate == 1:
        return torch.nn.functional.dropout(values, rate)
    count = values.numel()
    if count > _MOST_AT_ONCE:
        return torch.cat([dropout(part, rate) for part in values.flatten().split(_MOST_AT_ONCE)]).view_as(values)
    start = int(torch.randint(_SEQUENCE - count, ()))
    return values * _factors(rate, values.dtype)[start : start + count].view(values.shape)


@functools.lru_cache(maxsize=8)
def _factors(rate: float, dtype: torch.dtype) -> torch.Tensor:
    is_kept = np.random.default_rng(0).random(_SEQUENCE, np.float32) >= rate
    return torch.from_numpy(is_kept).to(dtype).div_(1 - rate)


class Dropout(torch.nn.Dropout):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return dropout(values, self.p) if self.training else values
