"""Chooses between the packed twin of a model and the model itself, and says why."""

import logging
import os

import torch
from transformers import PreTrainedModel

from finetune_trainer.packed.linear import limit_kernel_caches
from finetune_trainer.packed.model import FAMILIES, PackedModel

log = logging.getLogger(__name__)

_SWITCH = "FINETUNE_PACKING"
_PROBE_LENGTHS = (7, 4)
_TOLERANCE = 1e-3


def fastest_form(model: PreTrainedModel) -> torch.nn.Module:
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
    places = torch.arange(max(_PROBE_LENGTHS), device=model.device)
    is_token = places < torch.tensor(_PROBE_LENGTHS, device=model.device)[:, None]
    input_ids = torch.arange(is_token.numel(), device=model.device).view_as(is_token) % model.config.vocab_size
    plain = model.eval()(input_ids=input_ids, attention_mask=is_token.long())
    try:
        ours = packed.eval()(input_ids=input_ids, attention_mask=is_token.long())
        for name in (name for name in plain if name.endswith("logits")):
            counts = slice(None) if name == "logits" else is_token
            if not torch.allclose(ours[name][counts], plain[name][counts], rtol=_TOLERANCE, atol=_TOLERANCE):
                return "this model gives other results when packed"
        if input_ids.is_cuda:  # half precision has a kernel of its own
            with torch.enable_grad(), torch.autocast("cuda", torch.float16):
                total = packed(input_ids=input_ids, attention_mask=is_token.long())[0].sum()
            torch.autograd.grad(total, next(model.parameters()))
    except Exception as error:
        return f"this model fails when packed, with {type(error).__name__}: {error}"
    return None
