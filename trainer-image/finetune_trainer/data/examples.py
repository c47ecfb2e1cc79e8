"""Reads a recipe's files into training and evaluation examples, and gathers the facts that `validation` judges."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic

import numpy as np

from finetune_api.recipe import HUB_SCHEME, Data, Purpose, Recipe
from finetune_trainer.data import splits
from finetune_trainer.data.arrow_dataset import ArrowDataset, Indices, T
from finetune_trainer.data.columns import shown
from finetune_trainer.data.counts import MAX_CLASSES, RowCounts, Tally, rows
from finetune_trainer.data.reader import (
    BadValue,
    Parsing,
    Reader,
    UnlabelledRow,
    UnusableRow,
    ValueReader,
    Values,
    describe_columns,
)
from finetune_trainer.data.validation import Facts
from finetune_trainer.runtime.errors import InvalidInput

log = logging.getLogger(__name__)

Files = Mapping[Purpose, Sequence[Path]]


@dataclass(frozen=True)
class Examples(Generic[T]):
    train: ArrowDataset[T]
    eval: ArrowDataset[T]
    known: ArrowDataset[T]
    """All of the training data, or without any the evaluation data, whatever the split and the samples."""
    facts: Facts


def load_examples(
    recipe: Recipe, files: Files, reader: Reader[T], scratch: Path, *, legacy: bool = False
) -> Examples[T]:
    """Refuses only what cannot be read. Pass the facts to `validation.check` before the examples are used."""
    data, seed, only_evaluates = recipe.data, recipe.training.seed, recipe.training.only_evaluates
    wanted = reader.spec_for(data, legacy=legacy)
    counts: dict[Purpose, RowCounts] = {
        purpose: RowCounts(data.name_of(purpose)) for purpose in files if purpose != "predict"
    }
    parts, values = {}, ValueReader(wanted)
    for purpose, own in counts.items():
        parsed = _parse_rows(values.read(files[purpose], own), reader, Parsing(data, own, legacy), purpose)
        parts[purpose] = ArrowDataset.write(reader.example, parsed, scratch / f"{purpose}.arrow", reader.example.schema)
    markers = reader.unlabelled(data, list(counts.values()), only_evaluates)
    for purpose, own in counts.items():
        parts[purpose] = _without_labels(parts[purpose], markers, reader, own)
        _log_counts(own, len(files[purpose]))

    def hashes(examples: ArrowDataset[T], fields: Sequence[str]) -> splits.Hashes:
        return splits.hash_texts(zip(*map(examples.values, fields), strict=True), seed)

    known = next(iter(parts.values()))
    train, held_out = (parts.get(purpose, known.select(slice(0))) for purpose in ("train", "eval"))
    if data.eval_fraction and len(known) > 1:
        classes = _classes(known, reader)
        if legacy:
            train, held_out = map(known.select, splits.legacy_split(classes, data.eval_fraction, seed))
        else:
            train, held_out = map(
                known.select, splits.split(hashes(known, reader.split_by), classes, data.eval_fraction)
            )
    shared = train.select(slice(0))
    if len(held_out) and (legacy or "eval" in counts) and not (only_evaluates or _is_named_as_both(data, files)):
        is_shared = np.isin(hashes(train, reader.inputs), hashes(held_out, reader.inputs))
        shared = train.select(np.flatnonzero(is_shared))
        if len(shared) and not legacy:
            log.info("%s: left out %s that the evaluation data has too", counts["train"].name, rows(len(shared)))
            train = train.select(np.flatnonzero(~is_shared))

    def sampled(examples: ArrowDataset[T], count: int | None) -> ArrowDataset[T]:
        return examples.select(splits.sample(_classes(examples, reader), count, seed)) if count else examples

    train, held_out = sampled(train, data.max_train_examples), sampled(held_out, data.max_eval_examples)
    log.info("Using %d examples for training and %d for evaluation", len(train), len(held_out))
    train_labels, eval_labels, shared_labels = (_count_labels(part, reader) for part in (train, held_out, shared))
    facts = Facts(recipe, wanted.columns, counts, train_labels, eval_labels, shared_labels, markers, legacy)
    if labels_of := reader.labels_of:
        used: dict[Purpose, ArrowDataset[T]] = {"train": train, "eval": held_out}
        listed = {use: Counter(label for one in part for label in labels_of(one)) for use, part in used.items()}
        facts = replace(facts, listed=listed)
    return Examples(train, held_out, known, facts)


def _parse_rows(values: Iterable[Values], reader: Reader[T], parsing: Parsing, purpose: Purpose) -> Iterator[T]:
    counts = parsing.counts
    for row in values:
        try:
            if row.record.unlabelled:
                raise UnlabelledRow(row.record.unlabelled)
            yield reader.parse(row.id, row.by_role, parsing)
        except UnlabelledRow as skip:
            counts.unlabelled.add(str(skip), counts.place)
        except UnusableRow as skip:
            if skip.scorable and purpose == "eval":
                counts.note(str(skip))
                yield skip.scorable
            else:
                counts.unusable.add(str(skip), counts.place)
        except BadValue as error:
            raise InvalidInput(f"{row.file}, {row.record.place}: {error}.") from None


def _without_labels(
    examples: ArrowDataset[T], markers: Collection[str], reader: Reader[T], counts: RowCounts
) -> ArrowDataset[T]:
    if not (present := sorted(counts.labels.keys() & markers)):
        return examples
    for label in present:
        counts.unlabelled[f"with the label {shown(label)}"] = Tally(counts.labels[label], "")
    return examples.select(np.flatnonzero([label not in markers for label in examples.values(str(reader.stratify_by))]))


def _log_counts(counts: RowCounts, file_count: int) -> None:
    parts = f"{file_count} files of " if file_count > 1 else ""
    log.info("Read %d examples from %s%s (%s)", counts.kept, parts, counts.name, describe_columns(counts))
    skipped = [*counts.unlabelled.described(), *counts.unusable.described()]
    skipped += counts.bad_spans.described("span")
    if notes := [*(f"skipped {text}" for text in skipped), *(f"kept {text}" for text in counts.noted.described())]:
        log.info("%s: %s", counts.name, "; ".join(notes))


def _is_named_as_both(data: Data, files: Files) -> bool:
    """Whoever names one file, or one split of a data set, for both purposes wants the training scores."""
    if not (data.train and data.eval):
        return False
    if data.train.startswith(HUB_SCHEME):
        return data.train == data.eval and ":" in data.train.removeprefix(HUB_SCHEME)
    train, held_out = files["train"][0], files["eval"][0]
    are_named = (Path(data.train).name, Path(data.eval).name) == (train.name, held_out.name)
    is_single = len(files["train"]) == len(files["eval"]) == 1
    return are_named and is_single and (data.train == data.eval or train.samefile(held_out))


def _classes(examples: ArrowDataset[T], reader: Reader[T]) -> Indices:
    number_of = {label: number for number, label in enumerate(sorted(_count_labels(examples, reader)))}
    if reader.stratify_by is None:
        return np.zeros(len(examples), np.int64)
    return np.fromiter((number_of.get(x, 0) for x in examples.values(reader.stratify_by)), np.int64, len(examples))


def _count_labels(examples: ArrowDataset[T], reader: Reader[T]) -> Counter[str]:
    """A task without classes has the one label "", and so do the labels past the limit."""
    if reader.stratify_by is None:
        return +Counter({"": len(examples)})
    counts: Counter[str] = Counter()
    for label in examples.values(reader.stratify_by):
        counts[label if label in counts or len(counts) <= MAX_CLASSES else ""] += 1
    return counts
