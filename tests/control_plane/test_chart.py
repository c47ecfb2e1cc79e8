"""The chart and the install manifest, on a real API server."""

import subprocess

import pytest

from jobs import ROOT, document, pod_spec, runtime
from kube import (
    CHART,
    EVERY_OPTION,
    RELEASE,
    SYSTEM,
    Namespace,
    chart_with_short_name,
    helm,
    install,
    restricted_namespace,
    short_names,
)
from played_pods import start
from waiting import eventually

CRDS = ["crd/finetunejobs.finetune.dev", "crd/finetuneruntimes.finetune.dev"]
BUNDLED = {"deepspeed", "mlx", "mpi", "torch-cpu", "torch-cuda", "torch-cuda12"}
READ = {"get", "list", "watch"}
FOR_JOBS = {
    "finetunejobs": READ | {"delete"},
    "workloads": {"get"},
    "finetunejobs/status": {"update"},
    "finetunejobs/finalizers": {"update"},
    "pods": {"list", "watch", "create", "patch", "delete"},
    "services": {"list", "watch", "create", "patch", "delete"},
    "networkpolicies": {"create", "patch", "delete"},
    "events": {"create", "list"},
    "persistentvolumeclaims": {"get"},
}
FOR_RUNTIMES = {"finetuneruntimes": {"list", "watch"}} | {
    f"finetuneruntimes {name}": {"create", "patch"} for name in BUNDLED
}
FOR_THE_LEASE = {"leases": {"create"}, f"leases {RELEASE}": {"get", "update"}}
system = Namespace(SYSTEM)


def rights(namespace, user=f"system:serviceaccount:{SYSTEM}:{RELEASE}"):
    """All that the API server says the user may do there, less what any service account may."""

    def rules(name):
        review = {"kind": "SelfSubjectRulesReview", "spec": {"namespace": namespace}}
        path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
        return system.post(path, review, f"--as={name}")["status"]["resourceRules"]

    common, found = rules(f"system:serviceaccount:{SYSTEM}:default"), {}
    for rule in (rule for rule in rules(user) if rule not in common):
        for resource in rule["resources"]:
            for name in rule.get("resourceNames", [""]):
                found.setdefault(f"{resource} {name}".strip(), set()).update(rule["verbs"])
    return found


def runtimes():
    return {item["metadata"]["name"]: item["spec"] for item in system.get("ftr")["items"]}


def test_one_install_gives_the_runtimes_and_two_restricted_operator_pods():
    assert runtimes().keys() >= BUNDLED
    pod, _ = eventually(lambda: len(pods := system.pods()) == 2 and pods)
    assert pod["spec"]["containers"][0]["image"].startswith("finetune-operator:")
    eventually(lambda: system.get("pdb", RELEASE)["status"]["expectedPods"] == 2)


def test_the_api_server_takes_every_option():
    rendered = helm("template", "every", CHART, "--values=-", send=EVERY_OPTION).stdout
    taken = system.kubectl("create", "-f", "-", "--dry-run=server", "--warnings-as-errors", send=rendered).stdout
    assert "networkpolicy" in taken


def test_the_operator_has_these_rights_and_no_others():
    assert rights("default") == FOR_JOBS | FOR_RUNTIMES
    assert rights(SYSTEM) == FOR_JOBS | FOR_RUNTIMES | FOR_THE_LEASE


def test_editors_may_run_jobs_and_viewers_see_them_but_neither_writes_a_status_or_a_runtime(space):
    def ours(user):
        return {resource: verbs for resource, verbs in rights(space.name, user).items() if "finetune" in resource}

    for role in ("view", "edit", "admin"):
        space.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    viewing = {"finetunejobs": READ, "finetuneruntimes": READ}
    editing = viewing | {"finetunejobs": READ | {"create", "update", "patch", "delete", "deletecollection"}}
    eventually(lambda: [ours("view"), ours("edit"), ours("admin")] == [viewing, editing, editing])

    space.apply(document(), "--as=edit")
    forged = {"status": {"phase": "Complete"}}
    assert "Forbidden" in space.patch("ftj", "job", forged, "--subresource=status", "--as=edit", check=False).stderr


@pytest.fixture(scope="class")
def _stopped(operator):
    operator.stop()
    operator.check_log()
    yield
    helm("uninstall", RELEASE, "--ignore-not-found")
    install()
    operator.start()


