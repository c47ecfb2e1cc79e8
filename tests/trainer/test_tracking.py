"""MLflow and TensorBoard, against a real server and read back with their own readers."""

import contextlib
import itertools
import json
import math
import os
import shutil
from unittest import mock
from uuid import uuid4

import pandas as pd
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from transformers import AutoModel, AutoTokenizer

from bucket_files import upload_file
from bucket_servers import s3_server
from finetune_api.messages import Assignment, Fault, Outcome
from finetune_api.status import Result
from finetune_trainer.launcher import tracker as process
from finetune_trainer.predict import Predictor
from finetune_trainer.runtime.channel import RunResult, WorkerChannel
from finetune_trainer.storage.model_download import download_model
from finetune_trainer.tracking.delivery import PATIENCE_SECONDS, Ending, MetricsQueue, State, TrackerConfig, gives_up
from finetune_trainer.tracking.event_file import EventFile
from finetune_trainer.tracking.mlflow_run import Names
from jobs import ODD_TEXT, reviews
from mlflow_server import Gate, mlflow_server
from runs import RunsOfOneJob
from script_runs import run_script
from training import history, new_channel, recipe_for, run_here, run_until_checkpoint
from waiting import eventually

# isort: split
# These come after mlflow_server, which turns the telemetry off.
import mlflow
from mlflow import MlflowClient, MlflowException
from mlflow.utils.validation import _validate_metric_name

from finetune_trainer.tracking.mlflow_run import MlflowRun

pytestmark = pytest.mark.integration

TOKEN = "a-token-that-no-log-may-show"
STOPPED = Outcome(fault=Fault(reason="TrainerError", message="told to stop", time=0))


class Experiment:
    """One test's own, which the tracker reaches through the gate and the test directly."""

    def __init__(self, gate):
        self.gate, self.client = gate, MlflowClient(gate.server_url)
        self.name = f"o'clock 語 {uuid4().hex}"
        self.tracking = {"mlflow": {"uri": gate.url, "experiment": self.name}}

    def runs(self):
        found = self.client.get_experiment_by_name(self.name)
        return self.client.search_runs([found.experiment_id], order_by=["start_time"]) if found else []

    def curve(self, name):
        points = [point for run in self.runs()[-1:] for point in self.client.get_metric_history(run.info.run_id, name)]
        return [(point.step, point.value) for point in sorted(points, key=lambda point: (point.step, point.timestamp))]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as url:
        yield url


@pytest.fixture
def unreachable(server):
    # A tracker that runs in this process sets the client's variables.
    with Gate(server) as gate, mock.patch.dict(os.environ):
        yield Experiment(gate)


@pytest.fixture
def experiment(unreachable):
    unreachable.gate.open()
    return unreachable


def board(output):
    reader = EventAccumulator(str(output / "tensorboard"), size_guidance={"tensors": 0})
    if (output / "tensorboard").exists():
        reader.Reload()
    return {
        name: [(event.step, event.tensor_proto.float_val[0]) for event in reader.Tensors(name)]
        for name in reader.Tags()["tensors"]
    }


def mlflow_run(channel):
    return MlflowRun(channel, channel.read(TrackerConfig))


def event_file(channel):
    return EventFile(channel, channel.read(TrackerConfig))


def attempt(folder, tracking, **changes):
    """The channel of an attempt whose tracker the test plays itself."""
    channel = new_channel(folder)
    config = TrackerConfig(
        job="job",
        uid="uid",
        run_id=None,
        attempt=1,
        output=str(folder / "out"),
        processes=1,
        tracking=tracking,
        recipe=None,
        script_parameters={},
    )
    channel.send(config.replace(**changes))
    return channel


def ending(state=State.FINISHED, **result):
    return Ending(state=state, result=Result(**result))


