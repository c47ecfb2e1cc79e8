"""Reads labelled texts."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import ClassVar

import pyarrow as pa

from finetune_api.base import JsonObject
from finetune_trainer.data.columns import Column
from finetune_trainer.data.reader import BadValue, Reader, SkipRow, SuspectRow, as_text

_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0*")
_SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-9]")
MINUS_ONE = "with the label -1"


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


def label_key(value: object) -> str:
    text = (as_text(value, "label") or "").strip()
    if _SCIENTIFIC.fullmatch(text):  # as numpy.savetxt writes every number
        text = str(float(text))
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text.lower() if text.lower() in ("true", "false") else text


def _parse(name: str, values: JsonObject, _repaired: Callable[[str], None]) -> LabelledText:
    if isinstance(values["label"], Decimal):
        values["label"] = int(values["label"]) if values["label"] % 1 == 0 else float(values["label"])
    text, label = as_text(values["text"], "text"), label_key(values["label"])
    if isinstance(values["label"], float) and label and not values["label"].is_integer():
        raise BadValue(f"the label {label} is a score, and classification needs classes")
    if label in ("", "-1"):
        raise SkipRow(MINUS_ONE if label else "with no label")
    if text is None or not text.strip():
        raise SuspectRow("with no text")
    pair = (as_text(values["textPair"], "second text") or "") if "textPair" in values else None
    is_text = not isinstance(values["label"], int | float)
    spelling = (as_text(values["label"], "label") or "").strip() if is_text else values["label"]
    return LabelledText(name, text, pair, label, json.dumps(spelling))


READER = Reader(
    LabelledText,
    (
        Column(
            "text", ("text", "sentence1", "text1", "premise", "question1", "sentence", "review", "content", "#1 String")
        ),
        Column("textPair", ("textPair", "sentence2", "text2", "hypothesis", "question2", "#2 String"), required=False),
        Column("label", ("label", "labels", "category", "class", "target", "sentiment", "intent", "quality")),
    ),
    _parse,
    content=("text", "text_pair", "label"),
    stratify_by="label",
)
