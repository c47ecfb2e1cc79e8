"""Reads pairs of texts, and has the rules of `data.validation` for them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from finetune_api.base import JsonObject
from finetune_trainer.data.columns import Column, shown
from finetune_trainer.data.counts import Tally
from finetune_trainer.data.reader import Parsing, Reader, UnusableRow, as_text
from finetune_trainer.data.validation import Facts, Finding, Fix, Problem, about_blank_labels
from finetune_trainer.tasks.embedding.modules import read_modules
from finetune_trainer.tasks.texts import about_numbers, number_of, texts_of

UNSCORED = "as pairs that belong together"
_JUDGEMENT = re.compile(r"relev|^rel$|label|score|rating|grade|match|simil|duplic|entail|correct|select", re.IGNORECASE)


@dataclass(frozen=True)
class Pair:
    id: str
    text: str
    text_pair: str | None
    """None only for inference."""
    negative: str | None
    label: float | None

    schema: ClassVar[pa.Schema] = pa.schema(
        dict.fromkeys(("id", "text", "text_pair", "negative"), pa.string()) | {"label": pa.float64()}
    )


def _parse(name: str, values: JsonObject, parsing: Parsing) -> Pair:
    label = number_of(values["label"], parsing) if "label" in values else None
    text, pair = texts_of(values)
    if not (pair and pair.strip()):
        raise UnusableRow("with no second text")
    if label is not None:
        parsing.counts.numbers.add(label)
    else:
        parsing.counts.noted.setdefault(UNSCORED, Tally(0, "")).count += 1
    negative = as_text(values.get("negative"), "negative")
    return Pair(name, text, pair, negative if negative and negative.strip() else None, label)


def rules(facts: Facts) -> Iterator[Finding]:
    yield from about_blank_labels(facts)
    yield from about_numbers(facts)
    for own in facts.counts.values():
        if {"label", "negative"} <= own.columns.keys():
            yield Problem(f"{own.name} has a column of labels and a column of negatives. Remove one of them.")
        elif "label" in own.columns and UNSCORED in own.noted:
            yield Problem(f"{own.name} has scores, but not in its first rows. Give all pairs a label, or none.")
        judgement = next(filter(_JUDGEMENT.search, own.unused_columns), None)
        if judgement and "label" not in own.columns and "textPair" not in facts.recipe.data.columns.as_written():
            yield Problem(
                f"{own.name} has the column {shown(judgement)}, so some of its pairs may not belong together.",
                [
                    Fix("it says how well they do", {"columns": {"label": judgement}}),
                    Fix("they all do", {"columns": {"textPair": own.columns["textPair"]}}),
                ],
            )


READER = Reader(
    Pair,
    (
        Column(
            "text",
            ("text", "anchor", "query", "question", "sentence1", "text1", "question1", "text_a", "sentence_a", "sent1"),
            is_text=True,
        ),
        Column(
            "textPair",
            (
                *("textPair", "positive", "pos", "sentence2", "text2", "question2", "text_b", "sentence_b", "sent2"),
                *("passage", "document", "answer"),
            ),
            is_text=True,
        ),
        Column(
            "negative", ("negative", "neg", "hard_negative", "hard_neg", "negative_1"), required=False, is_text=True
        ),
        Column(
            "label",
            (
                "label",
                "labels",
                "score",
                "similarity",
                "similarity_score",
                "relatedness_score",
                "is_duplicate",
                "target",
            ),
            required=False,
        ),
    ),
    _parse,
    rules,
    content=("text", "text_pair", "negative", "label"),
    inputs=("text", "text_pair"),
    split_by=("text",),
    model_settings=read_modules,
)
