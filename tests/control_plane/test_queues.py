"""Queues, gangs and preemption. The API server and the scheduler are real; the tests play Kueue and the kubelet."""

import pytest

from finetune_api.kubectl_yaml import parse_documents
from finetune_api.messages import Outcome
from finetune_client import Client
from jobs import document, pod_spec, runtime
from kube import CHART, RELEASE, helm, kubeconfig
from played_pods import RUNNING, ended
from simulation import SUCCESS
from waiting import eventually

MANAGED = "kueue.x-k8s.io/managed"
STOPPED = ended(143, Outcome())


def name_of(item):
    return item["metadata"]["name"]


def cause(status):
    return status["conditions"][0]["message"]


def take(space, count, attempt):
    """Does what Kueue's webhook does to new pods, and returns them."""
    pods = space.await_pods(count, attempt)
    for pod in pods:
        space.patch("pod", name_of(pod), {"metadata": {"labels": {MANAGED: "true"}, "finalizers": [MANAGED]}})
    return pods


def group_of(pods):
    (group,) = {pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] for pod in pods}
    return group


def test_a_queued_job_is_suspended_resized_admitted_preempted_and_deleted(space):
    client = Client(namespace=space.name, kubeconfig=kubeconfig())
    client.train(
        recipe=document()["spec"]["recipe"], name="job", queue="team", discard_output=True, spec={"backoffLimit": 0}
    )
    assert "cannot join the queue team" in cause(space.await_reason("QueueUnavailable"))
    (gated,) = take(space, 1, attempt=1)
    assert gated["status"]["conditions"][0]["reason"] == "SchedulingGated"
    status = space.await_reason("Queued")
    assert (status["phase"], "scheduledTime" in status["attempts"][0]) == ("Pending", False)

    space.patch("ftj", "job", {"spec": {"suspend": True}})
    space.await_reason("Suspended")
    space.patch("ftj", "job", {"spec": {"suspend": False, "nodes": 2}})
    saves, hangs = admitted = take(space, 2, attempt=2)
    for pod in admitted:
        space.patch("pod", name_of(pod), {"spec": {"schedulingGates": None}})
        space.bind(pod)
        space.set_trainer(pod, RUNNING)
    space.await_reason("Training")

    target = {"type": "TerminationTarget", "status": "True", "message": "Preempted to accommodate a workload"}
    space.patch("pod", name_of(saves), {"status": {"conditions": [target]}}, "--subresource=status")
    assert "node-0 was evicted or preempted: Preempted to accommodate" in cause(space.await_reason("Disrupted"))
    space.set_trainer(saves, STOPPED)
    assert not space.pods(attempt=3), "a pod of the old attempt still runs"
    space.kubectl("delete", "pod", name_of(hangs), "--force", "--wait=false")
    again = space.await_pods(2, attempt=3)
    assert len({group_of([gated]), group_of(admitted), group_of(again)}) == 3
    assert space.get("ftj", "job")["status"]["failures"] == 0
    # Kueue lets go of the other two by itself. For this one it would wait for ever.
    eventually(lambda: list(map(name_of, space.pods())) == list(map(name_of, [gated, saves, *again])))

    space.kubectl("delete", "ftj", "job", "--timeout=60s")
    space.kubectl("delete", "pod", name_of(saves), "--force", "--wait=false")
    for pod in (gated, saves):
        space.patch("pod", name_of(pod), {"metadata": {"finalizers": None}})
    eventually(lambda: not space.pods(), seconds=120)


@pytest.fixture
def two_cpus(space):
    """A node that only pods with these settings can use. Were it Ready, evictions would start elsewhere."""
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": space.name, "labels": {"pool": space.name}}}
    node["spec"] = {"taints": [{"key": space.name, "effect": "NoSchedule"}]}
    node["status"] = {"capacity": {"cpu": 2, "memory": "1Ti", "ephemeral-storage": "1Ti", "pods": 10}}
    space.apply(node)
    space.kubectl("create", "priorityclass", space.name, "--value=1000")
    yield {"nodeSelector": {"pool": space.name}, "tolerations": [{"operator": "Exists"}]}
    space.kubectl("delete", "node,priorityclass", space.name)


def test_the_scheduler_preempts_a_job_at_no_cost_and_it_comes_back(space, two_cpus):
    def submit(name, **pod):
        resources = {"requests": {"cpu": 2}}
        space.apply(document(name, backoffLimit=0, resources=resources, podTemplate=pod_spec(**two_cpus, **pod)))

    def placed(job):
        pods = space.get("pods", "-l", f"finetune.dev/job={job}", f"--field-selector=spec.nodeName={space.name}")
        return pods["items"]

    submit("job", schedulingGates=[{"name": "example.com/data"}])
    assert "held by the scheduling gate example.com/data" in cause(space.await_reason("Unschedulable"))
    space.patch("pod", name_of(space.pods()[0]), {"spec": {"schedulingGates": None}})
    (victim,) = eventually(lambda: placed("job"))
    space.set_trainer(victim, RUNNING)
    space.await_reason("Training")

    submit("urgent", priorityClassName=space.name)
    assert "preempting to accommodate a higher priority pod" in cause(space.await_reason("Disrupted"))
    space.set_trainer(victim, STOPPED)
    space.kubectl("delete", "pod", name_of(victim), "--force", "--ignore-not-found")
    (again,) = space.await_pods(1, attempt=2)
    space.patch("pod", name_of(again), {"spec": {"schedulingGates": None}})
    space.set_trainer(eventually(lambda: placed("urgent"))[0], ended(0, SUCCESS))
    assert list(map(name_of, eventually(lambda: placed("job")))) == [name_of(again)]
    assert space.get("ftj", "job")["status"]["failures"] == 0


