"""Several real processes that are killed, stopped and resized."""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
from safetensors.torch import load_file

from injected_faults import in_third_step, slow_steps
from jobs import distinct_reviews, reviews, write_lines
from local_runs import job_file, started, workers
from training import changed, checkpoints, finetune, history, recipe_for, run_here, weights_digest
from waiting import eventually


def finish(path):
    run = finetune("run", path, "--json")
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)["status"]


def largest_difference(one, other):
    ours, theirs = (load_file(output / "model/model.safetensors") for output in (one, other))
    # Softmax cancels the key's bias, so its gradient is rounding noise, which AdamW scales up to full steps.
    return max(float((ours[name] - theirs[name]).abs().max()) for name in ours if not name.endswith("key.bias"))


@pytest.fixture(scope="module")
def exact(tmp_path_factory, small):
    """A recipe with nothing random but its seed, and its run in one process. The last batch has two rows."""
    folder = tmp_path_factory.mktemp("exact")
    held_out = str(write_lines(folder / "eval.jsonl", distinct_reviews(2, start=42)))
    settings = {"maxSteps": 40, "globalBatchSize": 8, "dropout": 0, "precision": "fp32", "learningRate": 1e-4}
    recipe = recipe_for(folder, small, distinct_reviews(42), data={"eval": held_out}, bestMetric="loss", **settings)
    return recipe, run_here(folder, recipe), folder / "out"


@pytest.mark.parametrize("processes", [2, 3])
def test_any_number_of_processes_gives_the_same_weights(exact, tmp_path, processes):
    recipe, alone, output = exact
    result = finish(job_file(tmp_path, recipe, processesPerNode=processes, output=str(tmp_path / "out")))["result"]
    assert (result["step"], result["evalExamples"]) == (alone.step, 2)
    assert result["metrics"] == pytest.approx(alone.metrics, abs=1e-4)
    assert largest_difference(tmp_path / "out", output) < 2e-5


