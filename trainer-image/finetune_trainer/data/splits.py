"""Which examples are held out for evaluation, and which make a sample. All of it is seeded."""

import hashlib
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from finetune_trainer.data.arrow_dataset import Indices

Hashes = npt.NDArray[np.uint64]
# A class too rare for its share to be one example still gets one, unless such take more of the draw than this.
_MOST_FOR_RARE_CLASSES = 0.1
_TRIES = 10


def hash_texts(examples: Iterable[Iterable[str | None]], seed: int) -> Hashes:
    """Stored runs depend on these values, so they never change."""

    def digest(texts: Iterable[str | None]) -> int:
        content = "\0".join([str(seed), *((text or "").strip() for text in texts)]).rstrip("\0")
        content = content.replace("\r\n", "\n")  # as reading a CSV file does
        return int.from_bytes(hashlib.sha256(content.encode()).digest()[:8])

    return np.fromiter(map(digest, examples), np.uint64)


def split(hashes: Hashes, classes: Indices, fraction: float) -> tuple[Indices, Indices]:
    """Returns positions for training and for evaluation. Equal hashes stay together.

    A row's side depends on its hash alone, so appending rows moves none. The exception is a class that would be
    missing on one side: the group of it that is nearest to the threshold changes sides.
    """
    values, groups = np.unique(hashes, return_inverse=True)
    is_held_out = values < fraction * 2.0**64
    # The groups of each class, in the order of their hashes.
    pairs = np.unique(np.stack([classes, groups], axis=1), axis=0)
    members = np.split(pairs[:, 1], np.flatnonzero(np.diff(pairs[:, 0])) + 1)
    for own in members:
        if is_held_out[own].all():
            is_held_out[own[-1]] = False

    missing = [own for own in members if not is_held_out[own].any()]
    rare = sum(len(own) * fraction < 0.5 for own in missing)
    if rare > max(2, _MOST_FOR_RARE_CLASSES * is_held_out.sum()):
        common = [own for own in missing if len(own) * fraction >= 0.5]
        missing = common if common or is_held_out.any() else [max(missing, key=len)]
    # One text can have several labels, and none of them may lose its last training example.
    in_training = np.bincount(pairs[~is_held_out[pairs[:, 1]], 0], minlength=classes.max() + 1)
    for own in missing:
        for group in own[:_TRIES] if not is_held_out[own].any() else ():
            if (in_training[affected := pairs[pairs[:, 1] == group, 0]] > 1).all():
                in_training[affected] -= 1
                is_held_out[group] = True
                break
    return np.flatnonzero(~is_held_out[groups]), np.flatnonzero(is_held_out[groups])


def legacy_split(classes: Indices, fraction: float, seed: int) -> tuple[Indices, Indices]:
    """The split by position that checkpoints of release 0.3.0 were made with."""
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
