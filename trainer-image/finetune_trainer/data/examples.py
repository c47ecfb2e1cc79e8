"""Reads a recipe's files into training and evaluation examples."""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

import numpy as np

from finetune_api.recipe import Data
from finetune_trainer.data import sampling
from finetune_trainer.data.columns import ID, find_columns, normalised
from finetune_trainer.data.formats import read_records
from finetune_trainer.data.reader import BadValue, Reader, Skip, Suspect, well_formed
from finetune_trainer.data.record import Record
from finetune_trainer.data.store import Indices, Store, T
from finetune_trainer.errors import InvalidInput

log = logging.getLogger(__name__)

MAX_SUSPECT_SHARE = 0.1
_RECORDS_FOR_COLUMNS = 1000


@dataclass(frozen=True)
class Examples(Generic[T]):
    train: Store[T]
    eval: Store[T]
    train_file: Store[T]
    """All of the training file. What a task learns from it does not depend on the split or a sample."""
    skips: frozenset[str]
    """Why rows of the training file were left out."""


def load_examples(data: Data, reader: Reader[T], seed: int, scratch: Path) -> Examples[T]:
    def classes(examples: Store[T]) -> Indices:
        if reader.stratify_by is None:
            return np.zeros(len(examples), np.int64)
        return np.unique(examples.column(reader.stratify_by), return_inverse=True)[1]

    chosen = data.columns.as_written()
    tally = _Tally(for_training=True)
    train_file, columns = _read_file(Path(data.train), chosen, reader, tally, scratch / "train.arrow")
    train, held_out = train_file, train_file.select(np.arange(0))
    if data.eval:
        # A position means the training file's column, since JSON objects can list their keys in any order.
        by_name = {role: columns[role] for role in chosen}
        held_out, _ = _read_file(Path(data.eval), by_name, reader, _Tally(for_training=False), scratch / "eval.arrow")
    elif data.eval_fraction:
        if len(train) < 2:
            raise InvalidInput(f"{data.train} has one example, which data.evalFraction cannot split.")
        train, held_out = map(train.select, sampling.split(classes(train), data.eval_fraction, seed))
    train = train.select(sampling.sample(classes(train), data.max_train_examples, seed))
    held_out = held_out.select(sampling.sample(classes(held_out), data.max_eval_examples, seed))
    log.info("Using %d examples for training and %d for evaluation", len(train), len(held_out))
    return Examples(train, held_out, train_file, tally.skips)


def _read_file(
    path: Path, chosen: Mapping[str, int | str], reader: Reader[T], tally: "_Tally", target: Path
) -> tuple[Store[T], dict[str, str]]:
    records = read_records(path)
    head = list(itertools.islice(records, _RECORDS_FOR_COLUMNS))
    if not head:
        raise InvalidInput(f"{path} has no rows.")
    present = list(dict.fromkeys(name for record in head for name in record.fields))
    columns = find_columns([*reader.columns, ID], present, chosen, str(path))
    examples = Store.write(reader.example, _parse(itertools.chain(head, records), columns, reader, tally, path), target)
    used = ", ".join(f"{role}={name}" for role, name in columns.items())
    unused = ", ".join([name for name in present if name not in columns.values()][:20]) or "none"
    log.info("Read %d examples from %s (%s; other columns: %s)", len(examples), path, used, unused)
    tally.judge(path, len(examples))
    return examples, columns


class _Tally:
    """Counts what was skipped or repaired, and remembers where that first happened."""

    def __init__(self, *, for_training: bool) -> None:
        self.for_training = for_training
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

    def skipped(self, skip: Skip) -> None:
        self._count("skipped", str(skip))
        self._suspects += isinstance(skip, Suspect)

    def _count(self, verb: str, what: str) -> None:
        self._counts[verb, what] += 1
        self._first_places.setdefault((verb, what), self.place)

    def judge(self, path: Path, kept: int) -> None:
        notes = "; ".join(
            f"{verb} {count} {'row' if count == 1 else 'rows'} {what} (first at {self._first_places[verb, what]})"
            for (verb, what), count in self._counts.most_common()
        )
        if not kept:
            raise InvalidInput(f"{path} has no usable rows: {notes}.")
        if self._suspects > max(1, MAX_SUSPECT_SHARE * (kept + self._suspects)):
            raise InvalidInput(f"{path} has too many rows that cannot be used: {notes}.")
        if notes:
            log.warning("%s: %s", path, notes)


def _parse(
    records: Iterator[Record], columns: dict[str, str], reader: Reader[T], tally: _Tally, path: Path
) -> Iterator[T]:
    for position, record in enumerate(records):
        tally.place = record.place
        values = {role: _value(record, name) for role, name in columns.items()}
        name = position if values.get("id") is None else values["id"]
        try:
            yield reader.parse(well_formed(json.dumps(name, ensure_ascii=False)), values, tally.repaired)
        except Skip as skip:
            if isinstance(skip, Suspect) and skip.scorable and not tally.for_training:
                tally.kept(str(skip))
                yield skip.scorable
            else:
                tally.skipped(skip)
        except BadValue as error:
            raise InvalidInput(f"{path}, {record.place}: {error}.") from None


def _value(record: Record, column: str) -> object:
    """Each JSON row names its columns anew, and rows from two sources may spell them differently."""
    if column in record.fields:
        return record.fields[column]
    return next((value for name, value in record.fields.items() if normalised(name) == normalised(column)), None)
