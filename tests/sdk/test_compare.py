"""`compare`, `get_history`, and tables as data."""

import json
import math
from pathlib import Path

import pytest
from click.testing import CliRunner

from bucket_servers import gcs_server
from client_functions import files_in
from finetune_api.runs import StoredCurves
from finetune_api.status import JobStatus, Result
from finetune_client import Client, Runtime, Unusable
from finetune_client.cli import main
from finetune_client.comparison.ranking import ComparedRun, rank
from finetune_client.history import merged, read_curves
from finetune_client.transfer.folders import LocalFolder
from finetune_trainer.launcher.stored_log import MAX_CURVES, MAX_POINTS, BoundedCurves
from jobs import DATA_VOLUME, ROOT, distinct_reviews, document, script, trainer
from training import changed, new_channel, recipe_for, run_here

RATE = "recipe.training.learningRate"
REPORTING = """\
import os, sys
from finetune_trainer import report_metrics, report_result
attempt = int(os.environ["FINETUNE_ATTEMPT"])
for step in [2] if "ONLY" in os.environ else range(2 * attempt - 1, 2 * attempt + 2):
    report_metrics({"loss": attempt / step, "odd": float("nan")}, step)
report_result({"score $x$": 1})
sys.exit(attempt == 1 and "ONLY" not in os.environ)
"""
WITH_CALLBACK = """\
import torch
from transformers import Trainer, TrainingArguments
from finetune_trainer import output_folder
from finetune_trainer.callback import FineTuneCallback

class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}

rows = [{"x": torch.randn(4), "labels": torch.randn(4)} for _ in range(16)]
arguments = TrainingArguments(output_folder(), max_steps=4, logging_steps=1, eval_strategy="steps", eval_steps=2)
Trainer(Net(4, 4), arguments, train_dataset=rows, eval_dataset=rows, callbacks=[FineTuneCallback()]).train()
"""


def run_of(name, metrics, changes=None, phase="Complete", **spec):
    status = JobStatus(phase=phase, run=name, result=Result(metrics=metrics, model=f"/{name}/model"))
    return ComparedRun.of_job(name, document(name, changes, **spec)["spec"], status)


def test_the_table_has_only_the_settings_that_differ_and_the_best_first():
    runs = [
        run_of("a", {"loss": 0.1, "accuracy": 0.5}, {"spec.recipe.training.epochs": 3}),
        run_of("b", None, {f"spec.{RATE}": 1e-3}, "Running", nodes=2),
        run_of("c", {"loss": 0.3, "accuracy": 0.75}, {"spec.recipe.lora": {}}),
    ]
    comparison = rank(runs, None)
    assert [run.name for run in comparison.runs] == ["c", "a", "b"]
    assert [run.settings[RATE] for run in comparison.runs] == [2e-4, 5e-5, 1e-3]
    lines = str(comparison).splitlines()
    assert set(lines[0].split()) == {"NAME", "STATUS", "nodes", "learningRate", "accuracy", "loss"} | {
        f"lora.{field}" for field in ("rank", "alpha", "dropout")
    }
    assert lines[-2:] == [
        "Best: c, with the highest accuracy. Its model is /c/model",
        "Note: 1 of the 3 runs has not finished.",
    ]


@pytest.mark.parametrize(
    ("changes", "metric", "ranked_by"),
    [
        ({"spec.recipe.task": "text-regression"}, None, "mse"),
        ({"spec.recipe.training.bestMetric": "loss"}, None, "loss"),
        (script(source="pass"), "wer:min", "wer"),
        (script(source="pass"), "loss", "loss"),
    ],
)
def test_a_score_that_is_better_low_ranks_so(changes, metric, ranked_by):
    runs = [run_of(str(value), dict.fromkeys(["accuracy", "mse", "loss", "wer"], value), changes) for value in (2, 1)]
    comparison = rank(runs, metric)
    assert (comparison.metric, comparison.best.name) == (ranked_by, "1")


