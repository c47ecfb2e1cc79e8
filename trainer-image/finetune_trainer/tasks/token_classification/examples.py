"""Reads words with their tags, or texts with spans of characters."""

import itertools
import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from finetune_api.base import JsonObject
from finetune_trainer.data.cells import parse_cell
from finetune_trainer.data.columns import Column, normalised, shown
from finetune_trainer.data.counts import RowCounts
from finetune_trainer.data.reader import BadValue, Parsing, Reader, UnlabelledRow, UnusableRow, as_text, is_filled
from finetune_trainer.data.validation import NO_LABEL
from finetune_trainer.tasks.labels import key_of_name, read_label
from finetune_trainer.tasks.texts import UNSPACED, locate
from finetune_trainer.tasks.token_classification.tags import OUTSIDE, conflict, split_tag
from finetune_trainer.tasks.token_classification.validation import INSIDE_A_WORD, ONE_WORD, rules

# All of a text is tokenised at once.
MAX_CHARACTERS = 2**20
_UNSPACED = re.compile(f"[{UNSPACED}]")
_LIST = re.compile(r"""\s*[\[({]\s*(["'\[({\])}]|-?[0-9]+\.?[\s,\]]|np\.)""")
_QUOTED_ITEMS = re.compile(r"""\[["']\S*["'],""")
_STARTS, _ENDS = ("start", "startoffset", "startchar", "begin"), ("end", "endoffset", "endchar")
_LABELS = ("label", "labels", "type", "entity", "entitygroup", "entitytype", "tag")


@dataclass(frozen=True)
class TaggedText:
    id: str
    text: str
    starts: list[int]
    ends: list[int]
    labels: list[str]
    """If `is_split`, the tag of each word, and the text is the words with spaces between. Or else of each entity."""
    is_split: bool

    schema: ClassVar[pa.Schema] = pa.schema(
        dict.fromkeys(("id", "text"), pa.string())
        | dict.fromkeys(("starts", "ends"), pa.list_(pa.int32()))
        | {"labels": pa.list_(pa.string()), "is_split": pa.bool_()}
    )

    @classmethod
    def of_words(cls, name: str, words: Sequence[str], tags: list[str]) -> "TaggedText":
        starts = list(itertools.accumulate((len(word) + 1 for word in words), initial=0))
        return cls(name, checked_length(" ".join(words)), starts[:-1], [start - 1 for start in starts[1:]], tags, True)


class _Span(NamedTuple):
    start: int
    end: int
    label: str


