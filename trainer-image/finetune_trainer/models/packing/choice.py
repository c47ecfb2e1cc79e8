"""Chooses between the packed twin of a model and the model itself, and says why."""

import logging
import os

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from finetune_trainer.models.packing.linear import limit_kernel_caches
from finetune_trainer.models.packing.model import FAMILIES, PackedModel

log = logging.getLogger(__name__)

_SWITCH = "FINETUNE_PACKING"
_TOLERANCE = 1e-3


def maybe_pack(model: PreTrainedModel) -> torch.nn.Module:
    limit_kernel_caches()
    if not (obstacle := _obstacle(model)):
        packed = PackedModel(model)
        if not (obstacle := _disagreement(model, packed)):
            log.info("Rows are packed, so no padding is computed")
            return packed
    log.info("Rows are padded, which is slower than packing them, because %s", obstacle)
    return model


def _obstacle(model: PreTrainedModel) -> str | None:
    config = model.config
    if os.environ.get(_SWITCH) == "off":
        return f"{_SWITCH} is off"
    if not type(model).__module__.startswith("transformers.models."):
        return "the model brings its own code"
    if config.model_type not in FAMILIES:
        return f"the architecture {config.model_type} is not one of {', '.join(sorted(FAMILIES))}"
    if setting := next((name for name in ("is_decoder", "chunk_size_feed_forward") if getattr(config, name, 0)), None):
        return f"the model's config sets {setting}"
    return None


@torch.no_grad()
def _disagreement(model: PreTrainedModel, packed: PackedModel) -> str | None:
    """The twin leans on how transformers calls its own layers, which a later release may change."""
    lengths = _probe_lengths(model.config)
    is_token = torch.arange(max(lengths), device=model.device) < torch.tensor(lengths, device=model.device)[:, None]
    input_ids = torch.arange(is_token.numel(), device=model.device).view_as(is_token) % model.config.vocab_size

    def logits(form: torch.nn.Module) -> torch.Tensor:
        output = form.eval()(input_ids=input_ids, attention_mask=is_token.long())
        names = (name for name in output if name.endswith("logits"))
        return torch.cat([output[name][slice(None) if name == "logits" else is_token].flatten() for name in names])

    exact = logits(model)
    try:
        if not torch.allclose(logits(packed), exact, rtol=_TOLERANCE, atol=_TOLERANCE):
            return "this model gives other results when packed"
        if input_ids.is_cuda:  # half precision has a kernel of its own
            with torch.enable_grad(), torch.autocast(model.device.type, torch.float16):
                ours, plain = logits(packed), logits(model)
                total = ours.sum()
            torch.autograd.grad(total, next(model.parameters()))
            if _error(ours, exact) > 4 * _error(plain, exact) + 10 * _TOLERANCE:
                return "this model gives other results when packed in half precision"
    except Exception as error:
        return f"this model fails when packed, with {type(error).__name__}: {error}"
    return None


def _probe_lengths(config: PreTrainedConfig) -> tuple[int, int]:
    """One row goes past the window, if attention has one."""
    return min(7 + getattr(config, "local_attention", 0), config.max_position_embeddings), 4


def _error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found - exact).abs().nan_to_num(torch.finfo().max).max())
