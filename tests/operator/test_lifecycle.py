"""The planner, from a new job to a finished one."""

from dataclasses import replace

import pytest

from finetune_api.status import JobStatus, Progress
from finetune_operator.planner.observation import Claim, Problem, Report
from finetune_operator.planner.pod_spec import spec_digest
from jobs import pod_spec, script
from simulation import RESULT, Simulation

RUNNING = {"Running": "True", "Reconciling": "True"}


def conditions(sim):
    return {condition.type: condition.status for condition in sim.status.conditions}


def test_a_job_runs_to_completion():
    sim = Simulation()
    assert [manifest["kind"] for manifest in sim.step().create] == ["Service", "Pod", "Pod"]
    assert sim.state == ("Pending", "Starting")

    sim.run()
    assert (sim.state, sim.status.ready_nodes, conditions(sim)) == (("Running", "Training"), 2, RUNNING)

    sim.succeed(0)
    sim.settle()
    assert sim.status.phase == "Running", "success needs every node"

    sim.wait(60)
    sim.succeed(1)
    sim.settle()
    assert conditions(sim) == {"Running": "False", "Complete": "True"}
    assert (sim.status.result, sim.status.progress.summary) == (RESULT, "4/4")
    assert (sim.status.completion_time - sim.status.start_time).seconds == 60
    assert [event.reason for event in sim.events] == ["Starting", "Training", "Succeeded"]


def test_a_settled_job_needs_no_write_however_much_time_passes():
    sim = Simulation().run()
    sim.wait(3600)
    decided = sim.plan()
    assert (decided.status, [*decided.events, *decided.create, *decided.delete]) == (sim.status, [])


def test_a_status_survives_storage():
    sim = Simulation().run()
    assert JobStatus.model_validate(sim.status.to_json()) == sim.status


def test_the_digest_of_a_stored_job_never_changes():
    """Another value would restart every running job when the operator is upgraded."""
    assert spec_digest(Simulation(changes={"spec.recipe.data.train": "/data/train.jsonl"}).job.spec) == "52651716090b"


def test_progress_comes_from_node_0_of_the_live_attempt():
    sim = Simulation().run()
    assert sim.plan().poll == sim.pod(0)
    progress = Progress(step=3, total_steps=9, epoch=0.3, loss=1.5)
    sim.report = Report("a-pod-of-an-earlier-attempt", progress)
    assert sim.plan().status.progress is None
    sim.report = Report(sim.pod(0).name, progress)
    assert sim.plan().status.progress == progress.replace(summary="3/9")


def test_no_output_is_warned_of_once():
    sim = Simulation(changes={"spec.output": None} | script(source="pass")).run()
    sim.pods.clear()
    sim.run()
    assert [event.type for event in sim.events if event.reason == "NoOutput"] == ["Warning"]


def test_a_recipe_that_trains_waits_until_it_has_an_output_or_discards_it():
    sim = Simulation(output=None)
    sim.settle()
    assert (sim.state, sim.pods) == (("Pending", "InvalidSpec"), {})
    assert "spec.discardOutput: true" in sim.status.cause.message
    sim.edit(discardOutput=True)
    assert sim.run().state == ("Running", "Training")
    assert Simulation(output=None, changes={"spec.recipe.training.epochs": 0}).run().state == ("Running", "Training")


def test_setting_what_becomes_of_the_output_restarts_nothing():
    sim = Simulation().run()
    sim.edit(ifOutputExists="Overwrite", discardOutput=False)
    assert (sim.run().state, sim.status.restarts) == (("Running", "Training"), 0)


def test_a_finished_job_stays_finished_without_its_pods():
    sim = Simulation(nodes=1).run()
    sim.succeed(0)
    sim.settle()
    sim.pods.clear()
    sim.edit(nodes=3)
    sim.settle()
    assert (sim.status.phase, sim.pods, sim.status.observed_generation) == ("Complete", {}, 2)


