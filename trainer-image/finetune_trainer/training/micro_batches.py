"""Splits a batch into micro-batches that fit the device, and makes them smaller when a GPU runs out of memory."""

import itertools
import logging
from collections.abc import Iterator, Sequence

import torch

from finetune_trainer.models.packing.padded import BatchModel
from finetune_trainer.runtime.errors import is_out_of_memory
from finetune_trainer.tasks.batch import Batch

log = logging.getLogger(__name__)

_TOKENS_ON_A_CPU = 2048
# In fp32, BERT-large keeps 1.7 MB of activations for each token.
_GPU_BYTES_FOR_A_TOKEN = 2**22
# Packed rows are padded again for the head, so very unequal ones do not share a micro-batch.
_MAX_PADDING_OF_PACKED = 4


class MicroBatcher:
    """With `max_rows`, each micro-batch has that many. Without, it has as many tokens as the device has memory for."""

    def __init__(self, model: BatchModel, device: torch.device, max_rows: int | None = None) -> None:
        self.model, self._device, self._max_rows = model, device, max_rows
        self._max_tokens = _TOKENS_ON_A_CPU
        if device.type == "cuda":  # by its whole memory, so that a resumed job splits as before
            self._max_tokens = torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_FOR_A_TOKEN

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
        lengths, done = batch.lengths, 0
        while done < len(lengths):
            most = self._max_tokens * (_MAX_PADDING_OF_PACKED if self.model.is_packed else 1) // lengths[done]
            fitting = sum(total <= self._max_tokens for total in itertools.accumulate(lengths[done : done + most]))
            size = self._max_rows or max(1, fitting)
            yield batch[done : done + size]
            done += size

    def is_out_of_gpu_memory(self, error: RuntimeError) -> bool:
        """cuBLAS, NCCL and the loading of a kernel allocate outside torch's cache, and raise errors of their own."""
        return isinstance(error, torch.OutOfMemoryError) or (self._device.type != "cpu" and is_out_of_memory(error))

    def shrink(self, too_large: Sequence[Batch]) -> bool:
        """Halves the limit after an out-of-memory error. Returns False if these micro-batches cannot be split."""
        if not (divisible := [part for part in too_large if len(part) > 1]):
            return False
        self.lower_limit(max(len(part) if self._max_rows else sum(part.lengths) for part in divisible) // 2)
        self.model.release_memory()
        torch.cuda.empty_cache()
        return True
