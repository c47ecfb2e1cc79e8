"""Writes `report.json`, `report.html` and `history.png`: how good a run's model is, and where it goes wrong."""

import base64
import functools
import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from finetune_api.base import JsonObject
from finetune_api.credentials import redacted_json
from finetune_api.messages import printable
from finetune_api.recipe import Recipe
from finetune_api.status import JobWarning, metric_title
from finetune_api.tasks import METRICS
from finetune_trainer.data.columns import shown
from finetune_trainer.tasks.analysis import Analysis, Baseline, sampled
from finetune_trainer.tasks.generative import GenerativeTask
from finetune_trainer.training.evaluation import Scores, rounded
from finetune_trainer.training.history import History
from finetune_trainer.training.preparation import PreparedData

FORMAT_VERSION = 1
_LONGEST_TEXT, _LONGEST_LIST, _LONGEST_CELL = 600, 20, 80
_MOST_CLASSES_SHOWN, _MOST_CONFUSIONS_SHOWN, _LARGEST_MATRIX = 200, 20, 12


@dataclass(frozen=True)
class FinishedRun:
    """Everything about a finished run except the weights."""

    recipe: Recipe
    data: PreparedData
    steps_per_epoch: int
    history: History
    model_step: int
    scores: Scores | None
    baseline: Baseline | None
    warnings: Sequence[JobWarning]
    provenance: JsonObject

    def history_lines(self) -> list[JsonObject]:
        lines = [point.to_json() for point in (*self.history.losses, *self.history.evaluations)]
        return [
            {"step": line["step"], "epoch": round(line["step"] / self.steps_per_epoch, 4)} | line
            for line in sorted(lines, key=lambda line: line["step"])
        ]


def plot_history(run: FinishedRun, path: Path) -> None:
    from matplotlib.figure import Figure  # which takes a second, and only rank 0 needs
    from matplotlib.ticker import MaxNLocator

    losses, evaluations = run.history.losses, run.history.evaluations
    figure = Figure(figsize=(10 if evaluations else 6, 3.8), layout="constrained")
    loss_panel, *metric_panel = panels = figure.subplots(1, 2 if evaluations else 1, squeeze=False, sharex=True)[0]
    loss_panel.set_title("Loss")
    marker = "." if len(losses) < 30 else None
    loss_panel.plot([p.step for p in losses], [p.loss for p in losses], linewidth=1, marker=marker, label="training")
    # A dollar sign would start a formula.
    positive = (text := run.data.task.positive_label) and shown(text).replace("$", r"\$")
    for name in _plotted_metrics(run):
        panel, label = (loss_panel, "evaluation") if name == "loss" else (metric_panel[0], metric_title(name, positive))
        scored = [one for one in evaluations if name in one.metrics]  # a later release adds metrics
        panel.plot([one.step for one in scored], [one.metrics[name] for one in scored], marker="o", label=label)
        metric_panel[0].set_title("Evaluation")
    for panel in panels:
        if run.recipe.training.best_metric:
            panel.axvline(run.model_step, color="grey", linestyle=":", label="exported")
        panel.set_xlabel("step")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.grid(alpha=0.3)
        panel.legend()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about a label's glyphs
        figure.savefig(path, dpi=110)


def _plotted_metrics(run: FinishedRun) -> list[str]:
    """The loss, and the first few that can share an axis. Errors on the data's scale cannot."""
    names = [name for one in run.history.evaluations[-1:] for name in one.metrics if METRICS.get(name) == "max"]
    if "exact_match" in names:  # which is from 0 to 100
        names = [name for name in names if name != "token_accuracy"]
    best = [name for name in names if name == run.recipe.training.best_metric]
    return list(dict.fromkeys(["loss", *names[:3], *best])) if run.history.evaluations else []


