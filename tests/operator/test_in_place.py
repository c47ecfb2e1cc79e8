"""Restarts in place and elastic jobs, as the planner decides them."""

from dataclasses import replace
from datetime import timedelta

import pytest

from finetune_api.messages import Fault, Outcome
from finetune_api.status import Progress, StepTimes
from finetune_operator.planner.observation import Report
from jobs import runtime, script
from simulation import SimulationWithLaunchers

GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"


def training(*, but=(), **spec):
    sim = SimulationWithLaunchers(**spec).run(but=but)
    advance(sim)
    return sim


def first_node(sim):
    return sim.pods[next(node.pod for node in sim.status.nodes if node.name == "node-0")]


def advance(sim, step=None, times=None, **fields):
    number = sim.status.attempts[-1].number
    progress = Progress(step=step or 10 * number, total_steps=1000, epoch=0, **fields)
    times = times and StepTimes(attempt=number, **dict(zip(list(StepTimes.model_fields)[1:], times, strict=True)))
    sim.report = Report(first_node(sim).name, progress, None, number, times)
    sim.settle()


def suffixes(sim):
    return sorted(name[-5:] for name in sim.pods)


def ranks(sim):
    """For each pod with ranks: the attempt, its node, and the number of nodes."""
    return {pod.name[-5:]: (attempt, at and at.node, at and at.nodes) for pod, attempt, at in sim.running()}


@pytest.mark.parametrize("reason", ["TrainerError", "Stalled", "OutOfMemory"])
def test_a_failed_rank_restarts_in_the_same_pods_and_is_charged_once(reason):
    sim = training()
    sim.end_ranks(sim.pod(1), reason)
    sim.settle()
    assert (sim.state, ranks(sim)) == (("Restarting", reason), {"a1-n0": (1, None, None)})
    sim.run()
    assert (sim.state, ranks(sim)) == (("Running", "Training"), {"a1-n0": (2, 0, 2), "a1-n1": (2, 1, 2)})
    assert (sim.status.failures, sim.status.restarts, sim.status.progress) == (1, 1, None)
    assert sim.status.attempts[0].message == "On node-1, it broke."


@pytest.mark.parametrize(("lost", "kept"), [(0, 1), (1, 0)])
def test_only_a_lost_pod_is_replaced_and_it_joins_the_same_pod_group(lost, kept):
    sim = training(queue="team")
    del sim.pods[sim.pod(lost).name]
    sim.run()
    assert ranks(sim) == {f"a1-n{kept}": (2, kept, 2), f"a2-n{lost}": (2, lost, 2)}
    assert {at.master for *_, at in sim.running()} == {sim.pod(0).ip}
    assert len({sim.manifests[name]["metadata"]["labels"][GROUP_LABEL] for name in sim.pods}) == 1
    assert ({node.pod for node in sim.status.nodes}, sim.status.failures) == (set(sim.pods), 0)


def test_a_replacement_waits_until_the_terminating_pod_has_ended():
    sim = training(queue="team")
    sim.change(1, deletion_deadline=sim.now + timedelta(seconds=120))
    sim.end_ranks(sim.pod(0))
    for _ in range(4):
        sim.step()
    assert suffixes(sim) == ["a1-n0", "a1-n1"]
    sim.end(1, 143)
    sim.step()
    assert "a2-n1" in suffixes(sim)


def test_a_replacement_joins_the_gang():
    sim = training(runtimes=[runtime(gangScheduling="volcano")])
    groups = dict(sim.groups)
    del sim.pods[sim.pod(1).name]
    assert (sim.run().groups, suffixes(sim)) == (groups, ["a1-n0", "a2-n1"])


def test_a_restart_in_place_with_no_progress_is_followed_by_new_pods():
    sim = training()
    for _ in range(2):
        del sim.pods[sim.pod(1).name]
        sim.run()
    assert (suffixes(sim), sim.status.attempts[-1].keeps_pods_of) == (["a3-n0", "a3-n1"], None)


def test_progress_that_only_the_last_report_has_keeps_the_pods():
    sim = training()
    sim.end_ranks(sim.pod(1), "TrainerError")
    sim.run().end_ranks(sim.pod(1), "TrainerError")
    sim.settle()
    sim.end_ranks(sim.pod(0), progress=Progress(step=11, total_steps=1000, epoch=0, resumed_from_step=10))
    assert ranks(sim.run()) == {"a1-n0": (3, 0, 2), "a1-n1": (3, 1, 2)}


