"""Turns start and end scores into an answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from finetune_trainer.tasks.question_answering.windows import NO_ANSWER

MAX_ANSWER_TOKENS = 30


@dataclass(frozen=True)
class Span:
    """A window's best answer, in characters of the context."""

    start: int
    end: int
    score: float
    no_answer_score: float


def best_span(start_logits: torch.Tensor, end_logits: torch.Tensor, offsets: Sequence[int]) -> Span:
    """Considers every span that lies in the context, runs forward and is not too long."""
    edges = torch.tensor(offsets).view(-1, 2)  # (tokens, 2)
    length = len(edges)
    usable = edges[:, 1] > edges[:, 0]
    starts = start_logits[:length].masked_fill(~usable, -math.inf)
    ends = end_logits[:length].masked_fill(~usable, -math.inf)
    following = torch.nn.functional.pad(ends, (0, MAX_ANSWER_TOKENS - 1), value=-math.inf)
    scores = starts[:, None] + following.unfold(0, MAX_ANSWER_TOKENS, 1)  # (first token, further tokens)
    first, further = divmod(int(scores.argmax()), MAX_ANSWER_TOKENS)
    no_answer = float(start_logits[NO_ANSWER] + end_logits[NO_ANSWER])
    if not usable.any():
        return Span(0, 0, -math.inf, no_answer)
    return Span(int(edges[first, 0]), int(edges[first + further, 1]), float(scores[first, further]), no_answer)


def choose(spans: Sequence[Span], *, may_abstain: bool) -> Span | None:
    """Abstains only if even the window that is surest of an answer prefers none."""
    best = max(spans, key=lambda span: span.score)
    if best.score == -math.inf or (may_abstain and min(span.no_answer_score for span in spans) > best.score):
        return None
    return best
