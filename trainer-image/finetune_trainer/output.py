"""Writes the model and the predictions, each whole or not at all. `docs/recipes.md` has the format."""

import json
import logging
import os
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from finetune_api.base import JsonObject
from finetune_trainer.data.store import Store
from finetune_trainer.errors import InvalidInput
from finetune_trainer.tasks.task import AnyTask
from finetune_trainer.training.evaluation import Scores

log = logging.getLogger(__name__)

MODEL_FOLDER = "model"
PREDICTIONS_FILE = "predictions.jsonl"
SETTINGS_FILE = "finetune.json"
FORMAT_VERSION = 1
_DRAFT_PREFIX = ".export-"


def check_usable(folder: Path, source_model: str) -> None:
    """Finds out before training what would otherwise fail, or destroy something, after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-"):
            pass
    except OSError as error:
        raise InvalidInput(f"The output {folder} cannot be written by UID {os.geteuid()}: {error.strerror}.") from None
    model = folder / MODEL_FOLDER
    if Path(source_model).resolve().is_relative_to(model.resolve()):
        raise InvalidInput(f"The export would replace {model}, which the job starts from. Choose another output.")
    is_ours = (model / SETTINGS_FILE).is_file() and not model.is_symlink()
    known = [model / name for name in read_settings(model).get("files", [])] if is_ours else []
    replaced = sorted(model.glob("[!.]*")) if is_ours else [model, folder / PREDICTIONS_FILE]
    for entry in replaced:
        if os.path.lexists(entry) and entry not in known:
            raise InvalidInput(f"{entry} exists, and no job exported it. Move it, or choose another output.")
    if is_ours and not os.access(model, os.W_OK):
        raise InvalidInput(f"The earlier export {model} cannot be replaced by UID {os.geteuid()}.")


def export(folder: Path, model: PreTrainedModel, task: AnyTask, examples: Store[Any], scores: Scores | None) -> None:
    draft = folder / f"{_DRAFT_PREFIX}{uuid.uuid4().hex}"
    try:
        _write_model(draft / MODEL_FOLDER, model, task)
        if scores:
            _write_predictions(draft / PREDICTIONS_FILE, examples, scores)
        _flush(draft)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    # The predictions go first and come last, so that they never stand beside another run's model.
    (folder / PREDICTIONS_FILE).unlink(missing_ok=True)
    if (folder / MODEL_FOLDER).exists():
        (folder / MODEL_FOLDER).rename(draft / "replaced")
    (draft / MODEL_FOLDER).rename(folder / MODEL_FOLDER)
    if scores:
        (draft / PREDICTIONS_FILE).rename(folder / PREDICTIONS_FILE)
    for leftover in folder.glob(f"{_DRAFT_PREFIX}*"):  # this draft, and those of attempts that were killed
        shutil.rmtree(leftover, ignore_errors=True)
    log.info("Exported the model to %s", folder / MODEL_FOLDER)


def read_settings(model_folder: Path) -> JsonObject:
    path = model_folder / SETTINGS_FILE
    try:
        settings: JsonObject = json.loads(path.read_bytes())
        version = settings["formatVersion"]
    except (FileNotFoundError, NotADirectoryError):
        inner = model_folder / MODEL_FOLDER
        hint = f" Did you mean {inner}?" if (inner / SETTINGS_FILE).is_file() else ""
        raise InvalidInput(f"{model_folder} is not a model that a job exported.{hint}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{path} cannot be read: {error}") from None
    if version != FORMAT_VERSION:
        raise InvalidInput(f"{path} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade it.")
    return settings


def _write_model(folder: Path, model: PreTrainedModel, task: AnyTask) -> None:
    model.save_pretrained(folder)
    # The tokenizer remembers how it last cut texts, and would hand that on to whoever loads it.
    task.tokenizer.backend_tokenizer.no_truncation()
    task.tokenizer.save_pretrained(folder)
    files = sorted([SETTINGS_FILE, *(path.name for path in folder.iterdir())])
    settings = {"formatVersion": FORMAT_VERSION, "files": files, "task": task.name, "maxLength": task.max_length}
    (folder / SETTINGS_FILE).write_text(json.dumps(settings | task.settings(), indent=2) + "\n")
    # safetensors writes for its owner alone, and a model is mostly read by another user.
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / SETTINGS_FILE, path)


def _write_predictions(path: Path, examples: Store[Any], scores: Scores) -> None:
    with path.open("w", encoding="utf-8") as file:
        for example, prediction in zip(examples, scores.predictions, strict=True):
            line = {"id": json.loads(example.id), "prediction": prediction}
            file.write(json.dumps(line, ensure_ascii=False) + "\n")


def _flush(folder: Path) -> None:
    """A rename can reach the disk before the data does."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
