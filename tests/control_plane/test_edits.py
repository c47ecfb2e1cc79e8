"""Which edits the API server takes, and what the operator and Helm make of a job that has finished."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobs import DATA_VOLUME, document, script
from kube import helm
from played_pods import ended, failed
from simulation import SUCCESS
from waiting import eventually

FIXED = {"spec.output": "/data/out", "spec.volumes": [DATA_VOLUME]}
PER_RUN = FIXED | {"spec.output": "/data/$(FINETUNE_JOB)/$(FINETUNE_RUN)"}
LONGER = {"spec.recipe.training.epochs": 9}


def finish(space, state):
    space.set_trainer(space.await_pods(1)[0], state)
    eventually(lambda: "completionTime" in space.get("ftj", "job")["status"])


def refusal(space, changes):
    return space.apply(document(changes=changes), "--dry-run=server", check=False).stderr


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (FIXED, FIXED | LONGER, "would write to the same output: end output with /$(FINETUNE_RUN)"),
        (FIXED | script(source="1"), FIXED | script(source="2"), "would write to the same output"),
        ({}, FIXED, "output and volumes can change only together with runId"),
        (FIXED, {"spec.volumes": [DATA_VOLUME]}, "output and volumes can change only together with runId"),
        (PER_RUN, PER_RUN | {"spec.volumes": [DATA_VOLUME | {"claimName": "b"}]}, "output and volumes can change only"),
    ],
)
def test_some_edits_need_a_new_run_id(space, before, after, message):
    space.apply(document(changes=before))
    assert message in refusal(space, after)
    assert refusal(space, before | {"spec.nodes": 2}) == refusal(space, after | {"spec.runId": "2"}) == ""


@pytest.mark.parametrize(("before", "after"), [(PER_RUN, PER_RUN), (FIXED, PER_RUN), (PER_RUN, FIXED)])
def test_a_recipe_changes_freely_where_its_run_gets_another_output(space, before, after):
    space.apply(document(changes=before))
    assert refusal(space, after | LONGER) == ""


@pytest.mark.parametrize("variable", ["$(RUN)", "${FINETUNE_RUN}", "$FINETUNE_JOB"])
def test_an_unknown_variable_is_refused(space, variable):
    assert "spec.output: Invalid value" in refusal(
        space, PER_RUN | {"spec.output": f"/data/$(FINETUNE_RUN)/{variable}"}
    )


def test_an_edit_that_would_write_over_finished_work_is_refused(space):
    space.apply(document(changes=FIXED))
    finish(space, ended(0, SUCCESS))
    again = FIXED | {"spec.runId": "2"}
    assert "spec.output holds this job's finished work" in refusal(space, again | LONGER)
    allowed = [{}, LONGER | PER_RUN, LONGER | {"spec.ifOutputExists": "Overwrite"}]
    assert [refusal(space, again | changes) for changes in allowed] == ["", "", ""]


def test_a_time_to_live_deletes_the_job(space):
    space.apply(document(changes=FIXED, ttlSecondsAfterFinished=2))
    finish(space, failed("InvalidInput"))
    eventually(lambda: not space.get("ftj")["items"])


@pytest.mark.parametrize(
    ("state", "code"), [(failed("InvalidInput"), 1), (ended(0, SUCCESS), 0)], ids=["fails", "ends"]
)
def test_helm_waits_for_a_job_and_fails_with_it(space, tmp_path, state, code):
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: job, version: 1.0.0}")
    (tmp_path / "templates/job.yaml").write_text(json.dumps(document(changes=FIXED)))
    with ThreadPoolExecutor() as pool:
        options = ["--namespace", space.name, "--wait", "--timeout=60s"]
        install = pool.submit(helm, "install", "job", tmp_path, *options, check=False)
        space.await_pods(1)
        space.await_reason("Unschedulable")
        assert not install.done()
        finish(space, state)
        assert (install.result().returncode, "status: Failed" in install.result().stderr) == (code, bool(code))
