"""Exact match and F1, from 0 to 100, as SQuAD defines them."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:the|an?)\b")


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _overlap(predicted: list[str], right: list[str]) -> float:
    if not predicted and not right:
        return 1.0
    return 2 * (Counter(predicted) & Counter(right)).total() / (len(predicted) + len(right))


def squad_metrics(answers: Iterable[Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    exact = f1 = 0.0
    for accepted, prediction in zip(answers, predictions, strict=True):
        options = [words for words in map(_words, accepted) if words] or [[]]
        predicted = _words(prediction)
        exact += predicted in options
        f1 += max(_overlap(predicted, option) for option in options)
    return {"exact_match": 100 * exact / len(predictions), "f1": 100 * f1 / len(predictions)}
