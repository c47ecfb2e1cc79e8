"""Cuts a text into overlapping windows. Each word belongs to one of them, where its first token carries its tag."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from finetune_trainer.data.truncation import Truncation
from finetune_trainer.tasks.batch import Row
from finetune_trainer.tasks.task import Encoded
from finetune_trainer.tasks.token_classification.examples import TaggedText, are_of_one_word
from finetune_trainer.tasks.token_classification.tags import OUTSIDE

IGNORED = -100
MERGED = Truncation(
    "of the texts lose an entity, which shares a word with another or has no token",
    "SpansLeftOut",
    0.05,
    "Mark whole words.",
)


class Word(NamedTuple):
    token: int
    """The position of its first token in the text, less the special ones."""
    start: int
    end: int


def _given_words(example: TaggedText, offsets: Sequence[tuple[int, int]]) -> tuple[list[Word], list[str]]:
    """A word that the tokenizer drops, such as a control character, is left out."""
    words, tags, token = [], [], 0
    for start, end, tag in zip(example.starts, example.ends, example.labels, strict=True):
        while token < len(offsets) and offsets[token][1] <= start:
            token += 1
        if token < len(offsets) and offsets[token][0] < end and start < end:
            words.append(Word(token, start, end))
            tags.append(tag)
            token += 1
    return words, tags


def _found_words(text: str, offsets: Sequence[tuple[int, int]]) -> list[Word]:
    """The tokenizer's own words would not do: to SentencePiece, `Paris,` is one, and so is a sentence in Chinese."""
    words: list[Word] = []
    for token, (start, end) in enumerate(offsets):
        if not (piece := text[start:end].strip()):
            continue
        start = text.index(piece, start)
        if words and (
            start < words[-1].end or (start == words[-1].end and are_of_one_word(text[start - 1 : start + 1]))
        ):
            words[-1] = words[-1]._replace(end=max(words[-1].end, start + len(piece)))
        else:
            words.append(Word(token, start, start + len(piece)))
    return words


def _span_tags(example: TaggedText, words: Sequence[Word]) -> list[str]:
    """A span takes every word that it touches."""
    tags, starts, ends = [OUTSIDE] * len(words), [word.start for word in words], [word.end for word in words]
    for start, end, label in zip(example.starts, example.ends, example.labels, strict=True):
        touched = range(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end))
        for place, position in enumerate([position for position in touched if tags[position] == OUTSIDE]):
            tags[position] = f"{'I' if place else 'B'}-{label}"
    return tags


def _windows(length: int, room: int, stride: int) -> Iterator[tuple[int, range]]:
    """Yields where each starts, and the tokens that belong to it. Two windows share their overlap in halves."""
    step = room - stride
    starts = range(0, max(1, length - stride), step)
    for start in starts:
        yield start, range(start and start + stride // 2, length if start == starts[-1] else start + step + stride // 2)


def encode_windows(
    examples: Sequence[TaggedText],
    first_index: int,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    stride: int,
    index_of: Callable[[str], int],
) -> Encoded:
    """A row's `offsets` have the start and the end of each of its words."""
    tokens, rows, merged = tokenizer([x.text for x in examples], return_offsets_mapping=True, verbose=False), [], 0
    for number, example in enumerate(examples):
        ids, types, parts = tokens["input_ids"][number], tokens.get("token_type_ids"), tokens.sequence_ids(number)
        lead, length = parts.index(0) if 0 in parts else len(parts), parts.count(0)
        offsets = tokens["offset_mapping"][number][lead : lead + length]
        if example.is_split:
            words, tags = _given_words(example, offsets)
        else:
            tags = _span_tags(example, words := _found_words(example.text, offsets))
            merged += sum(tag.startswith("B-") for tag in tags) < len(example.labels)
        firsts, room = [word.token for word in words], max_length - (len(ids) - length)
        for start, own in _windows(length, room, stride):
            end = min(start + room, length)
            places = [*range(lead), *range(lead + start, lead + end), *range(lead + length, len(ids))]
            targets = [IGNORED] * len(places)
            edges: list[int] = []
            for position in range(bisect.bisect_left(firsts, own.start), bisect.bisect_left(firsts, own.stop)):
                targets[lead + firsts[position] - start] = index_of(tags[position])
                edges += words[position][1:]
            own_types = [types[number][place] for place in places] if types else None
            if places:
                rows.append(Row(first_index + number, len(places), [ids[i] for i in places], own_types, targets, edges))
    return Encoded(rows, {MERGED: merged})
