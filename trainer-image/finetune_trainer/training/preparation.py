"""Turns a recipe's data into one folder of rows, which is made once and then copied: to a cache, and to nodes."""

import hashlib
import json
import logging
import shutil
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from finetune_api.base import JsonObject, Record, is_bucket_url
from finetune_api.recipe import HUB_SCHEME, Recipe
from finetune_trainer.data import bucket_data, hub_data, locations, remarks
from finetune_trainer.data.arrow_dataset import Store
from finetune_trainer.data.compression import blaming
from finetune_trainer.data.examples import Files, load_examples
from finetune_trainer.data.rows import encode_rows
from finetune_trainer.models.loading import Source
from finetune_trainer.storage import manifest as sealed
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.storage.cache import Cache
from finetune_trainer.tasks import TASKS
from finetune_trainer.tasks.task import AnyTask, Row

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
class Prepared:
    summary: Summary
    task: AnyTask
    train_rows: Store[Row]
    eval_rows: Store[Row]
    eval_examples: Store[Any]

    @classmethod
    def open(cls, folder: Path, task_name: str, tokenizer: PreTrainedTokenizerBase) -> Self:
        summary = Summary.model_validate_json((folder / _SUMMARY).read_bytes())
        task = TASKS[task_name].from_settings(summary.task_settings, tokenizer)
        rows = (Store.open(Row, folder / name) for name in (_TRAIN_ROWS, _EVAL_ROWS))
        return cls(summary, task, next(rows), next(rows), Store.open(task.reader.example, folder / _EVAL_EXAMPLES))


def find_files(
    recipe: Recipe, downloads: Cache, output: Path | Bucket | None = None, scratch: Path | None = None
) -> Files:
    """Data in a bucket needs a `scratch` folder from `bucket_data.downloads`."""

    def find(location: str, purpose: locations.Purpose) -> list[Path]:
        if location.startswith(HUB_SCHEME):
            return hub_data.fetch_files(location, purpose, downloads)
        if scratch and is_bucket_url(location):
            return bucket_data.fetch_files(location, purpose, scratch, output if isinstance(output, Bucket) else None)
        written = [folder for folder in (downloads.root, output) if isinstance(folder, Path)]
        return locations.find_files(location, purpose, written)

    given: dict[locations.Purpose, str | None] = {"train": recipe.data.train, "eval": recipe.data.eval}
    return {purpose: find(location, purpose) for purpose, location in given.items() if location}


def prepare(recipe: Recipe, files: Files, source: Source, cache: Cache, folder: Path) -> None:
    max_length = source.fit_length(recipe.training.max_length, TASKS[recipe.task].default_max_length)
    key = _key(recipe, files, source, max_length) if cache.root else None
    if entry := cache.find(_KIND, key):
        shutil.copytree(entry, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        log.info("The data is tokenised already, in %s", entry)
        for level, line in Summary.model_validate_json((folder / _SUMMARY).read_bytes()).report:
            log.log(level, "%s", line)
        return
    _tokenise(recipe, files, source, max_length, folder)
    cache.keep(_KIND, key, {path.name: path for path in folder.iterdir()})


def _tokenise(recipe: Recipe, files: Files, source: Source, max_length: int, folder: Path) -> None:
    task_type = TASKS[recipe.task]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, remarks.collected() as report:
        examples = load_examples(recipe.data, files, task_type.reader, recipe.training.seed, Path(scratch))
        task = task_type.for_recipe(recipe, examples, source.tokenizer, source.config, max_length)
        train = examples.train.select(slice(0)) if recipe.training.only_evaluates else examples.train
        encode_rows(task, train, folder / _TRAIN_ROWS, for_training=True)
        encode_rows(task, examples.eval, folder / _EVAL_ROWS, for_training=False)
        Store.write(task.reader.example, examples.eval, folder / _EVAL_EXAMPLES)
        summary = Summary(
            task_settings={"maxLength": max_length} | task.settings(),
            train_examples=len(examples.train),
            train_digest=_digest(train, task),
            eval_digest=_digest(examples.eval, task),
            report=report,
        )
    (folder / _SUMMARY).write_text(summary.model_dump_json(), encoding="utf-8")


def _digest(examples: Store[Any], task: AnyTask) -> str:
    """Of the content alone, so that a file which is moved or saved in another format is the same data."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps([getattr(example, field) for field in task.reader.content]).encode())
    return digest.hexdigest()


def _key(recipe: Recipe, files: Files, source: Source, max_length: int) -> JsonObject:
    def content(path: Path) -> str:
        with blaming(path):
            return sealed.digest_of(path)

    training, tokenizer = recipe.training, source.tokenizer
    code = sorted(Path(__file__).parent.rglob("*.py"))
    return {
        "task": recipe.task,
        "data": recipe.data.model_dump(mode="json", exclude={"cache_dir"}),
        "files": sealed.digest({purpose: list(map(content, paths)) for purpose, paths in files.items()}),
        "settings": [max_length, training.doc_stride, training.seed, training.only_evaluates],
        "tokenizer": sealed.digest([tokenizer.backend_tokenizer.to_str(), tokenizer.model_input_names]),
        "head": sealed.digest(source.config.id2label) if training.only_evaluates else None,
        "code": sealed.digest([*map(sealed.digest_of, code), version("tokenizers"), version("transformers")]),
    }