def test_pods_outlive_the_list_of_attempts():
    sim = training(backoffLimit=20)
    for _ in range(8):
        sim.end_ranks(sim.pod(0), "TrainerError")
        advance(sim.run())
    sim.succeed(0), sim.succeed(1), sim.settle()
    assert (sim.status.phase, suffixes(sim), sim.status.failures) == ("Complete", ["a1-n0", "a1-n1"], 8)
    assert [bool(attempt.pods) for attempt in sim.status.attempts] == [False] * 4 + [True]


@pytest.mark.parametrize(("answers", "seconds"), [(True, 150), (False, 5)])
def test_a_pod_that_does_not_report_that_it_waits_is_replaced(answers, seconds):
    sim = training()
    sim.end_ranks(sim.pod(1), "TrainerError")
    if not answers:
        del sim.orders[sim.pod(0).token]
        sim.change(0, launcher=None, is_unreachable=True)
    assert sim.settle().wake_at == sim.now + timedelta(seconds=seconds)
    sim.wait(seconds)
    sim.settle()
    assert suffixes(sim) == ["a1-n1", "a2-n0"]


def test_a_new_leader_asks_the_launchers_before_it_gives_them_up():
    sim = training()
    sim.end_ranks(sim.pod(1), "TrainerError")
    sim.settle()
    sim.wait(10)
    sim.change(0, launcher=None), sim.change(1, launcher=None)
    assert suffixes(sim.run()) == ["a1-n0", "a1-n1"]


def test_stalled_pods_that_are_replaced_are_stopped_and_keep_their_stacks():
    sim = training()
    for _ in range(2):
        sim.end_ranks(sim.pod(1), "Stalled")
        sim.run()
    sim.wait(5)
    assert {name[-5:]: pod.active for name, pod in sim.run().pods.items()} == {
        "a1-n0": False,
        "a1-n1": False,
        "a3-n0": True,
        "a3-n1": True,
    }


def test_a_fault_in_the_last_message_of_a_kept_pod_is_not_charged_again():
    sim = training()
    del sim.pods[sim.pod(1).name]
    sim.run(but=[1])
    sim.end(0, 1, Outcome(attempt=1, fault=Fault(reason="TrainerError", message="old.", time=0)).encode())
    sim.settle()
    assert (sim.status.attempts[1].reason, sim.status.failures) == ("Disrupted", 0)


def test_a_dead_machine_is_named_in_the_order_to_stop():
    sim = training()
    sim.change(1, is_node_silent=True, disruption="evicted", deletion_deadline=sim.now)
    ((pod, order),) = sim.step().orders
    assert (pod.node, order.ended, order.has_dead_node) == (0, 1, True)


@pytest.mark.parametrize("edit", [{"nodes": 3}, {"suspend": True}, {"runId": "new"}], ids=str)
def test_an_edit_during_a_restart_keeps_no_pod(edit):
    sim = training()
    sim.end_ranks(sim.pod(1), "TrainerError")
    sim.settle()
    sim.edit(**edit)
    assert not [name for name in suffixes(sim.run()) if name.startswith("a1")]


@pytest.mark.parametrize(
    ("spec", "is_in_place"),
    [
        ({"restartStrategy": "Recreate"}, False),
        ({"changes": script(command=["train"])}, False),
        ({"changes": script(command=["train"]), "restartStrategy": "InPlace"}, True),
        ({"changes": script(command=["train"]), "minNodes": 2}, True),
    ],
)
def test_who_restarts_in_place(spec, is_in_place):
    sim = training(**spec)
    del sim.pods[sim.pod(1).name]
    assert ("a1-n0" in suffixes(sim.run())) == is_in_place


def test_a_failed_job_stops_the_launchers_that_wait():
    sim = training(backoffLimit=0)
    sim.end_ranks(sim.pod(1), "TrainerError")
    assert (sim.settle().orders, sim.state) == ([], ("Failed", "BackoffLimitExceeded"))
    assert [pod.active for pod in sim.pods.values()] == [False, False]


