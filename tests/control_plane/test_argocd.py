"""What Argo CD would see and do, with kubectl in its place and the real operator."""

import json

import pytest
import yaml

import argocd
from finetune_api.messages import Outcome
from finetune_api.status import Progress
from jobs import ROOT, document, pod_spec
from kube import helm
from played_pods import RUNNING, ended, failed, release
from simulation import SUCCESS

JOB = "imdb"
CLIENT_SIDE = ["--field-manager=argocd-controller"]
SERVER_SIDE = [*CLIENT_SIDE, "--server-side", "--force-conflicts"]
UNSEEN = ("Progressing", "The operator has not seen this version of the job yet.")


def source_of(application):
    return yaml.safe_load((argocd.EXAMPLES / application).read_text())["spec"]["source"]


def job_with(space, reason, name=JOB):
    space.await_reason(reason, name)
    return space.get("ftj", name, "--show-managed-fields")


def act(space, action, job):
    assert argocd.offered_actions(job) == [action]
    return json.loads(space.patch("ftj", JOB, argocd.action_patch(action, job), "--output=json").stdout)


def start_attempt(space, attempt):
    pods = space.await_pods(2, attempt)
    for pod in pods:
        space.bind(pod)
        space.set_trainer(pod, RUNNING)
    return pods


def sync(space, manifests, flags):
    return json.loads(space.apply(manifests, *flags, "--output=json").stdout)["items"]


def drift(space, manifests, flags):
    done = space.kubectl("diff", "-f", "-", *flags, send=manifests, check=False)
    assert done.returncode in (0, 1), done.stderr
    return done.stdout


def test_the_settings_are_patched_into_argocd_cm(space):
    space.kubectl("create", "configmap", "argocd-cm", "--from-literal=admin.enabled=false")
    space.kubectl("patch", "configmap", "argocd-cm", "--patch-file", argocd.COMPONENT / "argocd-cm.yaml")
    assert space.get("configmap", "argocd-cm")["data"] == {"admin.enabled": "false"} | argocd.SETTINGS


def test_the_example_job_shows_its_health_obeys_the_actions_and_never_drifts(space):
    in_git = space.kubectl("kustomize", ROOT / source_of("training.yaml")["path"]).stdout
    _, created = sync(space, in_git, CLIENT_SIDE)
    assert (created["spec"]["backoffLimit"], created["spec"]["recipe"]["training"]["learningRate"]) == (3, 2e-5)
    assert argocd.health(created) == UNSEEN

    pods = start_attempt(space, 1)
    assert argocd.health(job_with(space, "Training")) == ("Progressing", "Training: Attempt 1 is running on 2 nodes.")
    space.set_trainer(pods[1], failed("TrainerError"))
    assert argocd.health(job_with(space, "TrainerError")) == ("Progressing", "TrainerError: On node-1, it broke.")
    release(space, 1)

    start_attempt(space, 2)
    assert argocd.health(act(space, "suspend", job_with(space, "Training"))) == UNSEEN
    assert argocd.health(job_with(space, "Suspending")).status == "Progressing"
    release(space, 2)
    suspended = job_with(space, "Suspended")
    assert argocd.health(suspended).status == "Suspended"
    # Self-heal finds nothing to undo, and a sync keeps the job suspended, unless Git says otherwise.
    assert (drift(space, in_git, CLIENT_SIDE), drift(space, in_git, SERVER_SIDE)) == ("", "")
    assert "+  suspend: false" in drift(space, in_git.replace("  runId:", "  suspend: false\n  runId:"), CLIENT_SIDE)
    assert sync(space, in_git, CLIENT_SIDE)[1]["spec"]["suspend"] is True
    act(space, "resume", suspended)

    first, second = start_attempt(space, 3)
    last_words = Outcome(result=SUCCESS.result, progress=Progress(step=4, total_steps=4, epoch=1))
    space.set_trainer(first, ended(0, last_words))
    space.kubectl("wait", "--for=jsonpath={.status.progress.step}=4", f"ftj/{JOB}", "--timeout=60s")
    assert argocd.health(space.get("ftj", JOB)) == ("Progressing", "Step 4 of 4, after 2 restarts.")
    space.set_trainer(second, ended(0, Outcome()))
    complete = job_with(space, "Succeeded")
    assert argocd.health(complete) == ("Healthy", "The model is in /data/out/model.")
    assert argocd.offered_actions(complete) == []

    assert (drift(space, in_git, CLIENT_SIDE), drift(space, in_git, SERVER_SIDE)) == ("", "")
    managed = complete["metadata"].pop("managedFields")
    users = ("argocd-controller", "kubectl-patch")
    ours = [(m.get("subresource"), list(m["fieldsV1"])) for m in managed if m["manager"] not in users]
    assert ours == [("status", ["f:status"])]
    versions = {"generation": 3, "resourceVersion": complete["metadata"]["resourceVersion"]}  # the two actions
    assert (complete["metadata"], complete["spec"]) == (created["metadata"] | versions, created["spec"])

    # kubectl's first server-side apply takes several requests, and the operator would answer between them.
    sync(space, in_git, SERVER_SIDE)
    # The old run's success must not pass for the new one's.
    _, again = sync(space, in_git.replace('runId: "1"', 'runId: "2"'), SERVER_SIDE)
    assert (again["status"]["phase"], argocd.health(again)) == ("Complete", UNSEEN)
    assert argocd.offered_actions(again) == ["suspend"]
    space.set_trainer(start_attempt(space, 4)[0], failed("InvalidInput"))
    status, message = argocd.health(job_with(space, "InvalidInput"))
    assert (status, message.partition(":")[0], "it broke" in message) == ("Degraded", "InvalidInput", True)


