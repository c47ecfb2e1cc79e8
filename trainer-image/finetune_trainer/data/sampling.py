"""Seeded random splits and samples that keep the shares of the classes, and the order of the file."""

import numpy as np

from finetune_trainer.data.arrow_dataset import Indices

# A class too rare for its share to be one example still gets one, unless such take more of the draw than this.
_MOST_FOR_RARE_CLASSES = 0.1


def split(classes: Indices, fraction: float, seed: int) -> tuple[Indices, Indices]:
    """Returns positions for training and for evaluation. Each gets at least one example."""
    count = min(max(1, round(len(classes) * fraction)), len(classes) - 1)
    order = _fair_order(classes, count, np.random.default_rng([seed, 1]), hold_back_one=True)
    return np.sort(order[count:]), np.sort(order[:count])


def sample(classes: Indices, count: int | None, seed: int) -> Indices:
    if count is None or count >= len(classes):
        return np.arange(len(classes))
    return np.sort(_fair_order(classes, count, np.random.default_rng([seed, 2]), hold_back_one=False)[:count])


def _fair_order(classes: Indices, count: int, random: np.random.Generator, *, hold_back_one: bool) -> Indices:
    """Shuffles so that the first `count` hold the classes in proportion."""
    shuffled = random.permutation(len(classes))
    grouped = shuffled[np.argsort(classes[shuffled], kind="stable")]
    _, starts, sizes = np.unique(classes[grouped], return_index=True, return_counts=True)
    place = np.arange(len(classes)) - np.repeat(starts, sizes)
    size = np.repeat(sizes, sizes)
    rare = np.count_nonzero(sizes * count < len(classes))
    if rare <= max(2, _MOST_FOR_RARE_CLASSES * count):
        turn = np.where(place == 0, -1.0, (place + 0.5) / size)
    else:
        turn = (place + np.repeat(random.random(len(sizes)), sizes)) / size
    if hold_back_one:
        turn[place == size - 1] = 2.0
    order: Indices = grouped[np.lexsort((random.random(len(classes)), turn))]
    return order
