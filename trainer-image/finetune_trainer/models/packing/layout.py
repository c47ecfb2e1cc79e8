"""Index maps between the packed sequence, a padded batch, and the groups of equal width that attention runs on."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from finetune_trainer.tasks.batch import Batch, to_device

# oneDNN builds a kernel for each shape, so groups have few widths.
_WIDTH_STEP = 8
# As many bf16 numbers as a processor takes at once. torch works through fewer one by one, at a tenth of the speed.
_LEAST_WIDTH = 32
# Starting another group costs about as much as this many scores of one head. The GPU's figure is a guess.
_SCORES_WORTH_A_GROUP = {"cpu": 2**11, "cuda": 2**17}

Bin = tuple[int, ...]
"""The length of one row, or of short ones that lie end to end."""


@dataclass(frozen=True)
class LengthGroup:
    """Neighbouring bins of about one length, padded to one width."""

    bins: tuple[Bin, ...]

    @property
    def width(self) -> int:
        return max(_LEAST_WIDTH, -(-max(map(sum, self.bins)) // _WIDTH_STEP) * _WIDTH_STEP)

    @property
    def scores(self) -> int:
        return len(self.bins) * self.width**2

    def owners(self) -> torch.Tensor:
        """(bins, width): which of its bin's rows each place belongs to. The padding counts as one more."""
        most = max(map(len, self.bins))
        ends = torch.tensor([bin_ + (0,) * (most - len(bin_)) for bin_ in self.bins]).cumsum(1)
        return (torch.arange(self.width)[:, None] >= ends[:, None]).sum(-1)


def group_by_length(lengths: Sequence[int], device: torch.device) -> list[LengthGroup]:
    """Takes any order, but pads least if the rows are sorted."""
    groups: list[LengthGroup] = []
    for bin_ in _pack_bins(lengths):
        alone = LengthGroup((bin_,))
        joined = LengthGroup((*groups[-1].bins, bin_)) if groups else None
        if joined and joined.scores <= groups[-1].scores + alone.scores + _SCORES_WORTH_A_GROUP[device.type]:
            groups[-1] = joined
        else:
            groups.append(alone)
    return groups


def _pack_bins(lengths: Sequence[int]) -> list[Bin]:
    bins: list[Bin] = []
    for length in lengths:
        if bins and sum(bins[-1]) + length <= _LEAST_WIDTH:
            bins[-1] += (length,)
        else:
            bins.append((length,))
    return bins


@dataclass(frozen=True)
class IndexMap:
    """Scatters vectors to their places in a padded tensor, and gathers them back."""

    places: torch.Tensor
    sources: torch.Tensor
    gaps: torch.Tensor

    @classmethod
    def to_places(cls, places: torch.Tensor, size: int, device: torch.device) -> "IndexMap":
        """`places` is on the CPU, where `nonzero` needs no synchronisation."""
        sources = places.new_full((size,), -1).index_copy_(0, places, torch.arange(len(places)))
        parts = places, sources.clamp(min=0), (sources < 0).nonzero()[:, 0]
        return cls(*(to_device(part, device) for part in parts))

    def scatter(self, vectors: torch.Tensor) -> torch.Tensor:
        return _moved(vectors, self._scatter, self._gather)

    def gather(self, vectors: torch.Tensor) -> torch.Tensor:
        return _moved(vectors, self._gather, self._scatter)

    def _scatter(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors.contiguous().index_select(0, self.sources).index_fill_(0, self.gaps, 0)

    def _gather(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors.contiguous().index_select(0, self.places)


class _Move(torch.autograd.Function):
    """No vector goes to two places, so its gradient just moves back. torch would sum, which is far slower."""

    @staticmethod
    def forward(context: Any, vectors: torch.Tensor, move: Any, undo: Any) -> Any:
        context.undo = undo
        return move(vectors)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return context.undo(gradients[0]), None, None


_moved: Callable[..., torch.Tensor] = _Move.apply


@dataclass(frozen=True)
class FlashLayout:
    """All that the flash kernel needs to know about a packed sequence."""

    cu_seqlens: torch.Tensor
    longest: int


class Layout:
    """The index maps and attention masks of one micro-batch, computed once for all layers."""

    def __init__(self, batch: Batch, heads: int) -> None:
        self.lengths = batch.lengths
        self.longest = max(self.lengths)
        self.is_token = batch.mask  # (rows, longest)
        self._batch, self._heads = batch, heads
        self._masks: dict[tuple[int | None, torch.dtype], list[torch.Tensor]] = {}
        positions = np.concatenate([np.arange(length) for length in self.lengths])
        self.positions = to_device(torch.from_numpy(positions), batch.device)  # (tokens,): each one's index in its row

    @functools.cached_property
    def _padded(self) -> IndexMap:
        places = self._batch.is_token.flatten().nonzero()[:, 0]
        return IndexMap.to_places(places, self.is_token.numel(), self._batch.device)

    def unpack(self, hidden: torch.Tensor) -> torch.Tensor:
        """(1, tokens, width) to (rows, longest, width)"""
        return self._padded.scatter(hidden.squeeze(0)).view(*self.is_token.shape, -1)

    @functools.cached_property
    def cu_seqlens(self) -> torch.Tensor:
        """Where each row starts, and the last one ends."""
        return to_device(torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32), self._batch.device)

    @functools.cached_property
    def groups(self) -> list[LengthGroup]:
        return group_by_length(self.lengths, self._batch.device)

    def group_masks(self, window_size: int | None, dtype: torch.dtype) -> list[torch.Tensor]:
        """Each (bins, 1, width or 1, width), to add to the scores. Padding sees something too, or it would be NaN."""
        if (window_size, dtype) not in self._masks:
            self._masks[window_size, dtype] = [self._mask(group, window_size, dtype) for group in self.groups]
        return self._masks[window_size, dtype]

    def _mask(self, group: LengthGroup, window_size: int | None, dtype: torch.dtype) -> torch.Tensor:
        owners = to_device(group.owners(), self._batch.device)[:, None, None]
        all_see_the_same = window_size is None and all(len(bin_) == 1 for bin_ in group.bins)
        is_seen = owners == (0 if all_see_the_same else owners.mT)
        if window_size is not None:
            is_seen.triu_(-window_size).tril_(window_size)
        return torch.full_like(is_seen, -math.inf, dtype=dtype).masked_fill_(is_seen, 0)

    def to_groups(self, vectors: torch.Tensor) -> list[torch.Tensor]:
        """(tokens, heads, size) to (bins, heads, width, size) for each group"""
        shapes = [(len(group.bins), self._heads, group.width) for group in self.groups]
        parts = self._grouped.scatter(vectors.flatten(0, 1)).split(list(map(math.prod, shapes)))
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def from_groups(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        vectors = self._grouped.gather(torch.cat([part.flatten(0, 2) for part in parts]))
        return vectors.view(-1, self._heads, vectors.shape[1])

    @functools.cached_property
    def _grouped(self) -> IndexMap:
        places, size = [], 0
        for group in self.groups:
            for length in map(sum, group.bins):
                places.append(size + torch.arange(length)[:, None] + torch.arange(self._heads) * group.width)
                size += self._heads * group.width
        return IndexMap.to_places(torch.cat(places).flatten(), size, self._batch.device)