def test_a_run_that_lacks_the_score_comes_last_and_no_password_is_shown():
    env = [{"name": "DB_PASSWORD", "value": "hunter22"}]
    runs = [
        run_of(name, metrics, script(source="pass"), podTemplate=trainer(env=[*env, {"name": "A", "value": name}]))
        for name, metrics in {"diverged": {"tokens": 9}, "good": {"loss": 1, "tokens": 9}}.items()
    ]
    comparison = rank(runs, None)
    assert (comparison.best.name, comparison.best.settings) == (
        "good",
        {"podTemplate.spec.containers.trainer.env.A": "good"},
    )


def test_the_direction_of_an_unknown_score_is_not_guessed():
    runs = [
        run_of(name, {"wer": 1}, script(command=["train", "--size", name, "--api-key", name * 12])) for name in "ab"
    ]
    comparison = rank(runs, None)
    assert (comparison.best, comparison.runs[0].settings) == (None, {"script.command[2]": "a"})
    for metric, words in (("wer", "wer:min or wer:max"), ("f1", "No run has the score f1. They have wer")):
        with pytest.raises(Unusable, match=words):
            rank(runs, metric)


@pytest.mark.parametrize(("data", "is_noted"), [({"evalFraction": 0.1}, True), ({"eval": "/tmp/a"}, False)])
def test_scores_on_other_examples_are_noted(data, is_noted):
    fields = {f"spec.recipe.data.{field}": value for field, value in data.items()}
    runs = [run_of(str(seed), {"accuracy": seed}, fields | {"spec.recipe.training.seed": seed}) for seed in (1, 2)]
    assert ("not evaluated on the same examples" in str(rank(runs, None))) == is_noted


