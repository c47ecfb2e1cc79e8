"""Writes the files of an export, and reads `finetune.json`, which tells `finetune predict` how it was trained."""

import json
from collections.abc import Iterable
from pathlib import Path

from transformers import PreTrainedModel

from finetune_api.base import JsonObject
from finetune_api.names import MODEL_FOLDER, SETTINGS_FILE
from finetune_trainer.export.report import Report, model_card, plot_history
from finetune_trainer.runtime.errors import InvalidInput

FORMAT_VERSION = 1
CARD, PREDICTIONS, HISTORY, PLOT = "README.md", "predictions.jsonl", "history.jsonl", "history.png"


def write_export(draft: Path, model: PreTrainedModel, report: Report) -> None:
    folder, task = draft / MODEL_FOLDER, report.data.task
    model.save_pretrained(folder)
    # The tokenizer remembers how it last truncated texts, and would pass that on to whoever loads it.
    task.tokenizer.backend_tokenizer.no_truncation()
    task.tokenizer.save_pretrained(folder)
    (folder / CARD).write_text(model_card(report), encoding="utf-8")
    files = sorted([SETTINGS_FILE, *(path.name for path in folder.iterdir())])
    settings = {"formatVersion": FORMAT_VERSION, "files": files, "task": task.name, "maxLength": task.max_length}
    (folder / SETTINGS_FILE).write_text(json.dumps(settings | task.settings(), indent=2) + "\n")
    if report.scores:
        _write_lines(draft / PREDICTIONS, report.prediction_lines())
    if report.history.step:
        _write_lines(draft / HISTORY, report.history_lines())
        plot_history(report, draft / PLOT)


def _write_lines(path: Path, lines: Iterable[JsonObject]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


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
