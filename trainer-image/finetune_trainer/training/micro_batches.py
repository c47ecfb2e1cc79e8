"""Splits a batch into micro-batches that fit the device, and makes them smaller when a GPU runs out of memory."""

import itertools
import logging
from collections.abc import Iterator, Sequence

import torch

from finetune_trainer.models.memory import MemoryPlan
from finetune_trainer.models.packing.decoder import PaddedDecoder
from finetune_trainer.models.packing.padded import BatchModel
from finetune_trainer.runtime.errors import is_out_of_memory
from finetune_trainer.tasks.batch import Batch

log = logging.getLogger(__name__)


class MicroBatcher:
    """With `max_rows`, each micro-batch has that many. Without, it has as many tokens as the device has memory for."""

    def __init__(
        self, model: BatchModel, device: torch.device, max_rows: int | None = None, plan: MemoryPlan | None = None
    ) -> None:
        self.model, self.device, self.plan = model, device, plan or MemoryPlan()
        self._max_rows, self._max_tokens = max_rows, self.plan.max_tokens

    @property
    def limit(self) -> int:
        """In rows if it has `max_rows`, and otherwise in tokens."""
        return self._max_rows or self._max_tokens

    def lower_limit(self, limit: int) -> None:
        if self._max_rows:
            self._max_rows = min(self._max_rows, limit)
        else:
            self._max_tokens = min(self._max_tokens, limit)
        unit = "rows" if self._max_rows else "tokens"
        log.warning("The GPU ran out of memory, so a micro-batch now has at most %d %s", self.limit, unit)

    def split(self, batch: Batch) -> Iterator[Batch]:
        """The rows should be sorted longest first, to need little padding."""
        # An unsharded encoder takes several passes for a micro-batch by itself.
        splits_passes = self.plan.is_sharded or isinstance(self.model, PaddedDecoder)
        while len(batch):
            size = self._max_rows or max(1, self.model.fitting_rows(batch, self._max_tokens))
            if splits_passes:
                size = len(list(next(itertools.groupby(self.model.pass_keys(batch[:size])))[1]))
            yield batch[:size]
            batch = batch[size:]

    def is_out_of_gpu_memory(self, error: RuntimeError) -> bool:
        """cuBLAS, NCCL and the loading of a kernel allocate outside torch's cache, and raise errors of their own."""
        return isinstance(error, torch.OutOfMemoryError) or (self.device.type != "cpu" and is_out_of_memory(error))

    def shrink(self, too_large: Sequence[Batch]) -> bool:
        """Halves the limit after an out-of-memory error. Returns False if these micro-batches cannot be split."""
        if not (divisible := [part for part in too_large if len(part) > 1]):
            return False
        largest = max(len(part) if self._max_rows else sum(part.lengths) for part in divisible)
        self.lower_limit(min(largest, self.limit) // 2)
        self.model.release_memory()
        torch.cuda.empty_cache()
        return True
