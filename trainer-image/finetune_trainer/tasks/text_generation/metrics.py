"""Compares a generated answer with the reference. Both scores are from 0 to 100."""

import re
from collections import defaultdict
from collections.abc import Sequence

from finetune_trainer.tasks.texts import UNSPACED

# Google's rouge-score keeps only a to z and digits, and so gives 0 in most languages.
_WORD = re.compile(f"[{UNSPACED}]|[^\\W_{UNSPACED}]+")


def scores(answer: str | None, reference: str) -> dict[str, float]:
    is_same = answer is not None and answer.strip() == reference.strip()
    return {"exact_match": 100.0 * is_same, "rouge_l": 100.0 if is_same else rouge_l(answer or "", reference)}


def rouge_l(answer: str, reference: str) -> float:
    """The F1 of the longest common subsequence of words, with no stemming."""
    ours, theirs = (_WORD.findall(text.lower()) for text in (answer, reference))
    return 200 * _common_length(ours, theirs) / (len(ours) + len(theirs) or 1)


def _common_length(first: Sequence[str], second: Sequence[str]) -> int:
    """Hyyrö's bit-parallel algorithm, in which one integer is a row of the usual table."""
    places = defaultdict[str, int](int)
    for place, word in enumerate(first):
        places[word] |= 1 << place
    row = every = (1 << len(first)) - 1
    for word in second:
        matches = row & places[word]
        row = ((row + matches) | (row - matches)) & every
    return len(first) - row.bit_count()
