"""Reads labelled texts."""

import functools
import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar

import pyarrow as pa

from finetune_api.base import JsonObject
from finetune_trainer.data.columns import Column
from finetune_trainer.data.reader import BadValue, Parsing, Reader, UnlabelledRow, UnusableRow, as_text
from finetune_trainer.tasks.text_classification.fitness import rules, unlabelled
from finetune_trainer.tasks.text_classification.labels import label_key, tidied

MAX_LABEL_CHARACTERS = 1000
_LIST_OF_ONE = re.compile(r"""\[\s*(?:'([^'\\]*)'|"([^"\\]*)"|(-?[0-9]*))\s*\]""")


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


def _label(value: Any, legacy: bool) -> tuple[str, str]:
    """Returns the key and the spelling. Labelling tools write a list, even if a row can have only one label."""
    if isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False, default=str) if value[1:] else next(iter(value), None)
    if isinstance(value, Decimal):
        value = int(value) if value % 1 == 0 else float(value)
    if not isinstance(value, int | float):
        value = as_text(value, "label") or ""
        if len(value) > MAX_LABEL_CHARACTERS:
            raise BadValue(f"the label has over {MAX_LABEL_CHARACTERS:,} characters. Check data.columns.label")
    return _plain_label(value, legacy)


@functools.lru_cache(1024, typed=True)
def _plain_label(value: str | float, legacy: bool) -> tuple[str, str]:
    if isinstance(value, str):
        if not legacy and (inner := _LIST_OF_ONE.fullmatch(value.strip())):  # as pandas writes a list to CSV
            value = "".join(inner.groups(""))
        value = value.strip() if legacy else tidied(value)
    return label_key(value), json.dumps(value)


def _parse(name: str, values: JsonObject, parsing: Parsing) -> LabelledText:
    text, (label, spelling) = as_text(values["text"], "text"), _label(values["label"], parsing.legacy)
    if not label:
        raise UnlabelledRow("with no label")
    if not text or text.isspace():
        parsing.counts.unusable_labels.add(label)
        raise UnusableRow("with no text")
    pair = (as_text(values["textPair"], "second text") or "") if "textPair" in values else None
    parsing.counts.add_label(label, spelling)
    return LabelledText(name, text, pair, label, spelling)


READER = Reader(
    LabelledText,
    (
        Column(
            "text",
            (
                "text",
                "sentence1",
                "text1",
                "premise",
                "question1",
                "sentence",
                "review",
                "content",
                "#1 String",
                "text_a",
                "sentence_a",
                "sent1",
            ),
            is_text=True,
        ),
        Column(
            "textPair",
            ("textPair", "sentence2", "text2", "hypothesis", "question2", "#2 String", "text_b", "sentence_b", "sent2"),
            required=False,
            is_text=True,
            newer_names=("text_b", "sentence_b", "sent2"),
        ),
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
