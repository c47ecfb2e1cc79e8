"""The question-answering task."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_trainer.data.arrow_dataset import ArrowDataset
from finetune_trainer.data.validation import Facts
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks import analysis
from finetune_trainer.tasks.batch import Batch, Row
from finetune_trainer.tasks.question_answering.examples import READER, Question
from finetune_trainer.tasks.question_answering.spans import (
    NO_ANSWER,
    USUAL_ANSWER_TOKENS,
    Span,
    best_span,
    choose,
    encode_windows,
    squad_metrics,
)
from finetune_trainer.tasks.question_answering.validation import may_abstain
from finetune_trainer.tasks.task import Encoded, Task, has_head
from finetune_trainer.tasks.tokenising import fit_stride, stride_for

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
    peft_task = "QUESTION_ANS"
    default_max_length = 384
    reader = READER
    card = {"library_name": "transformers", "pipeline_tag": name}  # noqa: RUF012

    @classmethod
    def for_data(cls, facts: Facts, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Self:
        if abstains := may_abstain(facts):
            log.info("Some questions have no answer, so the model may give none")
        longest = facts.recipe.training.max_answer_length or facts.evaluated_export.get("maxAnswerLength")
        return cls(tokenizer, max_length, stride_for(facts, max_length, tokenizer), abstains, longest)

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
        if not has_head(config, READER.head):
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

    def inputs_of(self, example: Question) -> JsonObject:
        return {"question": example.question, "context": example.context}

    def example_from(self, inputs: JsonObject) -> Question:
        if inputs.keys() != set(self.input_roles):
            raise InvalidInput("This model answers questions. Give it --question and --context alone.")
        return Question("0", inputs["question"].strip(), inputs["context"], [], 0, 0)

    def encode(self, examples: Sequence[Question], first_index: int) -> Encoded:
        return encode_windows(examples, first_index, self.tokenizer, self.max_length, self.stride)

    def shown_target(self, row: Row) -> str:
        start, end = row.targets
        answer = self.tokenizer.decode(row.input_ids[start : end + 1], skip_special_tokens=True)
        return str(answer) or "no answer in this window"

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
            return {"prediction": "", "score": min(math.exp(x.no_answer_score - x.log_total) for x in predictions)}
        # A SentencePiece token takes in the space before it.
        text = example.context[span.start : span.end]
        start = span.end - len(text.lstrip())
        score = math.exp(span.score - span.log_total)
        return {"prediction": text.strip(), "start": start, "end": start + len(text.strip()), "score": score}

    def outcomes(self, examples: Iterable[Question], predictions: Sequence[Sequence[Span]]) -> list[JsonObject]:
        return [self.decode(x, spans) | {"label": x.answers} for x, spans in zip(examples, predictions, strict=True)]

    def metrics(self, outcomes: Sequence[JsonObject]) -> dict[str, float]:
        return squad_metrics((one["label"] for one in outcomes), [one["prediction"] for one in outcomes])

    def analyse(self, outcomes: Sequence[JsonObject]) -> analysis.Analysis:
        groups = defaultdict(list)
        for one in outcomes:
            groups[_kind_of(one["label"])].append(one)
        classes = [{"label": kind, "support": len(own)} | self.metrics(own) for kind, own in sorted(groups.items())]
        are_right = [self.metrics([one])["exact_match"] > 0 for one in outcomes]
        mistakes = analysis.worst(outcomes, lambda one: None if self.metrics([one])["exact_match"] else one["score"])
        return analysis.Analysis(
            classes, (), analysis.coverage_table([x["score"] for x in outcomes], are_right), mistakes
        )

    def baseline(self, examples: ArrowDataset[Question]) -> analysis.Baseline:
        return analysis.Baseline(
            "never giving an answer", squad_metrics(examples.values("answers"), [""] * len(examples))
        )

    def unbeaten_metric(self, baseline: analysis.Baseline, metrics: Mapping[str, float], count: int) -> str | None:
        silent = baseline.metrics["f1"]
        if silent == 100 or metrics["f1"] > silent + 1e-4 or metrics["character_f1"] > (silent + 100) / 2:
            return None
        return "f1"

    def usage(self, options: str) -> str:
        return (
            "from transformers import AutoModelForQuestionAnswering, AutoTokenizer\n\n"
            f"model = AutoModelForQuestionAnswering.from_pretrained(folder{options})\n"
            f"tokenizer = AutoTokenizer.from_pretrained(folder{options})\n"
        )

    def compare_with_export(
        self, folder: Path, examples: Sequence[Question], predictions: Sequence[Sequence[Span]], **options: Any
    ) -> Iterator[tuple[list[float], list[float]]]:
        """transformers has no pipeline for this task, so the saved model and tokenizer run in our windows."""
        model = self.auto_model.from_pretrained(folder, **options)
        saved = replace(self, tokenizer=AutoTokenizer.from_pretrained(folder, **options))
        for example, (ours, *_) in zip(examples, predictions, strict=True):
            batch = Batch.of(saved.encode([example], 0).rows[:1], self.target_type, model.device)
            (theirs,) = saved.predict(model(**batch.padded_inputs(0)), batch)
            yield [ours.score, ours.no_answer_score], [theirs.score, theirs.no_answer_score]


def _kind_of(answers: Sequence[str]) -> str:
    words = len(answers[0].split()) if answers else 0
    return "no answer" if not words else "1 word" if words == 1 else "2 to 4 words" if words < 5 else "5 or more words"


TASK = QuestionAnswering
