"""Writes the files of an export: the model with its card and `finetune.json`, the predictions and the report."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from finetune_api.base import JsonObject
from finetune_api.credentials import redacted
from finetune_api.messages import printable
from finetune_api.names import ADAPTER_FOLDER, HISTORY_FILE, MODEL_FOLDER, SETTINGS_FILE
from finetune_api.recipe import Recipe
from finetune_trainer.data.outputs import json_line
from finetune_trainer.export.checks import Expected, check_adapter, check_export, finish_training, write_onnx
from finetune_trainer.export.model_card import model_card
from finetune_trainer.export.report import FinishedRun, plot_history, report_of, report_page
from finetune_trainer.export.weights import save_adapter, save_model
from finetune_trainer.models.sharding import unsharded_class
from finetune_trainer.models.source import HEAD_CONFIG
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.manifest import files_in
from finetune_trainer.tasks.generative import GenerativeTask
from finetune_trainer.tasks.task import AnyTask
from finetune_trainer.training.inference import Inference, with_rounded_scores
from finetune_trainer.training.preparation import PreparedData

FORMAT_VERSION = 1
HAS_RUN_RECORD = "hasRunRecord"
CARD, PREDICTIONS, HISTORY, PLOT = "README.md", "predictions.jsonl", HISTORY_FILE, "history.png"
REPORT, REPORT_PAGE, SCORED = "report.json", "report.html", "scored.jsonl"


def exported_names(recipe: Recipe, data: PreparedData) -> list[str]:
    """What the run will write beside `model/`."""
    is_trained = not recipe.training.only_evaluates
    is_written = {
        PREDICTIONS: len(data.eval_rows) > 0,
        HISTORY: is_trained,
        PLOT: is_trained,
        REPORT: True,
        REPORT_PAGE: True,
        SCORED: bool(recipe.data.predict),
        ADAPTER_FOLDER: bool(recipe.lora),
    }
    return [name for name in is_written if is_written[name]]


def write_export(draft: Path, scratch: Path, trained: Inference, run: FinishedRun, world: World) -> None:
    """Runs on rank 0. If the model is sharded, the other ranks must call `send_shards` meanwhile."""
    expected = _write_weights((draft, scratch), trained, run.data, run.recipe, world)
    _check_and_describe(draft, trained, expected, run)
    _write_reports(draft, run)


def send_shards(trained: Inference, data: PreparedData, recipe: Recipe, world: World) -> None:
    """The other ranks' part of `write_export`: they join its collectives, and write nothing."""
    if trained.placed.plan.is_sharded:
        _write_weights(None, trained, data, recipe, world)


def _write_weights(
    folders: tuple[Path, Path] | None, trained: Inference, data: PreparedData, recipe: Recipe, world: World
) -> Expected:
    """Only rank 0 has the folders: the draft and a scratch folder."""
    expected = finish_training(trained, data)
    if recipe.lora:
        save_adapter(trained.placed, trained.task, world, folders and folders[0] / ADAPTER_FOLDER)
    if recipe.export.merge:
        save_model(trained.placed, trained.task, world, folders and (folders[0] / MODEL_FOLDER, folders[1]))
    return expected


def _check_and_describe(draft: Path, trained: Inference, expected: Expected, run: FinishedRun) -> None:
    """Checks the weights that were written, and adds the tokenizer, the card and the settings to each folder."""
    recipe, task, placed = run.recipe, trained.task.as_exported(), trained.placed
    if recipe.export.merge:
        _save_tokenizer(folder := draft / MODEL_FOLDER, task)
        check_export(folder, trained.task, expected, recipe.trust_remote_code)
        if recipe.export.onnx:
            write_onnx(folder, task, expected.examples, {"trust_remote_code": recipe.trust_remote_code})
        _describe(folder, task, run, model_card(run), {})
    if recipe.lora:
        _save_tokenizer(folder := draft / ADAPTER_FOLDER, task)
        if isinstance(task, GenerativeTask):  # the base model's own would lack the end tokens
            placed.model.generation_config.save_pretrained(folder)
        head = task.config_changes() | {"architectures": [unsharded_class(placed.model).__name__]}
        check_adapter(folder, placed, task, expected)
        card = model_card(run, adapter_of=placed.base.name)
        _describe(folder, task, run, card, {HEAD_CONFIG: head, "quantization": recipe.quantization})


def _write_reports(draft: Path, run: FinishedRun) -> None:
    if run.scores:
        _write_lines(draft / PREDICTIONS, _predictions(run.data.eval_examples.values("id"), run.scores.outcomes))
    if run.history.step:
        _write_lines(draft / HISTORY, run.history_lines())
        plot_history(run, draft / PLOT)
    report = report_of(run)
    (draft / REPORT).write_text(printable(json.dumps(report, indent=1, ensure_ascii=False)) + "\n", encoding="utf-8")
    (draft / REPORT_PAGE).write_text(report_page(report, draft / PLOT if run.history.step else None), encoding="utf-8")


def _save_tokenizer(folder: Path, task: AnyTask) -> None:
    if task.tokenizer.is_fast:  # it remembers how it last truncated texts, and would pass that on to whoever loads it
        task.tokenizer.backend_tokenizer.no_truncation()
    if not isinstance(task, GenerativeTask):  # which takes longer prompts than it was trained on
        task.tokenizer.model_max_length = task.max_length  # where `truncation=True` cuts
    task.tokenizer.save_pretrained(folder)


def _describe(folder: Path, task: AnyTask, run: FinishedRun, card: str, more: JsonObject) -> None:
    (folder / CARD).write_text(redacted(card), encoding="utf-8")
    files = sorted([SETTINGS_FILE, *files_in(folder)])
    settings = {"formatVersion": FORMAT_VERSION, "files": files, "task": task.name, "maxLength": task.max_length}
    settings |= task.settings() | more | {HAS_RUN_RECORD: True, "provenance": run.provenance}
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2) + "\n")


def _predictions(ids: Iterable[str], outcomes: Iterable[JsonObject]) -> Iterator[JsonObject]:
    for name, outcome in zip(ids, outcomes, strict=True):
        kept: JsonObject = {key: outcome[key] for key in ("prediction", "label", "score", "loss") if key in outcome}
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
        inner = (model_folder / name for name in (MODEL_FOLDER, ADAPTER_FOLDER))
        hint = next((f" Did you mean {folder}?" for folder in inner if (folder / SETTINGS_FILE).is_file()), "")
        raise InvalidInput(f"{model_folder} is not a model that a job exported.{hint}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{path} cannot be read: {error}") from None
    if found != FORMAT_VERSION:
        raise InvalidInput(f"{path} has format {found}, and this release reads {FORMAT_VERSION}. Upgrade it.")
    return settings
