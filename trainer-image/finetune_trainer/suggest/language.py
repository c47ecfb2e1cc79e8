"""Estimates, without a tokenizer, whether texts are English and how many tokens they have."""

import re
from collections.abc import Sequence

from finetune_trainer.tasks.texts import UNSPACED

# A script with no spaces comes to about a token for each character.
_PIECE = re.compile(f"[{UNSPACED}]|[^\\W{UNSPACED}]+|\\S")
# Frequent in English, and rare in its neighbours, which also have `a`, `in`, `is` and `was`.
_ENGLISH = frozenset(
    re.findall(
        r"\w+",
        "the and of to that it you my with this for not are be have has had he she they his her from what how why "
        "who which when where can would there but at by if your were been about does did very its their our",
    )
)
_ENGLISH_SHARE = 0.15
_LAST_LATIN = "\u024f"
_TOKENS_A_PIECE = {True: 1.15, False: 1.5}


def is_english(texts: Sequence[str]) -> bool:
    """Errs towards no, since a multilingual model also reads English."""
    rows = [[piece for piece in _PIECE.findall(text[:1000].lower()) if piece.isalpha()] for text in texts]
    latin = [row for row in rows if sum(max(word) > _LAST_LATIN for word in row) <= len(row) / 4]
    words = [word for row in latin for word in row]
    return len(latin) >= 0.98 * len(rows) and sum(word in _ENGLISH for word in words) >= _ENGLISH_SHARE * len(words)


def tokens_in(text: str, *, english: bool) -> int:
    """An estimate, with the special tokens."""
    return round(len(_PIECE.findall(text)) * _TOKENS_A_PIECE[english]) + 3
