"""Writes the files of an export: the model with its card and `finetune.json`, the predictions and the report."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from transformers import PreTrainedModel

from finetune_api.base import JsonObject
from finetune_api.credentials import redacted
from finetune_api.messages import printable
from finetune_api.names import MODEL_FOLDER, SETTINGS_FILE
from finetune_trainer.data.outputs import json_line
from finetune_trainer.export.checks import check_export, write_onnx
from finetune_trainer.export.model_card import model_card
from finetune_trainer.export.report import FinishedRun, plot_history, report_of, report_page
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.manifest import files_in
from finetune_trainer.training.inference import Inference, with_rounded_scores

FORMAT_VERSION = 1
HAS_RUN_RECORD = "hasRunRecord"
CARD, PREDICTIONS, HISTORY, PLOT = "README.md", "predictions.jsonl", "history.jsonl", "history.png"
REPORT, REPORT_PAGE, SCORED = "report.json", "report.html", "scored.jsonl"


def write_export(draft: Path, model: PreTrainedModel, trained: Inference, run: FinishedRun) -> None:
    _write_model(draft / MODEL_FOLDER, model, trained, run)
    if run.scores:
        _write_lines(draft / PREDICTIONS, _predictions(run.data.eval_examples.values("id"), run.scores.outcomes))
    if run.history.step:
        _write_lines(draft / HISTORY, run.history_lines())
        plot_history(run, draft / PLOT)
    report = report_of(run)
    (draft / REPORT).write_text(printable(json.dumps(report, indent=1, ensure_ascii=False)) + "\n", encoding="utf-8")
    (draft / REPORT_PAGE).write_text(report_page(report, draft / PLOT if run.history.step else None), encoding="utf-8")


def _write_model(folder: Path, model: PreTrainedModel, trained: Inference, run: FinishedRun) -> None:
    trained.task.save(model, folder)
    task = trained.task.as_exported()
    if task.tokenizer.is_fast:  # it remembers how it last truncated texts, and would pass that on to whoever loads it
        task.tokenizer.backend_tokenizer.no_truncation()
    task.tokenizer.model_max_length = task.max_length  # where `truncation=True` cuts
    task.tokenizer.save_pretrained(folder)
    examples, options = (
        list(map(task.example_from, run.data.summary.sample)),
        {"trust_remote_code": run.recipe.trust_remote_code},
    )
    check_export(folder, trained, examples, options)
    if run.recipe.export.onnx:
        write_onnx(folder, task, examples, options)
    (folder / CARD).write_text(redacted(model_card(run)), encoding="utf-8")
    files = sorted([SETTINGS_FILE, *files_in(folder)])
    settings = {"formatVersion": FORMAT_VERSION, "files": files, "task": task.name, "maxLength": task.max_length}
    settings |= task.settings() | {HAS_RUN_RECORD: True, "provenance": run.provenance}
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2) + "\n")


def _predictions(ids: Iterable[str], outcomes: Iterable[JsonObject]) -> Iterator[JsonObject]:
    for name, outcome in zip(ids, outcomes, strict=True):
        kept: JsonObject = {key: outcome[key] for key in ("prediction", "label", "score") if key in outcome}
        yield {"id": json.loads(name)} | with_rounded_scores(kept)


def _write_lines(path: Path, lines: Iterable[JsonObject]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json_line(line) + "\n" for line in lines)


def read_settings(model_folder: Path) -> JsonObject:
    path = model_folder / SETTINGS_FILE
    try:
        settings: JsonObject = json.loads(path.read_bytes())
        found = settings["formatVersion"]
    except (FileNotFoundError, NotADirectoryError):
        inner = model_folder / MODEL_FOLDER
        hint = f" Did you mean {inner}?" if (inner / SETTINGS_FILE).is_file() else ""
        raise InvalidInput(f"{model_folder} is not a model that a job exported.{hint}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{path} cannot be read: {error}") from None
    if found != FORMAT_VERSION:
        raise InvalidInput(f"{path} has format {found}, and this release reads {FORMAT_VERSION}. Upgrade it.")
    return settings
