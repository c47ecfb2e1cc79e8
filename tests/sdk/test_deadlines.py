"""Real ranks that hang, raise or are slow."""

import json

import pytest

import injected_faults
from jobs import reviews
from local_runs import job_file
from training import checkpoints, finetune, recipe_for


def run_with(folder, fault, recipe, **spec):
    run = finetune("run", job_file(folder, recipe, fault, backoffLimit=0, output=str(folder / "out"), **spec), "--json")
    return json.loads(run.stdout)["status"], run.stderr


def test_a_rank_that_hangs_is_named_and_every_stack_is_logged(tmp_path, small):
    recipe, hang = recipe_for(tmp_path, small, reviews(8)), injected_faults.in_third_step(1, "time.sleep(600)")
    status, log = run_with(tmp_path, hang, recipe, nodes=2, stallTimeoutSeconds=10)
    (attempt,) = status["attempts"]
    assert attempt["reason"] == "Stalled"
    assert attempt["message"].startswith(
        "On node-1, rank 1 made no progress for 10 s, in injected_fault (sitecustomize.py"
    )
    for node in ("[node-0]", "[node-1]"):
        assert any(line.startswith(node) and "train_step.py" in line for line in log.splitlines()), log
    assert list(checkpoints(tmp_path / "out")) == [2], "rank 0 saves what it has when its peer goes"


def test_a_rank_that_never_joins_is_named(tmp_path, small):
    recipe, hang = recipe_for(tmp_path, small, reviews(8)), injected_faults.while_importing(0, "time.sleep(600)")
    (attempt,) = run_with(tmp_path, hang, recipe, startupDeadlineSeconds=12)[0]["attempts"]
    assert attempt["reason"] == "StartupDeadlineExceeded"
    assert attempt["message"].startswith("On node-0, rank 0 did not join within 12 s, in injected_fault")


@pytest.mark.integration
def test_tokenising_that_outlasts_every_time_out_is_no_stall_and_is_done_once(tmp_path, small):
    recipe = recipe_for(tmp_path, small, reviews(7 * 1024), data={"cacheDir": str(tmp_path / "cache")}, maxSteps=1)
    status, log = run_with(tmp_path, injected_faults.slow_tokenising(3), recipe, nodes=2, stallTimeoutSeconds=10)
    assert status["phase"] == "Complete", log
    assert len(list(tmp_path.glob("cache/prepared/*"))) == 1
