"""The planner, on a job's second run and on its tenth."""

import pytest

from finetune_api.messages import Assignment
from jobs import document, job
from simulation import RESULT, Simulation

OUTPUT = "/data/$(FINETUNE_JOB)/$(FINETUNE_RUN)"


def recipe(**training):
    return document()["spec"]["recipe"] | {"training": training}


def started(**spec):
    return Simulation(**{"nodes": 1, "output": OUTPUT, "recipe": recipe()} | spec).run()


def complete(sim):
    sim.run().succeed(0)
    sim.settle()
    return sim.status.run


def given(sim, name):
    return next(x["value"] for x in sim.manifests[sim.pod(0).name]["spec"]["containers"][0]["env"] if x["name"] == name)


def assignment(sim):
    return Assignment.model_validate_json(given(sim, "FINETUNE_ASSIGNMENT"))


def true_conditions(sim):
    return {condition.type for condition in sim.status.conditions if condition.status == "True"}


@pytest.mark.parametrize(
    ("run_id", "name"),
    [(None, "ff0249a0"), ("Week 52/2026, take Nº 2", "week-52-2026-take-n-8fc9c186"), ("語", "be70f0e4")],
)
def test_a_name_is_a_folders_and_no_release_may_change_it(run_id, name):
    assert job(runId=run_id, nodes=3).run == name


def test_an_edit_starts_a_run_beside_the_old_one_and_a_revert_finds_the_old_output():
    sim = started()
    first = complete(sim)
    sim.edit(recipe=recipe(learningRate=1e-3))
    sim.run().fail(0, "Diverged")
    sim.settle()
    second = sim.status.run
    assert given(sim, "FINETUNE_OUTPUT") == sim.status.output == f"/data/job/{second}" != f"/data/job/{first}"
    assert [(run.run, run.phase, run.model, run.metrics) for run in sim.status.runs] == [
        (first, "Complete", RESULT.model, RESULT.metrics)
    ]

    sim.edit(recipe=recipe())
    sim.run()
    assert (given(sim, "FINETUNE_OUTPUT"), assignment(sim).completed_before) == (f"/data/job/{first}", True)
    assert (complete(sim), [(run.run, run.phase) for run in sim.status.runs]) == (first, [(second, "Failed")])


def test_an_edit_during_a_run_waits_for_its_pods_to_save():
    sim = started()
    old = sim.pod(0).name
    sim.edit(recipe=recipe(seed=1))
    decided = sim.step()
    assert (decided.delete, list(decided.create), list(sim.step().create)) == ([old], [], [])
    assert (sim.run().status.runs[0].phase, sim.status.attempts[0].reason) == ("Stopped", "SpecChanged")


def test_only_the_latest_ten_runs_are_listed():
    sim = started()
    for week in range(12):
        complete(sim)
        sim.edit(runId=str(week))
    assert [run.run_id for run in sim.run().status.runs] == [str(week) for week in range(10, 0, -1)]


def test_only_a_new_run_id_of_an_unfinished_run_offers_its_output():
    sim = started()
    outputs = []
    for run_id in "ab":
        outputs.insert(0, sim.status.output)
        sim.edit(runId=run_id)
        assert assignment(sim.run()).unfinished_outputs == outputs
    for edit in ({"runId": "c", "recipe": recipe(seed=1)}, {"runId": "d", "output": "/data/other/$(FINETUNE_RUN)"}):
        sim.edit(**edit)
        assert assignment(sim.run()).unfinished_outputs is None
    complete(sim)
    sim.edit(runId="e")
    assert assignment(sim.run()).unfinished_outputs is None


def as_stored_by_the_last_release(sim):
    sim.job = sim.job.model_copy(update={"status": sim.status.replace(run=None, output=None)})
    return sim


def test_a_run_that_took_the_variables_for_text_keeps_its_path():
    sim = as_stored_by_the_last_release(started())
    assert (sim.settle().delete, sim.status.run, sim.status.runs) == ([], sim.job.spec.run_name(None), None)
    sim.change(0, disruption="evicted")
    assert given(sim.run(), "FINETUNE_OUTPUT") == OUTPUT.replace("$", "$$")


@pytest.mark.parametrize("output", [OUTPUT, "/data/other"])
@pytest.mark.parametrize("generation", [1, 2], ids=["unseen", "seen by the old operator"])
def test_an_edit_during_the_upgrade_does_not_get_the_old_result(output, generation):
    sim = started(output="/data/out")
    complete(sim)
    as_stored_by_the_last_release(sim).edit(recipe=recipe(seed=1), output=output)
    sim.job = sim.job.model_copy(update={"status": sim.status.replace(observed_generation=generation)})
    assert (sim.run().status.result, sim.status.runs[0].model) == (None, RESULT.model)


def test_an_earlier_run_keeps_its_model_until_a_later_one_has_written_over_it():
    sim = started(output="/data/out", ifOutputExists="Overwrite")
    complete(sim)
    sim.edit(runId="2", recipe=recipe(seed=1))
    assert sim.run().status.runs[0].model == RESULT.model
    complete(sim)
    assert (sim.status.runs[0].model, sim.status.runs[0].metrics) == (None, RESULT.metrics)


def test_the_provenance_has_what_people_wrote_and_fits_into_a_variable():
    annotations = {"ticket": "ML-7", "kubectl.kubernetes.io/last-applied-configuration": "{}", "huge": "語" * 70_000}
    sim = started(changes={"metadata.labels": {"team": "search"}, "metadata.annotations": annotations})
    image = sim.status.runtime.spec["image"]
    assert assignment(sim).provenance == {
        "image": image,
        "labels": {"team": "search"},
        "annotations": {"ticket": "ML-7"},
    }


def test_a_time_to_live_deletes_the_job_when_it_is_due_unless_a_new_run_has_begun():
    sim = started()
    sim.edit(ttlSecondsAfterFinished=60)
    assert sim.settle().delete == []
    complete(sim)
    assert (sim.plan().delete_job, (sim.plan().wake_at - sim.now).seconds) == (False, 60)
    sim.wait(60)
    assert sim.plan().delete_job
    sim.edit(runId="again")
    assert not sim.plan().delete_job


def test_flux_and_helm_see_a_job_as_in_progress_failed_or_done():
    sim = started(runtime="absent")
    assert true_conditions(sim) == {"Stalled"}
    sim.edit(runtime="torch-cpu")
    assert true_conditions(sim.run()) == {"Running", "Reconciling"}
    sim.fail(0, "InvalidInput")
    sim.settle()
    assert true_conditions(sim) == {"Failed", "Stalled"}
    sim.edit(runId="again")
    complete(sim)
    assert true_conditions(sim) == {"Complete"}
