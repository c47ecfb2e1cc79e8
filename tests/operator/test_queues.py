"""The planner, on Kueue's queues and on gang scheduling."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from finetune_client.backends.local.placement import adapt
from finetune_client.cli import main
from finetune_client.job_input import read_job_file
from finetune_operator.planner.observation import Problem, Queued
from jobs import document, pod_spec, runtime
from simulation import Simulation

QUEUE, GROUP = "kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/pod-group-name"
GATE = {"name": "kueue.x-k8s.io/admission"}


def settled(*runtimes, **spec):
    sim = Simulation(list(runtimes) or None, **spec)
    sim.settle()
    return sim


def manifest(sim, node=0):
    return sim.manifests[sim.pod(node).name]


def groups_of_kueue(sim):
    return {pod.queued.group for pod in sim.pods.values()}


def test_the_pods_of_an_attempt_are_one_group_behind_the_gate():
    sim = settled(queue="team", nodes=3, podTemplate=pod_spec(schedulingGates=[{"name": "example.com/data"}]))
    (group,) = groups_of_kueue(sim)
    metadata = manifest(sim)["metadata"]
    assert (metadata["labels"][QUEUE], metadata["labels"][GROUP]) == ("team", group)
    assert metadata["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "3"
    assert metadata["annotations"]["kueue.x-k8s.io/retriable-in-group"] == "false"
    assert manifest(sim)["spec"]["schedulingGates"] == [{"name": "example.com/data"}, GATE]
    assert sim.state == ("Pending", "Queued")
    message = f"Attempt 1 waits in the queue team. `kubectl describe workload {group}` says why."
    assert (sim.events[-1].type, sim.events[-1].message) == ("Normal", message)


@pytest.mark.parametrize(("runtimes", "spec"), [(None, {"queue": "team"}), ([runtime(gangScheduling="volcano")], {})])
def test_a_group_that_a_quota_lets_in_only_in_part_gives_the_quota_back(runtimes, spec):
    sim = Simulation(runtimes, nodes=4, startupDeadlineSeconds=100, **spec)
    for made in sim.step(crash_after_status=True).create[:-2]:
        sim._create(made)
    sim.refusal = "exceeded quota: pods"
    sim.wait(99)
    sim.settle()
    assert (sim.state, len(sim.pods)) == (("Pending", "PodRefused"), 2)
    sim.wait(1)
    assert len(sim.step().delete) == 2
    assert (sim.status.attempts[0].reason, sim.status.failures) == ("NodeNotStarted", 0)
    assert "because node-2 was never scheduled" in sim.status.attempts[0].message


def test_a_job_with_no_queue_and_no_gang_waits_for_neither():
    written = json.dumps(settled().manifests)
    assert [word for word in (QUEUE, "schedul", "PodGroup") if word in written] == []


def test_a_default_queue_takes_the_pods_as_one_group_that_requests_only_what_the_job_does():
    sim = settled(backoffLimit=0)
    assert manifest(sim)["metadata"]["labels"][GROUP] == manifest(sim, 1)["metadata"]["labels"][GROUP]
    assert manifest(sim)["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "2"
    sim.change(0, scheduled=False, queued=Queued("default", "group"), has_default_requests=True)
    sim.settle()
    assert (sim.pod(0).attempt, "resources" in manifest(sim)["spec"]["containers"][0]) == (2, False)


def test_a_gang_that_waits_is_explained_by_a_pod_that_does_not_fit():
    sim = settled()
    fits = "Pod default/job can possibly be assigned to worker-1, once minAvailable is satisfied"
    for node, message in enumerate([fits, "0/2 nodes are unavailable: 2 Insufficient cpu"]):
        sim.change(node, scheduled=False, waiting=Problem("Unschedulable", message))
    assert sim.settle().status.cause.message.startswith("node-1: 0/2 nodes")


def test_without_kueue_the_job_says_so_and_joins_the_queue_once_kueue_is_there():
    sim = Simulation(queue="team", backoffLimit=0)
    sim.has_kueue = False
    wake_at = sim.settle().wake_at
    assert (sim.state, sim.events[-1].type) == (("Pending", "QueueUnavailable"), "Warning")
    sim.has_kueue, sim.now = True, wake_at
    sim.settle()
    assert (sim.state, sim.status.restarts, sim.status.failures) == (("Restarting", "Queued"), 1, 0)


@pytest.mark.parametrize("edit", [{"nodes": 3}, {"queue": "other"}, {"runId": "again"}])
def test_an_edit_while_queued_makes_a_new_group_and_waits_for_no_finalizer(edit):
    sim = settled(queue="team")
    old = groups_of_kueue(sim)
    sim.edit(**edit)
    sim.step()
    sim.pods = {name: replace(pod, is_removed=True) for name, pod in sim.pods.items()}
    decided = sim.step()
    assert (len(decided.create), decided.force_delete, len(groups_of_kueue(sim) - old)) == (sim.job.spec.nodes, [], 1)


@pytest.mark.parametrize("edit", [{"backoffLimit": 9}, {"activeDeadlineSeconds": 9}, {"suspend": False}])
def test_an_edit_that_needs_no_new_pods_keeps_the_place_in_the_queue(edit):
    sim = settled(queue="team")
    old = groups_of_kueue(sim)
    sim.edit(**edit)
    sim.settle()
    assert groups_of_kueue(sim) == old


def test_a_preempted_job_saves_its_work_and_queues_again_at_no_cost():
    sim = Simulation(queue="team", backoffLimit=0).run()
    sim.change(0, disruption="Preempted to accommodate a workload")
    sim.fail(1, "PeerLost")
    sim.step()
    assert (sim.step().create, sim.state) == ((), ("Restarting", "Disrupted"))
    sim.settle()
    assert (sim.state, sim.status.failures) == (("Restarting", "Queued"), 0)


def test_a_failed_job_leaves_no_pod_that_holds_quota():
    sim = settled(queue="team", nodes=3)
    sim.change(0, scheduled=True, queued=None)
    sim.change(1, scheduled=True, queued=None, started=True)
    sim.fail(0, "InvalidInput")
    decided = sim.plan()
    assert (decided.stop, decided.delete) == ([sim.pod(1).name], [sim.pod(2).name])


def test_the_longest_names_fit_in_labels():
    sim = Simulation([runtime(gangScheduling="coscheduling")], changes={"metadata.name": "9." + "a" * 61}, queue="q")
    sim.step()
    sim.pods.clear()
    ended = sim.status.attempts[0].replace(number=99_999_998, end_time=sim.now)
    sim.job = sim.job.model_copy(update={"status": sim.status.replace(attempts=[ended])})
    labels = sim.plan().create[-1]["metadata"]["labels"]
    assert labels[GROUP] == labels["scheduling.x-k8s.io/pod-group"]
    assert (labels[GROUP].endswith("-a99999999"), max(map(len, labels.values()))) == (True, 63)


def test_volcano_gets_the_queue_and_the_priority_in_the_group():
    template = pod_spec(priorityClassName="low") | {
        "metadata": {"annotations": {"scheduling.volcano.sh/queue-name": "a"}}
    }
    decided = Simulation([runtime(gangScheduling="volcano")], podTemplate=template).plan()
    assert [item["kind"] for item in decided.create] == ["Service", "PodGroup", "Pod", "Pod"]
    assert decided.create[1]["spec"] == {"minMember": 2, "queue": "a", "priorityClassName": "low"}


def test_the_runtime_can_name_the_scheduler_and_the_status_names_it():
    sim = settled(runtime(gangScheduling="coscheduling", podTemplate=pod_spec(schedulerName="ours")))
    assert sim.status.cause.message == "Attempt 1 is starting 2 nodes. It waits for the scheduler ours."


def test_a_group_that_is_deleted_is_made_again_while_pods_wait():
    sim = settled(runtime(gangScheduling="volcano"))
    sim.groups.clear()
    assert [item["kind"] for item in sim.step().create] == ["PodGroup"]
    sim.run().groups.clear()
    assert list(sim.step().create) == []


@pytest.mark.parametrize(("edit", "left"), [({"suspend": True}, []), ({"nodes": 1}, [2]), ({"runtime": "plain"}, [])])
def test_a_group_goes_with_the_last_pod_of_its_attempt(edit, left):
    sim = Simulation([runtime(gangScheduling="volcano"), runtime("plain", default=False)]).run()
    sim.edit(**edit)
    sim.step()
    sim.step()
    assert [group.attempt for group in sim.groups.values()] == [1]
    sim.settle()
    assert [group.attempt for group in sim.groups.values()] == left


def test_render_shows_the_queue_and_the_group_and_a_local_run_names_the_queue(tmp_path):
    path = tmp_path / "job.yaml"
    documents = runtime(default=False, gangScheduling="volcano").as_written(), document(queue="team", runtime="custom")
    path.write_text("\n---\n".join(map(json.dumps, documents)))
    _, group, pod = json.loads(CliRunner().invoke(main, ["render", "--json", str(path)]).stdout)["items"]
    assert (group["kind"], pod["metadata"]["labels"][GROUP]) == ("PodGroup", group["metadata"]["name"])
    with path.open("rb") as file:
        assert adapt(read_job_file(file), {}).notes == ["these fields mean nothing on this machine: queue."]
