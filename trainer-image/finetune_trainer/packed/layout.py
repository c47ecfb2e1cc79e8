"""Where each token lies: in the one packed row, in a padded batch, and in the bands that attention works on."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# oneDNN builds a kernel for each shape, so bands have few widths.
_WIDTH_STEP = 8
# Starting another band costs about as much as this many scores of one head. The GPU's figure is a guess.
_SCORES_WORTH_A_BAND = {"cpu": 2**11, "cuda": 2**17}


@dataclass(frozen=True)
class Band:
    """Neighbouring rows of about one length, padded to one width."""

    lengths: tuple[int, ...]

    @property
    def width(self) -> int:
        return -(-max(self.lengths) // _WIDTH_STEP) * _WIDTH_STEP

    @property
    def scores(self) -> int:
        return len(self.lengths) * self.width**2


def form_bands(lengths: Sequence[int], device: torch.device) -> list[Band]:
    """Takes any order, but pads least if the rows are sorted."""
    bands: list[Band] = []
    for length in lengths:
        alone = Band((length,))
        joined = Band((*bands[-1].lengths, length)) if bands else None
        if joined and joined.scores <= bands[-1].scores + alone.scores + _SCORES_WORTH_A_BAND[device.type]:
            bands[-1] = joined
        else:
            bands.append(alone)
    return bands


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

    @functools.cached_property
    def band_masks(self) -> list[torch.Tensor]:
        """Each (rows, 1, 1, width), and true for a token."""
        device = self.is_token.device
        return [
            torch.arange(band.width, device=device) < torch.tensor(band.lengths, device=device).view(-1, 1, 1, 1)
            for band in self.bands
        ]

    def to_bands(self, vectors: torch.Tensor) -> list[torch.Tensor]:
        """(tokens, heads, size) to (rows, heads, width, size) for each band"""
        shapes = [(len(band.lengths), self._heads, band.width) for band in self.bands]
        parts = self._banded.apart(vectors.flatten(0, 1)).split([rows * heads * width for rows, heads, width in shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def from_bands(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        vectors = self._banded.together(torch.cat([part.flatten(0, 2) for part in parts]))
        return vectors.view(-1, self._heads, vectors.shape[1])

    @functools.cached_property
    def _banded(self) -> Spread:
        places, size = [], 0
        for band in self.bands:
            for length in band.lengths:
                places.append(size + torch.arange(length)[:, None] + torch.arange(self._heads) * band.width)
                size += self._heads * band.width
        return Spread.to_places(torch.cat(places).flatten().to(self.is_token.device), size)