def test_a_job_that_needs_an_edit_is_degraded_and_one_that_waits_is_not(space):
    cases = {
        "NotAllowed": ("Degraded", {"serviceAccountName": "admin"}),
        "RuntimeUnusable": ("Degraded", {"runtime": "absent"}),
        "InvalidSpec": ("Degraded", {"output": "/nowhere"}),
        "PodRefused": ("Progressing", {"podTemplate": pod_spec(tolerations=[{"operater": "Exists"}])}),
        "Unschedulable": ("Progressing", {}),
    }
    space.apply(yaml.safe_dump_all(document(reason.lower(), **spec) for reason, (_, spec) in cases.items()))
    for reason, (expected, _) in cases.items():
        job = job_with(space, reason, reason.lower())
        assert argocd.health(job) == (expected, f"{reason}: {job['status']['conditions'][0]['message']}")


@pytest.fixture
def _crds_as_found(space):
    """The CRDs are those of the tests' own release, whose later upgrades must not meet another manager."""
    names = ["finetunejobs.finetune.dev", "finetuneruntimes.finetune.dev"]
    found = space.get("crd", *names, "--show-managed-fields")["items"]
    yield
    for name, crd in zip(names, found, strict=True):
        fields = ("annotations", "labels", "managedFields")
        patch = [{"op": "add", "path": f"/metadata/{field}", "value": crd["metadata"].get(field)} for field in fields]
        space.kubectl("patch", "crd", name, "--type=json", "--patch-file=/dev/stdin", send=patch)


@pytest.mark.usefixtures("_crds_as_found")
@pytest.mark.parametrize("flags", [CLIENT_SIDE, SERVER_SIDE], ids=["client-side", "server-side"])
def test_the_rendered_chart_applies_twice_and_leaves_no_diff(space, flags):
    source = source_of("operator.yaml")

    def rendered():
        template = ["template", space.name, ROOT / source["path"], "--namespace", space.name, "--values=-"]
        return helm(*template, send=source["helm"]["valuesObject"]).stdout

    def written(objects):
        """Controllers move the status and the version, and sum up a Deployment's changes in an annotation."""
        kept = ("uid", "generation", "labels")
        return [o | {"status": None, "metadata": [o["metadata"].get(field) for field in kept]} for o in objects]

    first, second = rendered(), rendered()
    assert first == second
    assert "helm.sh/hook" not in first
    created = sync(space, first, flags)
    try:
        assert {"CustomResourceDefinition", "ClusterRole", "Deployment"} <= {item["kind"] for item in created}
        crds = [item["metadata"] for item in created if item["kind"] == "CustomResourceDefinition"]
        assert {crd["annotations"]["argocd.argoproj.io/sync-options"] for crd in crds} == {"Prune=false"}
        assert written(sync(space, second, flags)) == written(created)
        assert drift(space, second, flags) == ""
    finally:
        own = [f"{o['kind']}/{o['metadata']['name']}" for o in created if o["kind"] != "CustomResourceDefinition"]
        space.kubectl("delete", *own, "--wait=false")