def test_an_elastic_job_starts_with_the_nodes_that_fit_and_grows():
    sim = training(nodes=3, minNodes=2, but=[0])
    assert ranks(sim) == {"a1-n1": (1, 0, 2), "a1-n2": (1, 1, 2)}
    assert sim.status.cause.message == (
        "Attempt 1 is running on 2 nodes. It grows to 3 when more are ready. The next one waits: no room."
    )
    sim.wait(10_000)
    assert len(ranks(sim.run(but=[0]))) == 2, "a spare pod has no startup deadline"
    assert ranks(sim.run().run()) == {f"a1-n{node}": (2, node, 3) for node in range(3)}
    assert [(one.nodes, one.reason) for one in sim.status.attempts] == [(2, "NodesJoined"), (3, None)]
    assert (sim.status.failures, sim.status.setbacks) == (0, None)


def test_an_elastic_start_waits_a_minute_for_a_pod_that_is_on_its_way():
    sim = SimulationWithLaunchers(minNodes=1)
    sim.settle()
    sim.wait(300)  # pulling the image
    sim.start(sim.pod(0))
    assert (sim.settle().wake_at, sim.state, ranks(sim)) == (
        sim.now + timedelta(minutes=1),
        ("Pending", "Starting"),
        {},
    )
    sim.wait(60)
    sim.settle()
    assert ranks(sim) == {"a1-n0": (1, 0, 1)}


def test_an_elastic_job_starts_with_the_pods_that_its_quota_admits():
    sim = SimulationWithLaunchers(minNodes=1)
    sim.settle()
    del sim.pods[sim.pod(1).name]
    sim.refusal = "exceeded quota"
    assert (ranks(sim.run()), sim.state) == ({"a1-n0": (1, 0, 1)}, ("Running", "Training"))
    sim.refusal = None  # as in each plan that comes before the next try
    assert "The next one waits: exceeded quota." in sim.plan().status.cause.message


def test_an_elastic_start_waits_no_longer_than_its_startup_deadline():
    sim = SimulationWithLaunchers(minNodes=1, startupDeadlineSeconds=30)
    sim.settle()
    sim.start(sim.pod(0))
    sim.settle()
    sim.wait(30)
    sim.settle()
    assert (ranks(sim), sim.status.failures) == ({"a1-n0": (1, 0, 1)}, 0)


@pytest.mark.parametrize(("failing", "failures"), [([2], 0), ([1, 2], 1)])
def test_pods_that_fail_at_the_start_cost_a_retry_only_below_min_nodes(failing, failures):
    sim = SimulationWithLaunchers(nodes=3, minNodes=2)
    sim.settle()
    for slot in failing:
        sim.change(slot, failure="the init container exited.", active=False)
    assert (sim.run().status.failures, sim.state) == (failures, ("Running", "Training"))


def test_a_silent_script_grows_a_minute_after_it_has_been_set_up():
    sim = SimulationWithLaunchers(minNodes=1, changes=script(command=["train"])).run(but=[1])
    launcher = sim.orders[sim.pod(0).token]
    launcher.set_up(is_under_way=True)
    sim.run().wait(900)
    sim.settle()
    launcher.set_up(is_under_way=False)
    assert (sim.settle().wake_at, sim.status.restarts) == (sim.now + timedelta(minutes=1), 0)
    sim.wait(60)
    assert len(ranks(sim.run())) == 2


def test_a_recipe_does_not_grow_while_it_loads():
    sim = SimulationWithLaunchers(minNodes=1).run(but=[1]).run()
    sim.wait(900)
    assert sim.run().status.restarts == 0


def test_a_job_does_not_grow_while_its_machine_is_reported_as_not_ready():
    sim = training(minNodes=1, but=[1])
    sim.change(0, is_node_silent=True)
    assert (ranks(sim.run()), sim.status.restarts) == ({"a1-n0": (1, 0, 1)}, 0)
    sim.change(0, is_node_silent=False)
    assert ranks(sim.run().run()) == {"a1-n0": (2, 0, 2), "a1-n1": (2, 1, 2)}


def test_a_job_does_not_grow_once_a_node_has_succeeded():
    sim = training(nodes=3, minNodes=2, but=[2])
    sim.succeed(0)
    assert sim.run().status.restarts == 0


@pytest.mark.parametrize(("lost", "kept"), [(0, 1), (1, 0)])
def test_an_elastic_job_goes_on_without_a_lost_node_and_grows_once_it_has_advanced(lost, kept):
    sim = training(minNodes=1)
    del sim.pods[sim.pod(lost).name]
    assert (ranks(sim.run()), sim.pod(lost).is_waiting) == ({f"a1-n{kept}": (2, 0, 1)}, True)
    advance(sim, 1000)
    assert sim.state == ("Running", "Training"), "after the last step there is nothing to gain"
    advance(sim, 20)
    assert ranks(sim.run()) == {f"a1-n{kept}": (3, kept, 2), f"a2-n{lost}": (3, lost, 2)}


