"""`finetune check`. How near its time and memory come is in `benchmarks/check.py`."""

import json
import shutil
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from client_functions import files_in
from finetune_api.check import REPORT_FILE, CheckReport, CheckRequest
from finetune_api.recipe import Recipe
from finetune_api.tasks import TASKS
from finetune_api.validation import parse
from finetune_client import Client, ClientError
from finetune_client.cli import main
from finetune_trainer import check_recipe
from finetune_trainer.run_recipe import RunConfig
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.lock import Writer
from jobs import DATA_VOLUME, EXAMPLES, distinct_reviews, document, script
from local_runs import job_file
from training import changed, finetune, new_channel, recipe_for, run_here

TARGETS = {
    "text-classification": "0",
    "question-answering": "{city}",
    "token-classification": "the/O the/O the/O the/O the/O the/O plot/O was/O {mood}/B-mood in/O paris/B-city",
    "multi-label-classification": "travel",
    "text-regression": "5000",
}


def checked(folder, recipe, **request):
    channel = new_channel(folder)
    usual = {"output": str(folder / "out"), "is_for_this_machine": True, "processes": 1, "uses_accelerator": False}
    (trial := channel.folder / "trial").mkdir()
    wanted = CheckRequest(folder=str(trial), start_time=time.time(), **usual | request)
    config = RunConfig(parse(Recipe, recipe), None, Writer(job="job", uid="check", attempt=1))
    check_recipe.check_recipe(config, wanted, World(0, 1, torch.device("cpu")), channel)
    return CheckReport.model_validate_json((trial / REPORT_FILE).read_bytes())


@pytest.fixture(autouse=True)
def _only_this_process(monkeypatch):
    monkeypatch.setattr(check_recipe, "node_bytes", lambda: 1)


@pytest.mark.parametrize("task", TASKS)
def test_every_task_is_tried_and_a_row_is_shown(tmp_path, model_for, task):
    rows = EXAMPLES[task](90)
    held_out = recipe_for(tmp_path / "eval", "", EXAMPLES[task](90)[78:])["data"]["train"]
    recipe = recipe_for(tmp_path, model_for(task), rows[:48], task, {"eval": held_out}, globalBatchSize=16, epochs=2)
    report = checked(tmp_path, changed(recipe, bestMetric="loss"))
    assert not (tmp_path / "out").exists()
    result = run_here(tmp_path, recipe)
    assert (report.train_examples, report.eval_examples, report.total_steps) == (
        *(result.train_examples, result.eval_examples, result.step),
    )
    assert (report.steps_taken > 1, report.row.tokens > 3) == (True, True)
    city, mood = rows[0].get("answers", {}).get("text", [""])[0].lower(), rows[0].get("tokens", "??!")[-3]
    assert report.row.target == (TARGETS[task].format(city=city, mood=mood) if task in TARGETS else None)
    assert ("⟦" in report.row.text) == (task == "text-generation")


def test_the_time_is_the_sum_of_what_a_run_repeats(tmp_path, small, monkeypatch):
    timings = check_recipe.Timings(7, 0.01, evaluation=3, per_example=0.5, overlapped_save=2, last_save=1, export=4)
    monkeypatch.setattr(check_recipe._DryRun, "run", lambda _: timings)
    rows = [{"text": "the film was great", "label": 0}, {"text": "the plot was dull", "label": 1}]
    files = {"eval": recipe_for(tmp_path / "eval", "", distinct_reviews(4))["data"]["train"]}
    recipe = recipe_for(tmp_path, small, rows, data=files | {"predict": files["eval"]}, epochs=100, evalEverySteps=30)
    report = checked(tmp_path, changed(recipe, saveEverySteps=50))
    assert (report.total_tokens, dict(report.expected_seconds)) == (
        100 * 2 * 6,
        {"total": 40, "start": 7, "training": 12, "evaluation": 4 * 3 + 4 * 0.5, "saving": 2 + 1 + 4},
    )


