"""The operator, when its peer, its watches or the API server let it down."""

import itertools
import json
import signal
import socket
import time
from collections import Counter

import pytest

from api_proxy import ApiProxy
from hack.cluster.programs import killed
from jobs import document
from kube import SYSTEM, Namespace, Operator, cluster_folder
from played_pods import ended, failed, release, start
from simulation import SUCCESS
from waiting import eventually


def test_one_replica_leads_and_the_other_takes_over(space, operator):
    pods = start(space)
    second = Operator(port=8081)
    second.start()
    try:
        assert (operator.is_leader, second.is_leader) == (True, False)
        operator.stop(signal.SIGKILL)
        space.set_trainer(pods[0], failed("TrainerError"))
        assert space.await_reason("TrainerError")["failures"] == 1
        operator.start()
        assert (operator.is_leader, second.is_leader) == (False, True)
    finally:
        assert second.stop() == 0
    eventually(lambda: operator.is_leader, seconds=8)  # a lease that is handed on need not run out


def test_an_outage_of_the_api_server_is_outlasted(space, operator):
    start(space)
    operator.check_log()
    with killed(cluster_folder(), "kube-apiserver"):
        eventually(lambda: not operator.is_leader)
        assert operator.fetch("/healthz") == "ok"
    eventually(lambda: space.apply(document("later", suspend=True), check=False).returncode == 0)
    space.await_reason("Suspended", "later")
    assert space.get("ftj", "job")["status"]["restarts"] == 0
    operator.check_log(may_be_forbidden=True)  # a server that is starting knows no roles yet


@pytest.fixture
def proxy(operator, request):
    with ApiProxy() as running:
        operator.stop()
        operator.start(running.url, "watchCheckSeconds: 0.3\n" + getattr(request, "param", ""))
        yield running
        operator.stop()
    operator.start()


def test_conflicts_throttling_and_expired_watches_change_no_count(space, proxy):
    writes, others = itertools.cycle([409, None]), itertools.cycle([429, *[None] * 12])

    def refuse(request):
        return None if "leases" in request.path else next(writes if request.method == "PUT" else others)

    proxy.refuse = refuse
    pods = start(space)
    proxy.expired |= {"pods", "finetunejobs"}
    space.set_trainer(pods[0], failed("TrainerError"))
    release(space, attempt=1)
    space.await_pods(2, attempt=2)
    eventually(lambda: not proxy.expired)  # a watch that was throttled may still be in backoff
    status = space.get("ftj", "job")["status"]
    assert (status["restarts"], status["failures"], proxy.expired) == (1, 1, set())
    assert 429 in proxy.refused
    assert 409 in proxy.refused


@pytest.mark.parametrize("proxy", ["relistSeconds: 2\n"], ids=["relisting"], indirect=True)
def test_a_job_costs_no_reads_and_a_deaf_operator_repeats_no_write_and_finds_what_vanished(space, proxy):
    asked, refusals = Counter(), []

    def count(request):
        _, is_of_job, tail = request.path.partition(f"/namespaces/{space.name}/")
        if is_of_job and (kind := tail.partition("/")[0]) in ("finetunejobs", "pods", "services"):
            asked[request.method, kind] += 1
            return refusals.pop() if refusals and request.method == "POST" else None
        return None

    proxy.refuse = count
    proxy.muted |= {"pods", "services"}
    pods = start(space)
    space.kubectl("delete", "pod", pods[0]["metadata"]["name"], "--force")
    assert space.await_reason("Disrupted")["failures"] == 0
    eventually(lambda: asked["DELETE", "pods"])
    release(space, attempt=1)
    space.await_pods(2, attempt=2)
    del asked["PUT", "finetunejobs"], asked["PATCH", "services"]  # their number depends on the time that it took
    assert asked == {("POST", "services"): 1, ("POST", "pods"): 4, ("DELETE", "pods"): 1}

    refusals.append(504)  # after which the object may exist or not
    space.apply(document("doubted"))
    eventually(lambda: asked["POST", "pods"] == 5)
    assert [asked["GET", kind] for kind in ("finetunejobs", "pods", "services")] == [1, 1, 1]


@pytest.mark.parametrize("proxy", ["relistSeconds: 3600\n"], ids=["not relisting"], indirect=True)
def test_pods_that_changed_unseen_neither_fail_a_job_nor_hold_it_up(space, proxy):
    def change(**spec):
        space.kubectl("patch", "ftj", "job", "--type=merge", f"--patch={json.dumps({'spec': spec})}")

    pods = start(space)
    proxy.muted.add("pods")
    for pod in pods:
        space.set_trainer(pod, ended(0, SUCCESS))
    change(activeDeadlineSeconds=1)
    eventually(lambda: space.get("ftj", "job")["status"]["phase"] in ("Complete", "Failed"))
    status = space.get("ftj", "job")["status"]
    assert (status["phase"], status["failures"]) == ("Complete", 0)

    space.kubectl("delete", "pods", "--all", "--force")
    change(runId="again", activeDeadlineSeconds=None)
    eventually(lambda: len(space.get("pods")["items"]) == 2, seconds=20)


def test_a_leader_that_stops_in_the_middle_of_a_renewal_hands_the_lease_on(operator, proxy):
    eventually(lambda: operator.is_leader)
    proxy.withhold = lambda request: request.method == "PUT" and "leases" in request.path and not proxy.withheld
    eventually(lambda: proxy.withheld, pause=0.01)
    assert operator.stop() == 0
    (lease,) = Namespace(SYSTEM).get("leases")["items"]
    assert not lease["spec"].get("holderIdentity")


def test_the_probe_fails_while_a_watch_is_dead(space, operator, proxy):
    space.apply(document(suspend=True))
    space.await_reason("Suspended")
    time.sleep(3)
    assert operator.fetch("/healthz") == "ok", "a quiet cluster is no dead watch"
    proxy.muted.add("finetunejobs")
    space.kubectl("label", "ftj", "job", "seen=no")
    eventually(lambda: operator.fetch("/healthz") is None)
    proxy.muted.clear()
    space.kubectl("label", "ftj", "job", "seen=yes", "--overwrite")
    eventually(lambda: operator.fetch("/healthz") == "ok")


def test_a_job_whose_pods_hang_in_admission_holds_up_no_other(space):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        webhook = {
            "name": "slow.example.com",
            "clientConfig": {"url": f"https://127.0.0.1:{silent.getsockname()[1]}"},
            "objectSelector": {"matchLabels": {"finetune.dev/job": "slow"}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["*"], "operations": ["CREATE"]}],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 25,
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
        space.apply(kind | {"metadata": {"name": space.name}, "webhooks": [webhook]})
        time.sleep(1)
        space.apply(document("slow", nodes=4096))
        silent.settimeout(60)
        with silent.accept()[0]:
            space.apply(document("other"))
            (pod,) = space.await_pods(1)
            assert pod["metadata"]["labels"]["finetune.dev/job"] == "other"
            assert space.get("ftj", "slow")["status"]["conditions"][0]["reason"] == "Starting"
        space.kubectl("delete", "ftj", "slow")
