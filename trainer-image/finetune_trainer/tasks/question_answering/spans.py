"""Answer spans: labels them in overlapping windows, decodes them from logits, and scores them as SQuAD does."""

import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from finetune_trainer.data.truncation import Truncation
from finetune_trainer.tasks.batch import Row
from finetune_trainer.tasks.question_answering.examples import Question
from finetune_trainer.tasks.task import Encoded

NO_ANSWER = 0  # the first token stands for "not in this window"
OUTSIDE = -1  # the offset of a token that is not part of the context
_MOST_CHARACTERS_IN_A_TOKEN = 100
USUAL_ANSWER_TOKENS = 30
SHORTENED = Truncation(
    "of the questions are cut", "QuestionsCut", 0.05, "Raise training.maxLength, or lower docStride."
)
UNREACHABLE = Truncation("of the answers fit no window", "AnswersCut", 0.02, "Raise training.maxLength and docStride.")
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:the|an?)\b")


def encode_windows(
    examples: Sequence[Question], first_index: int, tokenizer: PreTrainedTokenizerBase, max_length: int, stride: int
) -> Encoded:
    # A quarter of the room stays for the context, or the windows would hardly move on.
    longest = (max_length - tokenizer.num_special_tokens_to_add(pair=True) - stride) * 3 // 4
    asked = [example.question[: max_length * _MOST_CHARACTERS_IN_A_TOKEN] for example in examples]
    spans = tokenizer(asked, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    questions = [text[: at[longest][0]] if at[longest:] else text for text, at in zip(asked, spans, strict=True)]
    tokens = tokenizer(
        questions,
        [example.context for example in examples],
        truncation="only_second",
        max_length=max_length,
        stride=stride,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    types = tokens.get("token_type_ids")
    rows = []
    for i, source in enumerate(tokens["overflow_to_sample_mapping"]):
        offsets = [
            span if part == 1 else (OUTSIDE, OUTSIDE)
            for span, part in zip(tokens["offset_mapping"][i], tokens.sequence_ids(i), strict=True)
        ]
        ids, flat = tokens["input_ids"][i], [edge for span in offsets for edge in span]
        targets = _answer_tokens(examples[source], offsets)
        rows.append(Row(first_index + source, len(ids), ids, types[i] if types else None, targets, flat))
    answered = {row.example - first_index for row in rows if row.targets[0] != NO_ANSWER}
    unreachable = sum(bool(example.answers) and i not in answered for i, example in enumerate(examples))
    shortened = sum(question != whole for question, whole in zip(questions, asked, strict=True))
    return Encoded(rows, {SHORTENED: shortened, UNREACHABLE: unreachable})


def _answer_tokens(example: Question, offsets: Sequence[tuple[int, int]]) -> list[int]:
    context = [(start, end) for start, end in offsets if start != OUTSIDE]
    if example.answers and context and context[0][0] <= example.start and example.end <= context[-1][1]:
        touched = [i for i, (start, end) in enumerate(offsets) if start < example.end and end > example.start]
        if touched:
            return [touched[0], touched[-1]]
    return [NO_ANSWER, NO_ANSWER]


@dataclass(frozen=True)
class Span:
    """A window's best answer, in characters of the context."""

    start: int
    end: int
    score: float
    no_answer_score: float
    log_total: float = 0
    """A score less this is the log of its probability in the window."""


def best_span(start_logits: torch.Tensor, end_logits: torch.Tensor, offsets: Sequence[int], longest: int) -> Span:
    """Considers every span that lies in the context, runs forward and has at most `longest` tokens."""
    bounds = torch.tensor(offsets).view(-1, 2)  # (tokens, 2)
    length = len(bounds)
    longest = min(longest, length)
    usable = bounds[:, 1] > bounds[:, 0]
    starts = start_logits[:length].masked_fill(~usable, -math.inf)
    ends = end_logits[:length].masked_fill(~usable, -math.inf)
    following = torch.nn.functional.pad(ends, (0, longest - 1), value=-math.inf)
    scores = starts[:, None] + following.unfold(0, longest, 1)  # (first token, further tokens)
    first, further = divmod(int(scores.argmax()), longest)
    no_answer = float(start_logits[NO_ANSWER] + end_logits[NO_ANSWER])
    total = float(start_logits[:length].logsumexp(0) + end_logits[:length].logsumexp(0))
    if not usable.any():
        return Span(0, 0, -math.inf, no_answer, total)
    return Span(int(bounds[first, 0]), int(bounds[first + further, 1]), float(scores[first, further]), no_answer, total)


def choose(spans: Sequence[Span], *, may_abstain: bool) -> Span | None:
    """Abstains only if even the window that is surest of an answer prefers none."""
    best = max(spans, key=lambda span: span.score)
    if best.score == -math.inf or (may_abstain and min(span.no_answer_score for span in spans) > best.score):
        return None
    return best


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _characters(text: str) -> list[str]:
    """Scripts that are written without spaces also have punctuation of their own."""
    return [c for c in "".join(_words(text)) if not unicodedata.category(c).startswith("P")]


def _overlap(predicted: list[str], right: list[str]) -> float:
    if not predicted and not right:
        return 1.0
    return 2 * (Counter(predicted) & Counter(right)).total() / (len(predicted) + len(right))


def squad_metrics(answers: Iterable[Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    exact = f1 = character_f1 = 0.0
    for accepted, prediction in zip(answers, predictions, strict=True):
        options = [words for words in map(_words, accepted) if words] or [[]]
        predicted = _words(prediction)
        exact += predicted in options
        f1 += max(_overlap(predicted, option) for option in options)
        character_f1 += max(_overlap(_characters(prediction), _characters(" ".join(option))) for option in options)
    sums = {"exact_match": exact, "f1": f1, "character_f1": character_f1}
    return {name: 100 * total / len(predictions) for name, total in sums.items()}
