"""Reads labelled texts, and determines the classes: their order, their names, and how the data spells them."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar

import pyarrow as pa

from finetune_api.base import JsonObject
from finetune_trainer.data.columns import Column
from finetune_trainer.data.reader import BadValue, Reader, SkipRow, SuspectRow, as_text
from finetune_trainer.runtime.errors import InvalidInput

_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0*")
_SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-9]")
MINUS_ONE = "with the label -1"
MAX_CLASSES = 10_000
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_FRACTION = re.compile(r"-?[0-9]*[.,][0-9]+")
_MAYBE_MISSING = ("n/a", "#n/a", "na", "nan", "null", "none", "?", "-")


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


@dataclass(frozen=True)
class Label:
    name: str
    spelling: Any

    @property
    def key(self) -> str:
        return label_key(self.spelling)


def settle_labels(
    spellings: Mapping[str, str],
    names: Sequence[str] | None,
    *,
    has_minus_one: bool,
    by_position: bool = False,
    needs_no_training: bool = False,
) -> list[Label]:
    """`spellings` has the JSON of each label in the data, by its key. `by_position` says that they index `names`."""
    if len(spellings) > MAX_CLASSES:
        raise InvalidInput(
            f"The training data has {len(spellings):,} different labels, and the limit is {MAX_CLASSES:,}. "
            "Is data.columns.label the right column?"
        )
    words = [key for key in spellings if not _INTEGER.fullmatch(key)]
    keys = sorted(spellings) if words else sorted(spellings, key=int)
    found = {key: json.loads(spellings[key]) for key in keys}
    hint = " Rows labelled -1 count as unlabelled, so number the classes from 0." if has_minus_one else ""
    if len(found) < 2 and not (names and needs_no_training):
        raise InvalidInput(f"Every example has the label {keys[0]}. Two classes are the least.{hint}")
    if names and has_minus_one and len(names) > len(found):
        raise InvalidInput(f"data.labelNames has {len(names)} names, but the data has {listed(keys)}.{hint}")
    if names:
        return _named(found, names, by_position=by_position)
    if words and len(words) < len(keys) and all(word.casefold() in _MAYBE_MISSING for word in words):
        raise InvalidInput(
            f"The labels are numbers, but for {listed(words)}. If that means no label, write null. "
            "If it is a class, list all the labels in data.labelNames."
        )
    return [Label(key, spelling) for key, spelling in found.items()]


def _named(found: Mapping[str, Any], names: Sequence[str], *, by_position: bool) -> list[Label]:
    if len(set(names)) < len(names):
        raise InvalidInput("data.labelNames has one name twice.")
    numbers = [str(number) for number in range(len(names))]
    if found.keys() <= set(names) and not (by_position and found.keys() <= set(numbers)):
        return [Label(name, found.get(name, name)) for name in names]
    if found.keys() <= set(numbers):
        spell = str if isinstance(next(iter(found.values())), str) else int
        return [Label(name, found.get(key, spell(key))) for key, name in zip(numbers, names, strict=True)]
    raise InvalidInput(
        f"data.labelNames names the labels 0 to {len(names) - 1}, but the data has {listed(list(found))}."
    )


def names_for_part(keys: Collection[str], head: Sequence[str]) -> Sequence[str] | None:
    """Returns a trained head's labels, if the data has only some of them, by name or by number."""
    numbers = {str(number) for number in range(len(head))}
    return head if set(keys) < set(head) or set(keys) < numbers else None


def looks_like_score(key: str) -> bool:
    return bool(_FRACTION.fullmatch(key))


def lookalikes(labels: Sequence[Label]) -> list[str]:
    """Returns the labels that differ from another only in case, width or a full stop."""
    plain = {label.key: unicodedata.normalize("NFKC", label.key).casefold().rstrip(".") for label in labels}
    counts = Counter(plain.values())
    return [key for key, form in plain.items() if counts[form] > 1]


def head_order(ours: Sequence[str], theirs: Sequence[str]) -> list[int] | None:
    """For each of our classes, the output of a trained head that stands for it. None if the head is for others."""
    for form in (str, str.casefold):
        position = {form(name): index for index, name in enumerate(theirs)}
        if sorted(position) == sorted(map(form, ours)):
            return [position[form(name)] for name in ours]
    if any(all(_INTEGER.fullmatch(name.removeprefix("LABEL_")) for name in names) for names in (ours, theirs)):
        return list(range(len(ours)))  # numbers say nothing but their order
    return None


def positive_class(labels: Sequence[Label], choice: int | str | None) -> int | None:
    """Returns None where there are more than two classes, and F1 is their mean."""
    if choice is None:
        return 1 if len(labels) == 2 else None
    if len(labels) != 2:
        raise InvalidInput(f"data.positiveLabel needs two classes, but the data has {len(labels)}.")
    for index, label in enumerate(labels):
        if label_key(choice) in (label.key, label.name):
            return index
    raise InvalidInput(f"data.positiveLabel is {choice}, but the labels are {listed([x.name for x in labels])}.")


def listed(labels: Sequence[str]) -> str:
    return ", ".join(label[:40] for label in labels[:10]) + (", ..." if labels[10:] else "")
