"""Writes an attempt's part of an MLflow run. Which run that is follows from the runs' tags alone."""

import contextlib
import itertools
import json
import logging
import os
import platform
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.credentials import redacted
from finetune_api.names import SETTINGS_FILE
from finetune_api.recipe import Recipe
from finetune_api.validation import InvalidResource, parse
from finetune_trainer.runtime.channel import ProgressUpdate, RunResult, WorkerChannel
from finetune_trainer.storage.base import in_write_order
from finetune_trainer.storage.manifest import json_digest
from finetune_trainer.storage.model_download import download_model
from finetune_trainer.tracking.delivery import Ending, MetricsQueue, Point, TrackerConfig, final_point

log = logging.getLogger(__name__)

MODEL_PATH = "model"
_REQUEST_SECONDS = 15
_UPLOAD_REQUEST_SECONDS = 60  # the server hands a file on to its own store before it answers
_MOST_VALUE_CHARACTERS = 6000
_MOST_TAGS, _MOST_TAG_CHARACTERS = 100, 5000
KEY_TAG = "finetune.key"
LINEAGE_TAG = "finetune.lineage"
ATTEMPT_TAG = "finetune.attempt"
_OUTPUT_ID_FILE = ".mlflow-output-id"
_MOST_CHARACTERS = 240  # of 250, with room for a number


@dataclass(frozen=True)
class Candidate:
    id: str
    status: str
    tags: Mapping[str, str]

    @property
    def is_used(self) -> bool:
        """The attempt's tag is set after the run is made, by a tracker that has heard of it."""
        return ATTEMPT_TAG in self.tags


def key(config: TrackerConfig) -> str:
    """The same in all attempts of one run of one job."""
    return _digest(config.uid, config.run_id, config.run)


def lineage(config: TrackerConfig, parameters: Mapping[str, str]) -> str:
    """The same also for a job that is made again, or run again locally, and so resumes from the output."""
    return _digest(_output_id(config.output) or config.uid, config.job, config.run_id, parameters)


def choose(with_key: Sequence[Candidate], with_lineage: Sequence[Candidate]) -> Candidate | None:
    """Both lists are newest first. Another job's run is continued only if it was interrupted."""
    if with_key:
        return next((run for run in with_key if run.is_used), with_key[-1])
    latest = next((run for run in with_lineage if run.is_used), None)
    return latest if latest and latest.status in ("RUNNING", "KILLED") else None


def is_superseded(config: TrackerConfig, tags: Mapping[str, str]) -> bool:
    """A pod can live on behind a partition, and its end is not the run's."""
    attempt = tags.get(ATTEMPT_TAG, "")
    return tags.get(KEY_TAG) == key(config) and attempt.isdecimal() and int(attempt) > config.attempt


def _output_id(output: str | None) -> str | None:
    """A path does not tell two volumes apart, nor an output from the one that was deleted before it."""
    if output is None or is_bucket_url(output):
        return output
    path = Path(output, _OUTPUT_ID_FILE)
    with contextlib.suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(uuid.uuid4().hex)
        return path.read_text(errors="replace")
    return None


def _digest(*parts: object) -> str:
    return json_digest(parts)[:32]


def parameters_of(config: TrackerConfig, environment: Mapping[str, str]) -> dict[str, str]:
    given = dict(_flattened(_with_defaults(config.recipe))) if config.recipe else config.script_parameters
    return {name: redacted(value, environment) for name, value in given.items()}


def _with_defaults(written: JsonObject) -> JsonObject:
    try:
        recipe = parse(Recipe, written)
    except InvalidResource:  # a worker fails the job for it
        return written
    return recipe.model_dump(mode="json", exclude_none=True) | {"training": recipe.training.with_defaults()}


