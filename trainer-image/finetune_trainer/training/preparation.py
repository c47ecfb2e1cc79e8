"""Tokenises a recipe's data into one folder of Arrow files, which is then copied to a cache and to the nodes."""

import hashlib
import itertools
import json
import logging
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field
from transformers import PreTrainedTokenizerBase

from finetune_api.base import JsonObject, Record, is_bucket_url
from finetune_api.credentials import redacted
from finetune_api.messages import one_line
from finetune_api.recipe import HUB_SCHEME, Purpose, Recipe, Training
from finetune_api.status import JobWarning
from finetune_trainer.data import locations, remote, validation
from finetune_trainer.data.arrow_dataset import ArrowDataset, Indices, chunks, size_of
from finetune_trainer.data.columns import ColumnSpec
from finetune_trainer.data.examples import Examples, Files, load_examples
from finetune_trainer.data.files import explaining_read_errors
from finetune_trainer.data.reader import describe_columns
from finetune_trainer.data.truncation import Truncation, about_truncation, refuse_many_left_out
from finetune_trainer.models.source import ModelSource
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.runtime.logs import collected_logs
from finetune_trainer.storage.base import Storage
from finetune_trainer.storage.cache import Cache
from finetune_trainer.storage.hub import Downloads
from finetune_trainer.storage.manifest import file_digest, json_digest
from finetune_trainer.tasks import task_type
from finetune_trainer.tasks.batch import Row, row_schema
from finetune_trainer.tasks.task import AnyTask, WholeBatchTask
from finetune_trainer.training.sampler import BatchSampler
from finetune_trainer.training.unlabelled import RowToScore, UnlabelledFiles

log = logging.getLogger(__name__)

_KIND = "prepared"
_READS = 3
SUMMARY, _TRAIN_ROWS, _EVAL_ROWS, _EVAL_EXAMPLES = "summary.json", "train-rows.arrow", "eval-rows.arrow", "eval.arrow"
_ROWS_TO_SCORE = "predict.arrow"
_SAMPLED_EXAMPLES, _SAMPLED_CHARACTERS = 4, 2000


class DataFile(Record):
    use: str
    source: str
    """The location, as the recipe has it."""
    file: str
    sha256: str
    rows: int