@pytest.mark.usefixtures("_stopped")
class TestOtherInstalls:
    """Each installs in its own way. The usual release comes back once, after all of them."""

    @pytest.fixture(autouse=True)
    def _stop_afterwards(self, operator):
        yield
        operator.stop()
        operator.check_log(may_be_forbidden=True)

    def test_with_chosen_namespaces_the_operator_works_only_there_and_outlives_one(self, space, operator):
        first, second, lost = (restricted_namespace(f"{space.name}-{name}") for name in ("first", "second", "lost"))
        space.apply(document("elsewhere"))
        install(f"namespaces={{{lost.name},{first.name},{second.name}}}")
        lost.kubectl("delete", "rolebindings", "--all")  # as deleting the namespace does
        operator.start()
        assert rights(first.name) == FOR_JOBS | FOR_RUNTIMES
        assert (rights(space.name), rights(SYSTEM)) == (FOR_RUNTIMES, FOR_RUNTIMES | FOR_THE_LEASE)

        # Each step needs a watch: of jobs, of pods, of runtimes.
        second.apply(document(runtime=second.name))
        start(first)
        second.await_reason("RuntimeUnusable")
        second.apply(runtime(second.name, default=False).as_written())
        second.await_pods(1)

        assert space.get("ftj", "elsewhere")["status"] == {"observedGeneration": -1}
        refusals = [line for line in operator.log.read_text().splitlines() if "forbidden" in line]
        assert refusals
        assert [line for line in refusals if f"/namespaces/{lost.name}/" not in line] == []
        system.kubectl("delete", "namespace", first.name, second.name, lost.name, "--wait=false")

    def test_values_add_change_and_remove_runtimes_but_not_those_of_others(self, operator):
        before, by_hand = runtimes(), runtime("by-hand", default=False)
        system.apply(by_hand.as_written())
        install(
            "runtimes.own.image=own:1",
            "runtimes.by-hand.image=taken:1",
            "runtimes.torch-cpu.podTemplate.spec.nodeSelector.pool=cpu",
            "runtimes.torch-cuda.enabled=false",
        )
        operator.start()
        found = runtimes()
        assert before.keys() - found.keys() == {"torch-cuda"}
        assert (found["own"]["image"], found["by-hand"]["image"]) == ("own:1", by_hand.spec.image)
        changed = pod_spec(**before["torch-cpu"]["podTemplate"]["spec"], nodeSelector={"pool": "cpu"})
        assert found["torch-cpu"] == before["torch-cpu"] | {"podTemplate": changed}
        assert "The runtime by-hand is left as it is" in operator.log.read_text()

    @pytest.fixture
    def _no_release_or_crds(self):
        def remove():
            helm("uninstall", RELEASE, "--ignore-not-found")
            system.kubectl("delete", *CRDS, "--ignore-not-found")

        remove()
        yield
        remove()

    @pytest.mark.usefixtures("_no_release_or_crds")
    def test_the_manifest_installs_runs_a_job_and_uninstalls_without_it(self, space, operator, tmp_path):
        subprocess.run([ROOT / "hack/dist.sh", tmp_path, "example.com/ml"], check=True)
        (manifest,) = tmp_path.glob("*.yaml")
        try:
            assert system.kubectl("apply", "--server-side", "-f", manifest).stderr == ""
            operator.start()
            space.apply(document())
            (pod,) = space.await_pods(1)
            assert pod["spec"]["containers"][0]["image"].startswith("example.com/ml/finetune-trainer-cpu:")
            eventually(lambda: system.get("deployment", RELEASE)["status"].get("updatedReplicas") == 2)
            operator.stop()
        finally:
            advice = manifest.read_text().splitlines()[1].partition("kubectl")[2].split()
            system.kubectl(*(manifest if word == "THIS_FILE" else word for word in advice))
        left = system.kubectl("get", "-f", manifest, "--ignore-not-found", "--output=jsonpath={.items[*].kind}")
        assert left.stdout.split() == ["Namespace", "CustomResourceDefinition", "CustomResourceDefinition"]
        assert space.get("ftj", "job")["metadata"]["uid"] == pod["metadata"]["ownerReferences"][0]["uid"]

    @pytest.mark.usefixtures("_no_release_or_crds")
    def test_helm_3_installs_both_helms_upgrade_the_crds_and_uninstalling_keeps_jobs(self, space, tmp_path):
        helm("install", RELEASE, CHART, program="helm3")
        eventually(lambda: space.apply(document(), check=False).returncode == 0)
        job = space.get("ftj", "job")
        for program, name in (("helm3", "three"), ("helm", "four")):
            helm("upgrade", RELEASE, chart_with_short_name(tmp_path / name, name), program=program)
            assert short_names() == ["ftj", name]
        helm("uninstall", RELEASE, program="helm3")
        assert not system.get("deployments,clusterroles", f"--selector=app.kubernetes.io/instance={RELEASE}")["items"]
        assert space.get("ftj", "job") == job
