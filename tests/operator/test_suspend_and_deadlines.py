"""The planner, on suspending, the deadlines and retention."""

import pytest

from finetune_api.messages import Fault, Outcome
from finetune_api.status import Progress
from finetune_operator.planner.observation import Problem
from simulation import Simulation


def conditions(sim):
    return {condition.type: condition.status for condition in sim.status.conditions}


def test_suspending_frees_the_pods_and_resuming_is_free():
    sim = Simulation(backoffLimit=0).run()
    sim.edit(suspend=True)
    assert len(sim.step().delete) == 2
    assert sim.state == ("Suspended", "Suspending")
    assert conditions(sim) == {"Running": "False", "Reconciling": "True", "Suspended": "True"}

    saved = Progress(step=7, total_steps=9, epoch=1, checkpoint_step=7)
    sim.end(0, 143, Outcome(progress=saved, fault=Fault(reason="TrainerError", message="stop", time=0)).encode())
    sim.settle()
    assert (sim.state, sim.pods, sim.status.progress.checkpoint_step) == (("Suspended", "Suspended"), {}, 7)

    sim.edit(suspend=False)
    sim.run()
    assert (conditions(sim), sim.status.failures) == (
        {"Running": "True", "Reconciling": "True", "Suspended": "False"},
        0,
    )
    assert [attempt.reason for attempt in sim.status.attempts] == ["Suspended", None]


def test_a_job_that_is_created_suspended_has_no_attempt():
    sim = Simulation(suspend=True)
    sim.settle()
    assert (sim.status.phase, sim.manifests, sim.status.attempts) == ("Suspended", {}, [])


def test_a_finished_job_cannot_be_suspended():
    sim = Simulation(nodes=1).run()
    sim.succeed(0)
    sim.edit(suspend=True)
    sim.settle()
    assert (sim.status.phase, len(sim.pods)) == ("Complete", 1)


def test_time_queued_or_suspended_does_not_count_against_a_deadline():
    sim = Simulation(activeDeadlineSeconds=100, startupDeadlineSeconds=10)
    sim.step()
    for node in (0, 1):
        sim.change(node, scheduled=False)
    sim.step()
    sim.wait(1000)
    sim.run().wait(60)
    sim.edit(suspend=True)
    sim.settle()
    sim.wait(1000)
    sim.edit(suspend=False)
    sim.run().wait(39)
    assert ((sim.settle().wake_at - sim.now).seconds, sim.status.phase, sim.status.restarts) == (1, "Running", 1)
    sim.wait(1)
    assert (len(sim.settle().stop), sim.state) == (2, ("Failed", "DeadlineExceeded"))


@pytest.mark.parametrize("field", ["activeDeadlineSeconds", "startupDeadlineSeconds", "podRetentionSeconds"])
def test_changing_a_time_that_the_operator_keeps_restarts_nothing(field):
    sim = Simulation().run()
    sim.edit(**{field: 500})
    sim.settle()
    assert sim.status.restarts == 0


def test_a_job_that_fits_only_in_part_lets_go_of_its_nodes_at_no_cost():
    sim = Simulation(startupDeadlineSeconds=60, backoffLimit=0).run()
    sim.change(1, started=False, scheduled=False, waiting=Problem("Unschedulable", "Insufficient cpu."))
    assert (sim.settle().wake_at - sim.now).seconds == 60
    sim.wait(60)
    assert ((sim.settle().wake_at - sim.now).seconds, sim.pods) == (35, {})
    assert (sim.state, sim.status.failures) == (("Restarting", "NodeNotStarted"), 0)
    sim.wait(35)
    assert sim.run().status.phase == "Running"


def test_a_pod_that_has_a_node_and_never_starts_costs_a_retry():
    sim = Simulation(startupDeadlineSeconds=60, backoffLimit=0).run()
    sim.change(1, started=False, waiting=Problem("ContainerWaiting", "no such image."))
    sim.wait(60)
    sim.settle()
    assert (sim.status.phase, sim.status.attempts[-1].reason) == ("Failed", "StartupDeadlineExceeded")
    assert "node-1 did not start within startupDeadlineSeconds: no such image." in sim.status.cause.message


def test_retention_removes_the_pods_and_the_service_and_nothing_runs_again():
    sim = Simulation(nodes=1, podRetentionSeconds=30).run()
    sim.succeed(0)
    assert ((sim.settle().wake_at - sim.now).seconds, len(sim.pods)) == (30, 1)
    sim.wait(30)
    sim.settle()
    assert (sim.status.phase, sim.pods, sim.has_service) == ("Complete", {}, False)


def test_a_job_that_begins_suspended_shows_its_runtime_and_is_not_bound_to_it():
    sim = Simulation(suspend=True)
    sim.settle()
    assert (sim.pods, sim.status.runtime.spec["image"] != "", sim.status.runtime.pinned) == ({}, True, False)