class Summary(Record):
    task_settings: JsonObject
    train_examples: int
    train_digest: str
    eval_digest: str
    tokens_digest: str
    head_rows: Sequence[int | None] | None
    warnings: list[JobWarning]
    report: list[tuple[int, str]]
    """What was logged, with its level."""
    files: list[DataFile] = Field(default_factory=list)
    missing_metrics: dict[str, str] = Field(default_factory=dict)
    sample: list[JsonObject] = Field(default_factory=list)
    """The inputs of a few examples, on which the export is checked."""
    predict_digest: str | None = None
    scored_columns: dict[str, str] = Field(default_factory=dict)
    key: JsonObject = Field(default_factory=dict)
    """All that the rows were made from."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / SUMMARY).read_bytes())


@dataclass(frozen=True)
class PreparedData:
    """The tokenised data of a run, with the task that was fitted to it."""

    summary: Summary
    task: AnyTask
    train_rows: ArrowDataset[Row]
    eval_rows: ArrowDataset[Row]
    eval_examples: ArrowDataset[Any]
    rows_to_score: ArrowDataset[RowToScore] | None

    @classmethod
    def open(cls, folder: Path, task_name: str, tokenizer: PreTrainedTokenizerBase) -> Self:
        summary = Summary.read(folder)
        task = task_type(task_name).from_settings(summary.task_settings, tokenizer)
        rows = (ArrowDataset.open(Row, folder / name) for name in (_TRAIN_ROWS, _EVAL_ROWS))
        examples = ArrowDataset.open(task.reader.example, folder / _EVAL_EXAMPLES)
        to_score = ArrowDataset.open(RowToScore, folder / _ROWS_TO_SCORE) if summary.predict_digest else None
        return cls(summary, task, next(rows), next(rows), examples, to_score)

    @cached_property
    def train_bounds(self) -> Indices | None:
        return example_bounds(self.train_rows) if isinstance(self.task, WholeBatchTask) else None

    @property
    def train_count(self) -> int:
        """Of what a step draws: rows, or whole examples."""
        return len(self.train_rows) if self.train_bounds is None else len(self.train_bounds) - 1

    def sampler(self, training: Training) -> BatchSampler:
        return BatchSampler.for_settings(self.train_count, training, self.train_bounds)

    def fingerprint(self, training: Training) -> JsonObject:
        """The data's part of a checkpoint's fingerprint."""
        return {
            "task": self.task.name,
            "vocabulary": json_digest(self.task.tokenizer.get_vocab()),
            "tokens": self.summary.tokens_digest,
            "trainData": self.summary.train_digest,
            # Scores are compared across attempts only to find the best model.
            "evalData": self.summary.eval_digest if training.best_metric else None,
            "rows": self.train_count,
            "training.maxLength": self.task.max_length,
            **self.task.fingerprint(training.best_metric),
        }


def example_bounds(rows: ArrowDataset[Row]) -> Indices:
    """The row at which each example starts, and the end of the last."""
    return np.append(np.flatnonzero(np.diff(rows.numbers("example"), prepend=-1)), len(rows))


def find_files(
    recipe: Recipe, downloads: Downloads, output: Storage | None = None, scratch: Path | None = None
) -> Files:
    """Data in a bucket needs a `scratch` folder from `remote.downloads`."""

    def find(location: str, purpose: Purpose) -> list[Path]:
        if location.startswith(HUB_SCHEME):
            return remote.fetch_from_hub(location, purpose, downloads)
        if scratch and is_bucket_url(location):
            return remote.fetch_from_bucket(location, purpose, scratch, output)
        written = [folder for folder in (downloads.cache.root, output.local_path if output else None) if folder]
        return locations.find_files(location, purpose, written)

    files = {}
    for purpose, given in recipe.data.locations.items():
        files[purpose] = [file for location in given for file in find(location, purpose)]
        if given[1:] and (twice := [x for x, count in Counter(map(Path.resolve, files[purpose])).items() if count > 1]):
            raise InvalidInput(f"data.{purpose}Files has {twice[0]} twice, so its rows would count double.")
    return files


def prepare(
    recipe: Recipe, files: Files, source: ModelSource, cache: Cache, folder: Path, *, legacy: bool = False
) -> None:
    """Refuses data that is not fit to train on. `legacy` asks for the rows that release 0.3.0 made of it.

    If `folder` already holds the result for these very files, it is left as it is.
    """
    kind, max_length = task_type(recipe.task), _max_length(recipe, source)
    settings = _settings_key(recipe, source, legacy=legacy)
    for _ in range(_READS):
        versions = _versions(files)
        digests = {path: _digest_of_file(path) for path in versions}
        key = settings | _contents_key(files, digests)
        with cache.filling(_KIND, key):
            if _versions(files) == versions and _restore(cache, key, folder, has_rows_to_score="predict" in files):
                return _repeat_report(folder, "The data is tokenised already")
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, collected_logs() as report:
                try:
                    examples = load_examples(recipe, files, kind.reader, Path(scratch), legacy=legacy)
                except InvalidInput:
                    if _versions(files) == versions:
                        raise
                if changed := [path for path, version in _versions(files).items() if version != versions[path]]:
                    log.info("%s changed while it was read", changed[0])
                    continue
                summary = _tokenise(examples, source, max_length, folder)
                if "predict" in files:
                    summary = _keep_rows_to_score(recipe, files["predict"], summary, source, folder)
            summary = summary.replace(report=report, key=key, files=list(_data_files(files, digests, examples.facts)))
            (folder / SUMMARY).write_text(summary.model_dump_json(), encoding="utf-8")
            cache.put(_KIND, key, {path.name: path for path in folder.iterdir()})
            return None
    raise InvalidInput(f"{changed[0]} changed each of the {_READS} times that it was read. Train on a copy of it.")


def _restore(cache: Cache, key: JsonObject, folder: Path, *, has_rows_to_score: bool) -> bool:
    """Whether the folder has the rows of this key now."""
    if _key_in(folder) != key and (entry := cache.get(_KIND, key)):
        names = [SUMMARY, _TRAIN_ROWS, _EVAL_ROWS, _EVAL_EXAMPLES]
        if has_rows_to_score:
            names.append(_ROWS_TO_SCORE)
        for name in names:
            shutil.copyfile(entry / name, folder / name)
    return _key_in(folder) == key


def reuse(recipe: Recipe, source: ModelSource, folder: Path, *, legacy: bool) -> bool:
    """Whether the rows in `folder` fit the recipe and the tokenizer, whatever has become of their files."""
    stored = _key_in(folder)
    if any(stored.get(name) != value for name, value in _settings_key(recipe, source, legacy=legacy).items()):
        return False
    _repeat_report(folder, "Using the data that this run began with")
    return True


def _key_in(folder: Path) -> JsonObject:
    return Summary.read(folder).key if (folder / SUMMARY).exists() else {}


def _repeat_report(folder: Path, first_line: str) -> None:
    log.info(first_line)
    for level, line in Summary.read(folder).report:
        log.log(level, "%s", line)


def _max_length(recipe: Recipe, source: ModelSource) -> int:
    exported = source.export_for(recipe.task).get("maxLength") if recipe.training.only_evaluates else None
    kind = task_type(recipe.task)
    usual = min(kind.default_max_length, source.settings_for(kind.reader).get("maxLength") or kind.default_max_length)
    return source.fit_length(recipe.training.max_length or exported, usual)


def _data_files(files: Files, digests: Mapping[Path, str], facts: validation.Facts) -> Iterator[DataFile]:
    for purpose, counts in facts.counts.items():
        paths = files[purpose]
        parent = os.path.commonpath([path.absolute().parent for path in paths])
        for path, rows in zip(paths, counts.rows_by_file, strict=True):
            name = str(path.absolute().relative_to(parent)).encode(errors="replace").decode()
            yield DataFile(use=purpose, source=counts.name, file=name, sha256=digests[path], rows=rows)


def _versions(files: Files) -> dict[Path, tuple[int, int, int, int]]:
    """A file is read several times, and the rows and their cache key must be of one version of it."""
    versions = {}
    for path in itertools.chain(*files.values()):
        with explaining_read_errors(path):
            stat = path.stat()
        versions[path] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return versions


def _tokenise(examples: Examples[Any], source: ModelSource, max_length: int, folder: Path) -> Summary:
    recipe = examples.facts.recipe
    kind = task_type(recipe.task)
    facts = source.facts_with(examples, kind.reader)
    warnings = validation.check(facts, kind.reader.rules)
    task = kind.for_data(facts, source.tokenizer, max_length)
    train = examples.train.select(slice(0)) if recipe.training.only_evaluates else examples.train
    truncations: Counter[Truncation] = Counter()
    train_rows = _write_rows(task, train, folder / _TRAIN_ROWS, truncations, for_training=True)
    eval_rows = _write_rows(task, examples.eval, folder / _EVAL_ROWS, truncations, for_training=False)
    if len(shown := train_rows if len(train_rows) else eval_rows) and (text := task.shown_row(shown[0])):
        log.info("The first row, with its trained tokens in \u27e6 \u27e7: %s", one_line(redacted(text)))
    ArrowDataset.write(task.reader.example, examples.eval, folder / _EVAL_EXAMPLES, task.reader.example.schema)
    return Summary(
        task_settings={"maxLength": max_length} | task.fitted_to(train_rows).settings(),
        train_examples=len(examples.train),
        train_digest=digest_of(train, task.reader.content),
        eval_digest=digest_of(examples.eval, task.reader.content),
        tokens_digest=train_rows.digest("input_ids"),
        head_rows=kind.head_rows(facts),
        warnings=[*warnings, *about_truncation(truncations, len(train) + len(examples.eval), max_length)],
        report=[],
        missing_metrics=dict(kind.missing_metrics(facts)),
        sample=list(itertools.islice(_sample_of(task, examples.known), _SAMPLED_EXAMPLES)),
    )


def _sample_of(task: AnyTask, examples: ArrowDataset[Any]) -> Iterator[JsonObject]:
    for example in examples.select(slice(None, None, 1 + len(examples) // (2 * _SAMPLED_EXAMPLES))):
        inputs = {role: (text or "")[:_SAMPLED_CHARACTERS] for role, text in task.inputs_of(example).items()}
        yield {role: text if text.strip() else "a" for role, text in inputs.items()}


def _keep_rows_to_score(
    recipe: Recipe, files: Sequence[Path], summary: Summary, source: ModelSource, folder: Path
) -> Summary:
    """Now and not at the end, so that a bad file is refused before training."""
    task, data = task_type(recipe.task).from_settings(summary.task_settings, source.tokenizer), recipe.data
    chosen = {role: column for role, column in data.columns.as_written().items() if role in task.input_roles}
    wanted = ColumnSpec(task.input_columns(), chosen, data.header, data.encoding)
    found = UnlabelledFiles.checked(files, data.name_of("predict"), wanted)
    task = task.for_inputs(found.counts.columns)
    rows = itertools.starmap(RowToScore.of, found.examples(task))
    kept = ArrowDataset.write(RowToScore, rows, folder / _ROWS_TO_SCORE, RowToScore.schema)
    log.info("Read %d rows to score from %s (%s)", len(kept), found.counts.name, describe_columns(found.counts))
    return summary.replace(
        predict_digest=digest_of(kept, ["columns", "example"]), scored_columns=found.added_columns(task)
    )


def _write_rows(
    task: AnyTask,
    examples: ArrowDataset[Any],
    target: Path,
    all_truncations: Counter[Truncation],
    *,
    for_training: bool,
) -> ArrowDataset[Row]:
    truncations: Counter[Truncation] = Counter()

    def rows() -> Iterator[Row]:
        done = 0
        for number, chunk in enumerate(chunks(examples, size_of)):
            sys.audit("finetune_trainer.tokenise", number)  # where tests inject faults
            encoded = task.encode(chunk, first_index=done)
            done += len(chunk)
            truncations.update(encoded.truncations)
            # Only a prediction points back into the text.
            yield from (replace(row, offsets=[]) if for_training and row.offsets else row for row in encoded.rows)

    stored = ArrowDataset.write(Row, rows(), target, row_schema(task.target_type))
    if len(examples):
        purpose = "training" if for_training else "evaluation"
        refuse_many_left_out(truncations, len(examples), task.max_length, f"the {purpose} data")
        shares = "".join(
            f"; {count:,} {kind.what}" if kind.is_left_out else f"; {count / len(examples):.1%} {kind.what}"
            for kind, count in (+truncations).items()
        )
        log.info("%d %s rows of at most %d tokens%s", len(stored), purpose, task.max_length, shares)
    all_truncations.update(truncations)
    return stored


def digest_of(examples: ArrowDataset[Any], fields: Sequence[str]) -> str:
    """Of the content alone, so that a file which is moved or saved in another format is the same data."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps([getattr(example, field) for field in fields]).encode())
    return digest.hexdigest()


