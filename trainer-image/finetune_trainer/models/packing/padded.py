"""Runs any transformers model on a `Batch`, with the padding that leaves its results unchanged."""

import itertools
from typing import Any, Literal

import torch
from transformers import PreTrainedModel

from finetune_trainer.runtime.devices import autocast
from finetune_trainer.runtime.errors import InvalidInput, is_lost_peer, is_out_of_memory
from finetune_trainer.tasks.batch import Batch, to_device
from finetune_trainer.tasks.task import AnyTask

Padding = Literal["right", "left", "none"]
_TOLERANCE = 1e-4
# Packed rows are padded again for the head, so very unequal ones do not share a micro-batch.
_MAX_PADDING_OF_PACKED = 4
# For a probe of a model whose frozen weights are in half precision, as a share of the largest result.
HALF_TOLERANCE = 0.05


def narrowest_dtype(model: torch.nn.Module) -> torch.dtype:
    """A model with frozen weights in half precision runs only under autocast to that."""
    return next((p.dtype for p in model.parameters() if p.is_floating_point() and p.itemsize < 4), torch.float32)


def results_of(output: Any) -> dict[str, torch.Tensor]:
    """What a task reads of a model's output: its logits, or without a head its hidden states."""
    logits = {name: values for name, values in output.items() if name.endswith("logits")}
    return logits or {"last_hidden_state": output.last_hidden_state}


def is_per_token(name: str, values: torch.Tensor) -> bool:
    return name != "logits" or values.ndim > 2


class BatchModel(torch.nn.Module):
    """Takes a `Batch`, and returns the output of transformers, with any per-token values padded on the right."""

    is_packed = False

    def pass_keys(self, batch: Batch) -> list[object]:
        """Only rows with equal keys can share a pass."""
        return [None] * len(batch)

    def fitting_rows(self, batch: Batch, max_tokens: int) -> int:
        """How many of its first rows one pass can take. They should be sorted longest first."""
        most = max_tokens * (_MAX_PADDING_OF_PACKED if self.is_packed else 1) // batch.lengths[0]
        return sum(total <= max_tokens for total in itertools.accumulate(batch.lengths[:most]))

    def expect_tokens_per_step(self, count: float) -> None:
        """A hint for choosing how to store gradients."""

    def release_memory(self) -> bool:
        """Frees what is kept on the device for later passes. Returns False if there was nothing."""
        return False


class PaddedModel(BatchModel):
    """The fallback, which works with any architecture. A row's output does not depend on the rows beside it."""

    def __init__(self, model: PreTrainedModel, padding: Padding = "right") -> None:
        super().__init__()
        self.model, self._padding = model, padding

    def forward(self, batch: Batch) -> Any:
        keys = self.pass_keys(batch)
        groups = [[row for row, key in enumerate(keys) if key == wanted] for wanted in dict.fromkeys(keys)]
        if len(groups) == 1:
            return self._run(batch)
        outputs = [self._run(batch[group]) for group in groups]
        order = to_device(torch.tensor([row for group in groups for row in group]).argsort(), batch.device)

        def joined(name: str) -> torch.Tensor:
            rows = [row for output in outputs for row in output[name]]
            return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)[order]

        return type(outputs[0])(**{name: joined(name) for name in results_of(outputs[0])})

    def pass_keys(self, batch: Batch) -> list[object]:
        keys: list[object] = list(batch.lengths) if self._padding == "none" else [None] * len(batch)
        if self.model.config.is_encoder_decoder:
            # Their heads want as many end tokens in each row, and a text can spell one.
            ends = [ids.count(self.model.config.eos_token_id) for ids in batch.rows["input_ids"].to_pylist()]
            keys = list(zip(keys, ends, strict=True))
        return keys

    def _run(self, batch: Batch) -> Any:
        pad_id = getattr(self.model.config, "pad_token_id", None) or 0
        return self.model(**batch.padded_inputs(pad_id, on_the_left=self._padding == "left"))


@torch.no_grad()
def safe_padding_side(model: PreTrainedModel, task: AnyTask) -> Padding:
    """XLNet's head reads the last position, and FNet has no mask. This also shows that the model runs at all."""
    examples = [task.probe_example(repeats) for repeats in (1, 8)]
    rows = task.encode(examples, 0).rows
    batch = Batch.of([rows[0], rows[-1]], task.target_type, model.device)
    dtype = narrowest_dtype(model)

    def first_row(padding: Padding) -> torch.Tensor:
        with autocast(model.device, dtype):
            output = PaddedModel(model, padding).eval()(batch)
        results = results_of(output).items()
        return torch.cat([x[0, : rows[0].length if is_per_token(name, x) else None].flatten() for name, x in results])

    try:
        alone = first_row("none")
        # Values for each token are read from the left, so only a model that gives one value for a row is padded there.
        sides: list[Padding] = (
            ["right", "left"] if type(model).__name__.endswith("SequenceClassification") else ["right"]
        )
        limit = (_TOLERANCE if dtype == torch.float32 else HALF_TOLERANCE) * float(alone.abs().max()) + 1e-6
        return next((side for side in sides if (first_row(side) - alone).abs().max() <= limit), "none")
    except Exception as error:
        if is_out_of_memory(error) or is_lost_peer(error):
            raise
        raise cannot_run(model, task, error) from None


def cannot_run(model: PreTrainedModel, task: AnyTask, error: Exception) -> InvalidInput:
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return InvalidInput(
        f"The model ({type(model).__name__}) cannot run on the output of its tokenizer for {task.name}: {cause}"
    )
