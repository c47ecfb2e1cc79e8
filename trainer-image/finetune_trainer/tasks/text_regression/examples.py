"""Reads texts with a number each, and has the rules of `data.validation` for them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from finetune_api.base import JsonObject
from finetune_trainer.data.columns import Column
from finetune_trainer.data.reader import Parsing, Reader, UnusableRow
from finetune_trainer.data.validation import Facts, Finding, Problem, about_blank_labels, warning
from finetune_trainer.tasks.texts import TEXT, TEXT_PAIR, about_numbers, about_pairs, number_of, texts_of

_TOTAL = re.compile(r"(grand )?(total|sum)s?:?", re.IGNORECASE)


@dataclass(frozen=True)
class ScoredText:
    id: str
    text: str
    text_pair: str | None
    label: float

    schema: ClassVar[pa.Schema] = pa.schema(
        dict.fromkeys(("id", "text", "text_pair"), pa.string()) | {"label": pa.float64()}
    )


def _parse(name: str, values: JsonObject, parsing: Parsing) -> ScoredText:
    label = number_of(values["label"], parsing)
    example = ScoredText(name, *texts_of(values), label)
    numbers = parsing.counts.numbers
    if _TOTAL.fullmatch(example.text.strip()) and math.isclose(label, numbers.total, rel_tol=1e-3):
        raise UnusableRow("with the total of the rows above")
    numbers.add(label)
    return example


def rules(facts: Facts) -> Iterator[Finding]:
    yield from about_pairs(facts)
    yield from about_blank_labels(facts)
    yield from about_numbers(facts)
    if (model := facts.model) and len(model.head_labels) != 1:
        if facts.recipe.training.only_evaluates:
            yield Problem(
                f"{model.name} has no head that gives a number, so its scores would be chance. Train it first."
            )
        elif model.head_labels:
            yield warning("HeadReplaced", f"The head of {model.name} is for classes, so a new head is trained.")


READER = Reader(
    ScoredText,
    (TEXT, TEXT_PAIR, Column("label", ("label", "labels", "score", "target", "rating", "similarity", "value"))),
    _parse,
    rules,
    content=("text", "text_pair", "label"),
    inputs=("text", "text_pair"),
    split_by=("text", "text_pair"),
)
