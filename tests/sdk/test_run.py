"""`finetune run`, with real launchers and ranks."""

import contextlib
import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from injected_faults import slow_steps
from jobs import DATA_VOLUME, ROOT, questions, reviews
from local_runs import is_alive, job_file, started, workers
from training import FINETUNE, finetune, predictions, recipe_for, run_here
from waiting import eventually


def test_two_nodes_of_two_processes_train_as_one_process_does(tmp_path, small):
    # 9 rows in batches of 7 leave two ranks without a row, and so do 3 evaluation examples.
    settings = {"epochs": 2, "globalBatchSize": 7, "dropout": 0, "learningRate": 1e-4, "precision": "fp32"}
    recipe = recipe_for(tmp_path, small, questions(12), "question-answering", {"evalFraction": 0.25}, **settings)
    alone = run_here(tmp_path, recipe, "alone")

    recipe["data"]["train"] = "/data/train.jsonl"
    recipe["training"]["microBatchSize"] = 1
    odd = "out $1 $$ `x` 語"
    path = job_file(tmp_path, recipe, nodes=2, processesPerNode=2, volumes=[DATA_VOLUME], output=f"/data/{odd}")
    run = finetune("run", path, "--volume", f"data={tmp_path}", "--json")

    assert run.returncode == 0, run.stderr
    printed = json.loads(run.stdout)
    assert printed["spec"]["output"] == f"/data/{odd}"
    status = printed["status"]
    assert (status["phase"], status["progress"]["summary"]) == ("Complete", "4/4")
    assert status["result"]["metrics"] == pytest.approx(alone.metrics, abs=1e-4)
    assert predictions(tmp_path / odd) == predictions(tmp_path / "alone")
    ours, theirs = (load_file(tmp_path / name / "model/model.safetensors") for name in (odd, "alone"))
    # Softmax cancels these biases, so their gradient is rounding noise, which AdamW scales up to full steps.
    compared = [name for name in ours if not name.endswith(("key.bias", "qa_outputs.bias", "1.output.LayerNorm.bias"))]
    assert max((ours[name] - theirs[name]).abs().max() for name in compared) < 2e-5
    for rank in range(4):
        assert f"WORLD_SIZE=4 RANK={rank} LOCAL_RANK={rank % 2}" in run.stderr


def test_a_terminal_gets_a_bar_and_stdout_a_summary(tmp_path, small):
    path = job_file(tmp_path, recipe_for(tmp_path, small, reviews(64), maxSteps=60, logEverySteps=25), slow_steps(0.04))
    (tmp_path / "tokenize.py").write_text("raise SystemExit('the working folder is on the path')")
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    command = [FINETUNE[0], "-P", *FINETUNE[1:], "run", path]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, text=True, cwd=tmp_path, env=environment
    ) as run:
        os.close(terminal)
        drawn = b""
        with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as output:
            while chunk := output.read(65536):
                drawn += chunk
        summary = run.stdout.read()
    assert run.returncode == 0, drawn
    assert " left" in drawn.decode()
    assert "step 50/60, epoch" in drawn.decode()
    assert summary.startswith("job is complete.\n  trained  60 steps on 64 examples in ")
    assert summary.endswith("not kept, because spec.output is not set\n")


def test_bad_input_fails_at_once_with_its_cause(tmp_path, small):
    recipe = recipe_for(tmp_path, small, [{"body": "a", "label": 1}])
    run = finetune("run", job_file(tmp_path, recipe, nodes=2), "--json")
    status = json.loads(run.stdout)["status"]
    failed = status["conditions"][-1]
    assert (run.returncode, failed["type"], failed["reason"], status["restarts"]) == (1, "Failed", "InvalidInput", 0)
    assert "has no text column" in failed["message"]
    assert "Traceback" not in run.stderr


def test_a_gpu_job_does_not_train_on_the_cpu(tmp_path, small):
    path = job_file(tmp_path, recipe_for(tmp_path, small, reviews(8)), resources={"limits": {"nvidia.com/gpu": 1}})
    run = finetune("run", path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (run.returncode, run.stdout) == (1, "")
    assert "job failed (InvalidInput): The job needs 1 of nvidia.com/gpu" in run.stderr


def test_a_killed_rank_is_named_and_all_nodes_start_again(tmp_path, small):
    recipe = recipe_for(tmp_path, small, reviews(64), maxSteps=60)
    with started(job_file(tmp_path, recipe, slow_steps(0.05), nodes=2)) as run:
        next(worker for worker in workers(run) if worker.environ()["RANK"] == "1").kill()
        status = json.loads(run.communicate()[0])["status"]
    assert (status["phase"], status["restarts"], status["failures"]) == ("Complete", 1, 1)
    assert status["attempts"][0]["message"].startswith("On node-1, rank 1 was killed by SIGKILL")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["interrupt", "kill"])
def test_ending_the_command_ends_its_nodes(tmp_path, small, number, code):
    with started(job_file(tmp_path, recipe_for(tmp_path, small, reviews(64), epochs=10_000))) as run:
        run.send_signal(number)
        run.communicate()
        assert run.returncode == code


def test_a_worker_that_is_still_starting_ends_with_its_launcher(tmp_path, small):
    path = job_file(tmp_path, recipe_for(tmp_path, small, reviews(8)), backoffLimit=0)
    with psutil.Popen([*FINETUNE, "run", path]) as run:
        (starting,) = eventually(lambda: [child for child in run.children(recursive=True) if child.ppid() != run.pid])
        starting.parent().kill()
    assert run.returncode == 1
    eventually(lambda: not is_alive(starting))


@pytest.mark.integration
def test_the_demo_learns(tmp_path):
    environment = os.environ | {"PATH": f"{Path(FINETUNE[0]).parent}:{os.environ['PATH']}"}
    demo = subprocess.run([ROOT / "examples/demo/local.sh", tmp_path], capture_output=True, text=True, env=environment)
    assert demo.returncode == 0, demo.stderr
    assert "Rows are packed" in demo.stderr
    printed = demo.stdout
    accuracy = next(float(line.split()[1]) for line in printed.splitlines() if "accuracy" in line)
    assert accuracy > 0.95
    assert printed.endswith("It goes to: delivery\n")


def test_the_process_that_forks_the_ranks_never_touches_cuda():
    """A forked process cannot use CUDA once its parent has initialised it."""
    program = """\
import sys, torch
def forbidden(*_):
    raise SystemExit("CUDA would be initialised before the fork")
torch.cuda._lazy_init = torch.cuda.current_device = torch.cuda.get_device_capability = forbidden
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
from finetune_trainer import worker
worker.import_trainer()
assert "transformers.modeling_utils" in sys.modules
"""
    subprocess.run([FINETUNE[0], "-c", program], check=True)
