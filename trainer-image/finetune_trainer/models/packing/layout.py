"""Where each token lies: in the one packed row, in a padded batch, and in the bands that attention works on."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from finetune_trainer.models.packing.bands import Band, form_bands


@dataclass(frozen=True)
class Spread:
    """Moves vectors to their places in a longer list, which has gaps, and back."""

    places: torch.Tensor
    sources: torch.Tensor
    gaps: torch.Tensor

    @classmethod
    def to_places(cls, places: torch.Tensor, size: int) -> "Spread":
        sources = places.new_full((size,), -1).index_copy_(0, places, torch.arange(len(places), device=places.device))
        return cls(places, sources.clamp(min=0), (sources < 0).nonzero()[:, 0])

    def apart(self, vectors: torch.Tensor) -> torch.Tensor:
        return _moved(vectors, self._apart, self._together)

    def together(self, vectors: torch.Tensor) -> torch.Tensor:
        return _moved(vectors, self._together, self._apart)

    def _apart(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors.contiguous().index_select(0, self.sources).index_fill_(0, self.gaps, 0)

    def _together(self, vectors: torch.Tensor) -> torch.Tensor:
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


class Layout:
    """Of one pass. All layers share it, so nothing here is worked out twice."""

    def __init__(self, attention_mask: torch.Tensor, heads: int) -> None:
        self.is_token = attention_mask.bool()  # (rows, longest)
        self.lengths: list[int] = self.is_token.sum(1).tolist()
        self._heads = heads
        self._masks: dict[tuple[int | None, torch.dtype], list[torch.Tensor]] = {}
        self._padded = Spread.to_places(self.is_token.flatten().nonzero()[:, 0], self.is_token.numel())

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        """(rows, longest) to (1, tokens)"""
        return padded.flatten()[self._padded.places][None]

    def unpack(self, hidden: torch.Tensor) -> torch.Tensor:
        """(1, tokens, width) to (rows, longest, width)"""
        return self._padded.apart(hidden.squeeze(0)).view(*self.is_token.shape, -1)

    @functools.cached_property
    def edges(self) -> torch.Tensor:
        """Where each row starts, and the last one ends."""
        return torch.tensor([0, *self.lengths], device=self.is_token.device).cumsum(0, dtype=torch.int32)

    @functools.cached_property
    def bands(self) -> list[Band]:
        return form_bands(self.lengths, self.is_token.device)

    def band_masks(self, reach: int | None, dtype: torch.dtype) -> list[torch.Tensor]:
        """Each (lanes, 1, width or 1, width), to add to the scores. Padding sees something too, or it would be NaN."""
        if (reach, dtype) not in self._masks:
            self._masks[reach, dtype] = [self._mask(band, reach, dtype) for band in self.bands]
        return self._masks[reach, dtype]

    def _mask(self, band: Band, reach: int | None, dtype: torch.dtype) -> torch.Tensor:
        owners = band.owners().to(self.is_token.device)[:, None, None]
        all_see_the_same = reach is None and all(len(lane) == 1 for lane in band.lanes)
        is_seen = owners == (0 if all_see_the_same else owners.mT)
        if reach is not None:
            is_seen.triu_(-reach).tril_(reach)
        return torch.full_like(is_seen, -math.inf, dtype=dtype).masked_fill_(is_seen, 0)

    def to_bands(self, vectors: torch.Tensor) -> list[torch.Tensor]:
        """(tokens, heads, size) to (lanes, heads, width, size) for each band"""
        shapes = [(len(band.lanes), self._heads, band.width) for band in self.bands]
        parts = self._banded.apart(vectors.flatten(0, 1)).split(list(map(math.prod, shapes)))
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def from_bands(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        vectors = self._banded.together(torch.cat([part.flatten(0, 2) for part in parts]))
        return vectors.view(-1, self._heads, vectors.shape[1])

    @functools.cached_property
    def _banded(self) -> Spread:
        places, size = [], 0
        for band in self.bands:
            for length in map(sum, band.lanes):
                places.append(size + torch.arange(length)[:, None] + torch.arange(self._heads) * band.width)
                size += self._heads * band.width
        return Spread.to_places(torch.cat(places).flatten().to(self.is_token.device), size)
