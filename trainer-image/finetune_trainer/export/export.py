"""Writes the model and the files beside it, each whole or not at all."""

import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

from transformers import PreTrainedModel

from finetune_api.base import JsonObject
from finetune_api.names import MODEL_FOLDER, SETTINGS_FILE
from finetune_trainer.export import bucket_export
from finetune_trainer.export.model_card import model_card
from finetune_trainer.export.plot import plot_history
from finetune_trainer.export.report import Report
from finetune_trainer.export.settings_file import read_settings, write_settings
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.storage.lock import OutputLock
from finetune_trainer.storage.manifest import flush
from finetune_trainer.storage.output_folder import open_output_folder
from finetune_trainer.storage.writing import writing

log = logging.getLogger(__name__)

_PREDICTIONS, _HISTORY, _PLOT = _BESIDE_MODEL = ("predictions.jsonl", "history.jsonl", "history.png")
_DRAFT_PREFIX = ".export-"
_LITTER = (".DS_Store", "._", ".nfs")


def check_usable(folder: Path | Bucket, source_model: str) -> None:
    """Finds out before training what would otherwise fail, or destroy something, after it."""
    if isinstance(folder, Bucket):
        bucket_export.check_usable(folder, source_model, _BESIDE_MODEL)
        return
    open_output_folder(folder)
    model = folder / MODEL_FOLDER
    if Path(source_model).resolve().is_relative_to(model.resolve()):
        raise InvalidInput(f"The export would replace {model}, which the job starts from. Choose another output.")
    is_ours = (model / SETTINGS_FILE).is_file() and not model.is_symlink()
    known = [model / name for name in read_settings(model).get("files", [])] if is_ours else []
    replaced = (
        sorted(p for p in model.iterdir() if not p.name.startswith(_LITTER))
        if is_ours
        else [model, *(folder / name for name in _BESIDE_MODEL)]
    )
    for entry in replaced:
        if os.path.lexists(entry) and entry not in known:
            raise InvalidInput(f"{entry} exists, and no job exported it. Move it, or choose another output.")
    for earlier in (model, folder / "checkpoints"):
        if os.path.lexists(earlier) and not (earlier.is_dir() and os.access(earlier, os.W_OK)):
            raise InvalidInput(f"{earlier} is not a folder that UID {os.geteuid()} can write to.")


def remove_drafts(folder: Path) -> None:
    """Every rename of an export goes through its draft, so without it an earlier attempt can change nothing."""
    for draft in folder.glob(f"{_DRAFT_PREFIX}*"):
        shutil.rmtree(draft, ignore_errors=True)


def export(claim: OutputLock, model: PreTrainedModel, report: Report, scratch: Path) -> None:
    folder = claim.folder
    in_bucket = isinstance(folder, Bucket)
    draft = (scratch if isinstance(folder, Bucket) else folder) / f"{_DRAFT_PREFIX}{uuid.uuid4().hex}"
    with writing("the model", draft, is_scratch=in_bucket):
        _write_model(draft / MODEL_FOLDER, model, report)
        if report.scores:
            _write_lines(draft / _PREDICTIONS, report.prediction_lines())
        if report.history.step:
            _write_lines(draft / _HISTORY, report.history_lines())
            plot_history(report, draft / _PLOT)
        for path in filter(Path.is_file, draft.rglob("*")):
            flush(path)
        claim.check()
    # The other files go first and come last, so that they never stand beside another run's model.
    if isinstance(folder, Bucket):
        bucket_export.upload(draft, folder, _BESIDE_MODEL)
    else:
        _move_into_place(draft, folder)
    shutil.rmtree(draft, ignore_errors=True)
    log.info("Exported the model to %s", folder / MODEL_FOLDER)


def _move_into_place(draft: Path, folder: Path) -> None:
    for name in (*_BESIDE_MODEL, MODEL_FOLDER):
        if (folder / name).exists():
            (folder / name).rename(draft / f"replaced-{name}")
    for name in (MODEL_FOLDER, *_BESIDE_MODEL):
        if name == MODEL_FOLDER or (draft / name).exists():
            (draft / name).rename(folder / name)


def _write_model(folder: Path, model: PreTrainedModel, report: Report) -> None:
    task = report.data.task
    model.save_pretrained(folder)
    # The tokenizer remembers how it last cut texts, and would hand that on to whoever loads it.
    task.tokenizer.backend_tokenizer.no_truncation()
    task.tokenizer.save_pretrained(folder)
    (folder / "README.md").write_text(model_card(report), encoding="utf-8")
    write_settings(folder, task)


def _write_lines(path: Path, lines: Iterable[JsonObject]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
