"""The examples in examples/storage. No driver runs here, so nothing is mounted."""

import pytest
import yaml

from finetune_api.messages import Outcome
from jobs import ROOT, pod_spec
from played_pods import RUNNING, ended, release
from sidecar_injector import SIDECAR, injecting
from simulation import SUCCESS
from waiting import eventually

EXAMPLES = ROOT / "examples/storage"
KILLED = {"terminated": {"exitCode": 143, "reason": "Error"}}
INITIALISING = {"waiting": {"reason": "PodInitializing"}}


@pytest.fixture
def _no_volumes_left(space):
    yield
    space.kubectl("delete", "-f", EXAMPLES, "--ignore-not-found", "--wait=false")


def report(space, pod, phase, trainer, **init_states):
    """Writes what a kubelet would for a pod with init containers."""

    def statuses(states):
        usual = {"image": "x", "imageID": "", "ready": False, "restartCount": 0}
        return [usual | {"name": name, "state": state} for name, state in states.items()]

    inits = {SIDECAR: init_states.pop("sidecar"), **init_states}
    status = {"containerStatuses": statuses({"trainer": trainer}), "initContainerStatuses": statuses(inits)}
    space.patch("pod", pod["metadata"]["name"], {"status": {"phase": phase, **status}}, "--subresource=status")


@pytest.mark.usefixtures("_no_volumes_left")
def test_every_example_gets_its_pods_and_a_pending_claim_holds_none_back(space):
    # A claim that comes before its volume is ready is looked at again only after 15 seconds.
    written = [found for file in EXAMPLES.iterdir() for found in yaml.safe_load_all(file.read_text())]
    volumes = yaml.safe_dump_all(found for found in written if found["kind"] == "PersistentVolume")
    space.apply(volumes)
    space.kubectl("wait", "--for=jsonpath={.status.phase}=Available", "--timeout=120s", "-f", "-", send=volumes)
    space.kubectl("apply", "-f", EXAMPLES)
    nodes = sum(job["spec"]["nodes"] for job in space.get("ftj")["items"])
    pods = {pod["metadata"]["labels"]["finetune.dev/job"]: pod["spec"] for pod in space.await_pods(nodes)}
    assert len(pods) == len(list(EXAMPLES.iterdir()))

    def matched():
        """By the volumes, since a claim's own phase can follow 15 seconds later."""
        return {volume["spec"].get("claimRef", {}).get("name") for volume in space.get("pv")["items"]}

    eventually(lambda: matched() >= {"lustre", "nfs", "library"})
    phases = {claim["metadata"]["name"]: claim["status"]["phase"] for claim in space.get("pvc")["items"]}
    assert (phases["parallelstore"], phases["results"]) == ("Pending", "Pending")
    claimed = {
        v["persistentVolumeClaim"]["claimName"] for p in pods.values() for v in p["volumes"] if "emptyDir" not in v
    }
    assert claimed == phases.keys()
    mount = {"name": "reviews", "mountPath": "/reviews", "subPath": "text/reviews", "readOnly": True}
    assert mount in pods["from-library"]["containers"][0]["volumeMounts"]
    assert pods["on-nfs"]["securityContext"].items() >= {"runAsUser": 1000, "supplementalGroups": [2000]}.items()


def test_parallelstores_sidecar_is_never_blamed_and_never_waited_for(space, tmp_path):
    *_, job = yaml.safe_load_all((EXAMPLES / "parallelstore.yaml").read_text())
    job["metadata"]["name"] = "job"
    job["spec"]["volumes"][0]["parallelstore"]["memoryLimit"] = "2Gi"
    job["spec"]["podTemplate"] = pod_spec(initContainers=[{"name": "fetch", "image": "fetch"}])
    done = {"terminated": {"exitCode": 0}}

    def bound_pods(attempt):
        pods = space.await_pods(2, attempt)
        for pod in pods:
            space.bind(pod)
        return pods

    with injecting(space, tmp_path):
        space.apply(job)
        first, _ = bound_pods(1)
        sidecar, _ = first["spec"]["initContainers"]
        assert (sidecar["name"], sidecar["resources"]["limits"]) == (SIDECAR, {"memory": "2Gi"})

        crashing = {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 10s"}}
        report(space, first, "Pending", INITIALISING, sidecar=crashing, fetch=INITIALISING)
        assert f"{SIDECAR}: back-off" in space.await_reason("ContainerWaiting")["conditions"][0]["message"]
        report(space, first, "Failed", INITIALISING, sidecar=KILLED, fetch={"terminated": {"exitCode": 3}})
        release(space, 1)

        first, _ = bound_pods(2)
        lost = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}
        report(space, first, "Failed", lost, sidecar=KILLED, fetch=done)
        release(space, 2)

        for pod, outcome in zip(bound_pods(3), (SUCCESS, Outcome()), strict=True):
            report(space, pod, "Running", ended(0, outcome), sidecar=RUNNING, fetch=done)
        status = space.await_reason("Succeeded")

    assert [attempt["reason"] for attempt in status["attempts"]] == ["PodFailed", "Disrupted", "Succeeded"]
    assert "the init container fetch exited with code 3" in status["attempts"][0]["message"]
    assert status["failures"] == 1