@contextlib.contextmanager
def tracked(folder, tracking, output=None, **variables):
    """With the tracker's own process."""
    channel = new_channel(folder)
    given = {"FINETUNE_JOB": "job", "FINETUNE_ATTEMPT": "1", "WORLD_SIZE": "1"}
    given |= {"FINETUNE_OUTPUT": output or str(folder / "out"), **variables}
    with mock.patch.dict(os.environ, given), process.tracking(channel, Assignment(tracking=tracking), None) as finish:
        yield channel, finish


def trackers():
    """A child that has ended and is not reaped yet has no command line."""
    children = [child for child in psutil.process_iter(["ppid", "cmdline"]) if child.info["ppid"] == os.getpid()]
    return [child for child in children if "finetune_trainer.tracking" in (child.info["cmdline"] or [])]


def test_a_script_that_restarts_is_one_run_with_its_parameters_metrics_and_model(experiment, tmp_path):
    source = f"""\
import os, pathlib, time
import finetune_trainer
attempt = int(os.environ["FINETUNE_ATTEMPT"])
for step in {{1: (1, 2, 3), 2: (3, 4)}}[attempt]:
    finetune_trainer.report_metrics({{"loss": 10 * attempt + step}}, step=step)
if attempt == 1:
    print("reported on", os.environ["RANK"], flush=True)
    while not pathlib.Path({str(tmp_path / "go")!r}).exists():
        time.sleep(0.1)
    raise SystemExit(1)
finetune_trainer.report_metrics({{"recall@5": float("nan"), "/損失//": float("inf")}}, step=4)
finetune_trainer.report_result({{"f1": 0.5}})
(finetune_trainer.output_folder() / "model/head").mkdir(parents=True)
(finetune_trainer.output_folder() / "model/head/weights").write_text("trained")
"""
    output = tmp_path / "out"

    def react(line):
        if line.endswith("reported on 0"):
            try:
                eventually(lambda: len(experiment.curve("loss")) == len(board(output).get("loss", [])) == 3, 300)
            finally:
                (tmp_path / "go").touch()

    is_allowed = lambda request: request.headers["Authorization"] == f"Bearer {TOKEN}"  # noqa: E731
    experiment.gate.answer = lambda request: request.forward() if is_allowed(request) else (401, b"")
    status, log = run_script(
        {"source": source, "args": ["--rate=0.1", "語", TOKEN]},
        react=react,
        backoffLimit=1,
        output=str(output),
        env=[{"name": "MLFLOW_TRACKING_TOKEN", "value": TOKEN}],
        tracking=experiment.tracking | {"tensorboard": True},
    )

    assert (status.phase, status.restarts) == ("Complete", 1)
    (run,) = experiment.runs()
    assert (run.info.status, run.info.run_name, run.data.tags["finetune.attempt"]) == ("FINISHED", "job", "2")
    assert run.data.params == {"args": "--rate=0.1 '語' '****'"}
    assert experiment.curve("loss") == [(1, 11), (2, 12), (3, 13), (3, 23), (4, 24)]
    assert math.isnan(run.data.metrics["recall_5"])
    assert run.data.metrics["損失"] > 1e308
    assert experiment.curve("final/f1") == [(4, 0.5)]
    copy = experiment.client.download_artifacts(run.info.run_id, "model/head/weights", str(tmp_path))
    assert (tmp_path / copy).read_text() == "trained"
    shown = board(output)
    assert shown["loss"] == [(1, 11), (2, 12), (3, 23), (4, 24)]
    assert shown.keys() == {"loss", "recall@5", "/損失//", "final/f1"}
    assert run.info.run_id in str(log)
    assert TOKEN not in str(log)


