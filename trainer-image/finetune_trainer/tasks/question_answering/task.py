"""The question-answering task."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import AutoModelForQuestionAnswering, PreTrainedConfig, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_api.recipe import Recipe
from finetune_trainer.data.examples import Examples
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.batch import Batch
from finetune_trainer.tasks.question_answering.examples import READER, Question
from finetune_trainer.tasks.question_answering.spans import (
    Span,
    best_span,
    choose,
    encode_windows,
    fit_stride,
    squad_metrics,
)
from finetune_trainer.tasks.task import Encoded, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuestionAnswering(Task[Question, Span]):
    """Finds the answer as a span of the context, which is read in overlapping windows."""

    stride: int
    may_abstain: bool

    name = "question-answering"
    auto_model = AutoModelForQuestionAnswering
    default_max_length = 384
    reader = READER

    @classmethod
    def for_recipe(
        cls,
        recipe: Recipe,
        examples: Examples[Question],
        tokenizer: PreTrainedTokenizerBase,
        config: PreTrainedConfig,
        max_length: int,
    ) -> Self:
        known = examples.known
        unanswerable = sum(not answers for answers in known.values("answers"))
        if unanswerable == len(known):
            raise InvalidInput(f"No question in {recipe.data.train or recipe.data.eval} has an answer.")
        if recipe.data.eval and not any(examples.eval.values("answers")):
            raise InvalidInput(f"No question in {recipe.data.eval} has an answer, so it cannot be scored.")
        if not unanswerable and not all(examples.eval.values("answers")):
            log.warning("Some evaluation questions have no answer, but no training question teaches that")
        if unanswerable:
            log.info("%d of %d questions have no answer, so the model may give none", unanswerable, len(known))
        return cls(
            tokenizer, max_length, fit_stride(recipe.training.doc_stride, max_length, tokenizer), unanswerable > 0
        )

    @classmethod
    def from_settings(cls, settings: JsonObject, tokenizer: PreTrainedTokenizerBase) -> Self:
        return cls(tokenizer, settings["maxLength"], settings["docStride"], settings["mayAbstain"])

    @classmethod
    def from_config(
        cls, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_length: int, columns: Collection[str]
    ) -> Self | None:
        if not any(name.endswith("ForQuestionAnswering") for name in config.architectures or []):
            return None
        return cls(tokenizer, max_length, fit_stride(None, max_length, tokenizer), may_abstain=False)

    def settings(self) -> JsonObject:
        return {"docStride": self.stride, "mayAbstain": self.may_abstain}

    def fingerprint(self, best_metric: str | None) -> JsonObject:
        return {"training.docStride": self.stride}

    @property
    def input_roles(self) -> tuple[str, ...]:
        return ("question", "context")

    def example_from(self, inputs: Mapping[str, str]) -> Question:
        if inputs.keys() != set(self.input_roles):
            raise InvalidInput("This model answers questions. Give it --question and --context alone.")
        return Question("0", inputs["question"].strip(), inputs["context"], [], 0, 0)

    def encode(self, examples: Sequence[Question], first_index: int) -> Encoded:
        return encode_windows(examples, first_index, self.tokenizer, self.max_length, self.stride)

    def loss_sum(self, output: Any, batch: Batch) -> torch.Tensor:
        # The stock head lets padding into the softmax, so its loss changes with the batch.
        padding = ~batch.is_token.to(batch.device)
        logits = torch.stack([output.start_logits, output.end_logits], dim=-1).float()  # (rows, tokens, 2)
        masked = logits.masked_fill(padding[..., None], -math.inf)
        return torch.nn.functional.cross_entropy(masked, batch.flat("targets").view(-1, 2), reduction="sum") / 2

    def predict(self, output: Any, batch: Batch) -> list[Span]:
        starts, ends = output.start_logits.float().cpu(), output.end_logits.float().cpu()
        return list(map(best_span, starts, ends, batch.rows["offsets"].to_pylist()))

    def decode(self, example: Question, predictions: Sequence[Span]) -> JsonObject:
        span = choose(predictions, may_abstain=self.may_abstain)
        if span is None:
            return {"prediction": ""}
        # A SentencePiece token takes in the space before it.
        text = example.context[span.start : span.end]
        start = span.end - len(text.lstrip())
        return {"prediction": text.strip(), "start": start, "end": start + len(text.strip())}

    def metrics(self, examples: Iterable[Question], predictions: Sequence[Any]) -> dict[str, float]:
        return squad_metrics((example.answers for example in examples), predictions)


TASK = QuestionAnswering
