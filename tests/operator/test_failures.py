"""The planner, when pods fail."""

import pytest

from finetune_api.messages import Fault, Outcome
from finetune_api.status import Progress
from finetune_operator.planner.observation import Problem, Report
from simulation import Simulation


def test_a_fault_restarts_all_nodes_under_new_names():
    sim = Simulation().run()
    old = set(sim.pods)
    sim.fail(1, "TrainerError", "rank 1 raised KeyError: 'x'.")
    assert set(sim.step().delete) == old
    assert (sim.state, sim.status.cause.message) == (
        ("Restarting", "TrainerError"),
        "On node-1, rank 1 raised KeyError: 'x'.",
    )
    sim.run()
    assert (len(set(sim.pods) - old), sim.status.restarts, sim.status.failures) == (2, 1, 1)


def test_retries_back_off_and_end_at_the_limit():
    sim = Simulation(backoffLimit=3)
    delays = []
    for _ in range(4):
        sim.run().fail(0, "TrainerError")
        decided = sim.settle()
        delays.append((decided.wake_at - sim.now).seconds if not sim.pods else 0)
        sim.wait(delays[-1])
    assert delays == [0, 5, 15, 0]
    assert (sim.state, sim.status.restarts, sim.status.failures) == (("Failed", "BackoffLimitExceeded"), 3, 4)
    assert (
        sim.status.cause.message
        == "On node-0, it broke. No retry is left (backoffLimit is 3). A new spec.runId starts the job again."
    )


@pytest.mark.parametrize("reason", ["InvalidInput", "Diverged"])
def test_what_a_retry_cannot_mend_fails_at_once_and_keeps_the_logs(reason):
    sim = Simulation(nodes=3).run()
    sim.fail(0, reason, "The file is missing.")
    sim.change(2, scheduled=False, started=False)
    decided = sim.step()
    assert (sim.state, sim.status.cause.message) == (("Failed", reason), "The file is missing.")
    assert (decided.stop, decided.delete, sim.status.restarts) == ([sim.pod(1).name], [sim.pod(2).name], 0)


@pytest.mark.parametrize(
    "disrupt",
    [
        lambda sim: sim.pods.pop(sim.pod(1).name),
        lambda sim: sim.change(1, deletion_deadline=sim.now),
        lambda sim: sim.change(1, disruption="Eviction API: evicting", failure="Evicted"),
    ],
    ids=["gone", "terminating", "evicted"],
)
def test_a_disruption_is_free(disrupt):
    sim = Simulation(backoffLimit=0).run()
    sim.fail(0, "PeerLost")
    disrupt(sim)
    sim.run()
    assert (sim.status.phase, sim.status.restarts, sim.status.failures) == ("Running", 1, 0)
    assert (sim.status.attempts[0].reason, "node-1" in sim.status.attempts[0].message) == ("Disrupted", True)


def test_the_first_fault_is_quoted_and_never_a_lost_peer():
    sim = Simulation(nodes=3).run()
    sim.fail(0, "PeerLost", "lost.", time=1)
    sim.fail(1, "TrainerError", "second.", time=3)
    sim.fail(2, "TrainerError", "first.", time=2)
    sim.step()
    assert sim.status.cause.message == "On node-2, first."


def test_a_lost_peer_is_charged_only_when_no_cause_turns_up():
    sim = Simulation().run()
    sim.fail(0, "PeerLost")
    sim.wait(89)
    assert ((sim.settle().wake_at - sim.now).seconds, sim.status.failures) == (1, 0)
    assert sim.state == ("Restarting", "PeerLost")
    sim.wait(1)
    sim.settle()
    assert sim.status.failures == 1


def test_the_next_attempt_waits_for_old_pods_but_not_for_ever():
    sim = Simulation().run()
    sim.fail(0, "TrainerError")
    sim.step()
    sim.wait(59)
    assert not sim.step().create
    sim.wait(1)
    assert len(sim.step().create) == 2


@pytest.mark.parametrize(
    ("happen", "reason", "words"),
    [
        (
            lambda sim: sim.end(0, 137, out_of_memory=True),
            "OutOfMemory",
            "node-0 ran out of memory, with its limit of 2Gi",
        ),
        (lambda sim: sim.end(0, 1, "Traceback\nNo module named x\n"), "TrainerError", "code 1: No module named x"),
        (lambda sim: sim.end(0, 0), "TrainerError", "reported no result"),
        (lambda sim: sim.change(0, failure="low on disk"), "PodFailed", "low on disk"),
        (lambda sim: sim.fail(0, "Disrupted"), "TrainerError", "it broke"),
    ],
    ids=["memory", "no launcher", "no result", "pod", "a pod cannot claim a free retry"],
)
def test_each_own_fault_is_named_and_charged(happen, reason, words):
    sim = Simulation(nodes=1).run()
    sim.change(0, memory_limit="2Gi")
    happen(sim)
    sim.step()
    assert (sim.status.cause.reason, sim.status.failures) == (reason, 1)
    assert words in sim.status.cause.message


def test_the_history_and_its_messages_are_bounded():
    sim = Simulation(backoffLimit=100)
    for _ in range(8):
        sim.run().fail(0, "TrainerError", "x" * 3000)
        sim.settle()
        sim.wait(300)
    assert [attempt.number for attempt in sim.status.attempts] == [4, 5, 6, 7, 8]
    assert {len(attempt.message) for attempt in sim.status.attempts} == {1000}