def test_a_recipe_that_resumes_has_whole_curves_although_its_first_attempt_reached_no_server(
    experiment, tiny, tmp_path
):
    settings = {"maxSteps": 6, "globalBatchSize": 4, "saveEverySteps": 2, "evalEverySteps": 2}
    recipe = recipe_for(tmp_path, tiny, reviews(20), data={"evalFraction": 0.2}, **settings)
    first, second, third = (attempt(tmp_path, experiment.tracking, recipe=recipe, attempt=n) for n in (1, 2, 3))
    run_until_checkpoint(tmp_path, recipe, 2, channel=first)
    event_file(first).finish(ending(State.KILLED))
    result = run_here(tmp_path, recipe, channel=second)
    event_file(second).catch_up()
    mlflow_run(second).catch_up()
    assert run_here(tmp_path, recipe, channel=third).metrics == result.metrics
    written = sorted((tmp_path / "out/tensorboard").iterdir())
    for destination in (event_file(third), mlflow_run(third)):
        destination.finish(Ending(state=State.FINISHED, result=result))
    assert sorted((tmp_path / "out/tensorboard").iterdir()) == written, "a finished run changes nothing in its output"

    (run,) = experiment.runs()
    losses = [(line["step"], pytest.approx(line["loss"])) for line in history(tmp_path / "out") if "loss" in line]
    shown = board(tmp_path / "out")
    assert [step for step, _ in losses] == [1, 2, 3, 4, 5, 6]
    assert experiment.curve("train/loss") == shown["train/loss"] == losses
    for curve in (experiment.curve("eval/accuracy"), shown["eval/accuracy"]):
        assert [step for step, _ in curve] == [2, 4, 6]
    assert {name: run.data.metrics[f"final/{name}"] for name in result.metrics} == result.metrics
    wanted = {"model": tiny, "training.maxSteps": "6", "training.learningRate": "5e-05", "data.evalFraction": "0.2"}
    assert wanted.items() <= run.data.params.items()
    assert "training.epochs" not in run.data.params
    (tmp_path / "copy").mkdir()
    copy = experiment.client.download_artifacts(run.info.run_id, "model", str(tmp_path / "copy"))
    assert AutoModel.from_pretrained(copy)(**AutoTokenizer.from_pretrained(copy)("fine", return_tensors="pt"))


def test_a_server_that_is_down_and_then_answers_errors_is_named_once_and_caught_up_with(unreachable, tmp_path, capfd):
    gate, printed, refused = unreachable.gate, [], []

    def log():
        printed.extend(capfd.readouterr())
        return "".join(printed)

    def answer(request):
        if b'"loss"' in request.body and len(refused) < 2:
            refused.append(request.forward() if refused else None)  # the second time it has kept the points
            return 503, b"busy"
        return request.forward()

    gate.answer = answer
    with tracked(tmp_path, unreachable.tracking) as (channel, finish):
        for step in range(300):
            channel.append_metrics(step, {"loss": step})
        eventually(lambda: "fails" in log(), 300)
        gate.open()
        eventually(lambda: "caught up" in log(), 300)
        finish(Outcome(), False)
    assert unreachable.curve("loss") == [(step, step) for step in range(300)]
    assert [run.info.status for run in unreachable.runs()] == ["FINISHED"]
    assert [line.partition(" ")[2] for line in log().splitlines() if "fails" in line] == [
        f"tracker: MLflow at {gate.url} fails. The job continues, and it is tried again: [Errno 111] Connection refused"
    ]


