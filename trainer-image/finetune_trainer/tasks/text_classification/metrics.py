"""Accuracy, F1 and the Matthews correlation, as scikit-learn defines them."""

import math
from collections import Counter
from collections.abc import Sequence


def classification_metrics(truth: Sequence[int], predicted: Sequence[int], positive: int | None) -> dict[str, float]:
    total = len(truth)
    actual, claimed = Counter(truth), Counter(predicted)
    hits = Counter(label for label, guess in zip(truth, predicted, strict=True) if label == guess)

    scored = sorted(actual | claimed) if positive is None else [positive]
    f1 = sum(2 * hits[c] / (actual[c] + claimed[c]) for c in scored if hits[c]) / len(scored)

    covariance = hits.total() * total - sum(actual[c] * claimed[c] for c in actual)
    spread = math.prod(total**2 - sum(n**2 for n in counts.values()) for counts in (actual, claimed))
    return {
        "accuracy": hits.total() / total,
        "f1": f1,
        "matthews_correlation": covariance / math.sqrt(spread) if spread else 0.0,
    }
