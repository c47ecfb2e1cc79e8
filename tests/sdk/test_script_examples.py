"""The examples that bring their own code, on a few rows and with the large models shrunk."""

import ast
import json
import os
import subprocess
import sys

import pytest

from bucket_servers import s3_server
from jobs import ROOT, questions, reviews, write_lines
from notebook import OFFLINE, check_outputs, run_notebook
from shrunk_models import shrink
from training import finetune


def printed_by(example, *arguments, **variables):
    command = [sys.executable, ROOT / "examples/python" / example, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert run.returncode == 0, run.stderr
    return [ast.literal_eval(line) for line in run.stdout.splitlines()]


@pytest.mark.integration
def test_the_notebook_runs_locally(tmp_path):
    shrink("distilbert/distilbert-base-uncased", tmp_path / "model")
    write_lines(tmp_path / "test/train.jsonl", questions(32))
    with s3_server(tmp_path / "s3") as bucket:
        check_outputs(run_notebook(tmp_path, bucket, BACKEND="local", FOLDERS={"data": str(tmp_path)}), bucket)


@pytest.mark.integration
def test_one_function_gives_one_result_at_three_sizes():
    assert printed_by("scaling.py", "local") == [{"processes": count, "slope": 3} for count in (1, 2, 2)]


@pytest.mark.integration
def test_a_custom_model_keeps_its_best_epoch(tmp_path):
    write_lines(tmp_path / "data/train.jsonl", questions(48))
    write_lines(tmp_path / "data/validation.jsonl", questions(21, seed=1))
    encoder = shrink("FacebookAI/roberta-base", tmp_path / "roberta")
    arguments = tmp_path / "data", tmp_path / "out", f"--encoder={encoder}", "--epochs=12", "--rate=0.001"
    (result,) = printed_by("roberta_qa.py", *arguments, HF_DATASETS_CACHE=str(tmp_path / "cache"), **OFFLINE)
    scores = result["f1 by epoch"]
    best = scores.index(max(scores))
    print(scores)
    assert 0 < best < 11, scores
    assert result["f1 of the kept model"] == pytest.approx(scores[best])
    kept, saved = (tmp_path / "out" / folder for folder in ("model", f"checkpoints/checkpoint-{3 * (best + 1)}"))
    assert (kept / "model.safetensors").read_bytes() == (saved / "model.safetensors").read_bytes()


@pytest.mark.integration
def test_a_keras_script_on_a_claim(tmp_path):
    folder = ROOT / "examples/keras"
    volumes = f"--volume=code={folder}", f"--volume=runs={tmp_path}"
    run = finetune("run", folder / "job.yaml", "--json", *volumes, env=os.environ | {"KERAS_HOME": str(tmp_path)})
    assert run.returncode == 0, run.stderr
    status = json.loads(run.stdout)["status"]
    assert status["progress"]["summary"] == "10/10"
    assert status["result"]["model"] == f"{tmp_path}/keras/{status['run']}/model"
    assert status["result"]["metrics"]["accuracy"] > 0.9


def test_a_baseline_under_the_plain_launcher(tmp_path):
    write_lines(tmp_path / "train.jsonl", reviews(100))
    runtime, job = (ROOT / "examples/runtimes/plain.yaml").read_text().split("---\n")
    (tmp_path / "runtime.yaml").write_text(runtime)
    (tmp_path / "job.yaml").write_text(job)
    options = "--json", f"--volume=data={tmp_path}", f"--runtime={tmp_path}/runtime.yaml"
    run = finetune("run", tmp_path / "job.yaml", *options)
    assert run.returncode == 0, run.stderr
    status = json.loads(run.stdout)["status"]
    assert (status["runtime"]["name"], status["result"]["metrics"]["accuracy"] > 0.9) == ("python", True)


def test_two_nodes_fit_a_line_with_no_launcher(tmp_path):
    folder = ROOT / "examples/runtimes"
    run = finetune("run", folder / "none.yaml", f"--volume=code={folder}", f"--volume=runs={tmp_path}")
    assert run.returncode == 0, run.stderr
    (line,) = (json.loads(path.read_text()) for path in tmp_path.glob("fit-line/*/line.json"))
    assert line == pytest.approx({"slope": 3, "intercept": 1}, abs=0.001)
