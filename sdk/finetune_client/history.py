"""Reads the curves of a run from its output."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable

from finetune_api.base import JsonObject
from finetune_api.names import HISTORY_FILE
from finetune_api.runs import CURVES_FORMAT, LOG_FILE, LOGS_FOLDER, StoredCurves
from finetune_api.status import EarlierRun
from finetune_client.errors import ClientError
from finetune_client.transfer.download import copies
from finetune_client.transfer.folders import Folder
from finetune_client.types import Job

Curves = dict[str, list[tuple[int, float]]]


def curves_of(job: Job, run: EarlierRun, open_folder: Callable[[Job, str], Folder]) -> Curves:
    if not run.output:
        return {}
    is_recipe = "recipe" in job.resource["spec"]
    return read_curves(open_folder(job, run.output), run.run, is_recipe=is_recipe, is_complete=run.phase == "Complete")


def read_curves(output: Folder, run: str | None, *, is_recipe: bool, is_complete: bool) -> Curves:
    """A recipe's export has them all. Otherwise each attempt has stored its own beside its log, a recipe's in full."""
    exported = output.list(HISTORY_FILE) if is_recipe and is_complete else {}
    logs = output.list(f"{LOGS_FOLDER}/{run}") if run and not exported else {}
    stored = {
        name: entry for name, entry in logs.items() if (of := LOG_FILE.fullmatch(name)) and of["kind"] == "curves"
    }
    with copies(output, exported or stored) as files:
        try:
            if exported:
                return _of_export(map(json.loads, files[HISTORY_FILE].read_bytes().splitlines()))
            attempts = [StoredCurves.model_validate_json(path.read_bytes()) for path in files.values()]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ClientError(f"The history in {output} is not as a job writes it.") from None
    if any(attempt.format_version > CURVES_FORMAT for attempt in attempts):
        raise ClientError(f"The history in {output} is of a later release, so upgrade this package.")
    return merged(sorted(attempts, key=lambda attempt: attempt.start_time)[-1:] if is_recipe else attempts)


def _of_export(lines: Iterable[JsonObject]) -> Curves:
    curves: Curves = defaultdict(list)
    for line in lines:
        values = {"epoch": line.get("epoch"), "loss": line.get("loss"), "learning_rate": line.get("learningRate")}
        values |= {f"eval_{name}": value for name, value in line.get("metrics", {}).items()}
        for name, value in values.items():
            if value is not None:
                curves[name].append((int(line["step"]), float(value)))
    return dict(curves)


def merged(attempts: Iterable[StoredCurves]) -> Curves:
    """An attempt repeats the steps after its checkpoint, so from its first point on it replaces the earlier ones."""
    curves: Curves = {}
    for attempt in sorted(attempts, key=lambda attempt: attempt.start_time):
        for stored, points in attempt.curves.items():
            name = stored.removeprefix("train/").replace("eval/", "eval_")  # as the Hugging Face Trainer names them
            curves[name] = [point for point in curves.get(name, []) if not points or point[0] < points[0][0]] + points
    return curves


def as_rows(curves: Curves) -> list[dict[str, float]]:
    rows: dict[int, dict[str, float]] = defaultdict(dict)
    for name, points in curves.items():
        for step, value in points:
            rows[step][name] = value
    # `step` is the first column, and a metric of that name does not replace it.
    return [{"step": step} | rows[step] | {"step": step} for step in sorted(rows)]