def test_outputs_are_compared_with_no_cluster(tmp_path, small, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", "absent")
    recipe = recipe_for(
        tmp_path, small, distinct_reviews(160), data={"evalFraction": 0.25}, globalBatchSize=8, epochs=8
    )
    results = [
        run_here(tmp_path, changed(recipe, learningRate=r), f"runs/job/{n}", run=str(n))
        for n, r in enumerate((1e-8, 3e-3))
    ]
    result = CliRunner().invoke(main, ["compare", "runs", "--metric", "loss", "--plot", "curves.svg", "--json"])
    best = json.loads(result.stdout)["runs"][0]
    assert (best["name"], best["settings"], best["metrics"]) == ("job/1", {RATE: 3e-3}, results[1].metrics)
    assert Path(best["model"]).samefile(results[1].model)
    assert all(f"<!-- {text} -->" in Path("curves.svg").read_text() for text in ("job/0", "job/1", "eval_loss"))

    recorded = str(ROOT / "tests/trainer/format-1/held-out/recorded")
    assert CliRunner().invoke(main, ["compare", "runs/job/0", recorded]).exit_code == 0
    for arguments, words in (
        (["./absent"], "There is no output in"),
        ([], "Name jobs"),
        (["runs", "--plot=a"], ".png"),
    ):
        refused = CliRunner().invoke(main, ["compare", *arguments])
        assert (refused.exit_code, words in refused.stderr) == (2, True)


def test_a_later_attempt_replaces_the_steps_that_it_repeats():
    first = StoredCurves(start_time=1, curves={"train/loss": [(1, 9), (2, 9), (3, 9)], "eval/f1": [(3, 0.5)]})
    assert merged([StoredCurves(start_time=2, curves={"train/loss": [(2, 1)]}), first]) == {
        "loss": [(1, 9), (2, 1)],
        "eval_f1": [(3, 0.5)],
    }


def test_stored_curves_are_bounded_and_even(tmp_path):
    curves = BoundedCurves(channel := new_channel(tmp_path))
    for step in range(5 * MAX_POINTS):
        channel.append_metrics(step, {"loss": step, f"name {step}": 0})
    assert curves.size
    stored = StoredCurves.model_validate_json(curves.text()).curves
    steps = [step for step, _ in stored["loss"]]
    assert (len(stored), steps) == (MAX_CURVES, [*range(0, 5 * MAX_POINTS, 8), 5 * MAX_POINTS - 1])


def test_a_scripts_history_spans_its_attempts(tmp_path):
    client = Client("local", runtimes=[Runtime("plain", launcher="plain")])
    name = client.submit(document("history", script(source=REPORTING), runtime="plain", output=str(tmp_path / "out")))
    client.wait_for_job_status(name, polling_interval=0.1)
    losses = {1: 1 / 1, 2: 1 / 2, 3: 2 / 3, 4: 2 / 4, 5: 2 / 5}
    assert client.get_history(name) == [{"step": step, "loss": loss} for step, loss in losses.items()]
    assert client.compare(name, tmp_path / "out", metric="score $x$:max", plot=tmp_path / "a.png").best
    assert len(files_in(client.download_output(name, tmp_path / "copy") / "logs")) == 3

    other = {"env.ONLY": "2", "ifOutputExists": "Overwrite"}
    again = client.submit(client.get_job(name).resource | {"metadata": {"name": "again"}}, overrides=other)
    client.wait_for_job_status(again, polling_interval=0.1)
    assert client.get_history(again) == [{"step": 2, "loss": 1 / 2}]


@pytest.mark.integration
def test_the_callback_gives_a_history(tmp_path):
    client = Client("local")
    name = client.submit(document("callback", script(source=WITH_CALLBACK), output=str(tmp_path)))
    final, rows = client.wait_for_job_status(name).result.metrics["loss"], client.get_history(name)
    assert [(row["step"], math.isfinite(row["loss"]), "eval_loss" in row) for row in rows] == [
        (step, True, step % 2 == 0) for step in (1, 2, 3, 4)
    ]
    assert rows[-1]["eval_loss"] == final


@pytest.mark.integration
@pytest.mark.parametrize("is_in_bucket", [False, True])
def test_a_dataframe_and_a_dataset_are_data(tmp_path, small, is_in_bucket, monkeypatch):
    import datasets
    import pandas

    frame = pandas.DataFrame(distinct_reviews(40)).sample(frac=0.8, random_state=0)
    frame["label"] = frame["label"].astype("category")
    named = datasets.Dataset.from_list(distinct_reviews(20, start=40)).select(range(9, -1, -1))
    data = {"train": named.cast_column("label", datasets.ClassLabel(names=["bad", "good"])), "eval": frame}
    recipe = {"task": "text-classification", "model": small, "data": data, "training": {"maxSteps": 3}}
    with gcs_server(tmp_path / "server") as server:
        for variable, value in server.environment.items():
            monkeypatch.setenv(variable, value)
        client, root = Client("local", volumes={"data": tmp_path}), server.url if is_in_bucket else "/data"
        name = client.train(recipe=recipe, volumes=[DATA_VOLUME], output=f"{root}/runs/$(FINETUNE_RUN)")
        job, rows = client.wait_for_job_status(name), client.get_history(name)
        output = client.download_output(name, tmp_path / "copy")
        compared = client.compare(f"{server.url if is_in_bucket else tmp_path}/runs")
    assert (job.result.train_examples, job.result.eval_examples, compared.best.metrics) == (10, 32, job.result.metrics)
    assert ([row["step"] for row in rows], rows[-1]["eval_accuracy"]) == ([1, 2, 3], job.result.metrics["accuracy"])
    assert ((output / "checkpoints").exists(), (output / "report.html").exists()) == (False, True)
    assert client.predict(output / "model", text="great")["label"] in ("bad", "good")


def test_a_table_that_cannot_be_sent_is_named(tmp_path):
    import datasets
    import pandas

    for table, words in (
        (
            pandas.DataFrame({"text": ["a", "b"], "label": ["x", 1]}),
            "data.train cannot be saved as Parquet.*column label",
        ),
        (datasets.DatasetDict(train=datasets.Dataset.from_list([{"text": "a"}])), "Give one of its splits"),
        (datasets.Dataset.from_list([{"text": "a"}]).with_transform(dict), "has a transform"),
    ):
        with pytest.raises(Unusable, match=words):
            Client("local").train(recipe={"task": "embedding", "model": "a", "data": {"train": table}}, output=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_the_curves_and_the_record_of_format_1_are_read():
    run = ComparedRun.of_output(str(output := ROOT / "tests/sdk/format-1/output"))
    assert (run.metrics, run.settings["script.command"]) == ({"f1": 0.5}, ["python", "train.py", "--size", "2"])
    assert read_curves(LocalFolder(output), run.run, is_recipe=False, is_complete=True) == {"loss": [(1, 1), (2, 0.5)]}