def checked_length(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise BadValue(f"the text has more than {MAX_CHARACTERS:,} characters. Split it into several rows")
    return text


def are_of_one_word(pair: str) -> bool:
    """Takes two characters. In a script with no spaces, each counts as a word."""
    if len(pair) < 2 or not all(unicodedata.category(character)[0] in "LNM" for character in pair):
        return False
    return pair.isascii() or unicodedata.category(pair[1])[0] == "M" or not _UNSPACED.search(pair)


def _as_list(value: Any, role: str) -> list[Any]:
    if isinstance(value, str) and _LIST.match(value):
        try:
            value = parse_cell(value)
        except ValueError:  # a sentence can begin with a bracket too
            if _QUOTED_ITEMS.search(value):
                raise BadValue(f"the list of {role} is neither JSON nor Python: {shown(value)}") from None
    if isinstance(value, dict) and isinstance(value.get("entities"), list):  # as spaCy has them
        value = value["entities"]
    return value if isinstance(value, list) else (as_text(value, role) or "").split()


def words_of(value: Any) -> list[str]:
    return [as_text(word, "token") or "" for word in _as_list(value, "tokens")]


def _count(tag: str, counts: RowCounts) -> str:
    if tag not in counts.labels and (problem := conflict(tag, counts.labels)):
        raise BadValue(f"the tag {shown(tag)!r} {problem}")
    counts.add_label(tag, json.dumps(tag))
    return tag


def _tag(value: Any, parsing: Parsing) -> str:
    key, names = read_label(value)[0], parsing.data.label_names or parsing.counts.class_names
    if key in map(key_of_name, parsing.data.unlabelled or []):
        raise UnlabelledRow(f"with the tag {shown(key)!r}")
    if not key:
        raise BadValue("a tag is blank")
    if key.lstrip("-").isdecimal():
        if not names:
            raise BadValue(
                f"the tag {shown(key)} is a number. List the tags' names in data.labelNames, such as [O, B-PER]"
            )
        if not (key.isdecimal() and len(key) < 6 and int(key) < len(names)):
            raise BadValue(f"the tag {shown(key)} is not one of the {len(names)} that have a name, counted from 0")
        return names[int(key)]
    if parsing.data.label_names and key not in parsing.data.label_names:
        raise BadValue(f"the tag {shown(key)!r} is not in data.labelNames")
    return key


def _parse_words(name: str, values: JsonObject, parsing: Parsing) -> TaggedText:
    words, given = words_of(values["tokens"]), _as_list(values["tags"], "tags")
    if not any(map(str.strip, words)):
        raise UnusableRow("with no tokens")
    if not is_filled(values["tags"]):
        raise UnlabelledRow(NO_LABEL)
    if any(isinstance(tag, list | dict) for tag in given):
        raise BadValue("the tags are spans. Name the columns in data.columns.text and data.columns.entities")
    if len(words) != len(given):
        raise BadValue(f"has {len(words):,} tokens, but {len(given):,} tags")
    tags = [_tag(tag, parsing) for tag in given]
    if len(words) == 1:
        parsing.counts.note(ONE_WORD)
    return TaggedText.of_words(name, words, [_count(tag, parsing.counts) for tag in tags])


def _span_fields(item: Any) -> tuple[int, int, list[Any], Any]:
    """Returns the start, the end, the labels and any text."""
    given, text = item, None
    if isinstance(item, dict):
        fields = {normalised(key): value for key, value in item.items() if value is not None}
        given = [next((fields[key] for key in keys if key in fields), None) for keys in (_STARTS, _ENDS, _LABELS)]
        text = fields.get("text", fields.get("word"))
    if isinstance(given, list) and len(given) == 3:
        start, end = (str(offset).removesuffix(".0") for offset in given[:2])
        labels = given[2] if isinstance(given[2], list) else [given[2]]
        if (
            all(re.fullmatch("-?[0-9]{1,9}", offset) for offset in (start, end))
            and labels
            and all(map(is_filled, labels))
        ):
            return int(start), int(end), labels, text
    raise BadValue(f"an entity needs a start, an end and a label, but is {shown(json.dumps(item, default=str))}")


def _letters(text: str) -> str:
    """Label Studio quotes a line break in a span as a backslash and an n."""
    return "".join(text.replace("\\n", "").lower().split())


def _spans_of(items: Sequence[Any], text: str, parsing: Parsing) -> list[_Span]:
    """Of spans that overlap, the longest stays."""
    counts, found = parsing.counts, set[_Span]()
    for start, end, labels, quoted in map(_span_fields, items):
        cause = None if 0 <= start < end <= len(text) else "outside the text"
        if isinstance(quoted, str) and quoted.strip() and (cause or _letters(text[start:end]) != _letters(quoted)):
            if (place := locate(quoted, max(start, 0), text)) is None:
                cause = cause or "whose text is not at its offsets"
            else:
                start, end, cause = place, place + len(quoted), None
        if not cause and not text[start:end].strip():
            cause = "of white space alone"
        if cause:
            counts.spans += 1
            counts.bad_spans.add(cause, counts.place)
            continue
        start, end = end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())
        found |= {_Span(start, end, _entity_label(label, parsing)) for label in labels}
    counts.spans += len(found)
    kept, is_taken = [], bytearray(len(text))
    for span in sorted(found, key=lambda span: (span.start - span.end, span)):
        if is_taken.find(1, span.start, span.end) >= 0:
            counts.bad_spans.add("overlapping a longer one", counts.place)
        else:
            is_taken[span.start : span.end] = b"\1" * (span.end - span.start)
            kept.append(span)
    return sorted(kept)


def _entity_label(value: Any, parsing: Parsing) -> str:
    key, names = read_label(value)[0], parsing.data.label_names or []
    label = names[int(key)] if key.isdecimal() and len(key) < 6 and int(key) < len(names) else key
    if split_tag(label)[0] in ("B", "I") or label == OUTSIDE:
        raise BadValue(
            f"an entity has the tag {shown(label)} as its label. Give whole entities, with labels such as PER"
        )
    return label


def _parse_spans(name: str, values: JsonObject, parsing: Parsing) -> TaggedText:
    text, counts = checked_length(as_text(values["text"], "text") or ""), parsing.counts
    if not text.strip():
        raise UnusableRow("with no text")
    if not is_filled(values["entities"]) and (parsing.data.unlabelled is None or "" in parsing.data.unlabelled):
        raise UnlabelledRow(NO_LABEL)
    spans = _spans_of(_as_list(values["entities"], "entities"), text, parsing)
    counts.add_label(OUTSIDE, json.dumps(OUTSIDE))
    for span in spans:
        _count(f"B-{span.label}", counts)
        if span.start and are_of_one_word(text[span.start - 1 : span.start + 1]):
            counts.note(INSIDE_A_WORD)
    return TaggedText(name, text, [s.start for s in spans], [s.end for s in spans], [s.label for s in spans], False)


def _parse(name: str, values: JsonObject, parsing: Parsing) -> TaggedText:
    return (_parse_words if "tokens" in values else _parse_spans)(name, values, parsing)


READER = Reader(
    TaggedText,
    (
        Column("tokens", ("tokens", "words"), required=False, form="words", is_list=True),
        Column("tags", ("tags", "ner_tags", "labels", "label", "ner", "slots", "upos"), required=False, form="words"),
        Column("text", ("text", "sentence", "content", "data"), required=False, form="spans", is_text=True),
        Column("entities", ("entities", "spans", "label", "labels", "annotations"), required=False, form="spans"),
    ),
    _parse,
    rules,
    content=("text", "starts", "ends", "labels"),
    inputs=("text",),
    split_by=("text",),
    labels_of=lambda example: {split_tag(tag)[1] if example.is_split else tag for tag in example.labels},
    head="ForTokenClassification",
)
