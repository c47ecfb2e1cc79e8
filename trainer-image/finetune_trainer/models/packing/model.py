"""Runs a transformers model on a `Batch`: with sequence packing where that gives the same results, or else padded."""

import copy
import itertools
import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from finetune_trainer.models.packing import decoder
from finetune_trainer.models.packing.attention import FirstTokens, attend, has_flash_kernel
from finetune_trainer.models.packing.cpu_layers import limit_kernel_caches, use_cpu_layers
from finetune_trainer.models.packing.cuda_graphs import GraphedEncoder
from finetune_trainer.models.packing.layout import Layout
from finetune_trainer.models.packing.padded import (
    HALF_TOLERANCE,
    BatchModel,
    PaddedModel,
    Padding,
    is_per_token,
    narrowest_dtype,
    results_of,
    safe_padding_side,
)
from finetune_trainer.models.sharding import is_fsdp_model, unsharded_class
from finetune_trainer.runtime.devices import autocast
from finetune_trainer.tasks.batch import Batch, Row
from finetune_trainer.tasks.generative import GenerativeTask
from finetune_trainer.tasks.task import AnyTask

log = logging.getLogger(__name__)

_SWITCH = "FINETUNE_PACKING"
_TOLERANCE = 1e-3
_PADDED = "Rows are padded, which is slower than packing them, because %s"


@dataclass(frozen=True)
class Family:
    """An architecture in which tokens interact only through attention."""

    encoder: str
    """The module of the base model after which a head may look at a whole row."""
    layers: str | None
    """The encoder's list of layers. None where they share their weights."""
    key_and_value: tuple[str, str] | None = None
    """In each of the layers. None where the last layer cannot be cut down to the first tokens."""


_BERT = Family("encoder", "layer", ("attention.self.key", "attention.self.value"))
FAMILIES = {
    **dict.fromkeys(("bert", "camembert", "electra", "roberta", "xlm-roberta"), _BERT),
    "albert": Family("encoder", None),
    "distilbert": Family("transformer", "layer", ("attention.k_lin", "attention.v_lin")),
    "modernbert": Family("", "layers"),
}
_ATTENTION = "finetune_packed"


