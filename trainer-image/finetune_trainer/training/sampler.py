"""Decides which rows make up a step, and which rank takes which of them."""

import heapq
import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Self

import numpy as np

from finetune_api.recipe import Training
from finetune_trainer.data.arrow_dataset import Indices


@dataclass(frozen=True)
class BatchSampler:
    """A step's rows depend on the seed and the step alone, and so not on the number of ranks."""

    row_count: int
    """With `bounds`, the number of examples."""
    batch_size: int
    seed: int
    total_steps: int
    bounds: Indices | None = None
    """If a step takes whole examples: the row at which each starts, and the end of the last."""

    @classmethod
    def for_settings(cls, row_count: int, settings: Training, bounds: Indices | None = None) -> Self:
        steps = settings.max_steps
        if steps is None:
            # As a float, 1.1 epochs of 10 steps would round up to 12.
            steps = math.ceil(Fraction(str(settings.epochs)) * math.ceil(row_count / settings.global_batch_size))
        return cls(row_count, settings.global_batch_size, settings.seed, steps, bounds)

    @property
    def steps_per_epoch(self) -> int:
        return max(1, math.ceil(self.row_count / self.batch_size))

    def rows_of(self, step: int) -> Indices:
        return rows_within(self.bounds, self.draw(step))

    def draw(self, step: int) -> Indices:
        epoch, position = divmod(step, self.steps_per_epoch)
        return _shuffled(self.row_count, self.seed, epoch)[position * self.batch_size :][: self.batch_size]


def rows_within(bounds: Indices | None, drawn: Indices) -> Indices:
    return drawn if bounds is None else np.concatenate([np.arange(bounds[i], bounds[i + 1]) for i in drawn])


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> Indices:
    return np.random.default_rng([seed, 3, epoch]).permutation(count)


def partition_by_tokens(rows: Indices, lengths: Indices, ranks: int) -> list[list[int]]:
    """Gives the ranks about the same number of tokens each, longest rows first. A share may be empty."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for row in rows[np.argsort(-lengths[rows], kind="stable")].tolist():
        load, rank = loads[0]
        shares[rank].append(row)
        heapq.heapreplace(loads, (load + int(lengths[row]), rank))
    return shares