def test_an_error_that_quotes_the_token_does_not_bring_it_into_the_log(experiment, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(process, "RESTART_SECONDS", 300)
    experiment.gate.answer = lambda request: (401, f"unknown {request.headers['Authorization']}".encode())
    with tracked(tmp_path, experiment.tracking, MLFLOW_TRACKING_TOKEN=TOKEN) as (_, finish):
        finish(STOPPED, True)
    log = "".join(capfd.readouterr())
    assert "Giving up on MLflow" in log
    assert "unknown Bearer ****" in log
    assert TOKEN not in log


def test_a_hang_holds_up_neither_tensorboard_nor_the_end(experiment, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(process, "RESTART_SECONDS", 0.1)
    monkeypatch.setattr(process, "IDLE_SECONDS", 0.2)
    experiment.gate.answer = lambda request: experiment.gate.closed.wait() and None
    with tracked(tmp_path, experiment.tracking | {"tensorboard": True}) as (channel, finish):
        channel.append_metrics(1, {"loss": 2})
        eventually(lambda: board(tmp_path / "out") == {"loss": [(1, 2)]}, 300)
        (tracker,) = trackers()
        assert not any("torch" in mapped.path for mapped in tracker.memory_maps())
        tracker.suspend()  # so that not even its time-outs end it
        finish(STOPPED, True)
        finish(Outcome(), False)
    assert caplog.text.count("Not waiting any longer") == 2
    eventually(lambda: not trackers())


def test_a_missing_extra_is_one_warning_that_names_it(unreachable, tmp_path, capfd):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['mlflow'] = None")
    with tracked(tmp_path, unreachable.tracking, PYTHONPATH=str(tmp_path)) as (_, finish):
        finish(Outcome(), False)
    (line,) = "".join(capfd.readouterr()).splitlines()
    assert line.endswith("Install finetune-operator[mlflow].")


@pytest.mark.parametrize("tracking", [None, {}, {"tensorboard": False}])
def test_without_tracking_nothing_is_started(tracking, tmp_path):
    with tracked(tmp_path, tracking) as (channel, finish):
        assert not trackers()
        finish(Outcome(), False)
    assert not any(channel.folder.iterdir())


@pytest.mark.parametrize("is_late", [False, True], ids=["answer lost", "carried out after the retry"])
def test_a_request_for_a_run_that_gets_no_answer_leaves_one_run(is_late, experiment, tmp_path):
    unanswered = []

    def answer(request):
        if request.path.endswith("/runs/create") and not unanswered:
            return unanswered.append(request)
        return request.forward()

    experiment.gate.answer = answer
    channel = attempt(tmp_path, experiment.tracking)
    channel.append_metrics(1, {"loss": 2})
    run = mlflow_run(channel)
    with pytest.raises(MlflowException):
        run.catch_up()
    if is_late:
        run.catch_up()
    assert unanswered[0].forward()[0] == 200
    mlflow_run(attempt(tmp_path, experiment.tracking)).catch_up()
    run.finish(ending())
    assert [(run.info.status, run.data.metrics) for run in experiment.runs()] == [("FINISHED", {"loss": 2})]


@pytest.mark.parametrize(
    ("state", "changes", "runs"),
    [
        (State.FAILED, {"attempt": 2, "script_parameters": {"args": "a new image's"}}, 1),
        (State.FAILED, {"run_id": ODD_TEXT}, 2),
        (State.KILLED, {"uid": "again"}, 1),
        (None, {"uid": "again"}, 1),
        (State.FAILED, {"uid": "again"}, 2),
        (State.FINISHED, {"uid": "again"}, 2),
        (State.KILLED, {"uid": "again", "script_parameters": {"args": "other"}}, 2),
        (State.KILLED, {"uid": "again", "output": None}, 2),
    ],
    ids=str,
)
def test_which_run_is_continued(state, changes, runs, experiment, tmp_path):
    first = mlflow_run(attempt(tmp_path, experiment.tracking, script_parameters={"args": ODD_TEXT}))
    first.finish(ending(state)) if state else first.catch_up()
    assert [(run.info.status, run.data.params) for run in experiment.runs()] == [
        (state or "RUNNING", {"args": ODD_TEXT})
    ]
    mlflow_run(attempt(tmp_path, experiment.tracking, **{"script_parameters": {"args": ODD_TEXT}} | changes)).catch_up()
    assert [run.info.status for run in experiment.runs()] == [state] * (runs - 1) + ["RUNNING"]


def test_an_output_that_was_deleted_starts_a_new_run(experiment, tmp_path):
    mlflow_run(attempt(tmp_path, experiment.tracking)).finish(ending(State.KILLED))
    shutil.rmtree(tmp_path / "out")
    mlflow_run(attempt(tmp_path, experiment.tracking, uid="again")).catch_up()
    assert [run.info.status for run in experiment.runs()] == ["KILLED", "RUNNING"]


def test_an_old_attempt_that_lives_on_does_not_change_the_state(experiment, tmp_path):
    mlflow_run(attempt(tmp_path, experiment.tracking, attempt=10)).finish(ending())
    mlflow_run(attempt(tmp_path, experiment.tracking, attempt=9)).finish(ending(State.FAILED))
    assert [(run.info.status, run.data.tags["finetune.attempt"]) for run in experiment.runs()] == [("FINISHED", "10")]


def test_a_model_that_is_refused_half_way_does_not_look_whole_and_the_run_still_ends(experiment, tmp_path):
    (tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors", "vocab.txt"):
        (tmp_path / "model" / name).write_text(name)
    experiment.gate.answer = lambda request: (507, b"full") if request.body == b"vocab.txt" else request.forward()
    tracker, end = mlflow_run(attempt(tmp_path, experiment.tracking)), ending(model=str(tmp_path / "model"))

    def stored():
        (run,) = experiment.runs()
        files = experiment.client.list_artifacts(run.info.run_id, "model")
        return run.info.status, "finetune.model" in run.data.tags, [file.path for file in files]

    with pytest.raises(Exception, match="507"):
        tracker.finish(end)
    assert stored() == ("FINISHED", False, ["model/model.safetensors"])
    experiment.gate.answer = lambda request: request.forward()
    tracker.finish(end)
    assert stored() == (
        "FINISHED",
        True,
        ["model/MLmodel", "model/config.json", "model/model.safetensors", "model/vocab.txt"],
    )


def test_with_a_bucket_the_event_file_goes_there_and_the_model_comes_from_there(experiment, tmp_path):
    (tmp_path / "weights").write_text("trained")
    with s3_server(tmp_path / "s3") as s3, mock.patch.dict(os.environ, s3.environment):
        upload_file(tmp_path / "weights", f"{s3.url}/out/model/weights")
        channel = attempt(tmp_path, experiment.tracking, output=f"{s3.url}/out/")
        destinations = event_file(channel), mlflow_run(channel)
        channel.append_metrics(1, {"loss": 3})
        for destination in destinations:
            destination.catch_up()
        channel.append_metrics(2, {"loss": 2})
        for destination in destinations:
            destination.finish(ending(model=f"{s3.url}/out/model"))
        download_model(f"{s3.url}/out/tensorboard", tmp_path / "copy/tensorboard")
    assert board(tmp_path / "copy") == {"loss": [(1, 3), (2, 2)]}
    (run,) = experiment.runs()
    experiment.client.download_artifacts(run.info.run_id, "model", str(tmp_path / "copy"))
    assert (tmp_path / "copy/model/weights").read_text() == "trained"


def test_an_event_file_is_completed_once_its_folder_can_be_written(tmp_path):
    channel = attempt(tmp_path, {"tensorboard": True})
    events = event_file(channel)
    (tmp_path / "out").touch()
    channel.append_metrics(1, {"loss": 1})
    with pytest.raises(NotADirectoryError):
        events.catch_up()
    (tmp_path / "out").unlink()
    events.catch_up()
    (written,) = (tmp_path / "out/tensorboard").iterdir()
    os.truncate(written, written.stat().st_size - 5)  # as a full disk leaves it
    channel.append_metrics(2, {"loss": 1e300})
    events.finish(ending(metrics={"loss": 1}, step=1))
    assert board(tmp_path / "out") == {"loss": [(1, 1), (2, math.inf)], "final/loss": [(1, 1)]}


def test_a_line_is_read_once_it_is_whole_and_one_that_no_tracker_takes_is_passed_over(tmp_path):
    channel = WorkerChannel(tmp_path)
    feed = MetricsQueue(channel.metrics_file())
    line = json.dumps({"step": 7, "time": 0, "metrics": {"\udc80": 1}}) + "\n"
    channel.append_metrics(2**63, {"loss": 1})
    with channel.metrics_file().open("a", buffering=1) as file:
        file.write(f'{{"step": 1, "ti\n{line[:9]}')
        assert list(feed.batches()) == []
        file.write(line[9:])
    assert [(point.step, point.metrics) for point in itertools.chain(*feed.batches())] == [(7, {"?": 1})]
    assert list(feed.batches()) == []


@given(st.sets(st.text() | st.text("a./ @_\n") | st.text("ab", min_size=260, max_size=260), max_size=8))
def test_any_names_become_distinct_ones_that_mlflow_takes(chosen):
    names = Names()
    fitted = [names[name] for name in chosen]
    for name in fitted:
        _validate_metric_name(name)
    assert len(set(fitted)) == len(chosen)
    assert all(0 < len(name) <= 250 for name in fitted)


def test_only_the_last_attempt_waits_for_a_server_and_not_for_long():
    assert not gives_up(None, math.inf)
    assert not gives_up(ending(), 0)
    assert gives_up(ending(), PATIENCE_SECONDS)
    assert gives_up(ending(State.KILLED), 0)
    assert gives_up(ending(State.FAILED), 0)


def track_recipe(experiment, folder, recipe, uid):
    """Trains to the end, and then delivers what the tracker would have."""
    channel = attempt(folder, experiment.tracking, recipe=recipe, uid=uid)
    tracker = mlflow_run(channel)
    tracker.catch_up()
    run_here(folder, recipe, channel=channel, uid=uid, provenance={"labels": {"team": "search"}})
    channel.send(end := Ending(state=State.FINISHED, result=channel.read(RunResult).result))
    tracker.finish(end)


def test_a_logged_model_has_its_provenance_and_is_registered_and_loaded(experiment, tmp_path):
    recipe = RunsOfOneJob(tmp_path, tmp_path).recipe
    track_recipe(experiment, tmp_path, recipe, "uid")
    (run,) = experiment.runs()
    assert run.data.tags["finetune.provenance.job.labels.team"] == "search"
    assert json.loads(run.data.tags["finetune.provenance.data"])[0]["rows"] == 24

    os.environ["MLFLOW_TRACKING_URI"] = experiment.gate.server_url
    version = mlflow.register_model(f"runs:/{run.info.run_id}/model", "tickets")
    loaded = mlflow.pyfunc.load_model(f"models:/tickets/{version.version}")
    expected = Predictor(tmp_path / "out/model").for_inputs([{"text": "the film was great"}])[0]
    assert (
        loaded.predict(["the film was great"])
        == loaded.predict(pd.DataFrame({"text": ["the film was great"]}))
        == [expected]
    )

    track_recipe(experiment, tmp_path, recipe, "uid")
    assert [(one.info.status, one.info.end_time) for one in experiment.runs()] == [("FINISHED", run.info.end_time)]


@pytest.mark.parametrize(("starts_over", "statuses"), [(False, ["FINISHED"]), (True, ["KILLED", "FINISHED"])])
def test_an_interrupted_run_is_continued_only_from_its_checkpoint(experiment, tmp_path, starts_over, statuses):
    runs = RunsOfOneJob(tmp_path, tmp_path)
    channel = attempt(tmp_path, experiment.tracking, recipe=runs.recipe)
    run_until_checkpoint(tmp_path, runs.recipe, 2, channel=channel)
    mlflow_run(channel).finish(ending(State.KILLED))
    if starts_over:
        runs.append()
        shutil.rmtree(tmp_path / "out/checkpoints")
    track_recipe(experiment, tmp_path, runs.recipe, "again")
    assert [run.info.status for run in experiment.runs()] == statuses


def test_a_deleted_experiment_says_what_to_do(experiment, tmp_path):
    experiment.client.delete_experiment(experiment.client.create_experiment(experiment.name))
    with pytest.raises(ValueError, match=r"Restore it in MLflow, or give tracking\.mlflow\.experiment another name"):
        mlflow_run(attempt(tmp_path, experiment.tracking)).catch_up()