def test_a_sidecar_that_outlives_the_trainer_is_stopped():
    sim = Simulation(nodes=1).run()
    sim.succeed(0)
    sim.change(0, active=True)
    assert (sim.settle().stop, sim.status.phase) == ([sim.pod(0).name], "Complete")


def test_a_new_run_id_starts_a_finished_job_again():
    sim = Simulation(nodes=1, backoffLimit=0).run()
    old = sim.pod(0).name
    sim.fail(0, "TrainerError")
    sim.settle()
    sim.edit(runId="second")
    sim.run()
    assert (sim.status.phase, conditions(sim)) == ("Running", RUNNING)
    assert (sim.status.failures, sim.status.restarts, sim.status.completion_time) == (0, 0, None)
    assert old not in sim.pods


def test_a_new_run_id_ends_a_live_attempt():
    sim = Simulation().run()
    sim.edit(runId="second")
    assert not sim.step().create
    sim.run()
    assert [attempt.reason for attempt in sim.status.attempts] == ["RunIdChanged", None]


def test_a_change_to_the_pods_is_a_free_restart():
    sim = Simulation().run()
    sim.edit(nodes=3)
    sim.run()
    assert (len(sim.pods), sim.status.restarts, sim.status.failures) == (3, 1, 0)
    assert sim.status.attempts[0].reason == "SpecChanged"


def test_a_change_to_backoff_limit_restarts_nothing():
    sim = Simulation().run()
    sim.edit(backoffLimit=9)
    sim.settle()
    assert sim.status.restarts == 0


def test_a_forbidden_edit_leaves_a_running_job_alone():
    sim = Simulation().run()
    before = dict(sim.pods)
    sim.edit(podTemplate=pod_spec(hostPID=True))
    sim.settle()
    assert (sim.state, sim.pods) == (("Running", "ChangeNotApplied"), before)
    assert "hostPID" in sim.status.cause.message


def test_a_job_that_is_being_deleted_gets_no_new_pods():
    sim = Simulation(changes={"metadata.deletionTimestamp": "2026-01-01T00:00:00Z"})
    assert not sim.plan().create


def test_a_crash_between_the_status_and_the_pods_doubles_nothing():
    sim = Simulation()
    sim.step(crash_after_status=True)
    sim.run()
    sim.fail(1, "TrainerError")
    sim.step(crash_after_status=True)
    sim.run()
    assert ([a.number for a in sim.status.attempts], sim.status.failures, sim.status.restarts) == ([1, 2], 1, 1)


def test_the_clusters_refusal_is_shown_until_it_is_mended():
    sim = Simulation()
    sim.refusal = "exceeded quota: small"
    sim.settle()
    assert sim.state == ("Pending", "PodRefused")
    assert (
        sim.status.cause.message
        == "exceeded quota: small. The job starts once the quota has room, or with lower spec.resources."
    )
    sim.refusal = "exceeded quota: small2"
    assert sim.plan().status == sim.status
    sim.refusal = None
    assert sim.plan().status == sim.status, "it stands until the pods exist"
    assert (sim.run().state, sim.status.restarts) == (("Running", "Training"), 0)


def test_a_waiting_node_is_explained():
    sim = Simulation()
    sim.settle()
    sim.change(1, waiting=Problem("Unschedulable", "Insufficient cpu."))
    sim.settle()
    assert sim.state == ("Pending", "Unschedulable")
    assert sim.status.cause.message.startswith("node-1: Insufficient cpu. The job starts once there is room")

    sim.unshared_claims = [Claim("data", "ReadWriteOnce")]
    sim.settle()
    assert "The PVC data is ReadWriteOnce, so 2 nodes cannot share it" in sim.status.cause.message


@pytest.mark.parametrize("troubled", [0, 39])
def test_few_nodes_are_listed_and_the_troubled_one_first(troubled):
    sim = Simulation(nodes=40).run()
    sim.pods[sim.pod(troubled).name] = replace(sim.pod(troubled), started=False)
    sim.settle()
    assert (len(sim.status.nodes), sim.status.nodes[0].name, sim.status.ready_nodes) == (16, f"node-{troubled}", 39)
