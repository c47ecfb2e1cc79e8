"""Makes the packed twin of a model: the same code and the same weights, called in the same way."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from finetune_trainer.models.packing.attention import attend
from finetune_trainer.models.packing.dropout import Dropout
from finetune_trainer.models.packing.first_tokens import FirstTokens
from finetune_trainer.models.packing.layout import Layout
from finetune_trainer.models.packing.linear import Linear


@dataclass(frozen=True)
class Family:
    """An architecture whose tokens meet in attention alone."""

    encoder: str
    """The module of the base model after which a head may look at a whole row."""
    key_and_value: tuple[str, str] | None = None
    """In each of the encoder's `layer`s. None where the last layer cannot be cut down to the first tokens."""


_BERT = Family("encoder", ("attention.self.key", "attention.self.value"))
FAMILIES = {
    **dict.fromkeys(("bert", "camembert", "electra", "roberta", "xlm-roberta"), _BERT),
    "albert": Family("encoder"),
    "distilbert": Family("transformer", ("attention.k_lin", "attention.v_lin")),
    "modernbert": Family(""),
}
_ATTENTION = "finetune_packed"


class PackedModel(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        """Leaves the model as it is, to be saved and exported."""
        super().__init__()
        shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
        self.twin = copy.deepcopy(model, shared)
        self.twin.config._attn_implementation = _ATTENTION
        if model.device.type == "cpu":
            _take_cpu_layers(self.twin)
        family = FAMILIES[model.config.model_type]
        encoder: Any = self.twin.base_model.get_submodule(family.encoder)
        if family.key_and_value and type(model).__name__.endswith("ForSequenceClassification"):
            encoder.layer[-1] = FirstTokens(encoder.layer[-1], *family.key_and_value)
        else:
            encoder.register_forward_hook(_unpack, with_kwargs=True)

    def expect_tokens_per_step(self, count: float) -> None:
        """Where a step leaves most words out, the gradient of their table is kept, and sent, as the rows in use.

        NCCL cannot sum such a gradient.
        """
        words: Any = self.twin.get_input_embeddings()
        words.sparse = words.weight.is_cpu and count < words.num_embeddings

    def forward(self, attention_mask: torch.Tensor, **padded: torch.Tensor) -> Any:
        layout = Layout(attention_mask, self.twin.config.num_attention_heads)
        padded["position_ids"] = self._positions(padded["input_ids"])
        packed = {name: layout.pack(values) for name, values in padded.items()}
        # Only a head reads the mask, to take a mean.
        return self.twin(**packed, attention_mask=attention_mask, layout=layout)

    def _positions(self, input_ids: torch.Tensor) -> torch.Tensor:
        embeddings: Any = self.twin.base_model.embeddings
        if hasattr(embeddings, "create_position_ids_from_input_ids"):  # RoBERTa's start after the padding index
            return torch.as_tensor(embeddings.create_position_ids_from_input_ids(input_ids, embeddings.padding_idx))
        return torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)


def _take_cpu_layers(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Dropout:
            module.__class__ = Dropout
        elif type(module) is torch.nn.Linear:
            module.__class__ = Linear


def _unpack(_: torch.nn.Module, __: object, options: dict[str, Any], output: Any) -> None:
    output.last_hidden_state = options["layout"].unpack(output.last_hidden_state)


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
    reach = sliding_window and sliding_window - 1
    return attend(options["layout"], *vectors, scale=scaling, dropout_rate=dropout, reach=reach).unsqueeze(0), None


AttentionInterface.register(_ATTENTION, _attention)
