"""The operator, under the chart's rights. The tests write the pods' status, since there is no kubelet."""

import signal

import pytest

from finetune_api.messages import Outcome
from jobs import DATA_VOLUME, document, pod_spec, runtime, trainer
from kube import RELEASE, helm, install
from played_pods import RUNNING, ended, failed, release, start
from simulation import SUCCESS
from waiting import eventually


def test_all_nodes_restart_up_to_the_limit(space, operator):
    pods = start(space, backoffLimit=1)
    space.set_trainer(pods[1], failed("TrainerError"))
    assert space.await_reason("TrainerError")["phase"] == "Restarting"
    assert not space.pods(attempt=2), "the old attempt still runs"
    release(space, attempt=1)

    first, second = space.await_pods(2, attempt=2)
    for pod, state in ((first, RUNNING), (second, failed("TrainerError"))):
        space.bind(pod)
        space.set_trainer(pod, state)
    status = space.await_reason("BackoffLimitExceeded")
    assert (status["phase"], status["restarts"], status["failures"]) == ("Failed", 1, 2)
    eventually(lambda: [pod["spec"].get("activeDeadlineSeconds") for pod in space.pods()] == [1, None])
    metrics = operator.fetch("/metrics")
    assert 'finetune_operator_restarts_total{reason="TrainerError"} 1.0' in metrics
    assert 'finetune_operator_jobs{phase="Failed"} 1.0' in metrics


def test_an_eviction_is_free(space):
    space.evict(start(space, backoffLimit=0)[0])
    assert "node-0 was evicted or preempted: Eviction API" in space.await_reason("Disrupted")["attempts"][0]["message"]
    release(space, attempt=1)
    space.await_pods(2, attempt=2)
    assert space.get("ftj", "job")["status"]["failures"] == 0


def test_a_pod_whose_launcher_cannot_be_reached_is_replaced_long_before_its_grace_period_ends(space):
    first, second = start(space, restartStrategy="InPlace", terminationGracePeriodSeconds=3600)
    space.patch("pod", first["metadata"]["name"], {"status": {"podIP": "127.0.0.2"}}, "--subresource=status")
    space.set_trainer(second, failed("TrainerError"))
    eventually(lambda: "deletionTimestamp" in space.get("pod", first["metadata"]["name"])["metadata"])
    space.kubectl("delete", "pod", first["metadata"]["name"], "--force")
    space.await_pods(2, attempt=2)
    assert space.get("ftj", "job")["status"]["failures"] == 1


def test_a_killed_operator_catches_up_and_rewrites_nothing_else(space, operator):
    space.apply(document("settled", runtime="absent"))
    space.await_reason("RuntimeUnusable", "settled")
    start(space)
    version = space.get("ftj", "settled")["metadata"]["resourceVersion"]
    operator.stop(signal.SIGKILL)
    space.kubectl("delete", "pods,services", "--all", "--force", "--grace-period=0")
    operator.start()
    space.await_pods(2, attempt=2)
    assert len(space.get("services")["items"]) == 1
    assert space.get("ftj", "settled")["metadata"]["resourceVersion"] == version


def test_a_job_made_again_under_its_name_gets_new_pods(space):
    old = {pod["metadata"]["name"] for pod in start(space)}
    space.kubectl("delete", "ftj", "job")
    space.apply(document())
    eventually(lambda: {pod["metadata"]["name"] for pod in space.pods()} - old)
    assert space.get("ftj", "job")["status"]["restarts"] == 0


def test_a_pod_that_only_has_the_labels_is_left_alone(space):
    first, _ = start(space)
    copy = {"apiVersion": "v1", "kind": "Pod", "spec": first["spec"]}
    space.apply(copy | {"metadata": {"name": "copy", "labels": first["metadata"]["labels"]}})
    space.set_trainer(first, failed("InvalidInput"))
    space.await_reason("InvalidInput")
    eventually(lambda: [pod["spec"].get("activeDeadlineSeconds") for pod in space.pods()] == [None, None, 1])


def test_a_quota_is_quoted_and_the_job_starts_once_it_is_lifted(space):
    space.kubectl("create", "quota", "small", "--hard=pods=1")
    eventually(lambda: space.get("quota", "small").get("status"))
    space.apply(document(nodes=2))
    assert "exceeded quota: small" in space.await_reason("PodRefused")["conditions"][0]["message"]
    space.kubectl("delete", "quota", "small")
    space.await_pods(2)


def test_names_are_published_though_kubernetes_has_backed_off(space):
    space.kubectl("create", "quota", "none", "--hard=count/endpointslices.discovery.k8s.io=0")
    eventually(lambda: space.get("quota", "none").get("status"))
    name = start(space)[0]["metadata"]["name"]
    space.patch("pod", name, {"status": {"podIP": "10.244.0.5"}}, "--subresource=status")
    for failure in range(8):  # each change fails anew, and doubles the controller's pause
        space.kubectl("annotate", "services", "--all", "--overwrite", f"failure={failure}")
    assert not space.get("endpointslices")["items"]
    space.kubectl("delete", "quota", "none")
    eventually(lambda: name in space.kubectl("get", "endpointslices", "-o", "yaml").stdout, 45)
    eventually(lambda: "finetune.dev/reminder" in space.get("services")["items"][0]["metadata"]["annotations"], 20)


def test_the_scheduler_is_quoted(space):
    space.apply(document())
    assert "node-0: 0/1 nodes are available" in space.await_reason("Unschedulable")["conditions"][0]["message"]


def test_a_misspelt_field_deep_in_the_template_is_named(space):
    space.apply(document(podTemplate=pod_spec(tolerations=[{"operater": "Exists"}])))
    assert "spec.tolerations[2].operater" in space.await_reason("PodRefused")["conditions"][0]["message"]


