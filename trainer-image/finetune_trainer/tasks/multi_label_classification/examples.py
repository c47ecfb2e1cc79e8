"""Reads texts with several labels each, and has the rules of `data.validation` for them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from finetune_api.base import JsonObject
from finetune_trainer.data.cells import parse_cell
from finetune_trainer.data.columns import Column, listed, shown
from finetune_trainer.data.reader import BadValue, Parsing, Reader, UnlabelledRow, is_filled
from finetune_trainer.data.validation import NO_LABEL, Facts, Finding, Fix, Problem, about_blank_lists
from finetune_trainer.tasks import label_rules
from finetune_trainer.tasks.labels import classes_of, in_order, key_of_name, label_key, read_label
from finetune_trainer.tasks.texts import TEXT, TEXT_PAIR, about_pairs, texts_of, unwrapped

_STRUCTURE = re.compile(r"""\s*([\[({]\s*(["'0-9\])}]|np\.|True|False)|set\(\)\s*$)""")
_FLAGS_IN_A_ROW = re.compile(r"[01]([,;| ] ?[01]){2,}")
_IN_BRACKETS = re.compile(r"\[[^\[\]\n]*\]|\{[^{}\n]*\}")
_FLAGS = dict.fromkeys(("0", "false", "no", "n", ""), False) | dict.fromkeys(("1", "true", "yes", "y", "x"), True)
_FRACTION = re.compile(r"[-+]?[0-9]*\.[0-9]+")
_UNSPLIT = "whose label is one text"
_VECTOR = "whose label is a vector of {} zeros and ones"


@dataclass(frozen=True)
class TextWithLabels:
    id: str
    text: str
    text_pair: str | None
    labels: list[str]

    schema: ClassVar[pa.Schema] = pa.schema(
        dict.fromkeys(("id", "text", "text_pair"), pa.string()) | {"labels": pa.list_(pa.string())}
    )


def _markers(parsing: Parsing) -> set[str]:
    return set(map(key_of_name, parsing.data.unlabelled or []))


def _of_blank(parsing: Parsing) -> list[Any]:
    if parsing.data.unlabelled is None or "" in _markers(parsing):
        raise UnlabelledRow(NO_LABEL)
    return []


def _flagged(flags: JsonObject, parsing: Parsing) -> list[Any]:
    """Takes a 0 or a 1 for each name. Spreadsheets are often filled in with the ones alone."""
    if not any(map(is_filled, flags.values())):
        return _of_blank(parsing)
    keys = {name: label_key(flag) for name, flag in flags.items()}
    for name, key in keys.items():
        if key and key in _markers(parsing):
            raise UnlabelledRow(f"with the label {shown(key)}")
        if key.lower() not in _FLAGS:
            raise BadValue(
                f"{shown(name)} should be 0 or 1, but is {shown(key)}. "
                "If that means that the row has no labels yet, list it in data.unlabelled"
            )
    return [name for name, key in keys.items() if _FLAGS[key.lower()]]


def _listed(value: Any, parsing: Parsing) -> Sequence[Any]:
    if isinstance(value, str) and _STRUCTURE.match(value):
        try:
            value = parse_cell(value)
        except ValueError:
            raise BadValue(f"the labels are neither a list nor plain text: {shown(value)}") from None
    elif isinstance(value, str) and _IN_BRACKETS.fullmatch(value.strip()):  # as YAML and PostgreSQL write a list
        value = [item.strip(' "') for item in value.strip()[1:-1].split(parsing.data.label_separator or ",")]
    elif isinstance(value, str) and _FLAGS_IN_A_ROW.fullmatch(value.strip()):
        value = re.findall("[01]", value)
    value = unwrapped(value)
    if isinstance(value, dict):
        return _flagged(value, parsing) if value else []
    if isinstance(value, list):
        return _from_vector(value, parsing)
    if not is_filled(value):
        return _of_blank(parsing)
    if isinstance(value, str) and (separator := parsing.data.label_separator):
        return value.split(separator)
    if isinstance(value, str) and any(one in value.strip() for one in label_rules.SEPARATORS):
        parsing.counts.note(_UNSPLIT)
    return [value]


def _from_vector(values: list[Any], parsing: Parsing) -> Sequence[Any]:
    """`[0, 1, 1]` names the labels 1 and 2. Two values can also be the labels 0 and 1 themselves."""
    keys = list(map(label_key, values))
    if not {*keys} <= {"0", "1", "false", "true"} or len(keys) == len({*keys}):
        return values
    if len(keys) == 2:
        raise BadValue(
            f"the labels are {json.dumps(values)}. Put a 0 or 1 for each of two labels in data.columns.labels"
        )
    parsing.counts.note(_VECTOR.format(len(keys)))
    parsing.counts.class_names = parsing.counts.class_names or list(map(str, range(len(keys))))
    return [position for position, key in enumerate(keys) if _FLAGS[key]]


def _parse(name: str, values: JsonObject, parsing: Parsing) -> TextWithLabels:
    counts = parsing.counts
    if "label" in values:
        given = _listed(values["label"], parsing)
    else:
        flags = {counts.columns[role]: flag for role, flag in values.items() if role.startswith("labels[")}
        given = _flagged(flags, parsing)
        counts.class_names = list(flags)
    if nested := next((one for one in given if isinstance(one, list | dict)), None):
        raise BadValue(f"a label should be a word or a number, but is {shown(json.dumps(nested, default=str))}")
    labels = {key: spelling for key, spelling in map(read_label, given) if key}
    if marker := next(iter(labels.keys() & _markers(parsing)), None):
        raise UnlabelledRow(f"with the label {shown(marker)}")
    text, pair = texts_of(values)
    for key, spelling in labels.items():
        counts.add_label(key, spelling)
    if not labels:
        counts.note("to which no label applies")
    return TextWithLabels(name, text, pair, sorted(labels))


def rules(facts: Facts) -> Iterator[Finding]:
    yield from about_pairs(facts)
    yield from about_blank_lists(facts, "labels")
    if not facts.first.kept:
        return
    if problems := list(label_rules.about_too_many(facts)) or list(_about_values(facts)):
        yield from problems
    elif not (classes := classes_of(facts)):
        yield label_rules.unfitting_names(facts)
    elif len(classes.labels) < 2:
        found = listed([label.name for label in classes.labels]) or "none"
        yield Problem(f"The labels of {facts.first.name} are: {found}. Two are the least.")
    else:
        yield from label_rules.about_coverage(classes.labels, facts)
        yield from label_rules.about_weights(classes.labels, facts)
        yield from label_rules.about_head(classes, facts)


def _about_values(facts: Facts) -> Iterator[Problem]:
    counts, data = facts.first, facts.recipe.data
    keys, names = in_order(counts.labels), set(map(key_of_name, data.label_names or counts.class_names or []))
    vectors = {what for own in facts.counts.values() for what in own.noted if what.startswith(_VECTOR[:20])}
    if vectors and (len(vectors) > 1 or counts.noted.count(*vectors) < counts.kept):
        yield Problem(
            f"{counts.name} has {' and '.join(counts.noted.described())}. Write the labels of all rows alike."
        )
    if counts.kept > 1 and set(counts.labels.values()) == {counts.kept}:
        yield Problem(
            f"Every row of {counts.name} has the labels {listed(keys)}. If those are a 0 or a 1 for each of two "
            "labels, put them in two columns, and name those in data.columns.labels."
        )
    if names >= set(keys):
        return
    # A space or a slash is as likely to be part of a name, unless the parts are labels too.
    joined = label_rules.joined_labels(keys) or [key for key in keys if re.search("[,;|]", key)]
    if joined and _UNSPLIT in counts.noted:
        separator = next(one for one in label_rules.SEPARATORS if one in joined[0])
        fixes, otherwise = label_rules.as_separate_classes(keys)
        yield Problem(
            f"{counts.name} has labels such as {shown(joined[0])}, which may be several. "
            f"data.labelSeparator says what stands between them.{otherwise}",
            [Fix(f"{separator!r} separates them", {"labelSeparator": separator}), *fixes],
        )
    elif fractions := list(filter(_FRACTION.fullmatch, keys)):
        yield Problem(
            f"{counts.name} has labels such as {shown(fractions[0])}. Round scores to 0 or 1, "
            "or if these are names, list them all in data.labelNames."
        )
    elif "-1" in keys and data.unlabelled is None:
        yield Problem(
            f"{counts.name} has the label -1, which may mean that there is none. data.unlabelled settles it.",
            [Fix("it means no label", {"unlabelled": [-1]}), Fix("it is a class", {"unlabelled": []})],
        )
    else:
        yield from label_rules.about_lookalikes(keys, facts)


READER = Reader(
    TextWithLabels,
    (TEXT, TEXT_PAIR, Column("label", ("labels", "label", "tags", "categories", "topics", "classes", "cats"))),
    _parse,
    rules,
    content=("text", "text_pair", "labels"),
    inputs=("text", "text_pair"),
    split_by=("text", "text_pair"),
    labels_of=lambda example: example.labels,
)
