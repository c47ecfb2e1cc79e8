"""Ranks runs by a score, finds the settings in which they differ, and shows that as a table."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from finetune_api.base import JsonObject
from finetune_api.credentials import redacted_json, redacted_script, redacted_variables
from finetune_api.messages import one_line
from finetune_api.names import ADAPTER_FOLDER, MODEL_FOLDER, RECORD_FILE
from finetune_api.recipe import Recipe
from finetune_api.status import JobStatus
from finetune_api.tasks import METRICS, TASKS, Direction
from finetune_api.validation import InvalidResource, parse
from finetune_client.errors import Unusable
from finetune_client.formatting import aligned
from finetune_client.transfer.folders import explained
from finetune_trainer.client_api import open_storage, read_record

MAX_RUNS = 1000
_NOT_SETTINGS = ("output", "suspend", "ifOutputExists", "recipe.data.cacheDir")
_OF_THE_EVALUATION = ("eval", "columns", "maxEvalExamples", "unlabelled", "blankAnswers", "positiveLabel")
_SHOWN_METRICS, _LONGEST_CELL = 4, 32


@dataclass(frozen=True)
class ComparedRun:
    name: str
    status: str
    settings: JsonObject
    """By path, as `--set` takes them. In a Comparison, only those that differ."""
    metrics: dict[str, float]
    model: str | None
    output: str | None
    run: str | None = None
    is_recipe: bool = field(default=False, repr=False)
    evaluated_on: str | None = field(default=None, repr=False)
    """A digest of the evaluation examples, which only an output has."""

    @classmethod
    def of_job(cls, name: str, spec: JsonObject, status: JobStatus) -> Self:
        result = status.result if status.phase == "Complete" else None
        work = {"script": redacted_script(spec["script"])} if "script" in spec else {}
        settings = _flat({"nodes": 1} | spec | work)
        metrics, model = (result and result.metrics) or {}, result.model if result else None
        return cls(name, status.phase, settings, metrics, model, status.output, status.run, "recipe" in spec)

    @classmethod
    def of_output(cls, output: str) -> Self:
        with explained():
            record = read_record(open_storage(output))
        if record is None:
            raise Unusable(f"{output} has no {RECORD_FILE}, so it is no output, or is one of release 0.3.0.")
        is_recipe = "script" not in record.settings
        result = record.result if is_recipe or record.is_complete else None
        folders = [
            name for name in (MODEL_FOLDER, ADAPTER_FOLDER) if any(f.startswith(f"{name}/") for f in record.files)
        ]
        model = f"{output.rstrip('/')}/{folders[0]}" if result and folders and (is_recipe or result.model) else None
        settings = _flat(record.spec or {})
        status, metrics = "Complete" if result else "Unfinished", (result and result.metrics) or {}
        evaluated_on = record.settings.get("evalExamples")
        return cls(record.job, status, settings, metrics, model, output, record.run, is_recipe, evaluated_on)


def _flat(spec: JsonObject) -> JsonObject:
    """A recipe gets its defaults, so that a value which is only written out is no difference."""
    with contextlib.suppress(InvalidResource, KeyError):
        recipe = parse(Recipe, spec["recipe"]).with_learning_rate()
        whole = recipe.model_dump(mode="json", exclude_none=True) | {"training": recipe.training.with_defaults()}
        spec = spec | {"recipe": whole}

    def leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list) and value and all(isinstance(one, dict) and "name" in one for one in value):
            is_env = path.rpartition(".")[2] == "env"
            variables = {one["name"]: str(one.get("value", one.get("valueFrom"))) for one in value}
            value = redacted_variables(variables) if is_env else {one["name"]: one for one in value}
        if isinstance(value, dict):
            yield from (leaf for name, item in value.items() for leaf in leaves(f"{path}.{name}", item))
        elif path not in _NOT_SETTINGS:
            yield path, value

    flat: JsonObject = redacted_json(dict(leaf for name, value in spec.items() for leaf in leaves(name, value)))
    return flat


@dataclass(frozen=True)
class Comparison:
    runs: list[ComparedRun]
    """Best first, and those without the score last."""
    metric: str | None
    direction: Direction
    notes: list[str]

    @property
    def best(self) -> ComparedRun | None:
        return self.runs[0] if self.metric in self.runs[0].metrics else None

    def to_json(self) -> JsonObject:
        fields = ("name", "status", "settings", "metrics", "model", "output", "run")
        runs = [{name: getattr(run, name) for name in fields} for run in self.runs]
        best = self.best and self.best.name
        return {"metric": self.metric, "direction": self.direction, "best": best, "runs": runs, "notes": self.notes}

    def __str__(self) -> str:
        paths = list(self.runs[0].settings)
        reported = [name for run in self.runs for name in run.metrics]
        metrics = list(dict.fromkeys(filter(None, [self.metric, *reported])))[:_SHOWN_METRICS]
        rows = [["NAME", "STATUS", *_titles(paths), *metrics]]
        for run in self.runs:
            scores = [f"{run.metrics[name]:.4f}" if name in run.metrics else "-" for name in metrics]
            rows.append([run.name, run.status, *(_cell(run.settings[path]) for path in paths), *scores])
        lines = [*aligned([list(map(one_line, row)) for row in rows]), ""]
        if best := self.best:
            extreme = "highest" if self.direction == "max" else "lowest"
            model = f" Its model is {best.model}" if best.model else ""
            lines.append(one_line(f"Best: {best.name}, with the {extreme} {self.metric}.{model}"))
        return "\n".join([*lines, *(f"Note: {one_line(note)}" for note in self.notes)])


def _titles(paths: Sequence[str]) -> list[str]:
    """The last part of a path is enough, unless it is also another's."""
    ends = [path if path.startswith("recipe.lora.") else path.rpartition(".")[2] for path in paths]
    return [
        (end if ends.count(end) == 1 else path).removeprefix("recipe.") for end, path in zip(ends, paths, strict=True)
    ]