def test_the_limits_hold_and_the_chart_can_lift_them(space):
    space.apply(document(serviceAccountName="admin", podTemplate=trainer(securityContext={"privileged": True})))
    message = space.await_reason("NotAllowed")["conditions"][0]["message"]
    assert ("allow.serviceAccounts" in message, "allow.privileges" in message, space.pods()) == (True, True, [])
    space.kubectl("create", "serviceaccount", "trusted")
    space.apply(document(serviceAccountName="trusted"))
    assert space.await_pods(1)[0]["spec"]["serviceAccountName"] == "trusted"


def test_a_job_starts_when_its_runtime_appears(space):
    space.apply(document(runtime=space.name))
    space.await_reason("RuntimeUnusable")
    space.apply(runtime(space.name, default=False).as_written())
    assert space.await_pods(1)[0]["spec"]["containers"][0]["image"] == f"{space.name}:1"


def test_a_gpu_pod_with_parallelstore_is_valid(space):
    volumes = [DATA_VOLUME | {"parallelstore": {"cpuLimit": 0}}]
    space.apply(document(volumes=volumes, resources={"limits": {"cpu": 0.5, "nvidia.com/gpu": 2}}))
    (pod,) = space.await_pods(1)
    assert pod["metadata"]["annotations"]["gke-parallelstore/cpu-limit"] == "0"
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "500m", "nvidia.com/gpu": "2"}


def test_an_edit_that_the_server_would_refuse_costs_no_work(space):
    start(space, resources={"limits": {"memory": "1Gi"}})
    space.kubectl("create", "quota", "full", "--hard=pods=2")
    eventually(lambda: space.get("quota", "full").get("status"))
    space.patch("ftj", "job", {"spec": {"resources": {"requests": {"memory": "2Gi"}}}})
    status = space.await_reason("ChangeNotApplied")
    assert (status["phase"], "memory limit of 1Gi" in status["conditions"][0]["message"]) == ("Running", True)
    space.patch("ftj", "job", {"spec": {"resources": {"limits": {"memory": "2Gi"}}}})
    space.await_reason("SpecChanged")


def test_a_webhook_that_is_down_is_quoted(space):
    webhook = {
        "name": "down.example.com",
        "clientConfig": {"url": "https://127.0.0.1:1"},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": space.name}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["services"], "operations": ["CREATE"]}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
    space.apply(kind | {"metadata": {"name": space.name}, "webhooks": [webhook]})
    probe = ["create", "service", "clusterip", "probe", "--tcp=1", "--dry-run=server"]
    eventually(lambda: space.kubectl(*probe, check=False).returncode)
    space.apply(document())
    assert "down.example.com" in space.await_reason("PodRefused")["conditions"][0]["message"]


def test_upgrading_and_reinstalling_mend_a_waiting_job_and_leave_a_running_one(space, operator):
    def images():
        return {
            pod["metadata"]["labels"]["finetune.dev/job"]: pod["spec"]["containers"][0]["image"] for pod in space.pods()
        }

    start(space, "running")
    space.apply(document("waiting"))
    space.await_reason("Unschedulable", "waiting")
    before, first_images = space.get("ftj", "running"), images()

    operator.stop()
    install("images.tag=next")
    operator.start()
    eventually(lambda: images() == first_images | {"waiting": "finetune-trainer-cpu:next"})

    operator.stop()
    helm("uninstall", RELEASE)
    install()
    operator.start()
    eventually(lambda: images() == first_images)
    assert space.get("ftj", "running") == before


def test_pod_security_is_quoted(space):
    space.apply(runtime(space.name, default=False, podTemplate=pod_spec(hostPID=True)).as_written())
    space.apply(document(runtime=space.name))
    assert 'violates PodSecurity "restricted' in space.await_reason("PodRefused")["conditions"][0]["message"]


def test_retention_leaves_only_the_job(space):
    for pod in start(space, podRetentionSeconds=1):
        space.set_trainer(pod, ended(0, SUCCESS))
    eventually(lambda: not space.get("pods,services")["items"])
    assert space.get("ftj", "job")["status"]["phase"] == "Complete"


# It comes last, since the garbage collector takes up to 30 seconds to learn of a new CRD.
@pytest.mark.parametrize("name", ["job", "9." + "a" * 61], ids=["short", "longest"])
def test_a_job_completes_and_its_deletion_leaves_nothing(space, name):
    first, second = start(space, name)
    space.set_trainer(first, ended(0, SUCCESS))
    space.set_trainer(second, ended(0, Outcome()))
    space.kubectl("wait", "--for=condition=Complete", f"ftj/{name}", "--timeout=60s")

    header, row = (line.split() for line in space.kubectl("get", "ftj").stdout.splitlines())
    assert header == ["NAME", "PHASE", "NODES", "PROGRESS", "LOSS", "RESTARTS", "AGE"]
    assert row[:-1] == [name, "Complete", "2", "4/4", "0.25", "0"]
    job = space.get("ftj", name)
    assert job["status"]["result"] == SUCCESS.result.to_json()
    assert (job["metadata"]["generation"], job["metadata"].get("finalizers")) == (1, None)
    assert list(job["metadata"]["annotations"]) == ["kubectl.kubernetes.io/last-applied-configuration"]
    eventually(lambda: "Succeeded" in space.kubectl("describe", "ftj", name).stdout.partition("Events:")[2])

    space.patch("ftj", name, {"spec": {"backoffLimit": 9}})
    space.kubectl("wait", "--for=condition=Complete", f"ftj/{name}", "--timeout=60s")
    space.kubectl("delete", "ftj", name)
    eventually(lambda: not space.get("pods,services")["items"], seconds=120)
