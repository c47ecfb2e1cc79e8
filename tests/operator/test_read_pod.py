import pytest

from finetune_operator.controller.readers import read_pod
from finetune_operator.planner.observation import Queued
from finetune_operator.pods.template import merge
from simulation import Simulation

RUNNING = {"running": {}}
ENDED = {"terminated": {"exitCode": 0, "finishedAt": "2026-01-01T00:00:00Z"}}


def read(phase="Running", states=None, sidecar=False, metadata=None, spec=None, **status):
    pod = Simulation(resources={"limits": {"memory": "2Gi"}}).plan().create[1]
    pod["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    pod["spec"]["containers"] = [{"name": "side"}] * sidecar + pod["spec"]["containers"]
    pod["metadata"], pod["spec"] = merge(pod["metadata"], metadata or {}), merge(pod["spec"], spec or {})
    entries = [{"name": name, "state": state} for name, state in (states or {}).items()]
    return read_pod(pod | {"status": {"phase": phase, "containerStatuses": entries, **status}})


def test_the_trainer_decides_and_not_its_sidecar():
    pod = read(states={"side": RUNNING, "trainer": ENDED}, sidecar=True)
    assert (pod.phase, pod.active) == ("Succeeded", True)
    crashed = {"terminated": {"exitCode": 1}}
    assert read(states={"side": crashed, "trainer": RUNNING}, sidecar=True).phase == "Running"
    assert read("Failed", {"side": crashed, "trainer": ENDED}, sidecar=True).phase == "Succeeded"


def test_a_pod_is_over_when_its_containers_are_though_its_phase_lags():
    assert read("Running", {"trainer": ENDED}).active is False


def test_out_of_memory():
    pod = read("Failed", {"trainer": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}})
    assert (pod.exit.out_of_memory, pod.memory_limit, pod.failure) == (True, "2Gi", None)


def test_pod_level_failures():
    assert read("Failed", reason="Evicted", message="low on disk").failure == "low on disk"
    init = [{"name": "fetch", "state": {"terminated": {"exitCode": 3}}}]
    assert read("Failed", initContainerStatuses=init).failure == "the init container fetch exited with code 3."


def test_what_the_machine_did_is_a_disruption():
    assert read("Failed", reason="OutOfcpu", message="no room").disruption == "no room"
    assert read("Failed", {"trainer": {"terminated": {"exitCode": 255, "reason": "Unknown"}}}).disruption
    lost = {"trainer": {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}}
    assert read("Failed", lost, reason="Evicted", message="its emptyDir is over its limit").disruption is None


def test_only_an_unusual_wait_is_a_problem():
    assert read("Pending", {"trainer": {"waiting": {"reason": "ContainerCreating"}}}).waiting is None
    pulling = {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}
    assert read("Pending", {"trainer": pulling}).waiting.message == "container trainer: no such image"


def test_a_lifted_gate_is_no_longer_blamed():
    stale = [{"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}]
    held = read("Pending", spec={"schedulingGates": [{"name": "example.com/data"}]}, conditions=stale)
    assert (held.queued, "scheduling gate example.com/data" in held.waiting.message) == (None, True)
    assert read("Pending", conditions=stale).waiting is None


@pytest.mark.parametrize("gate", ["admission", "topology"])
def test_a_pod_that_kueue_queues_by_default_is_queued(gate):
    labels = {"kueue.x-k8s.io/queue-name": "default", "kueue.x-k8s.io/managed": "true"}
    pod = read("Pending", metadata={"labels": labels}, spec={"schedulingGates": [{"name": f"kueue.x-k8s.io/{gate}"}]})
    assert pod.queued == Queued("default", group="job-5fc058-a1", is_taken=True)


@pytest.mark.parametrize(("reason", "is_silent"), [({}, True), ({"reason": "Evict"}, False)])
def test_a_pod_that_volcano_preempts_has_not_lost_its_machine(reason, is_silent):
    conditions = [{"type": "Ready", "status": "False", **reason}, {"type": "ContainersReady", "status": "True"}]
    assert read(states={"trainer": RUNNING}, conditions=conditions).is_node_silent is is_silent


@pytest.mark.parametrize(("ip", "address"), [("127.0.0.2", "127.0.0.2:29501"), ("::1", "[::1]:29501"), (None, None)])
def test_progress_address(ip, address):
    assert read(podIP=ip).progress_address == address


@pytest.mark.parametrize(
    ("usage", "is_own"),
    [("Container trainer was using 9Gi, request is 256Mi, has larger consumption of memory.", True), ("", False)],
)
def test_an_eviction_for_pressure_says_whether_the_pod_caused_it(usage, is_own):
    message = f"The node was low on resource: memory. Threshold quantity: 100Mi, available: 9Mi. {usage}"
    target = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet", "message": message}
    pod = read("Failed", reason="Evicted", message=message, conditions=[target])
    assert (pod.disruption, pod.is_evicted_for_own_use) == (message, is_own)