def _cell(value: object) -> str:
    text = "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"\u2026{text[1 - _LONGEST_CELL :]}" if text[_LONGEST_CELL:] else text


def rank(runs: Sequence[ComparedRun], wanted_metric: str | None) -> Comparison:
    if len(runs) > MAX_RUNS:
        raise Unusable(f"There are {len(runs):,} runs, and {MAX_RUNS:,} can be compared. Name fewer.")
    metric, direction = _named_metric(wanted_metric, runs) if wanted_metric else _usual_metric(runs)
    sign = -1 if direction == "max" else 1
    differing = _differing([run.settings for run in runs])
    shown = [replace(run, settings=own) for run, own in zip(_with_distinct_names(runs), differing, strict=True)]
    shown.sort(key=lambda run: (metric not in run.metrics, sign * run.metrics.get(metric or "", 0)))
    return Comparison(shown, metric, direction, list(_notes(runs, shown, metric)))


def _named_metric(wanted: str, runs: Sequence[ComparedRun]) -> tuple[str, Direction]:
    name, _, end = wanted.rpartition(":") if wanted.endswith((":min", ":max")) else (wanted, "", "")
    if (reported := {name for run in runs for name in run.metrics}) and name not in reported:
        raise Unusable(one_line(f"No run has the score {name}. They have {', '.join(sorted(reported))}."))
    if not (end or name in METRICS):
        raise Unusable(one_line(f"Say whether {name} is better low or high, with {name}:min or {name}:max."))
    if not end:
        return name, METRICS[name]
    return name, "min" if end == "min" else "max"