def test_an_interrupted_run_resumes_at_another_size(exact, tmp_path):
    recipe, _, unbroken = exact
    output = tmp_path / "out"
    with started(job_file(tmp_path, recipe, slow_steps(0.5), nodes=2, output=str(output))) as run:
        run.send_signal(signal.SIGINT)
        assert "Run it again to resume" in run.communicate()[1]
    stopped_at = max(checkpoints(output))
    assert stopped_at < 40

    status = finish(job_file(tmp_path, recipe, processesPerNode=3, output=str(output)))
    assert (status["attempts"][0]["resumedFromStep"], status["progress"]["checkpointStep"]) == (stopped_at, 40)
    losses = [[line["loss"] for line in history(folder) if "loss" in line] for folder in (output, unbroken)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert largest_difference(output, unbroken) < 2e-5


def test_sigterm_to_one_node_saves_at_a_step_that_all_agree_on(tmp_path, small):
    recipe = recipe_for(tmp_path, small, reviews(64), epochs=10_000)
    with started(job_file(tmp_path, recipe, nodes=2, output=str(tmp_path / "out"), backoffLimit=0)) as run:
        next(worker for worker in workers(run) if worker.environ()["RANK"] == "1").parent().parent().terminate()
        printed, log = run.communicate()
    (step,) = checkpoints(tmp_path / "out")
    assert sorted(re.findall(r"\d rank (\d): .*saved and stopped at step (\d+)", log)) == [
        ("0", str(step)),
        ("1", str(step)),
    ]
    assert json.loads(printed)["status"]["attempts"][0]["message"] == "On node-1, the launcher was told to stop."


@pytest.mark.integration
def test_killing_three_processes_at_random_moments_changes_no_bit(tmp_path, small):
    settings = {"maxSteps": 45, "globalBatchSize": 8, "saveEverySteps": 2, "learningRate": 1e-3, "dropout": 0.1}
    recipe = recipe_for(tmp_path, small, reviews(64), data={"evalFraction": 0.2}, **settings)
    finish(job_file(tmp_path, recipe, processesPerNode=3, output=str(tmp_path / "unbroken")))

    output, chance = tmp_path / "out", random.Random(0)
    with started(job_file(tmp_path, recipe, slow_steps(0.1), processesPerNode=3, output=str(output))) as run:
        for step in sorted(chance.sample(range(2, 30, 8), 3)):
            # A checkpoint's folder appears as its save begins, so some of the moments fall within one.
            eventually(lambda step=step: max(checkpoints(output), default=0) >= step and workers(run), 120, 0.005)
            time.sleep(chance.uniform(0, 0.2))
            ranks = workers(run)
            for victim in chance.sample(ranks, chance.choice([1, 3])):
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.kill()
            eventually(lambda ranks=ranks: not set(ranks) & set(workers(run)))
        status = json.loads(run.communicate()[0])["status"]

    assert (status["phase"], status["restarts"]) == ("Complete", 3)
    assert status["attempts"][-1]["resumedFromStep"] > 0
    assert (weights_digest(output), history(output)) == (
        weights_digest(tmp_path / "unbroken"),
        history(tmp_path / "unbroken"),
    )


def test_a_signal_that_is_delivered_twice_is_one_request_to_stop(tmp_path, small):
    """`timeout` signals its child, and then its process group."""
    recipe = recipe_for(tmp_path, small, reviews(64), epochs=10_000)
    with started(job_file(tmp_path, recipe, slow_steps(0.5), output=str(tmp_path / "out"))) as run:
        for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
            run.send_signal(number)
            time.sleep(0.02)
        run.communicate()
    assert len(list(tmp_path.glob("out/checkpoints/*/manifest.json"))) == 1


def test_a_local_client_whose_script_ends_saves_a_checkpoint(tmp_path, small):
    """In a new process, since the order of exit handlers depends on what has been used before."""
    recipe = recipe_for(tmp_path, small, reviews(64), epochs=10_000)
    program = f"""\
from finetune_client import Client
client = Client("local")
name = client.train(recipe={recipe!r}, output={str(tmp_path / "out")!r})
assert any("step 1/" in line for line in client.get_job_logs(name, follow=True))
"""
    (tmp_path / "tmp").mkdir()
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"TMPDIR": str(tmp_path / "tmp")})
    assert len(list(tmp_path.glob("out/checkpoints/*/manifest.json"))) == 1
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.integration
def test_a_run_with_no_output_keeps_its_model_and_only_overwrite_replaces_it(tmp_path, small):
    recipe = recipe_for(tmp_path, small, reviews(8), maxSteps=1)

    def run(recipe, *options):
        return finetune("run", job_file(tmp_path, recipe, discardOutput=False), *options, cwd=tmp_path)

    assert run(recipe).stdout.endswith(f"{tmp_path}/runs/job/model\n")
    first = weights_digest(tmp_path / "runs/job")
    again = run(recipe)
    assert ("has already finished" in again.stderr, "trained  1 steps on 8 examples" in again.stdout) == (True, True)
    assert run(changed(recipe, seed=1), "--overwrite").returncode == 0
    assert weights_digest(tmp_path / "runs/job") != first


@pytest.mark.integration
def test_running_out_of_memory_once_ddp_expects_gradients_restarts_the_ranks_at_no_retry(tmp_path, exact):
    """Repeating the step in place would all-reduce once more on this rank than on the other."""
    recipe, _, alone = exact
    task = "sys.modules['finetune_trainer.tasks.text_classification.task'].Classification"
    cramped = "mock.patch.object(task, 'loss_sum', side_effect=sys.modules['torch'].OutOfMemoryError).start()"
    fault = f"from unittest import mock; task = {task}; os.environ['FINETUNE_ATTEMPT'] == '1' and {cramped}"
    path = job_file(tmp_path, recipe, in_third_step(1, fault), nodes=2, backoffLimit=0, output=str(tmp_path / "out"))
    first, _ = finish(path)["attempts"]
    assert "resumes with smaller micro-batches" in first["message"]
    assert largest_difference(tmp_path / "out", alone) < 1e-5
