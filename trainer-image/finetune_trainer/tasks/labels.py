"""Reads labels, and determines the classes: their order and names, the positive one, and their rows in a given head."""

import functools
import json
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from finetune_trainer.data.reader import BadValue, as_text
from finetune_trainer.data.validation import Facts, Pretrained

MAX_LABEL_CHARACTERS = 1000
_LIST_OF_ONE = re.compile(r"""\[\s*(?:'([^'\\]*)'|"([^"\\]*)"|(-?[0-9]*))\s*\]""")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0*")
_SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-9]")
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_VARIATION_SELECTOR = re.compile("[\ufe00-\ufe0f]")
_NEGATIVE = {"0", "-1", "false", "f", "no", "n", "neg", "negative", "-"}
_POSITIVE = {"1", "+1", "true", "t", "yes", "y", "pos", "positive", "+"}


def tidied(label: str) -> str:
    """Removes the differences that nobody can see."""
    visible = "".join(c for c in _VARIATION_SELECTOR.sub("", label) if unicodedata.category(c) != "Cf")
    return unicodedata.normalize("NFC", " ".join(visible.split()))


def label_key(value: object) -> str:
    if value is None or value != value:  # NaN is how pandas writes a missing label
        return ""
    text = str(value).strip()
    if _SCIENTIFIC.fullmatch(text):  # as numpy.savetxt writes every number
        text = str(float(text))
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text.lower() if text.lower() in ("true", "false") else text


def read_label(value: Any, legacy: bool = False) -> tuple[str, str]:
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


def key_of_name(name: object) -> str:
    """For a label as a job file or a model's config spells it."""
    return label_key(tidied(name) if isinstance(name, str) else name)


def are_integers(keys: Collection[str]) -> bool:
    return all(map(_INTEGER.fullmatch, keys))


def in_order(keys: Collection[str]) -> list[str]:
    return sorted(keys, key=int) if are_integers(keys) else sorted(keys)


@dataclass(frozen=True)
class Label:
    name: str
    spelling: Any

    @property
    def key(self) -> str:
        return label_key(self.spelling)


@dataclass(frozen=True)
class Classes:
    labels: Sequence[Label]
    is_order_stated: bool
    """By `labelNames` or a ClassLabel column. Otherwise it is only the alphabet's."""
    head_rows: Sequence[int | None]
    """For each label, the output of the pretrained head that stands for it."""


def classes_of(facts: Facts) -> Classes | None:
    """None if the stated names do not fit the data."""
    first, written = facts.first, facts.recipe.data.label_names
    found = {key: json.loads(first.spellings[key]) for key in in_order(facts.labels_in(first))}
    names = written or first.class_names
    labels = _named(found, names, by_position=not written) if names else [Label(*pair) for pair in found.items()]
    if labels is None:
        return None
    head = head_of(facts.model)
    rows = head_rows(labels, head, is_order_stated=bool(names))
    if facts.recipe.training.only_evaluates and labels and None not in rows:
        # The model can answer with any of its classes, whichever of them the data has.
        ours = {row: label for row, label in zip(rows, labels, strict=True) if row is not None}
        order = [*ours, *(row for row in range(len(head)) if row not in ours)] if names else range(len(head))
        labels = [Label((ours if names else head)[i].name, ours[i].spelling) if i in ours else head[i] for i in order]
        rows = list(order)
    return Classes(labels, bool(names), rows)


def _named(found: Mapping[str, Any], names: Sequence[str], *, by_position: bool) -> list[Label] | None:
    numbers = [str(number) for number in range(len(names))]
    keys = [name if name in found else key_of_name(name) for name in names]
    if found.keys() <= set(keys) and not (by_position and found.keys() <= set(numbers)):
        return [Label(name, found.get(key, name)) for key, name in zip(keys, names, strict=True)]
    if found.keys() <= set(numbers):
        spell = str if isinstance(next(iter(found.values()), None), str) else int
        return [Label(name, found.get(key, spell(key))) for key, name in zip(numbers, names, strict=True)]
    if "-1" in found and are_integers(found) and len(found) == len(names) and not by_position:
        return list(map(Label, names, found.values()))
    return None


def head_of(model: Pretrained | None) -> list[Label]:
    """Our own export also knows how its training data spelled each class."""
    if model and "labels" in model.export:
        return [Label(label["name"], label["value"]) for label in model.export["labels"]]
    names = [name.removeprefix("LABEL_") for name in model.head_labels] if model else []
    return [Label(name, name) for name in (model.head_labels if model and not are_integers(names) else names)]


def head_rows(ours: Sequence[Label], theirs: Sequence[Label], *, is_order_stated: bool) -> list[int | None]:
    """Matches classes by name. Numbers match numbers, and match names only in an order that the user has stated."""
    if len(theirs) < 2:  # one output is a score, and no class
        return [None] * len(ours)
    are_numbered = are_integers([label.name for label in theirs])
    by_value = [_positions(theirs, "key").get(label.key) for label in ours]
    # Labels 1 to 5 are not the classes of a head for 0 and 1, though they share a number.
    matched = sum(row is not None for row in by_value)
    if are_integers([label.key for label in ours]) and matched < min(len(ours), len(theirs)):
        by_value = [None] * len(ours)
    if are_numbered:
        return list(range(len(ours))) if is_order_stated and len(ours) == len(theirs) and None in by_value else by_value
    exact = _positions(theirs, "name")
    folded = {name.casefold(): row for name, row in exact.items()}
    names = [key_of_name(label.name) for label in ours]
    is_case_needed = len(folded) < len(exact) or len(set(map(str.casefold, names))) < len(names)
    by_name = [exact.get(name) if is_case_needed else folded.get(name.casefold()) for name in names]
    return by_name if is_order_stated else max(by_name, by_value, key=lambda rows: len(set(rows) - {None}))


def _positions(labels: Sequence[Label], field: str) -> dict[str, int]:
    return {key_of_name(getattr(label, field)): row for row, label in enumerate(labels)}


def positive_class(classes: Classes, facts: Facts) -> int | None:
    """None where there are more than two classes, so that F1 is their mean, or if `positiveLabel` names neither."""
    labels, choice = classes.labels, facts.recipe.data.positive_label
    if len(labels) != 2:
        return None
    if choice is not None:
        return label_named(choice, labels)
    exported = facts.evaluated_export.get("positive")
    if exported is not None and exported in classes.head_rows:
        return classes.head_rows.index(exported)
    if classes.is_order_stated or (facts.legacy and facts.recipe.training.best_metric == "f1"):
        return 1
    for field in ("key", "name"):
        words = [getattr(label, field).casefold() for label in labels]
        if _NEGATIVE.intersection(words) and _POSITIVE.intersection(words):
            return int(words[1] in _POSITIVE)
    return int(facts.first.labels[labels[1].key] <= facts.first.labels[labels[0].key])


def label_named(name: object, labels: Sequence[Label]) -> int | None:
    """The position of a label that a job file gives by its name, or as the data spells it."""
    return next(
        (i for i, label in enumerate(labels) if key_of_name(name) in (label.key, key_of_name(label.name))), None
    )


def given_weights(labels: Sequence[Label], facts: Facts) -> list[float] | None:
    if not (weights := facts.recipe.training.class_weights):
        return None
    by_position = {label_named(name, labels): weight for name, weight in weights.items()}
    return [by_position.get(position, 1.0) for position in range(len(labels))]
