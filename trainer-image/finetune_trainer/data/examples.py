"""Reads a recipe's files into training and evaluation examples."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

import numpy as np

from finetune_api.recipe import Data
from finetune_trainer.data import sampling
from finetune_trainer.data.arrow_dataset import ArrowDataset, Indices, T
from finetune_trainer.data.columns import Wanted
from finetune_trainer.data.locations import Purpose
from finetune_trainer.data.reader import BadValue, Reader, Skip, Suspect
from finetune_trainer.data.tally import Tally
from finetune_trainer.data.values import ValueReader, Values
from finetune_trainer.runtime.errors import InvalidInput

log = logging.getLogger(__name__)

Files = Mapping[Purpose, Sequence[Path]]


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


def load_examples(data: Data, files: Files, reader: Reader[T], seed: int, scratch: Path) -> Examples[T]:
    values = ValueReader(Wanted(reader.columns, data.columns.as_written(), data.header))
    tallies = {purpose: Tally() for purpose in files}

    def read(purpose: Purpose) -> ArrowDataset[T]:
        name, tally = getattr(data, purpose), tallies[purpose]
        rows = values.read(files[purpose], name)
        parsed = parse_rows(rows, reader, tally, file_count=len(files[purpose]), for_training=purpose == "train")
        examples = ArrowDataset.write(reader.example, parsed, scratch / f"all-{purpose}.arrow", reader.example.schema)
        parts = f"{len(files[purpose])} files of " if len(files[purpose]) > 1 else ""
        log.info("Read %d examples from %s%s (%s)", len(examples), parts, name, values.describe_columns())
        tally.judge(name, len(examples))
        return examples

    def sample(examples: ArrowDataset[T], count: int | None) -> ArrowDataset[T]:
        return examples.select(sampling.sample(_classes(examples, reader), count, seed)) if count else examples

    first: Purpose = "train" if data.train else "eval"
    known = read(first)
    nothing = known.select(slice(0))
    if not data.train:
        train, held_out = nothing, known
    elif data.eval_fraction:
        if len(known) < 2:
            raise InvalidInput(f"{data.train} has one example, which data.evalFraction cannot split.")
        train, held_out = map(known.select, sampling.split(_classes(known, reader), data.eval_fraction, seed))
    else:
        train, held_out = known, read("eval") if data.eval else nothing
    train, held_out = sample(train, data.max_train_examples), sample(held_out, data.max_eval_examples)
    log.info("Using %d examples for training and %d for evaluation", len(train), len(held_out))
    return Examples(train, held_out, known, tallies[first].skips, values.class_names, values.unused_columns)


def _classes(examples: ArrowDataset[T], reader: Reader[T]) -> Indices:
    if reader.stratify_by is None:
        return np.zeros(len(examples), np.int64)
    number_of = {label: number for number, label in enumerate(sorted(set(examples.values(reader.stratify_by))))}
    return np.fromiter(map(number_of.get, examples.values(reader.stratify_by)), np.int64, len(examples))


def parse_rows(
    rows: Iterable[Values], reader: Reader[T], tally: Tally, *, file_count: int, for_training: bool
) -> Iterator[T]:
    for row in rows:
        tally.place = f"{row.file.name}, {row.place}" if file_count > 1 else row.place
        try:
            yield reader.parse(row.id, row.by_role, tally.repaired)
        except Skip as skip:
            if isinstance(skip, Suspect) and skip.scorable and not for_training:
                tally.kept(str(skip))
                yield skip.scorable
            else:
                tally.skipped(skip)
        except BadValue as error:
            raise InvalidInput(f"{row.file}, {row.place}: {error}.") from None