def _flattened(fields: JsonObject, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Names:
    """Fits users' names to MLflow's rules, since it refuses a batch for one bad name."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        """Two names never become one."""
        if name not in self._given:
            fitted, taken = _fitted(name), set(self._given.values())
            choices = itertools.chain([fitted], (f"{fitted}_{number}" for number in itertools.count(2)))
            self._given[name] = next(choice for choice in choices if choice not in taken)
        return self._given[name]


def _fitted(name: str) -> str:
    """It must also be a plain relative path."""
    parts = re.sub(r"[^\w/.\- :]", "_", name[:_MOST_CHARACTERS]).split("/")
    path = "/".join(part for part in parts if part.strip(". "))
    return re.sub(r"^\.\.", "__", path) or "_"


class MlflowRun:
    def __init__(self, channel: WorkerChannel, config: TrackerConfig) -> None:
        self._config, self._channel, self._scratch = config, channel, channel.folder
        self._uri: str = self._config.tracking["mlflow"]["uri"].rstrip("/")
        self.name = f"MLflow at {self._uri}"
        self._replayed = MetricsQueue(channel.metrics_file(replayed=True))
        self._queue = MetricsQueue(channel.metrics_file())
        self._names = Names()
        self._experiment = self._id = ""
        self._logged_steps: dict[str, int] = {}
        self._final: Point | None = None
        self._model_copy: Path | None = None
        self._uploaded: set[str] = set()
        # The client's own retries take minutes, and would repeat a request that makes a run.
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = str(_REQUEST_SECONDS)
        self._client = MlflowClient(self._uri)

    def catch_up(self) -> None:
        if not (self._id or self._open()):
            return
        for queue in (self._replayed, self._queue):
            for points in queue.batches():
                self._log(points)

    def finish(self, ending: Ending) -> None:
        self.catch_up()
        if not self._id or is_superseded(self._config, self._client.get_run(self._id).data.tags):
            return
        self._final = self._final or final_point(ending.result, self._queue.last_step)
        self._log([self._final])
        if (positive := ending.result.positive_label) is not None:
            self._client.set_tag(self._id, "finetune.positiveLabel", positive, synchronous=True)
        try:
            if ending.result.model:
                self._log_model(ending.result.model)
        finally:  # the training has ended, also where the model cannot be stored
            self._client.set_terminated(self._id, ending.state.value)
        with contextlib.suppress(Exception):  # the record is complete, and the account may have no right to delete
            self._remove_duplicates()

    def _open(self) -> bool:
        """Returns False while it is too soon to tell which run this is, or if that run is to stay as it is."""
        config, client = self._config, self._client
        name = config.tracking["mlflow"].get("experiment") or config.job
        experiment = client.get_experiment_by_name(name)
        if experiment and experiment.lifecycle_stage == "deleted":
            advice = "Restore it in MLflow, or give tracking.mlflow.experiment another name"
            raise ValueError(f"the experiment {name} is deleted, and its name stays taken. {advice}.")
        self._experiment = experiment.experiment_id if experiment else client.create_experiment(name)

        parameters = parameters_of(config, os.environ)
        marks = {KEY_TAG: key(config), LINEAGE_TAG: lineage(config, parameters)}
        found = choose(self._search(KEY_TAG, marks[KEY_TAG]), self._search(LINEAGE_TAG, marks[LINEAGE_TAG]))
        is_anothers = found and found.tags.get(KEY_TAG) != marks[KEY_TAG]
        if found and (found.status == "FINISHED" or (is_anothers and config.recipe)):
            update, finished = self._channel.read(ProgressUpdate), self._channel.read(RunResult)
            has_stepped = update and (update.progress.resumed_from_step or self._queue.has_points)
            if not (has_stepped or self._channel.has(Ending)) or (not is_anothers and finished and finished.is_stored):
                return False
            # Training starts over, perhaps with other data, so the old curve is not this one's beginning.
            if config.recipe and not (update and update.progress.resumed_from_step):
                found = None
        run_name = f"{config.job} ({config.run_id})" if config.run_id else config.job
        run = client.get_run(found.id) if found else client.create_run(self._experiment, None, marks, run_name[:250])
        run_id = run.info.run_id

        if not is_superseded(config, run.data.tags):
            self._start_attempt(run, marks, parameters)
        # MLflow cannot remove a point. A recipe's step is the same each time, so its first point can stand.
        if config.recipe:
            self._logged_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._id = run_id
        log.info("Logging to MLflow: %s/#/experiments/%s/runs/%s", self._uri, self._experiment, run_id)
        return True

    def _start_attempt(self, run: Run, marks: Mapping[str, str], parameters: Mapping[str, str]) -> None:
        """Logs the tags and the parameters, and marks the run as running."""
        config, client, run_id = self._config, self._client, run.info.run_id
        about = {"job": config.job, "run": config.run, "runId": config.run_id}
        about |= {"output": config.output, "processes": str(config.processes)}
        tags = {f"finetune.{name}": value for name, value in about.items() if value}
        tags |= {**marks, ATTEMPT_TAG: str(config.attempt)}
        names = Names()
        values = {names[name]: value[:_MOST_VALUE_CHARACTERS] for name, value in parameters.items()}
        client.log_batch(
            run_id,
            # A parameter cannot change, and a new image can have other defaults.
            params=[Param(name, value) for name, value in values.items() if name not in run.data.params],
            tags=[RunTag(name, str(value)) for name, value in tags.items()],
            synchronous=True,
        )
        if run.info.status != "RUNNING":
            client.update_run(run_id, status="RUNNING")

    def _search(self, tag: str, value: str) -> list[Candidate]:
        runs = self._client.search_runs([self._experiment], f"tags.`{tag}` = '{value}'", order_by=["start_time DESC"])
        return [Candidate(run.info.run_id, run.info.status, run.data.tags) for run in runs]

    def _remove_duplicates(self) -> None:
        """A request that timed out can still make its run, after a later one has made the run in use."""
        for run in self._search(KEY_TAG, key(self._config)):
            if not run.is_used and run.id != self._id:
                self._client.delete_run(run.id)

    def _log(self, points: Sequence[Point]) -> None:
        """A point that is sent twice has the same time, and the server keeps it once."""
        metrics = [
            Metric(self._names[name], value, round(point.time * 1000), point.step)
            for point in points
            for name, value in point.metrics.items()
        ]
        if new := [metric for metric in metrics if metric.step > self._logged_steps.get(metric.key, metric.step - 1)]:
            self._client.log_batch(self._id, metrics=new, synchronous=True)

    def _log_model(self, location: str) -> None:
        folder = self._download(location) if is_bucket_url(location) else Path(location)
        files = {str(path) for path in folder.rglob("*") if path.is_file()}
        if not files:
            log.warning("No model is logged to MLflow, as %s is not a folder with files", location)
            return
        for file in in_write_order(files - self._uploaded):  # so that half a model does not load
            with _request_seconds(_UPLOAD_REQUEST_SECONDS):
                self._client.log_artifact(self._id, file, str(MODEL_PATH / Path(file).parent.relative_to(folder)))
            self._uploaded.add(file)
        if not (folder / "MLmodel").exists():
            self._client.log_text(self._id, _ml_model(self._id), f"{MODEL_PATH}/MLmodel")
        self._client.log_batch(self._id, tags=_provenance_tags(folder), synchronous=True)
        self._client.set_tag(self._id, "finetune.model", location, synchronous=True)
        log.info("Logged the model to MLflow, as runs:/%s/%s", self._id, MODEL_PATH)

    def _download(self, url: str) -> Path:
        if self._model_copy is None:
            download_model(url, self._scratch / MODEL_PATH)
            self._model_copy = self._scratch / MODEL_PATH
        return self._model_copy


def _ml_model(run_id: str) -> str:
    """The file by which MLflow registers and loads a model. It is YAML, of which JSON is a part."""
    flavor = {"loader_module": "finetune_trainer.mlflow_model", "python_version": platform.python_version()}
    return json.dumps({"artifact_path": MODEL_PATH, "run_id": run_id, "flavors": {"python_function": flavor}}, indent=2)


def _provenance_tags(model: Path) -> list[RunTag]:
    """A script's model has none. Past a tag's length, the model's own file has the rest."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        facts = json.loads((model / SETTINGS_FILE).read_bytes())["provenance"]
        facts["job"] = facts.pop("job")  # last, since only it can have too many parts
        names, flat = Names(), itertools.islice(_flattened(facts, "finetune.provenance."), _MOST_TAGS)
        return [RunTag(names[name], value[:_MOST_TAG_CHARACTERS]) for name, value in flat]
    return []


@contextlib.contextmanager
def _request_seconds(seconds: int) -> Iterator[None]:
    """The client has no other way to be given a time-out."""
    os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = str(seconds)
    try:
        yield
    finally:
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = str(_REQUEST_SECONDS)
