"""Decides which rows make up a step, which rank takes which of them, and where micro-batches end."""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Self

import numpy as np

from finetune_api.recipe import Training
from finetune_trainer.data.arrow_dataset import Indices
from finetune_trainer.tasks.batch import Batch

# The limit when the job sets no microBatchSize. This bounds the memory for activations.
_TOKENS_PER_MICRO_BATCH = {"cpu": 2048, "cuda": 8192}
# Packed rows are padded again for the head, so very unequal ones do not share a micro-batch.
_MAX_PADDING_OF_PACKED = 4


@dataclass(frozen=True)
class BatchSampler:
    """A step's rows depend on the seed and the step alone, and so not on the number of ranks."""

    row_count: int
    batch_size: int
    seed: int
    total_steps: int

    @classmethod
    def for_settings(cls, row_count: int, settings: Training) -> Self:
        steps = settings.max_steps
        if steps is None:
            # As a float, 1.1 epochs of 10 steps would round up to 12.
            steps = math.ceil(Fraction(str(settings.epochs)) * math.ceil(row_count / settings.global_batch_size))
        return cls(row_count, settings.global_batch_size, settings.seed, steps)

    @property
    def steps_per_epoch(self) -> int:
        return max(1, math.ceil(self.row_count / self.batch_size))

    def rows_of(self, step: int) -> Indices:
        epoch, position = divmod(step, self.steps_per_epoch)
        return _shuffled(self.row_count, self.seed, epoch)[position * self.batch_size :][: self.batch_size]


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


def micro_batches(batch: Batch, max_rows: int | None, *, is_packed: bool) -> Iterator[Batch]:
    """Splits a batch for gradient accumulation. Its rows should be sorted longest first, to need little padding."""
    max_tokens, lengths, done = _TOKENS_PER_MICRO_BATCH[batch.device.type], batch.lengths, 0
    while done < len(lengths):
        size = max_tokens * (_MAX_PADDING_OF_PACKED if is_packed else 1) // lengths[done]
        size = max_rows or max(
            1, sum(total <= max_tokens for total in itertools.accumulate(lengths[done : done + size]))
        )
        yield batch[done : done + size]
        done += size