def test_waiting_in_vain_for_a_node_is_free_and_explained():
    sim = Simulation(backoffLimit=0).run()
    sim.change(1, started=False, waiting=Problem("Unschedulable", "Insufficient cpu."))
    sim.fail(0, "PeerLost")
    sim.step()
    assert (sim.state, sim.status.failures) == (("Restarting", "NodeNotStarted"), 0)
    assert sim.status.attempts[0].message.endswith("node-1 was never scheduled: Insufficient cpu.")


def disrupt_and_measure_the_wait(sim):
    sim.pods.clear()
    decided = sim.settle()
    delay = (decided.wake_at - sim.now).seconds if not sim.pods else 0
    sim.wait(delay)
    return delay


def test_disruptions_without_progress_back_off_and_progress_ends_that():
    sim = Simulation(backoffLimit=0)
    assert [disrupt_and_measure_the_wait(sim.run()) for _ in range(10)] == [0, 0, 0, 5, 15, 35, 75, 155, 300, 300]
    sim.run()
    sim.report = Report(sim.pod(0).name, Progress(step=1, total_steps=9, epoch=0.1))
    assert (disrupt_and_measure_the_wait(sim.run()), sim.status.failures) == (0, 0)


@pytest.mark.parametrize(
    "notice",
    [lambda sim: sim.fail(0, "PeerLost"), lambda sim: sim.change(1, disruption="taint", deletion_deadline=sim.now)],
    ids=["by a peer", "by Kubernetes"],
)
def test_a_dead_machine_is_free_and_its_pod_is_not_waited_for(notice):
    sim = Simulation(backoffLimit=0).run()
    sim.change(1, is_node_silent=True, machine="worker-2")
    assert sim.settle().delete == [], "the machine may only have lost its way to the API server"
    notice(sim)
    sim.step()
    sim.end(0, 143)
    assert len(sim.step().create) == 2
    assert (sim.status.failures, {pod.node for pod in sim.pods.values() if pod.attempt == 1}) == (0, {0})
    assert sim.status.attempts[0].message == "The machine of node-1, worker-2, stopped answering."


def test_a_node_that_only_waited_is_not_blamed_for_a_stall():
    sim = Simulation().run()
    sim.fail(0, "Stalled", "the ranks waited.", time=1, is_secondary=True)
    sim.settle()
    sim.fail(1, "Stalled", "rank 1 hangs.", time=2)
    sim.step()
    assert (sim.status.attempts[0].message, sim.status.failures) == ("On node-1, rank 1 hangs.", 1)
    sim.settle()
    assert sorted(pod.attempt for pod in sim.pods.values()) == [1, 1, 2, 2], "the stacks can still be read"


def test_a_node_that_was_told_to_stop_is_not_charged_before_its_eviction_can_show():
    sim = Simulation(nodes=1, backoffLimit=0).run()
    sim.end(0, 143, Outcome(fault=Fault(reason="TrainerError", message="told to stop.", time=0)).encode())
    sim.settle()
    sim.change(0, disruption="low on memory")
    assert (sim.run().status.phase, sim.status.attempts[0].reason) == ("Running", "Disrupted")


@pytest.mark.parametrize(("second_step", "phase"), [(5, "Failed"), (6, "Restarting")])
def test_locally_an_error_that_comes_back_at_the_same_step_is_final(second_step, phase):
    sim = Simulation()
    sim.policy = None
    for node, step in enumerate((5, second_step)):
        sim.run()
        sim.report = Report(sim.pod(0).name, Progress(step=step, total_steps=9, epoch=0))
        sim.step()
        sim.fail(node, "TrainerError", f"rank {node} raised KeyError: 'x'.")
        sim.step()
    assert sim.status.phase == phase


def test_an_eviction_for_the_pods_own_use_costs_a_retry_unless_it_reached_a_new_step():
    sim = Simulation(backoffLimit=1)
    for step, failures in ((5, 0), (5, 1), (6, 1), (6, 2)):
        sim.run()
        sim.report = Report(sim.pod(0).name, Progress(step=step, total_steps=9, epoch=0))
        sim.change(1, disruption="The node was low on resource: ephemeral-storage.", is_evicted_for_own_use=True)
        sim.settle()
        sim.wait(300)
        assert sim.status.failures == failures
    assert (sim.status.phase, "Raise ephemeral-storage in" in sim.status.cause.message) == ("Failed", True)


def test_a_preempted_pod_that_is_killed_before_its_condition_shows_is_free():
    sim = Simulation(backoffLimit=0).run()
    sim.end(1, 137)
    sim.settle()
    sim.wait(2)
    sim.change(1, disruption="preempted")
    assert (sim.run().state, sim.status.failures) == (("Running", "Training"), 0)


def test_a_restart_for_smaller_micro_batches_is_free_for_as_long_as_they_halve():
    sim = Simulation(backoffLimit=0)
    for limit in (4000, 2000):
        sim.run().fail(1, "OutOfMemory", micro_batch_limit=limit)
        assert f'"microBatchLimit":{limit}' in str(sim.run().manifests[sim.pod(0).name])
    sim.fail(1, "OutOfMemory", micro_batch_limit=1999)
    assert sim.settle().status.phase == "Failed"