def report_of(run: FinishedRun) -> JsonObject:
    """Its size does not depend on the number of examples."""
    task, examples = run.data.task, run.data.eval_examples
    found = task.analyse(run.scores.outcomes) if run.scores else Analysis()
    keys = ("label", "prediction", "rank", "rankedFirst", "score", "loss")
    mistakes = [
        {"id": json.loads(examples[index].id)} | task.inputs_of(examples[index]) | {k: one[k] for k in keys if k in one}
        for index, one in found.mistakes.items()
    ]
    quoted = redacted_json(
        {
            "job": run.provenance["job"]["name"],
            "baseModel": run.recipe.model,
            "positiveLabel": task.positive_label,
            "baseline": run.baseline and vars(run.baseline),
            "classes": list(found.classes),
            "confusions": list(found.confusions),
            "thresholds": list(found.thresholds),
        }
    )
    return {
        "formatVersion": FORMAT_VERSION,
        "task": task.name,
        "step": run.model_step,
        "trainExamples": run.data.summary.train_examples,
        "evalExamples": len(examples),
        "metrics": run.scores.metrics if run.scores else {},
        "warnings": redacted_json([one.to_json() for one in run.warnings]),
        **_tidied(quoted),
        "mistakes": [_tidied(mistake, _LONGEST_LIST) for mistake in redacted_json(mistakes)],
        **({"base": base.metrics} if (base := run.history.base) else {}),
        **({"samples": _tidied(redacted_json(samples))} if (samples := list(_samples(run))) else {}),
        "history": run.history_lines(),
    }


def _samples(run: FinishedRun) -> Iterator[JsonObject]:
    """Generated answers, beside the true ones and those of the base model."""
    task, examples, base = run.data.task, run.data.eval_examples, run.history.base
    if run.scores and isinstance(task, GenerativeTask) and task.max_new_tokens:
        for number, index in enumerate(sampled(len(examples))):
            answers = {key: run.scores.outcomes[index][key] for key in ("label", "prediction")}
            answers |= {"baseModel": base.answers[number]} if base and number < len(base.answers) else {}
            yield {"id": json.loads(examples[index].id)} | task.inputs_of(examples[index]) | answers


def _tidied(value: Any, most_items: int | None = None) -> Any:
    if isinstance(value, dict):
        return {key: _tidied(item, most_items) for key, item in value.items()}
    if isinstance(value, list):
        return [_tidied(item, most_items) for item in value[:most_items]]
    if isinstance(value, str):
        return _cut(value, _LONGEST_TEXT)
    return rounded(value) if isinstance(value, float) else value


def _cut(text: str, most: int) -> str:
    return text[: most - 1] + "\u2026" if text[most:] else text


def report_page(report: JsonObject, plot: Path | None) -> str:
    confusions = report["confusions"]
    counts = {(one["label"], one["prediction"]): one["count"] for one in confusions}
    labels = sorted({label for pair in counts for label in pair}, key=lambda label: (label.startswith("("), label))
    has_matrix = len(labels) <= _LARGEST_MATRIX and any(true == predicted for true, predicted in counts)
    return _template().render(
        {"base": None, "samples": []} | report,
        plot=plot and base64.b64encode(plot.read_bytes()).decode(),
        title_of=lambda name: metric_title(
            name, report["positiveLabel"] and _cut(report["positiveLabel"], _LONGEST_CELL)
        ),
        directions=METRICS,
        shown_classes=report["classes"][:_MOST_CLASSES_SHOWN],
        matrix_labels=labels if has_matrix else [],
        counts=counts,
        commonest=[one for one in confusions if one["label"] != one["prediction"]][:_MOST_CONFUSIONS_SHOWN],
    )


def _cell(value: Any, most: int = _LONGEST_CELL) -> str:
    if isinstance(value, list):
        return ", ".join(_cell(item, most) for item in value) or "\u2013"
    if isinstance(value, float):
        return f"{value:,.3f}" if abs(value) >= 0.01 or not value else f"{value:.2g}"
    return "\u2013" if value in (None, "") else printable(_cut(str(value), most))


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["cell"] = _cell
    return environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