def pod_group_crd(group, version):
    spec = {"type": "object", "required": ["minMember"], "properties": {"minMember": {"type": "integer"}}}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"podgroups.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def grant(space, kind):
    """Gives the operator, in this namespace alone, the rights that the chart has for the value."""
    values = f"--set=gangScheduling.{kind}=true,namespaces={{{space.name}}}"
    rendered = parse_documents(helm("template", RELEASE, CHART, values).stdout.encode())
    roles = [item for item in rendered if item["metadata"].get("namespace") == space.name]
    space.apply({"apiVersion": "v1", "kind": "List", "items": roles})


GANGS = {
    "coscheduling": (
        "scheduling.x-k8s.io",
        "v1alpha1",
        "scheduler-plugins-scheduler",
        "labels",
        "scheduling.x-k8s.io/pod-group",
    ),
    "volcano": ("scheduling.volcano.sh", "v1beta1", "volcano", "annotations", "scheduling.k8s.io/group-name"),
}


@pytest.mark.parametrize("kind", GANGS)
def test_each_attempt_has_a_pod_group_before_its_pods_and_none_is_left(space, kind, request):
    api_group, version, scheduler, place, key = GANGS[kind]

    def groups():
        return space.get(f"podgroups.{api_group}")["items"]

    def await_refusal(words):
        space.kubectl("annotate", "ftj", "job", "--overwrite", f"nudge={words}")  # spares the pause between tries
        eventually(lambda: words in cause(space.await_reason("PodRefused")))

    space.apply(runtime(space.name, default=False, gangScheduling=kind).as_written())
    request.addfinalizer(lambda: space.kubectl("delete", "ftr", space.name))
    space.apply(document(nodes=2, runtime=space.name))
    await_refusal(f"Set gangScheduling.{kind} in the chart's values.")
    grant(space, kind)
    await_refusal(f"PodGroup of {api_group}/{version}, but the cluster has no such CRD.")
    assert not space.pods()
    space.apply(pod_group_crd(api_group, version))
    request.addfinalizer(lambda: space.kubectl("delete", "crd", f"podgroups.{api_group}", "--wait=false"))
    space.kubectl("annotate", "ftj", "job", "nudge-")

    pods, (group,) = space.await_pods(2), groups()
    assert (group["spec"], group["metadata"]["ownerReferences"]) == (
        {"minMember": 2},
        pods[0]["metadata"]["ownerReferences"],
    )
    for pod in pods:
        assert (pod["spec"]["schedulerName"], pod["metadata"][place][key]) == (scheduler, name_of(group))
        assert int(pod["metadata"]["resourceVersion"]) > int(group["metadata"]["resourceVersion"])
    eventually(lambda: f"waits for the scheduler {scheduler}" in cause(space.await_reason("Starting")))

    space.apply(group | {"metadata": {"name": "look-alike", "labels": group["metadata"]["labels"]}})
    space.patch("ftj", "job", {"spec": {"nodes": 1}})
    (pod,) = space.await_pods(1, attempt=2)
    sizes = {pod["metadata"][place][key]: 1, "look-alike": 2}
    eventually(lambda: {name_of(group): group["spec"]["minMember"] for group in groups()} == sizes)
    space.bind(pod)
    space.set_trainer(pod, ended(0, SUCCESS))
    eventually(lambda: list(map(name_of, groups())) == ["look-alike"])


def test_a_queued_job_gives_the_reason_in_its_workload(space):
    def await_message(text):
        eventually(lambda: text in cause(space.await_reason("Queued")))

    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": "kueue.x-k8s.io", "scope": "Namespaced", "names": {"kind": "Workload", "plural": "workloads"}}
    spec["versions"] = [{"name": "v1beta2", "served": True, "storage": True, "schema": anything}]
    header = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    space.apply(header | {"metadata": {"name": "workloads.kueue.x-k8s.io"}, "spec": spec})
    space.apply(document(queue="taem"))
    pods = take(space, 1, attempt=1)
    await_message("no Workload for it, as happens when its priority class does not exist")
    unmet = {"type": "QuotaReserved", "status": "False", "message": "LocalQueue taem doesn't exist"}
    workload = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload", "metadata": {"name": group_of(pods)}}
    space.apply(workload | {"status": {"conditions": [unmet]}})
    await_message("waits in the queue taem. Kueue says: LocalQueue taem doesn't exist.")
    space.patch("pod", name_of(pods[0]), {"metadata": {"finalizers": None}})