def test_below_min_nodes_a_job_waits_and_at_its_deadline_frees_its_nodes():
    sim = training(nodes=3, minNodes=2, but=[2])
    del sim.pods[sim.pod(1).name]
    assert (sim.run(but=[1, 2]).state, ranks(sim)) == (("Restarting", "Unschedulable"), {})
    sim.wait(1800)
    sim.settle()
    assert (sim.state, sim.pods, sim.status.failures) == (("Restarting", "NodeNotStarted"), {}, 0)


def test_a_spare_pod_that_fails_ends_no_attempt_and_is_replaced_after_a_pause():
    sim = training(minNodes=1, but=[1])
    sim.change(1, failure="OutOfcpu", active=False)
    assert (sim.settle().wake_at, sim.pod(1).phase) == (sim.now + timedelta(seconds=30), "Failed")
    sim.wait(30)
    sim.settle()
    assert (sim.pod(1).phase, len(sim.status.attempts), sim.status.failures) == ("Pending", 1, 0)


def test_a_complete_job_deletes_its_spare_pods():
    sim = training(minNodes=1, but=[0])
    sim.end(1, 0, Outcome(attempt=1, result={"model": "/data/out/model"}).encode())
    sim.settle()
    assert (sim.status.phase, sim.status.result.model, suffixes(sim)) == ("Complete", "/data/out/model", ["a1-n1"])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"runtimes": [runtime(gangScheduling="volcano")]}, "has the gang scheduler volcano"),
        ({"podTemplate": {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "a"}}}}, "a queue admits all nodes"),
        ({"runtimes": [runtime(launcher="none")], "changes": script(command=["a"])}, "does not support spec.minNodes"),
    ],
)
def test_min_nodes_is_refused_where_all_nodes_are_needed(given, words):
    sim = SimulationWithLaunchers(minNodes=1, **given)
    sim.settle()
    assert (words in sim.status.cause.message, sim.pods) == (True, {})


@pytest.mark.parametrize(("resumed", "lost"), [(100, 8), (60, 48), (105, 3)], ids=["saved", "repeated", "unreported"])
def test_lost_seconds_count_from_when_the_job_was_last_at_the_step_that_it_resumes(resumed, lost):
    sim = training()
    began = sim.now.timestamp()
    sim.wait(100)
    advance(sim, 100, (0, began, 100, began + 100))
    sim.end_ranks(sim.pod(1), "TrainerError")
    sim.settle()
    sim.wait(2)
    assert sim.run().status.lost_seconds == 2
    for step in (resumed, resumed + 5):
        sim.wait(6)
        advance(sim, step, (resumed, began + 108, step, sim.now.timestamp()), resumed_from_step=resumed)
        assert sim.status.lost_seconds == lost


def test_time_suspended_is_not_lost():
    sim = training()
    advance(sim, 10, (0, sim.now.timestamp(), 10, sim.now.timestamp()))
    sim.edit(suspend=True)
    sim.settle()
    sim.wait(3600)
    sim.edit(suspend=False)
    advance(sim.run(), 11, (10, sim.now.timestamp(), 11, sim.now.timestamp()))
    assert sim.status.lost_seconds is None


def test_nor_is_it_where_a_finalizer_keeps_the_old_pod():
    sim = training(nodes=1)
    times = StepTimes(attempt=1, first_step=0, first_time=0, last_step=10, last_time=sim.now.timestamp())
    sim.edit(suspend=True)
    sim.step()
    sim.end(0, 143, Outcome(attempt=1, step_times=times).encode())
    sim.step()
    sim.wait(3600)
    sim.edit(suspend=False)
    sim.step()
    advance(sim.run(), 11, (10, sim.now.timestamp(), 11, sim.now.timestamp()))
    assert sim.status.lost_seconds is None


def test_a_report_of_the_earlier_attempt_is_not_the_new_ones():
    sim = training()
    sim.end_ranks(sim.pod(1), "TrainerError")
    sim.run()
    assert (sim.report.pod, sim.status.progress) == (sim.pod(0).name, None)
    sim.report = replace(sim.report, attempt=2)
    sim.settle()
    assert sim.status.progress.step == 10
