"""Writes the files of an export: the model with its card and `finetune.json`, the predictions and the history."""

import json
import re
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from transformers import PreTrainedModel

from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.credentials import redacted
from finetune_api.messages import one_line, printable
from finetune_api.names import MODEL_FOLDER, SETTINGS_FILE
from finetune_api.recipe import Recipe
from finetune_api.status import JobWarning, metric_title
from finetune_trainer.data.columns import shown
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.training.evaluation import Scores
from finetune_trainer.training.history import History
from finetune_trainer.training.preparation import PreparedData

FORMAT_VERSION = 1
_LISTED_FILES = 20
HAS_RUN_RECORD = "hasRunRecord"
CARD, PREDICTIONS, HISTORY, PLOT = "README.md", "predictions.jsonl", "history.jsonl", "history.png"


@dataclass(frozen=True)
class Report:
    """Everything about a finished run except the weights."""

    recipe: Recipe
    data: PreparedData
    steps_per_epoch: int
    history: History
    model_step: int
    scores: Scores | None
    warnings: Sequence[JobWarning]
    provenance: JsonObject

    def history_lines(self) -> list[JsonObject]:
        lines = [point.to_json() for point in (*self.history.losses, *self.history.evaluations)]
        return [
            {"step": line["step"], "epoch": round(line["step"] / self.steps_per_epoch, 4)} | line
            for line in sorted(lines, key=lambda line: line["step"])
        ]


def plot_history(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure  # which takes a second, and only rank 0 needs
    from matplotlib.ticker import MaxNLocator

    losses, evaluations = report.history.losses, report.history.evaluations
    figure = Figure(figsize=(10 if evaluations else 6, 3.8), layout="constrained")
    loss_panel, *metric_panel = panels = figure.subplots(1, 2 if evaluations else 1, squeeze=False, sharex=True)[0]
    loss_panel.set_title("Loss")
    marker = "." if len(losses) < 30 else None
    loss_panel.plot([p.step for p in losses], [p.loss for p in losses], linewidth=1, marker=marker, label="training")
    positive = (text := report.data.task.positive_label) and shown(text).replace(
        "$", r"\$"
    )  # which would start a formula
    for name in evaluations[-1].metrics if evaluations else ():
        panel, label = (loss_panel, "evaluation") if name == "loss" else (metric_panel[0], metric_title(name, positive))
        scored = [
            evaluation for evaluation in evaluations if name in evaluation.metrics
        ]  # a later release adds metrics
        panel.plot([one.step for one in scored], [one.metrics[name] for one in scored], marker="o", label=label)
        metric_panel[0].set_title("Evaluation")
    for panel in panels:
        if report.recipe.training.best_metric:
            panel.axvline(report.model_step, color="grey", linestyle=":", label="exported")
        panel.set_xlabel("step")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.grid(alpha=0.3)
        panel.legend()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about a label's glyphs
        figure.savefig(path, dpi=110)


def model_card(report: Report) -> str:
    """The model's README.md, with the front matter that the Hugging Face hub reads."""
    recipe, task, scores = report.recipe, report.data.task, report.scores
    facts: dict[str, object] = {"library_name": "transformers", "pipeline_tag": task.name}
    if not (is_bucket_url(recipe.model) or Path(recipe.model).exists()):
        facts["base_model"] = recipe.model
    chosen = f", the best by `{recipe.training.best_metric}`" if recipe.training.best_metric else ""
    trust = ", trust_remote_code=True" * recipe.trust_remote_code
    loader = task.auto_model.__name__
    training = recipe.training.with_defaults() | {"maxLength": task.max_length}
    # The job may have been edited since the steps were taken.
    del training["precision"]
    if list(report.history.precisions) == [1]:
        training["precision"] = report.history.precisions[1]
    files = report.provenance["data"]
    sections = [
        f"---\n{_as_yaml(facts)}---",
        f"# A model for {task.name.replace('-', ' ')}",
        f"Trained for {report.history.step} steps on {report.data.summary.train_examples} examples"
        f"{_precisions(report.history)}. These are the weights of step {report.model_step}{chosen}. "
        "The licences of the base model and of the data apply.",
        "## Scores",
        _scores(scores.metrics, report.data) if scores else "The model was not evaluated.",
        *_warnings(report.warnings),
        "## Use",
        _fenced(
            "python",
            f"from transformers import {loader}, AutoTokenizer\n\n"
            f"model = {loader}.from_pretrained(folder{trust})\n"
            f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})\n",
        ),
        f"It was trained on at most {task.max_length} tokens at a time. `finetune predict` cuts texts in the same way.",
        "## Recipe",
        _fenced("yaml", _as_yaml(recipe.as_written() | {"training": training})),
        "## Provenance",
        _fenced("yaml", printable(_as_yaml(report.provenance | {"data": files[:_LISTED_FILES]}))),
        *[f"`{SETTINGS_FILE}` lists all {len(files)} data files."] * (len(files) > _LISTED_FILES),
    ]
    return "\n\n".join(sections) + "\n"