def _usual_metric(runs: Sequence[ComparedRun]) -> tuple[str | None, Direction]:
    """The `bestMetric` that the runs share, or else their task's first. For scripts, one that a task has too."""
    scored = [run for run in runs if run.metrics]
    chosen = {run.settings.get("recipe.training.bestMetric") for run in scored}
    tasks = [TASKS[task] for run in scored if (task := run.settings.get("recipe.task")) in TASKS]
    names = [*(chosen if len(chosen) == 1 else []), *(tasks[0].metrics if tasks else ["accuracy"]), *[*METRICS][1:]]
    counts = {name: sum(name in run.metrics for run in scored) for name in (*names, "loss") if name}
    # A run that has diverged has no loss, and must not keep the others from being ranked.
    name = next((name for name, count in counts.items() if 2 * count >= len(scored) > 0), None)
    return name, METRICS.get(name or "", "max")


def _differing(settings: Sequence[JsonObject]) -> list[JsonObject]:
    """An output knows only its recipe or script, so the rest of a job's spec counts only among jobs."""
    is_known_to_all = all("nodes" in own for own in settings) or not any("nodes" in own for own in settings)
    columns: dict[str, list[Any]] = {}
    for path in dict.fromkeys(path for own in settings for path in own):
        values: list[Any] = [own.get(path) for own in settings]
        is_words = path.startswith("script.") and all(isinstance(v, list) and len(v) == len(values[0]) for v in values)
        if is_words:
            columns |= {f"{path}[{number}]": list(words) for number, words in enumerate(zip(*values, strict=True))}
        elif is_known_to_all or path.startswith(("recipe.", "script.", "env.")):
            columns[path] = values
    paths = [path for path, values in columns.items() if any(value != values[0] for value in values)]
    return [{path: columns[path][number] for path in paths} for number in range(len(settings))]


def _with_distinct_names(runs: Sequence[ComparedRun]) -> Sequence[ComparedRun]:
    """Several runs of one job are told apart by their own names, or else by their outputs."""
    jobs, pairs = Counter(run.name for run in runs), Counter((run.name, run.run) for run in runs)

    def name_of(run: ComparedRun) -> str:
        if jobs[run.name] == 1:
            return run.name
        return f"{run.name}/{run.run}" if pairs[run.name, run.run] == 1 else run.output or run.name

    return [replace(run, name=name_of(run)) for run in runs]


def _notes(runs: Sequence[ComparedRun], ranked: Sequence[ComparedRun], metric: str | None) -> Iterator[str]:
    scored = [run for run in runs if run.metrics]
    if not scored:
        yield "no run has scores. A run has them once it is complete, if it has evaluation data or reports a result."
    elif metric is None:
        yield "the runs share no known score, so they are not ranked. Choose one with --metric NAME:max or NAME:min."
    elif ties := [run.name for run in ranked[1:] if run.metrics.get(metric) == ranked[0].metrics[metric]]:
        yield f"the best {metric} is also that of {', '.join(ties[:5])}{' and others' if ties[5:] else ''}."
    if _were_evaluated_differently(scored):
        yield "the runs were not evaluated on the same examples, so their scores do not say which is better."
    if scored and (waiting := sum(run.status not in ("Complete", "Failed") for run in runs)):
        yield f"{waiting} of the {len(runs)} runs {'has' if waiting == 1 else 'have'} not finished."


def _were_evaluated_differently(runs: Sequence[ComparedRun]) -> bool:
    """By the digests of their examples if all have one, and otherwise by their settings."""
    digests = {run.evaluated_on for run in runs}
    if None not in digests:
        return len(digests) > 1
    return len({_evaluation_settings(run) for run in runs}) > 1


def _evaluation_settings(run: ComparedRun) -> str:
    """Those that decide which examples a recipe is scored on."""
    starts = ["recipe.task", *(f"recipe.data.{name}" for name in _OF_THE_EVALUATION)]
    if "recipe.data.evalFraction" in run.settings:
        starts += ["recipe.data.train", "recipe.training.seed"]
    if "recipe.data.maxEvalExamples" in run.settings:
        starts.append("recipe.training.seed")
    return json.dumps({path: value for path, value in run.settings.items() if path.startswith(tuple(starts))})
