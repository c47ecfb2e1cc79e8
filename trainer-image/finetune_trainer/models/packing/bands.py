"""Groups the rows of a pass for attention, which takes many at once only if they have one width."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

# oneDNN builds a kernel for each shape, so bands have few widths.
_WIDTH_STEP = 8
# As many bf16 numbers as a processor takes at once. torch works through fewer one by one, at a tenth of the speed.
_LEAST_WIDTH = 32
# Starting another band costs about as much as this many scores of one head. The GPU's figure is a guess.
_SCORES_WORTH_A_BAND = {"cpu": 2**11, "cuda": 2**17}

Lane = tuple[int, ...]
"""The length of one row, or of short ones that lie end to end."""


@dataclass(frozen=True)
class Band:
    """Neighbouring lanes of about one length, padded to one width."""

    lanes: tuple[Lane, ...]

    @property
    def width(self) -> int:
        return max(_LEAST_WIDTH, -(-max(map(sum, self.lanes)) // _WIDTH_STEP) * _WIDTH_STEP)

    @property
    def scores(self) -> int:
        return len(self.lanes) * self.width**2

    def owners(self) -> torch.Tensor:
        """(lanes, width): which of its lane's rows each place belongs to. The padding counts as one more."""
        most = max(map(len, self.lanes))
        ends = torch.tensor([lane + (0,) * (most - len(lane)) for lane in self.lanes]).cumsum(1)
        return (torch.arange(self.width)[:, None] >= ends[:, None]).sum(-1)


def form_bands(lengths: Sequence[int], device: torch.device) -> list[Band]:
    """Takes any order, but pads least if the rows are sorted."""
    bands: list[Band] = []
    for lane in _form_lanes(lengths):
        alone = Band((lane,))
        joined = Band((*bands[-1].lanes, lane)) if bands else None
        if joined and joined.scores <= bands[-1].scores + alone.scores + _SCORES_WORTH_A_BAND[device.type]:
            bands[-1] = joined
        else:
            bands.append(alone)
    return bands


def _form_lanes(lengths: Sequence[int]) -> list[Lane]:
    lanes: list[Lane] = []
    for length in lengths:
        if lanes and sum(lanes[-1]) + length <= _LEAST_WIDTH:
            lanes[-1] += (length,)
        else:
            lanes.append((length,))
    return lanes
