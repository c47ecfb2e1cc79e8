"""The chart and the example job under a real Argo CD. tests/e2e/test_gitops.py has the runs, in real pods."""

import shutil

import pytest
import yaml

import argocd
from jobs import document, pod_spec
from kube import CHART


@pytest.fixture(scope="module")
def argo():
    with argocd.running() as running:
        shutil.copytree(CHART, running.repository / "helm/finetune-operator")
        shutil.copytree(argocd.EXAMPLES, running.repository / "examples/argocd")
        running.commit()
        yield running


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
def test_the_chart_syncs_with_no_drift(argo, space):
    argo.add("operator.yaml", space.name, helm={"releaseName": space.name})
    try:
        kinds = {resource["kind"] for resource in argo.await_state("finetune-operator", "Synced")["resources"]}
        assert kinds >= {"CustomResourceDefinition", "ClusterRole", "Deployment"}
    finally:
        argo.space.kubectl("delete", "application", "finetune-operator")
        space.kubectl(
            "delete", "clusterrole,clusterrolebinding,deployment", f"-lapp.kubernetes.io/instance={space.name}"
        )


def test_the_example_job_stays_suspended_and_a_commit_that_cannot_work_does_not_block_the_next(argo, space):
    argo.add("training.yaml", space.name)
    argo.await_state("training", "Synced", "Progressing")
    space.patch("ftj", "imdb", {"spec": {"suspend": True}})
    space.await_reason("Suspended", "imdb")
    argo.await_state("training", "Synced")
    assert argocd.offered_actions(space.get("ftj", "imdb")) == ["resume"]

    file = argo.repository / "examples/argocd/training/base/job.yaml"
    written = file.read_text()
    file.write_text(written.replace("$(FINETUNE_RUN)", "$(RUN)"))
    argo.commit()
    assert "only the variables" in str(argo.await_state("training", "OutOfSync")["operationState"])
    file.write_text(written.replace("learningRate: 2e-5", "learningRate: 3e-5"))
    argo.commit()
    argo.await_state("training", "Synced")
    spec = space.get("ftj", "imdb")["spec"]
    assert (spec["suspend"], spec["recipe"]["training"]["learningRate"]) == (True, 3e-5)
    argo.space.kubectl("delete", "application", "training")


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
        message = space.await_reason(reason, reason.lower())["conditions"][0]["message"]
        assert argocd.health(space.get("ftj", reason.lower())) == (expected, f"{reason}: {message}")
