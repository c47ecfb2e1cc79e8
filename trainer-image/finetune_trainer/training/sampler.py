"""Decides which rows make up a step, which rank takes which, and how they are padded."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Self

import numpy as np
import torch

from finetune_api.recipe import Training
from finetune_trainer.data.arrow_dataset import Indices
from finetune_trainer.tasks.task import Batch, Row

# Computed tokens in one pass, when the job sets no microBatchSize. This bounds the memory for activations.
_TOKENS_PER_PASS = {"cpu": 2048, "cuda": 8192}
# Packed rows are padded again for the head, so very unequal ones do not share a pass.
_MOST_PADDING_OF_PACKED = 4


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


def micro_batches(
    rows: Sequence[Row], most_rows: int | None, device: torch.device, *, are_packed: bool
) -> Iterator[Sequence[Row]]:
    """Takes rows that are sorted longest first, so that neighbours need little padding."""
    most_tokens, done = _TOKENS_PER_PASS[device.type], 0
    while done < len(rows):
        size = most_tokens * (_MOST_PADDING_OF_PACKED if are_packed else 1) // rows[done].length
        totals = itertools.accumulate(row.length for row in rows[done : done + size])
        size = most_rows or max(1, sum(total <= most_tokens for total in totals))
        yield rows[done : done + size]
        done += size


def collate(rows: Sequence[Row], pad_id: int, device: torch.device) -> Batch:
    width = max(row.length for row in rows)

    def padded(sequences: list[list[int]], filler: int) -> torch.Tensor:
        return torch.tensor([values + [filler] * (width - len(values)) for values in sequences], device=device)

    inputs = {
        "input_ids": padded([row.input_ids for row in rows], pad_id),
        "attention_mask": padded([[1] * row.length for row in rows], 0),
    }
    if rows[0].type_ids is not None:
        inputs["token_type_ids"] = padded([row.type_ids or [] for row in rows], 0)
    return Batch(rows, inputs, torch.tensor([row.targets for row in rows], device=device))
