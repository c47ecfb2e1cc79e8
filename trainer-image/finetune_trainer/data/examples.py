"""Reads a recipe's files into training and evaluation examples, with seeded and stratified splits and samples."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

import numpy as np

from finetune_api.recipe import Data
from finetune_trainer.data.arrow_dataset import ArrowDataset, Indices, T
from finetune_trainer.data.columns import ColumnSpec
from finetune_trainer.data.locations import Purpose
from finetune_trainer.data.reader import BadValue, Reader, SkipRow, SuspectRow, ValueReader, Values
from finetune_trainer.runtime.errors import InvalidInput

log = logging.getLogger(__name__)

Files = Mapping[Purpose, Sequence[Path]]
MAX_SUSPECT_SHARE = 0.1
# A class too rare for its share to be one example still gets one, unless such take more of the draw than this.
_MOST_FOR_RARE_CLASSES = 0.1


@dataclass(frozen=True)
class Examples(Generic[T]):
    train: ArrowDataset[T]
    eval: ArrowDataset[T]
    known: ArrowDataset[T]
    """All of the training data, or without any the evaluation data, whatever the split and the samples."""
    skips: frozenset[str]
    """Why rows were left out of `known`."""
    class_names: Sequence[str] | None
    """What the files say that the labels 0, 1 and so on stand for."""
    unused_columns: Sequence[str]


class RowCounts:
    """Counts the rows that were skipped or repaired, and remembers where that first happened."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._first_places: dict[tuple[str, str], str] = {}
        self._suspects = 0
        self.place = ""

    @property
    def skips(self) -> frozenset[str]:
        return frozenset(what for verb, what in self._counts if verb == "skipped")

    def kept(self, what: str) -> None:
        self._count("kept", what)

    def repaired(self, what: str) -> None:
        self._count("repaired", what)

    def skipped(self, skip: SkipRow) -> None:
        self._count("skipped", str(skip))
        self._suspects += isinstance(skip, SuspectRow)

    def _count(self, verb: str, what: str) -> None:
        self._counts[verb, what] += 1
        self._first_places.setdefault((verb, what), self.place)

    def check(self, name: str, kept: int) -> None:
        notes = "; ".join(
            f"{verb} {count} {'row' if count == 1 else 'rows'} {what} (first at {self._first_places[verb, what]})"
            for (verb, what), count in self._counts.most_common()
        )
        if not kept:
            raise InvalidInput(f"{name} has no usable rows: {notes}.")
        if self._suspects > max(1, MAX_SUSPECT_SHARE * (kept + self._suspects)):
            raise InvalidInput(f"{name} has too many rows that cannot be used: {notes}.")
        if notes:
            log.warning("%s: %s", name, notes)


def load_examples(data: Data, files: Files, reader: Reader[T], seed: int, scratch: Path) -> Examples[T]:
    values = ValueReader(ColumnSpec(reader.columns, data.columns.as_written(), data.header))
    counts_of = {purpose: RowCounts() for purpose in files}

    def read(purpose: Purpose) -> ArrowDataset[T]:
        name, counts = getattr(data, purpose), counts_of[purpose]
        rows = values.read(files[purpose], name)
        parsed = parse_rows(rows, reader, counts, file_count=len(files[purpose]), for_training=purpose == "train")
        examples = ArrowDataset.write(reader.example, parsed, scratch / f"all-{purpose}.arrow", reader.example.schema)
        parts = f"{len(files[purpose])} files of " if len(files[purpose]) > 1 else ""
        log.info("Read %d examples from %s%s (%s)", len(examples), parts, name, values.describe_columns())
        counts.check(name, len(examples))
        return examples

    def take_sample(examples: ArrowDataset[T], count: int | None) -> ArrowDataset[T]:
        return examples.select(sample(_classes(examples, reader), count, seed)) if count else examples

    first: Purpose = "train" if data.train else "eval"
    known = read(first)
    nothing = known.select(slice(0))
    if not data.train:
        train, held_out = nothing, known
    elif data.eval_fraction:
        if len(known) < 2:
            raise InvalidInput(f"{data.train} has one example, which data.evalFraction cannot split.")
        train, held_out = map(known.select, split(_classes(known, reader), data.eval_fraction, seed))
    else:
        train, held_out = known, read("eval") if data.eval else nothing
    train, held_out = take_sample(train, data.max_train_examples), take_sample(held_out, data.max_eval_examples)
    log.info("Using %d examples for training and %d for evaluation", len(train), len(held_out))
    return Examples(train, held_out, known, counts_of[first].skips, values.class_names, values.unused_columns)


def _classes(examples: ArrowDataset[T], reader: Reader[T]) -> Indices:
    if reader.stratify_by is None:
        return np.zeros(len(examples), np.int64)
    number_of = {label: number for number, label in enumerate(sorted(set(examples.values(reader.stratify_by))))}
    return np.fromiter(map(number_of.get, examples.values(reader.stratify_by)), np.int64, len(examples))


def parse_rows(
    rows: Iterable[Values], reader: Reader[T], counts: RowCounts, *, file_count: int, for_training: bool
) -> Iterator[T]:
    for row in rows:
        counts.place = f"{row.file.name}, {row.place}" if file_count > 1 else row.place
        try:
            yield reader.parse(row.id, row.by_role, counts.repaired)
        except SkipRow as skip:
            if isinstance(skip, SuspectRow) and skip.scorable and not for_training:
                counts.kept(str(skip))
                yield skip.scorable
            else:
                counts.skipped(skip)
        except BadValue as error:
            raise InvalidInput(f"{row.file}, {row.place}: {error}.") from None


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
