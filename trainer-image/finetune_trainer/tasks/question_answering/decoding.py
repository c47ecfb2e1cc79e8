"""Turns start and end logits into an answer, and scores answers as SQuAD does."""

import math
import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from finetune_trainer.tasks.question_answering.windows import NO_ANSWER

MAX_ANSWER_TOKENS = 30
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:the|an?)\b")


@dataclass(frozen=True)
class Span:
    """A window's best answer, in characters of the context."""

    start: int
    end: int
    score: float
    no_answer_score: float


def best_span(start_logits: torch.Tensor, end_logits: torch.Tensor, offsets: Sequence[int]) -> Span:
    """Considers every span that lies in the context, runs forward and is not too long."""
    bounds = torch.tensor(offsets).view(-1, 2)  # (tokens, 2)
    length = len(bounds)
    usable = bounds[:, 1] > bounds[:, 0]
    starts = start_logits[:length].masked_fill(~usable, -math.inf)
    ends = end_logits[:length].masked_fill(~usable, -math.inf)
    following = torch.nn.functional.pad(ends, (0, MAX_ANSWER_TOKENS - 1), value=-math.inf)
    scores = starts[:, None] + following.unfold(0, MAX_ANSWER_TOKENS, 1)  # (first token, further tokens)
    first, further = divmod(int(scores.argmax()), MAX_ANSWER_TOKENS)
    no_answer = float(start_logits[NO_ANSWER] + end_logits[NO_ANSWER])
    if not usable.any():
        return Span(0, 0, -math.inf, no_answer)
    return Span(int(bounds[first, 0]), int(bounds[first + further, 1]), float(scores[first, further]), no_answer)


def choose(spans: Sequence[Span], *, may_abstain: bool) -> Span | None:
    """Abstains only if even the window that is surest of an answer prefers none."""
    best = max(spans, key=lambda span: span.score)
    if best.score == -math.inf or (may_abstain and min(span.no_answer_score for span in spans) > best.score):
        return None
    return best


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _overlap(predicted: list[str], right: list[str]) -> float:
    if not predicted and not right:
        return 1.0
    return 2 * (Counter(predicted) & Counter(right)).total() / (len(predicted) + len(right))


def squad_metrics(answers: Iterable[Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    exact = f1 = 0.0
    for accepted, prediction in zip(answers, predictions, strict=True):
        options = [words for words in map(_words, accepted) if words] or [[]]
        predicted = _words(prediction)
        exact += predicted in options
        f1 += max(_overlap(predicted, option) for option in options)
    return {"exact_match": 100 * exact / len(predictions), "f1": 100 * f1 / len(predictions)}
