"""The question-answering task."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from transformers import AutoModelForQuestionAnswering, PreTrainedConfig, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_api.status import JobWarning
from finetune_trainer.data.arrow_dataset import ArrowDataset
from finetune_trainer.data.fitness import Facts, warning
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.batch import Batch, Row
from finetune_trainer.tasks.question_answering.examples import READER, Question
from finetune_trainer.tasks.question_answering.fitness import may_abstain
from finetune_trainer.tasks.question_answering.spans import (
    NO_ANSWER,
    USUAL_ANSWER_TOKENS,
    Span,
    best_span,
    choose,
    encode_windows,
    fit_stride,
    squad_metrics,
)
from finetune_trainer.tasks.task import BASELINE_ADVICE, Encoded, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuestionAnswering(Task[Question, Span]):
    """Finds the answer as a span of the context, which is read in overlapping windows."""

    stride: int
    may_abstain: bool
    max_answer_length: int | None = USUAL_ANSWER_TOKENS
    """None until `fitted_to` has seen the training answers."""

    name = "question-answering"
    auto_model = AutoModelForQuestionAnswering
    default_max_length = 384
    reader = READER

    @classmethod
    def for_data(cls, facts: Facts, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Self:
        training = facts.recipe.training
        export = facts.model.export if facts.model and training.only_evaluates else {}
        stride = training.doc_stride
        if stride is None and export.get("maxLength") == max_length:
            stride = export.get("docStride")
        if abstains := may_abstain(facts):
            log.info("Some questions have no answer, so the model may give none")
        longest = training.max_answer_length or export.get("maxAnswerLength")
        return cls(tokenizer, max_length, fit_stride(stride, max_length, tokenizer), abstains, longest)

    def fitted_to(self, train_rows: ArrowDataset[Row]) -> Self:
        if self.max_answer_length:
            return self
        # An answer in the overlap of two windows counts once.
        targets = zip(train_rows.values("example"), train_rows.values("targets"), strict=True)
        lengths = {example: last - first + 1 for example, (first, last) in targets if last != NO_ANSWER}
        percentile = int(np.percentile([*lengths.values()], 99, method="higher")) if lengths else 0
        return replace(self, max_answer_length=max(USUAL_ANSWER_TOKENS, percentile))

    @classmethod
    def from_settings(cls, settings: JsonObject, tokenizer: PreTrainedTokenizerBase) -> Self:
        longest = settings.get("maxAnswerLength", USUAL_ANSWER_TOKENS)
        return cls(tokenizer, settings["maxLength"], settings["docStride"], settings["mayAbstain"], longest)

    @classmethod
    def from_config(
        cls, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_length: int, columns: Collection[str]
    ) -> Self | None:
        if not any(name.endswith("ForQuestionAnswering") for name in config.architectures or []):
            return None
        return cls(tokenizer, max_length, fit_stride(None, max_length, tokenizer), may_abstain=False)

    def settings(self) -> JsonObject:
        return {"docStride": self.stride, "mayAbstain": self.may_abstain, "maxAnswerLength": self.max_answer_length}

    def fingerprint(self, best_metric: str | None) -> JsonObject:
        # The limit changes the scores, and those are compared across attempts only to find the best model.
        return {"training.docStride": self.stride} | (
            {"training.maxAnswerLength": self.max_answer_length} if best_metric else {}
        )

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
        logits = torch.stack([output.start_logits, output.end_logits], dim=-1).float()  # (rows, tokens, 2)
        masked = logits.masked_fill(~batch.mask[..., None], -math.inf)
        return torch.nn.functional.cross_entropy(masked, batch.flat("targets").view(-1, 2), reduction="sum") / 2

    def chance_loss(self, batch: Batch) -> float:
        return float(np.log(batch.lengths).mean())

    def predict(self, output: Any, batch: Batch) -> list[Span]:
        starts, ends = output.start_logits.float().cpu(), output.end_logits.float().cpu()
        rows = zip(starts, ends, batch.rows["offsets"].to_pylist(), strict=True)
        return [best_span(*row, self.max_answer_length or USUAL_ANSWER_TOKENS) for row in rows]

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

    def compare_with_baseline(self, examples: Iterable[Question], metrics: Mapping[str, float]) -> JobWarning | None:
        are_unanswerable = [not example.answers for example in examples]
        silent = 100 * sum(are_unanswerable) / len(are_unanswerable)
        if silent == 100 or metrics["f1"] > silent + 1e-4 or metrics["character_f1"] > (silent + 100) / 2:
            return None
        message = f"F1 is {metrics['f1']:.1f}, and never giving an answer would score {silent:.1f}. {BASELINE_ADVICE}"
        return warning("NoBetterThanBaseline", message)


TASK = QuestionAnswering
