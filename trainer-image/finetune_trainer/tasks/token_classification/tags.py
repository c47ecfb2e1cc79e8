"""Tag schemes, and the entities that a sequence of tags stands for."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile("([BIES])-(.+)", re.DOTALL)
# Such as BILOU's U-PER, b-per, B_PER and PER-B.
_OF_ANOTHER_SCHEME = re.compile("[A-Za-z][-_].*|.+[-_][BI]", re.DOTALL)


class Entity(NamedTuple):
    first: int
    end: int
    label: str


def split_tag(tag: str) -> tuple[str, str]:
    """Into its prefix, which a plain tag lacks, and its label."""
    return (found[1], found[2]) if (found := _PREFIXED.fullmatch(tag)) else ("", tag)


def conflict(tag: str, earlier: Iterable[str]) -> str | None:
    """Why the tag is of no known scheme, or not of the scheme of the earlier ones."""
    known = "The schemes are IOB1, IOB2 and BIOES, as in B-PER, and plain tags, as in PER"
    prefix, _ = split_tag(tag)
    if not prefix and _OF_ANOTHER_SCHEME.fullmatch(tag):
        return f"is of an unknown scheme. {known}"
    other = next((one for one in earlier if one != OUTSIDE), None)
    if tag != OUTSIDE and other and bool(prefix) != bool(split_tag(other)[0]):
        return f"is not of the scheme of {other[:40]!r}. {known}"
    return None


def as_iob(tag: str) -> str:
    prefix, label = split_tag(tag)
    return f"{'B' if prefix in 'BS' else 'I'}-{label}" if prefix else tag


def tag_set(found: Collection[str]) -> list[str]:
    """BIOES becomes IOB2, since the pipeline of transformers groups only B- and I- tags into entities."""
    labels = sorted({split_tag(tag)[1] for tag in found if tag != OUTSIDE})
    if any(split_tag(tag)[0] for tag in found):
        return [OUTSIDE, *(f"{prefix}-{label}" for label in labels for prefix in "BI")]
    return [OUTSIDE, *labels] if OUTSIDE in found else labels


def entities_of(tags: Sequence[str], *, joins_words: bool = True) -> list[Entity]:
    """As conlleval and seqeval read them: an I- tag that continues nothing starts an entity.

    Without `joins_words`, as for parts of speech, each word stands for itself.
    """
    entities: list[Entity] = []
    is_open = False
    for position, tag in enumerate(tags):
        prefix, label = split_tag(tag)
        if tag != OUTSIDE:
            if is_open and prefix not in ("B", "S") and entities[-1].label == label:
                entities[-1] = entities[-1]._replace(end=position + 1)
            else:
                entities.append(Entity(position, position + 1, label))
        is_open = joins_words and tag != OUTSIDE and prefix not in ("E", "S")
    return entities
