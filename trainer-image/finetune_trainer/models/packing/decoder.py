"""Runs a language model on a `Batch` and gives its loss: packed for the families that allow it, or else padded."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from transformers import AttentionInterface, PreTrainedModel

from finetune_trainer.models.packing.causal_attention import CausalLayout, causal_attention, rows_of, shared_length
from finetune_trainer.models.packing.padded import HALF_TOLERANCE, BatchModel, cannot_run, narrowest_dtype
from finetune_trainer.models.packing.token_loss import chunked_losses, token_losses
from finetune_trainer.models.sharding import blocks_of, is_fsdp_model
from finetune_trainer.runtime.devices import autocast
from finetune_trainer.runtime.errors import InvalidInput, is_lost_peer, is_out_of_memory
from finetune_trainer.tasks.batch import Batch, Row, to_device
from finetune_trainer.tasks.generative import TokenLosses, labelled_positions
from finetune_trainer.tasks.task import AnyTask

FAMILIES = ("gemma", "gemma2", "gemma3_text", "gpt2", "llama", "mistral", "phi", "phi3", "qwen2", "qwen3")
_ATTENTION = "finetune_causal"
_TOLERANCE = 1e-3
# Each row has a copy of the shared keys and values. About this many take the memory of one computed token.
_KEYS_FOR_A_TOKEN = 16
_SHARED_IN_A_PROBE, _LONGEST_PROBE = 9, 24


def rope_switch(model: PreTrainedModel) -> int | None:
    """Past this many tokens in any row, longrope uses other frequencies for all rows of the pass."""
    rope = getattr(model.config, "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else None


class PaddedDecoder(BatchModel):
    """Works with any architecture. It calls the model's own `forward`, which may scale or cap the logits."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def pass_keys(self, batch: Batch) -> list[object]:
        switch = rope_switch(self.model)
        return [switch is not None and length - 1 > switch for length in batch.lengths]

    def forward(self, batch: Batch) -> TokenLosses:
        inputs, labelled = batch.padded_inputs(0), labelled_positions(batch)
        width = max(batch.lengths) - 1  # the last token predicts nothing
        places = torch.tensor(np.concatenate([row * width + own - 1 for row, own in enumerate(labelled)]))
        places = to_device(places, batch.device)

        def only_labelled(_: object, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
            return arguments[0].flatten(0, 1).index_select(0, places)[None]

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(only_labelled) if head else contextlib.nullcontext():
            logits = self.model(**{name: x[:, :-1] for name, x in inputs.items()}, use_cache=False).logits.flatten(0, 1)
        if len(logits) != len(places):  # the model did not call its head as a module
            logits = logits.index_select(0, places)
        return token_losses(logits, inputs["input_ids"][:, 1:].flatten().index_select(0, places))


class PackedDecoder(PaddedDecoder):
    """Runs all rows as one sequence, with their shared prefix once, and computes logits only for labels."""

    is_packed = True

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        model.packed_forward = self._losses  # type: ignore[assignment]
        if is_fsdp_model(model):
            from torch.distributed.fsdp import register_fsdp_forward_method

            register_fsdp_forward_method(model, "packed_forward")
        # Gradient checkpointing runs a block again after `forward` has returned, so the switch is made in each block.
        for module in (module for module in model.modules() if type(module).__name__.endswith("Attention")):
            module.register_forward_pre_hook(self._choose_attention, with_kwargs=True)
            module.register_forward_hook(self._restore_attention, always_call=True)
        self._own_attention = model.config._attn_implementation
        self._layout: CausalLayout | None = None
        # What the last block's MLP gives for a token matters only if that token predicts a label.
        last: Any = blocks_of(model)[-1].mlp
        last.forward = functools.partial(self._only_where_needed, last.forward)

    def _only_where_needed(self, mlp: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        if self._layout is None:
            return mlp(hidden)
        needed = mlp(hidden.index_select(1, self._layout.needed))
        return needed.new_zeros(hidden.shape).index_copy_(1, self._layout.needed, needed)

    def _choose_attention(self, _: object, __: object, options: dict[str, Any]) -> None:
        self._layout = options.get("layout")
        if self._layout:
            self.model.config._attn_implementation_internal = _ATTENTION

    def _restore_attention(self, *_: object) -> None:
        self.model.config._attn_implementation_internal = self._own_attention

    def fitting_rows(self, batch: Batch, max_tokens: int) -> int:
        shared = shared_length([row[:-1] for row in rows_of(batch)])
        saved = shared - shared // _KEYS_FOR_A_TOKEN
        return sum(saved + total <= max_tokens for total in itertools.accumulate(n - saved for n in batch.lengths))

    def forward(self, batch: Batch) -> TokenLosses:
        losses: TokenLosses = self.model.packed_forward(CausalLayout(batch))  # type: ignore[operator]
        return losses

    def _losses(self, layout: CausalLayout) -> TokenLosses:
        model, config = self.model, self.model.config
        hidden = model.base_model(
            input_ids=layout.input_ids[None],
            position_ids=layout.positions[None],
            attention_mask=layout.positions.new_empty(1, 1, 0, 0),  # with four dimensions, no mask is built
            use_cache=False,
            layout=layout,
        ).last_hidden_state[0]
        softcap = getattr(config, "final_logit_softcapping", None)
        labelled = hidden.index_select(0, layout.predicting)
        return chunked_losses(model.get_output_embeddings(), labelled, layout.labels, config.vocab_size, softcap)


def _probe(model: PreTrainedModel) -> Batch:
    """Two rows with a shared prefix."""
    config = model.config.get_text_config()
    longest = min(_LONGEST_PROBE, getattr(config, "max_position_embeddings", None) or _LONGEST_PROBE)
    tokens: Iterator[int] = itertools.cycle(range(config.vocab_size // 100, config.vocab_size))
    start = list(itertools.islice(tokens, _SHARED_IN_A_PROBE))
    rows = [start + list(itertools.islice(tokens, length - len(start))) for length in (longest, len(start) + 4)]
    return Batch.of([Row(0, len(row), row, None, [1, len(row)]) for row in rows], pa.int32(), model.device)


def _probe_losses(form: BatchModel, batch: Batch, dtype: torch.dtype) -> torch.Tensor:
    with torch.no_grad(), autocast(batch.device, dtype):
        losses: torch.Tensor = form.eval()(batch).each
    return losses


def _differ(found: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> bool:
    limit = _TOLERANCE if dtype == torch.float32 else HALF_TOLERANCE
    return not float((found - exact).square().mean().sqrt()) <= limit * max(1, float(exact.std()))


def checked_padded_decoder(model: PreTrainedModel, task: AnyTask) -> PaddedDecoder:
    """transformers also has causal heads for encoders, whose tokens see the very ones that they are to predict."""
    padded, dtype, batch = PaddedDecoder(model), narrowest_dtype(model), _probe(model)
    try:
        losses = _probe_losses(padded, batch, dtype)
    except Exception as error:
        if is_out_of_memory(error) or is_lost_peer(error):
            raise
        raise cannot_run(model, task, error) from None
    first, second = (losses[start : start + _SHARED_IN_A_PROBE - 1] for start in (0, batch.lengths[0] - 1))
    if _differ(first, second, dtype):
        raise InvalidInput(
            f"The model ({model.config.model_type}) is not a causal language model: its tokens see later ones. "
            "Choose a decoder, such as Llama or Qwen."
        )
    return padded


def disagreement(padded: PaddedDecoder, packed: PackedDecoder, dtype: torch.dtype) -> str | None:
    """Packing depends on how transformers calls its own layers, which a later release may change."""
    model = padded.model
    batch, stored = _probe(model), narrowest_dtype(model)
    try:
        for own in dict.fromkeys([stored, dtype if model.device.type == "cuda" else stored]):
            if _differ(_probe_losses(packed, batch, own), _probe_losses(padded, batch, own), own):
                precision = "" if own == torch.float32 else " in half precision"
                return f"this model gives other results when packed{precision}"
    except Exception as error:
        return f"this model fails when packed, with {type(error).__name__}: {error}"
    return None


AttentionInterface.register(_ATTENTION, causal_attention)
