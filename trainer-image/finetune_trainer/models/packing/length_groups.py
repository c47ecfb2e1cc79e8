"""Groups the rows of a micro-batch for attention, which takes many at once only if they have one width."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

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