class PackedModel(BatchModel):
    """A copy of the model that shares its weights, and runs on all rows as one sequence with per-row attention."""

    is_packed = True

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype = torch.float32) -> None:
        """Leaves the original as it is, to be saved and exported. `dtype` is what training will autocast to."""
        super().__init__()
        shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
        self.model = copy.deepcopy(model, shared)
        self.model.config._attn_implementation = _ATTENTION
        family, width = FAMILIES[model.config.model_type], model.config.hidden_size
        encoder: Any = self.model.base_model.get_submodule(family.encoder)
        first_tokens = self._graphed = None
        # Both read the layers' weights themselves, and so would skip an adapter.
        is_plain = not any(hasattr(module, "lora_A") for module in model.modules())
        if is_plain and family.key_and_value and type(model).__name__.endswith("ForSequenceClassification"):
            first_tokens = FirstTokens(encoder.layer.pop(-1), *family.key_and_value)
        has_kernel = has_flash_kernel(model.device, dtype, width // model.config.num_attention_heads)
        if is_plain and has_kernel and not model.is_activation_checkpointing and [*encoder.parameters()]:
            self._graphed = encoder.forward = GraphedEncoder(encoder, family.layers, width, dtype)
        encoder.first_tokens = first_tokens
        encoder.register_forward_hook(_to_rows, with_kwargs=True)
        if model.device.type == "cpu":
            use_cpu_layers(self.model)

    def release_memory(self) -> bool:
        return bool(self._graphed and self._graphed.release_memory())

    def expect_tokens_per_step(self, count: float) -> None:
        """Makes the embeddings' gradient sparse if a step uses few of them. NCCL cannot all-reduce a sparse one."""
        words: Any = self.model.get_input_embeddings()
        words.sparse = words.weight.is_cpu and count < words.num_embeddings

    def forward(self, batch: Batch) -> Any:
        layout, inputs = Layout(batch, self.model.config.num_attention_heads), batch.inputs()
        inputs["position_ids"] = self._positions(inputs["input_ids"], layout)
        # Only a head reads the mask, to take a mean.
        mask = layout.is_token.long()
        return self.model(**{name: values[None] for name, values in inputs.items()}, attention_mask=mask, layout=layout)

    def _positions(self, input_ids: torch.Tensor, layout: Layout) -> torch.Tensor:
        embeddings: Any = self.model.base_model.embeddings
        if not hasattr(embeddings, "create_position_ids_from_input_ids"):
            return layout.positions
        # RoBERTa's start after the padding index, and skip a padding token that a text spells out.
        is_word = (input_ids != embeddings.padding_idx).long()
        counted = is_word.cumsum(0)
        row_starts = torch.arange(len(input_ids), device=input_ids.device) - layout.positions
        return torch.add((counted - (counted - is_word)[row_starts]) * is_word, embeddings.padding_idx)


def batch_model(model: PreTrainedModel, task: AnyTask, dtype: torch.dtype = torch.float32) -> BatchModel:
    if isinstance(task, GenerativeTask):
        return _decoder(model, task, dtype)
    return maybe_pack(model, safe_padding_side(model, task), dtype)


def _decoder(model: PreTrainedModel, task: AnyTask, dtype: torch.dtype) -> BatchModel:
    limit_kernel_caches()
    if model.device.type == "cpu":
        use_cpu_layers(model)
    padded = decoder.checked_padded_decoder(model, task)
    if not (obstacle := _obstacle(model, decoder.FAMILIES)):
        packed = decoder.PackedDecoder(model)
        if not (obstacle := decoder.disagreement(padded, packed, dtype)):
            log.info("Rows are packed, so no padding is computed, and the tokens that they all start with only once")
            return packed
    log.info(_PADDED, obstacle)
    return padded


def maybe_pack(model: PreTrainedModel, padding: Padding = "right", dtype: torch.dtype = torch.float32) -> BatchModel:
    """Returns the packed model if it gives the same results, and otherwise logs why it cannot be used."""
    limit_kernel_caches()
    if not (obstacle := _obstacle(model, FAMILIES) or _obstacle_for_encoder(model)):
        packed = PackedModel(model, dtype)
        if not (obstacle := _disagreement(model, packed, dtype)):
            log.info("Rows are packed, so no padding is computed")
            return packed
    log.info(_PADDED, obstacle)
    if padding == "none":
        log.info("Padding changes this model's results, so only rows of one length share a pass")
    return PaddedModel(model, padding)


def _obstacle(model: PreTrainedModel, families: Collection[str]) -> str | None:
    config = model.config
    if os.environ.get(_SWITCH) == "off":
        return f"{_SWITCH} is off"
    if model.device.type not in ("cpu", "cuda"):
        return f"packing has not been tried on the device {model.device.type}"
    if not unsharded_class(model).__module__.startswith("transformers.models."):
        return "the model brings its own code"
    if config.model_type not in families:
        return f"the architecture {config.model_type} is not one of {', '.join(sorted(families))}"
    return None


def _obstacle_for_encoder(model: PreTrainedModel) -> str | None:
    if is_fsdp_model(model):
        return "a sharded encoder cannot be packed"
    settings = (name for name in ("is_decoder", "chunk_size_feed_forward") if getattr(model.config, name, 0))
    return next((f"the model's config sets {name}" for name in settings), None)


@torch.no_grad()
def _disagreement(model: PreTrainedModel, packed: PackedModel, dtype: torch.dtype) -> str | None:
    """Packing depends on how transformers calls its own layers, which a later release may change."""
    padded, tokens = PaddedModel(model), itertools.cycle(range(model.config.vocab_size))
    rows = [Row(0, length, list(itertools.islice(tokens, length)), None, []) for length in _probe_lengths(model.config)]
    batch = Batch.of(rows, pa.int32(), model.device)

    def logits(variant: BatchModel) -> torch.Tensor:
        results = results_of(variant.eval()(batch)).items()
        return torch.cat([(x[batch.mask] if is_per_token(name, x) else x).flatten() for name, x in results])

    with autocast(model.device, stored := narrowest_dtype(model)):
        exact = logits(padded)
    limit = _TOLERANCE if stored == torch.float32 else HALF_TOLERANCE * max(1, float(exact.abs().max()))
    try:
        with autocast(model.device, stored):
            if not torch.allclose(logits(packed), exact, rtol=_TOLERANCE, atol=limit):
                return "this model gives other results when packed"
        if model.device.type == "cuda" and dtype != stored:  # it has kernels and graphs of its own
            with torch.enable_grad(), torch.autocast(model.device.type, dtype):
                ours, plain = logits(packed), logits(padded)
                total = ours.sum()
            torch.autograd.grad(total, next(p for p in model.parameters() if p.requires_grad))
            # The graphs keep hidden states in half precision, where autocast has them in fp32.
            if _error(ours, exact) > 4 * _error(plain, exact) + 10 * _TOLERANCE * max(1, float(exact.abs().max())):
                return "this model gives other results when packed in half precision"
    except Exception as error:
        return f"this model fails when packed, with {type(error).__name__}: {error}"
    finally:
        packed.release_memory()
    return None


def _probe_lengths(config: PreTrainedConfig) -> tuple[int, int]:
    """One row goes past the window, if attention has one."""
    return min(7 + getattr(config, "local_attention", 0), config.max_position_embeddings), 4


def _error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found - exact).abs().nan_to_num(torch.finfo().max).max())


def _to_rows(encoder: Any, _: object, options: dict[str, Any], output: Any) -> None:
    """Gives the head (rows, longest, width), or (rows, 1, width) if it reads only the first tokens."""
    hidden, layout = output.last_hidden_state, options["layout"]
    output.last_hidden_state = encoder.first_tokens(hidden, layout) if encoder.first_tokens else layout.unpack(hidden)


def _attention(
    _: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    __: object,
    *,
    scaling: float,
    dropout: float,
    sliding_window: int | None = None,
    attend_from_first: Callable[[torch.Tensor, float, float], torch.Tensor] | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """transformers gives (1, heads, tokens, size), and takes (1, tokens, heads, size)."""
    if attend_from_first:
        return attend_from_first(query, scaling, dropout), None
    vectors = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    window_size = sliding_window and sliding_window - 1
    attended = attend(options["layout"], *vectors, scale=scaling, dropout_rate=dropout, window_size=window_size)
    return attended.unsqueeze(0), None


AttentionInterface.register(_ATTENTION, _attention)
