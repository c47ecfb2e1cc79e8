"""The base of a task whose model predicts the next token: all that training and inference know of such a task."""

import itertools
import json
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from finetune_api.base import JsonObject
from finetune_trainer.data.arrow_dataset import Indices, T
from finetune_trainer.tasks.batch import Batch
from finetune_trainer.tasks.task import Task


class TokenLosses(NamedTuple):
    """What a model gives for a batch, in place of logits."""

    total: torch.Tensor
    """Only this has a gradient."""
    each: torch.Tensor
    """(labels,), row after row."""
    is_right: torch.Tensor
    """(labels,): whether the likeliest token is the label. Empty in training."""


@dataclass(frozen=True)
class RowScore:
    loss: float = 0
    right: int = 0
    count: int = 0
    answer: list[int] | None = None
    """The generated tokens, without the end token."""


def labelled_positions(batch: Batch) -> list[Indices]:
    """Of each row. Its `targets` are the start and the end of each span of tokens that is trained."""
    spans = (zip(own[::2], own[1::2], strict=True) for own in batch.rows["targets"].to_pylist())
    return [np.concatenate(list(itertools.starmap(np.arange, own))) for own in spans]


@dataclass(frozen=True)
class GenerativeTask(Task[T, RowScore]):
    """An evaluation row has `offsets` if an answer is to be generated for it: the length of the prompt."""

    end_tokens: Sequence[int]
    untrained_tokens: Sequence[int]
    """The chat template's tokens, if the pretrained model does not know to stop at its end token."""
    max_new_tokens: int | None
    """None if evaluation does not generate."""

    auto_model = AutoModelForCausalLM
    peft_task = "CAUSAL_LM"
    has_score = False

    @abstractmethod
    def prompt_tokens(self, examples: Sequence[T]) -> list[list[int]]:
        """Of examples for inference."""

    def adapted_to(self, model: PreTrainedModel, *, has_trained_head: bool) -> Self:
        """Drops the model's own settings, since a repetition penalty applies even to greedy decoding."""
        model.generation_config = GenerationConfig(
            do_sample=False,
            bos_token_id=self.tokenizer.bos_token_id,
            eos_token_id=list(self.end_tokens),
            pad_token_id=self.tokenizer.pad_token_id,
        )
        return self

    def loss_sum(self, output: TokenLosses, batch: Batch) -> torch.Tensor:
        return output.total

    def loss_count(self, batch: Batch) -> float:
        return int(np.diff(batch.on_host("targets").reshape(-1, 2)).sum())

    def chance_loss(self, batch: Batch) -> float:
        return math.log(len(self.tokenizer))

    def predict(self, output: TokenLosses, batch: Batch) -> list[RowScore]:
        counts = list(map(len, labelled_positions(batch)))
        rows = zip(output.each.cpu().split(counts), output.is_right.cpu().split(counts), strict=True)
        return [RowScore(float(losses.double().sum()), int(right.sum()), len(losses)) for losses, right in rows]

    def text_of(self, tokens: Sequence[int]) -> str:
        """Keeps special tokens, with which some models mark a tool call."""
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def decode(self, example: T, predictions: Sequence[RowScore]) -> JsonObject:
        return {"prediction": next((self.text_of(row.answer) for row in predictions if row.answer is not None), None)}

    def save(self, model: PreTrainedModel, folder: Path) -> None:
        """Some servers read the end tokens from `config.json` alone."""
        model.save_pretrained(folder)
        config = json.loads((path := folder / "config.json").read_bytes())
        config["eos_token_id"] = list(self.end_tokens) if self.end_tokens[1:] else self.end_tokens[0]
        for part in (config, config.get("text_config") or {}):
            part |= _rope_for_transformers_4(part.get("rope_parameters") or {})
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _rope_for_transformers_4(parameters: JsonObject) -> JsonObject:
    """It ignores `rope_parameters`, and would fall back to another theta in silence."""
    if "full_attention" in parameters:
        local = parameters.get("sliding_attention") or {}
        older = _rope_for_transformers_4(parameters["full_attention"])
        return older | ({"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {})
    shared = {key: parameters[key] for key in ("rope_theta", "partial_rotary_factor") if key in parameters}
    scaling = {key: value for key, value in parameters.items() if key not in shared}
    return shared | ({"rope_scaling": scaling} if scaling.get("rope_type", "default") != "default" else {})
