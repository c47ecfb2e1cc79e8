"""Tokenises a recipe's data into one folder of Arrow files, which is then copied to a cache and to the nodes."""

import hashlib
import json
import logging
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from finetune_api.base import JsonObject, Record, is_bucket_url
from finetune_api.recipe import HUB_SCHEME, Recipe, Training
from finetune_trainer.data import locations
from finetune_trainer.data.arrow_dataset import CHUNK, ArrowDataset, chunks
from finetune_trainer.data.examples import Files, load_examples
from finetune_trainer.data.files import explaining_read_errors
from finetune_trainer.models.loading import ModelSource
from finetune_trainer.runtime.logs import collected_logs
from finetune_trainer.storage.base import Storage
from finetune_trainer.storage.cache import Cache
from finetune_trainer.storage.manifest import file_digest, json_digest
from finetune_trainer.tasks import task_type
from finetune_trainer.tasks.batch import Row, row_schema
from finetune_trainer.tasks.task import AnyTask

log = logging.getLogger(__name__)

_KIND = "prepared"
_SUMMARY, _TRAIN_ROWS, _EVAL_ROWS, _EVAL_EXAMPLES = "summary.json", "train-rows.arrow", "eval-rows.arrow", "eval.arrow"


class Summary(Record):
    task_settings: JsonObject
    train_examples: int
    train_digest: str
    eval_digest: str
    report: list[tuple[int, str]]
    """What was logged, with its level."""


@dataclass(frozen=True)
class PreparedData:
    """The tokenised data of a run, with the task that was fitted to it."""

    summary: Summary
    task: AnyTask
    train_rows: ArrowDataset[Row]
    eval_rows: ArrowDataset[Row]
    eval_examples: ArrowDataset[Any]

    @classmethod
    def open(cls, folder: Path, task_name: str, tokenizer: PreTrainedTokenizerBase) -> Self:
        summary = Summary.model_validate_json((folder / _SUMMARY).read_bytes())
        task = task_type(task_name).from_settings(summary.task_settings, tokenizer)
        rows = (ArrowDataset.open(Row, folder / name) for name in (_TRAIN_ROWS, _EVAL_ROWS))
        return cls(
            summary, task, next(rows), next(rows), ArrowDataset.open(task.reader.example, folder / _EVAL_EXAMPLES)
        )

    def fingerprint(self, training: Training) -> JsonObject:
        """The data's part of a checkpoint's fingerprint."""
        return {
            "task": self.task.name,
            "vocabulary": json_digest(self.task.tokenizer.get_vocab()),
            "trainData": self.summary.train_digest,
            # Scores are compared across attempts only to find the best model.
            "evalData": self.summary.eval_digest if training.best_metric else None,
            "rows": len(self.train_rows),
            "training.maxLength": self.task.max_length,
            **self.task.fingerprint(training.best_metric),
        }


def find_files(recipe: Recipe, downloads: Cache, output: Storage | None = None, scratch: Path | None = None) -> Files:
    """Data in a bucket needs a `scratch` folder from `locations.downloads`."""

    def find(location: str, purpose: locations.Purpose) -> list[Path]:
        if location.startswith(HUB_SCHEME):
            return locations.fetch_from_hub(location, purpose, downloads)
        if scratch and is_bucket_url(location):
            return locations.fetch_from_bucket(location, purpose, scratch, output)
        written = [folder for folder in (downloads.root, output.local_path if output else None) if folder]
        return locations.find_files(location, purpose, written)

    given: dict[locations.Purpose, str | None] = {"train": recipe.data.train, "eval": recipe.data.eval}
    return {purpose: find(location, purpose) for purpose, location in given.items() if location}


def prepare(recipe: Recipe, files: Files, source: ModelSource, cache: Cache, folder: Path) -> None:
    max_length = source.fit_length(recipe.training.max_length, task_type(recipe.task).default_max_length)
    key = _key(recipe, files, source, max_length) if cache.root else None
    if entry := cache.get(_KIND, key):
        shutil.copytree(entry, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        log.info("The data is tokenised already, in %s", entry)
        for level, line in Summary.model_validate_json((folder / _SUMMARY).read_bytes()).report:
            log.log(level, "%s", line)
        return
    _tokenise(recipe, files, source, max_length, folder)
    cache.put(_KIND, key, {path.name: path for path in folder.iterdir()})


def _tokenise(recipe: Recipe, files: Files, source: ModelSource, max_length: int, folder: Path) -> None:
    kind = task_type(recipe.task)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, collected_logs() as report:
        examples = load_examples(recipe.data, files, kind.reader, recipe.training.seed, Path(scratch))
        task = kind.for_recipe(recipe, examples, source.tokenizer, source.config, max_length)
        train = examples.train.select(slice(0)) if recipe.training.only_evaluates else examples.train
        _write_rows(task, train, folder / _TRAIN_ROWS, for_training=True)
        _write_rows(task, examples.eval, folder / _EVAL_ROWS, for_training=False)
        ArrowDataset.write(task.reader.example, examples.eval, folder / _EVAL_EXAMPLES, task.reader.example.schema)
        summary = Summary(
            task_settings={"maxLength": max_length} | task.settings(),
            train_examples=len(examples.train),
            train_digest=digest_of(train, task.reader.content),
            eval_digest=digest_of(examples.eval, task.reader.content),
            report=report,
        )
    (folder / _SUMMARY).write_text(summary.model_dump_json(), encoding="utf-8")


def _write_rows(task: AnyTask, examples: ArrowDataset[Any], target: Path, *, for_training: bool) -> None:
    warnings: Counter[str] = Counter()

    def rows() -> Iterator[Row]:
        for number, chunk in enumerate(chunks(examples)):
            sys.audit("finetune_trainer.tokenise", number)  # where tests inject faults
            encoded = task.encode(chunk, first_index=number * CHUNK)
            warnings.update(encoded.warnings)
            # Only a prediction points back into the text.
            yield from (replace(row, offsets=[]) for row in encoded.rows) if for_training else encoded.rows

    stored = ArrowDataset.write(Row, rows(), target, row_schema(task.target_type))
    if len(examples):
        shares = "".join(f"; {count / len(examples):.1%} {text}" for text, count in warnings.items() if count)
        purpose = "training" if for_training else "evaluation"
        log.info("%d %s rows of at most %d tokens%s", len(stored), purpose, task.max_length, shares)


def digest_of(examples: ArrowDataset[Any], fields: Sequence[str]) -> str:
    """Of the content alone, so that a file which is moved or saved in another format is the same data."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps([getattr(example, field) for field in fields]).encode())
    return digest.hexdigest()


def _key(recipe: Recipe, files: Files, source: ModelSource, max_length: int) -> JsonObject:
    def content(path: Path) -> str:
        with explaining_read_errors(path):
            return file_digest(path)

    training, tokenizer = recipe.training, source.tokenizer
    code = sorted(Path(__file__).parents[1].rglob("*.py"))
    return {
        "task": recipe.task,
        "data": recipe.data.model_dump(mode="json", exclude={"cache_dir"}),
        "files": json_digest({purpose: list(map(content, paths)) for purpose, paths in files.items()}),
        "settings": [max_length, training.doc_stride, training.seed, training.only_evaluates],
        "tokenizer": json_digest([tokenizer.backend_tokenizer.to_str(), tokenizer.model_input_names]),
        "head": json_digest(source.config.id2label) if training.only_evaluates else None,
        "code": json_digest([*map(file_digest, code), version("tokenizers"), version("transformers")]),
    }
