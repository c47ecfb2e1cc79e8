"""fastText's format: each line is a text, with a word such as `__label__spam` for each of its labels."""

import re
from collections.abc import Iterable, Iterator, Sequence

from finetune_trainer.data.columns import Record

_LABEL = re.compile(r"(?<![^\s,])__label__([^\s,]+)(?:\s*,)?")


def is_fasttext(head: Sequence[str]) -> bool:
    lines = [line for line in head if line.strip()]
    return sum(bool(_LABEL.search(line)) for line in lines) > len(lines) / 2 and bool(_LABEL.search(lines[0]))


def records(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            fields = {"text": _LABEL.sub("", line).strip(), "label": _LABEL.findall(line)}
            yield Record(f"line {number}", fields, len(line))