def _digest_of_file(path: Path) -> str:
    with explaining_read_errors(path):
        return file_digest(path)


def _settings_key(recipe: Recipe, source: ModelSource, *, legacy: bool) -> JsonObject:
    training, reader = recipe.training, task_type(recipe.task).reader
    return {
        "task": recipe.task,
        "data": recipe.data.model_dump(mode="json", exclude={"cache_dir"}, exclude_defaults=True),
        "settings": [_max_length(recipe, source), training.doc_stride, training.max_answer_length, training.seed],
        "weights": [training.balance_classes, training.class_weights],
        "chatTemplate": recipe.chat_template,
        "generation": recipe.generation and recipe.generation.max_new_tokens,
        "purpose": [training.only_evaluates, legacy and [training.best_metric]],
        "tokenizer": source.tokenizer_digest(),
        "model": json_digest(
            [source.location.name, source.head_labels(reader), source.settings_for(reader), source.export]
        ),
    }


def _contents_key(files: Files, digests: Mapping[Path, str]) -> JsonObject:
    code = sorted(Path(__file__).parents[1].rglob("*.py"))
    return {
        "files": json_digest({use: [[path.name, digests[path]] for path in paths] for use, paths in files.items()}),
        "code": json_digest([*map(file_digest, code), version("tokenizers"), version("transformers")]),
    }
