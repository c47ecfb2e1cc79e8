"""Each job's NetworkPolicy. The API server evaluates its selectors, and nothing here enforces it."""

from finetune_api import names
from jobs import document
from kube import RELEASE, SYSTEM, Namespace
from waiting import eventually


def selected(space, kind, selector):
    assert selector.keys() == {"matchLabels"}
    labels = ",".join(f"{key}={value}" for key, value in selector["matchLabels"].items())
    return {item["metadata"]["name"] for item in space.get(kind, "-l", labels)["items"]}


def policies(space):
    return {item["metadata"]["labels"][names.JOB_LABEL]: item for item in space.get("networkpolicies")["items"]}


def test_it_admits_the_jobs_own_pods_and_the_operator_alone(space):
    for name, spec in {"job": {"nodes": 2}, "other": {}, "open": {"networkPolicy": False}}.items():
        space.apply(document(name, **spec))
    pods = space.await_pods(4)
    own = {pod["metadata"]["name"] for pod in pods if pod["metadata"]["labels"][names.JOB_LABEL] == "job"}
    assert policies(space).keys() == {"job", "other"}
    policy = policies(space)["job"]
    assert policy["metadata"]["ownerReferences"][0]["uid"] == space.get("ftj", "job")["metadata"]["uid"]
    assert (policy["spec"]["policyTypes"], selected(space, "pods", policy["spec"]["podSelector"])) == (["Ingress"], own)

    among_ranks, progress = policy["spec"]["ingress"]
    assert among_ranks == {"from": [{"podSelector": policy["spec"]["podSelector"]}]}
    assert progress["ports"] == [{"port": names.PROGRESS_PORT, "protocol": "TCP"}]
    (operator,), system = progress["from"], Namespace(SYSTEM)
    assert selected(system, "namespaces", operator["namespaceSelector"]) == {SYSTEM}
    assert operator["podSelector"] == system.get("deployment", RELEASE)["spec"]["selector"]


def test_a_change_takes_effect_with_the_next_attempt(space):
    space.apply(document())
    for attempt, wanted in ((1, False), (2, True)):
        (pod,) = space.await_pods(1, attempt)
        space.patch("ftj", "job", {"spec": {"networkPolicy": wanted}})
        eventually(
            lambda: (job := space.get("ftj", "job"))["status"]["observedGeneration"] == job["metadata"]["generation"]
        )
        assert (bool(policies(space)), [p["metadata"]["uid"] for p in space.pods()]) == (
            not wanted,
            [pod["metadata"]["uid"]],
        )
        space.kubectl("delete", "pod", pod["metadata"]["name"])
        space.await_pods(1, attempt + 1)
        assert bool(policies(space)) == wanted
