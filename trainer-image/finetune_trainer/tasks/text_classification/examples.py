"""Reads labelled texts."""

from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from finetune_api.base import JsonObject
from finetune_trainer.data.columns import Column
from finetune_trainer.data.reader import Parsing, Reader, UnlabelledRow, UnusableRow
from finetune_trainer.data.validation import NO_LABEL
from finetune_trainer.tasks.labels import read_label
from finetune_trainer.tasks.text_classification.validation import rules, unlabelled
from finetune_trainer.tasks.texts import TEXT, TEXT_PAIR, texts_of, unwrapped


@dataclass(frozen=True)
class LabelledText:
    id: str
    text: str
    text_pair: str | None
    label: str
    """The same for 1, 1.0 and "1"."""
    spelling: str
    """The label as the file has it, in JSON."""

    schema: ClassVar[pa.Schema] = pa.schema(
        dict.fromkeys(("id", "text", "text_pair", "label", "spelling"), pa.string())
    )


def _parse(name: str, values: JsonObject, parsing: Parsing) -> LabelledText:
    label, spelling = read_label(unwrapped(values["label"]), parsing.legacy)
    if not label:
        raise UnlabelledRow(NO_LABEL)
    try:
        text, pair = texts_of(values)
    except UnusableRow:
        parsing.counts.unusable_labels.add(label)
        raise
    parsing.counts.add_label(label, spelling)
    return LabelledText(name, text, pair, label, spelling)


READER = Reader(
    LabelledText,
    (
        TEXT,
        TEXT_PAIR,
        Column(
            "label",
            ("label", "labels", "category", "class", "target", "sentiment", "intent", "quality"),
            certain_names=("label", "labels"),
        ),
    ),
    _parse,
    rules,
    content=("text", "text_pair", "label"),
    inputs=("text", "text_pair"),
    split_by=("text", "text_pair"),
    stratify_by="label",
    unlabelled=unlabelled,
)