def test_the_output_is_judged_as_the_run_would_and_not_changed(tmp_path, small):
    recipe = recipe_for(tmp_path, small, distinct_reviews(16), maxSteps=2)
    run_here(tmp_path, recipe)
    before = files_in(tmp_path / "out")
    assert "holds this run's model already" in checked(tmp_path, recipe).notes[0]
    with pytest.raises(InvalidInput, match="holds the finished model of another run"):
        checked(tmp_path, changed(recipe, maxSteps=3))
    with pytest.raises(InvalidInput, match="The export would replace"):
        checked(tmp_path, recipe | {"model": str(tmp_path / "out/model")})
    with pytest.raises(InvalidInput, match="is no folder that you can write to"):
        checked(tmp_path, recipe, output=str(tmp_path / "train.jsonl/out"))
    assert files_in(tmp_path / "out") == before


def test_a_large_model_for_other_hardware_is_only_counted(tmp_path, small_chat):
    large = tmp_path / "large"
    large.mkdir()
    for name, content in files_in(Path(small_chat)).items():
        if not name.endswith(".safetensors"):
            (large / name).write_bytes(content)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    (large / "config.json").write_text(json.dumps(json.loads((large / "config.json").read_text()) | sizes))
    (large / "model.safetensors").touch()
    recipe = recipe_for(tmp_path, str(large), EXAMPLES["text-generation"](8), "text-generation")
    report = checked(tmp_path, recipe, is_for_this_machine=False, processes=8, uses_accelerator=True)
    assert (report.parameters > 5e9, report.state_bytes) == (True, 16 * report.parameters)
    assert report.state_bytes / 8 < report.sharded_state_bytes < report.state_bytes / 4
    assert (report.steps_taken, report.expected_seconds, report.peak_memory_bytes) == (0, None, None)


def test_of_a_script_only_the_spec_is_checked(tmp_path):
    (job := tmp_path / "job.yaml").write_text(json.dumps(document(changes=script(source="1 / 0"), output="/lost")))
    lines = CliRunner().invoke(main, ["check", str(job)]).stdout.splitlines()
    assert [line.split(":")[0] for line in lines] == [
        "job passes the check, with 1 warning.",
        "Warning (RefusedOnACluster)",
        "Note",
    ]


@pytest.mark.integration
def test_two_nodes_are_tried_as_they_would_run(tmp_path, small):
    recipe = recipe_for(tmp_path, small, distinct_reviews(64), data={"evalFraction": 0.25})
    limits = {"limits": {"memory": "200Mi"}}
    job = job_file(
        tmp_path, recipe, nodes=2, output=str(tmp_path / "out"), resources=limits, tracking={"tensorboard": True}
    )
    report = json.loads(finetune("check", job, "--json", "--set", "recipe.training.sharding=full").stdout)
    assert report["hardware"].startswith("2 processes")
    assert 200 * 2**20 < report["peakMemoryBytes"] < 2**31
    assert {"OverMemoryLimit", "RefusedOnACluster"} <= {warning["reason"] for warning in report["warnings"]}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.yaml", "train.jsonl"]


@pytest.mark.integration
def test_a_job_for_gpus_gets_no_time_and_a_bad_one_its_cause(tmp_path, small):
    recipe = recipe_for(tmp_path, small, distinct_reviews(16))
    job = job_file(tmp_path, recipe, nodes=40, resources={"limits": {"nvidia.com/gpu": 8}})
    said = finetune("check", job).stdout
    assert "asks for 320 of nvidia.com/gpu, which this machine lacks. Its steps were tried on the CPU" in said
    assert ("first row" in said, "  time" in said, "peak memory" in said) == (True, False, False)
    with pytest.raises(ClientError, match=r"job would fail \(InvalidInput\): .*absent"):
        Client("local").check(document(recipe=recipe), overrides={"recipe.data.columns.text": "absent"})


@pytest.mark.integration
def test_a_dataframe_is_checked_without_being_stored(tmp_path, small):
    import pandas

    shutil.copytree(small, tmp_path / "model")
    job = document(changes={"spec.recipe.model": "/data/model"}, volumes=[DATA_VOLUME], output="/data/runs/a")
    job["spec"]["recipe"]["data"] = {"trainFiles": [pandas.DataFrame(distinct_reviews(16))]}
    report = Client("local", volumes={"data": tmp_path}).check(job)
    assert (report.train_examples, "RefusedOnACluster" in str(report.warnings)) == (16, False)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
