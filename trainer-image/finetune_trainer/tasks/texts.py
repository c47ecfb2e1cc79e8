"""What the readers of several tasks share: the columns of a text or a pair, numbers as labels, and offsets."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from finetune_api.base import JsonObject
from finetune_trainer.data.cells import parse_cell
from finetune_trainer.data.columns import Column, shown
from finetune_trainer.data.counts import rows
from finetune_trainer.data.reader import BadValue, Parsing, UnlabelledRow, UnusableRow, as_text, is_filled
from finetune_trainer.data.validation import NO_LABEL, Facts, Fix, Problem
from finetune_trainer.tasks.labels import key_of_name

# These scripts have no spaces between words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# An offset this close is taken for a slip in counting, also where the text occurs again elsewhere.
_NEAR = 3
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LARGEST_NUMBER = 1e15

_SECOND_NAMES = ("text_b", "sentence_b", "sent2")
TEXT = Column(
    "text",
    (
        *("text", "sentence1", "text1", "premise", "question1", "sentence", "review", "content", "#1 String"),
        *("text_a", "sentence_a", "sent1", "comment_text", "data"),
    ),
    is_text=True,
    newer_names=("comment_text", "data"),
)
TEXT_PAIR = Column(
    "textPair",
    ("textPair", "sentence2", "text2", "hypothesis", "question2", "#2 String", *_SECOND_NAMES),
    required=False,
    is_text=True,
    newer_names=_SECOND_NAMES,
)


def texts_of(values: JsonObject) -> tuple[str, str | None]:
    """The second is None if the data has no column for it."""
    text = as_text(values["text"], "text")
    if not text or text.isspace():
        raise UnusableRow("with no text")
    return text, (as_text(values["textPair"], "second text") or "") if "textPair" in values else None


def about_pairs(facts: Facts) -> Iterator[Problem]:
    has_pair = ["textPair" in own.columns for own in facts.counts.values()]
    if len(set(has_pair)) > 1:
        yield Problem("Only one of the training and evaluation files has a column for a second text.")
    export = facts.evaluated_export
    if export.get("pairs", has_pair[0]) != has_pair[0]:
        kinds = ("single texts", "pairs of texts")
        yield Problem(
            f"The model was trained on {kinds[export['pairs']]}, and {facts.first.name} has {kinds[has_pair[0]]}."
        )


def unwrapped(value: Any) -> Any:
    """Label Studio's short exports write several choices as `{"choices": [...]}`, and a rating as `[{"rating": 4}]`."""
    match value:
        case {"choices": inner} | [{"rating": inner}] | [{"number": inner}]:
            return inner
    return value


def number_of(value: Any, parsing: Parsing) -> float:
    """A label that must be a number."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError):
            value = parse_cell(value)
    value = unwrapped(value)
    if isinstance(value, list) and not value[1:]:
        value = next(iter(value), None)
    if not is_filled(value):
        raise UnlabelledRow(NO_LABEL)
    text = json.dumps(value, default=str) if isinstance(value, list | dict | bool) else str(value).strip()
    if key_of_name(text) in map(key_of_name, parsing.data.unlabelled or []):
        raise UnlabelledRow(f"with the label {shown(text)}")
    if not _NUMBER.fullmatch(text):
        is_decimal_comma = _NUMBER.fullmatch(text.replace(",", "").replace(".", ""))
        advice = (
            "Write it as in 1234.5"
            if is_decimal_comma
            else "If it means that there is none, list it in data.unlabelled"
        )
        raise BadValue(f"the label {shown(text)!r} is not a number. {advice}")
    if not (math.isfinite(number := float(text)) and abs(number) <= _LARGEST_NUMBER):
        raise BadValue(f"the label {shown(text)} is beyond {_LARGEST_NUMBER:.0e}, which is the limit")
    return number


def about_numbers(facts: Facts) -> Iterator[Problem]:
    first, all_numbers = facts.first.numbers, [own.numbers for own in facts.counts.values()]
    if first.least == first.most and not (first.minus_ones or facts.recipe.training.only_evaluates):
        yield Problem(f"Every row of {facts.first.name} has the label {first.least:g}, so there is nothing to learn.")
    if facts.recipe.data.unlabelled is None and all(numbers.least >= 0 for numbers in all_numbers):
        fixes = [Fix("it means no label", {"unlabelled": [-1]}), Fix("it is a score", {"unlabelled": []})]
        for own in facts.counts.values():
            if own.numbers.minus_ones:
                yield Problem(
                    f"{own.name} has {rows(own.numbers.minus_ones)} with the label -1, and no other label below 0, so "
                    "it may mean that there is no label. data.unlabelled settles it.",
                    fixes[::-1] if first.most == 1 else fixes,
                )


def locate(text: str, start: int | None, context: str, *, legacy: bool = False) -> int | None:
    """Returns where in the context the text is, unless that is ambiguous."""
    if start is not None:
        if context.startswith(text, start):
            return start
        # Reading a CSV file turns each CRLF into one character, and the offset counted two.
        breaks = (found.start() + number for number, found in enumerate(re.finditer("\n", context), 2))
        shortened = start - sum(end <= start for end in breaks)
        # JavaScript counts an emoji as two units of UTF-16, and Go or Rust count the bytes of UTF-8.
        units = () if legacy or context.isascii() else (("utf-16-le", 2), ("utf-8", 1))
        converted = (len(context.encode(name)[: start * size].decode(name, errors="ignore")) for name, size in units)
        for place in (shortened, *converted, *(start + shift for shift in sorted(range(-_NEAR, _NEAR + 1), key=abs))):
            if place >= 0 and context.startswith(text, place):
                return place
    first = context.find(text)
    return first if first >= 0 and context.find(text, first + 1) < 0 else None