def _precisions(history: History) -> str:
    """Says how the steps were computed, which need not be what the recipe asks for now."""
    parts = [name if step == 1 else f"{name} from step {step}" for step, name in history.precisions.items()]
    return f", in {' and in '.join(parts)}" if parts else ""


def _scores(metrics: dict[str, float], data: PreparedData) -> str:
    rows = "".join(f"\n| {name} | {value:.4f} |" for name, value in metrics.items())
    table = f"On {len(data.eval_examples)} evaluation examples:\n\n| metric | value |\n| --- | --- |{rows}"
    if (positive := data.task.positive_label) is None:
        return table
    ticks, space = _backticks(positive, 1), " " * ("`" in positive)
    return f"{table}\n\nThe positive class of f1 is {ticks}{space}{one_line(positive)}{space}{ticks}."


def _warnings(found: Sequence[JobWarning]) -> list[str]:
    """In a code block, since they quote the data."""
    texts = (textwrap.fill(f"{one.reason}: {one.message}", 100, break_long_words=False) + "\n" for one in found)
    return ["## Warnings", _fenced("text", printable("\n".join(texts)))] if found else []


def _as_yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _fenced(language: str, text: str) -> str:
    fence = _backticks(text, 3)
    return f"{fence}{language}\n{text}{fence}"


def _backticks(text: str, least: int) -> str:
    """More than any run of them in the text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def write_export(draft: Path, model: PreTrainedModel, report: Report) -> None:
    folder, task = draft / MODEL_FOLDER, report.data.task
    model.save_pretrained(folder)
    if task.tokenizer.is_fast:  # it remembers how it last truncated texts, and would pass that on to whoever loads it
        task.tokenizer.backend_tokenizer.no_truncation()
    task.tokenizer.model_max_length = task.max_length  # where `truncation=True` cuts
    task.tokenizer.save_pretrained(folder)
    (folder / CARD).write_text(redacted(model_card(report)), encoding="utf-8")
    files = sorted([SETTINGS_FILE, *(path.name for path in folder.iterdir())])
    settings = {"formatVersion": FORMAT_VERSION, "files": files, "task": task.name, "maxLength": task.max_length}
    (folder / SETTINGS_FILE).write_text(
        json.dumps(settings | task.settings() | {HAS_RUN_RECORD: True, "provenance": report.provenance}, indent=2)
        + "\n"
    )
    if report.scores:
        pairs = zip(report.data.eval_examples.values("id"), report.scores.predictions, strict=True)
        _write_lines(draft / PREDICTIONS, ({"id": json.loads(name), "prediction": value} for name, value in pairs))
    if report.history.step:
        _write_lines(draft / HISTORY, report.history_lines())
        plot_history(report, draft / PLOT)


def _write_lines(path: Path, lines: Iterable[JsonObject]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(printable(json.dumps(line, ensure_ascii=False, allow_nan=False)) + "\n" for line in lines)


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
