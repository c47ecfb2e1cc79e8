"""The Client and the commands against the real API server, as a user who may edit one namespace."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from click.testing import CliRunner

from api_proxy import ApiProxy
from client_functions import AWKWARD
from finetune_api.messages import Outcome
from finetune_api.status import Result
from finetune_client import Client, JobNotFound, WaitTimedOut
from finetune_client.cli import main
from jobs import DATA_VOLUME, document
from kube import CHART, cluster_folder, helm
from played_pods import RUNNING, ended, failed, release
from waiting import eventually


class User:
    """Has a kubeconfig whose current context is in the namespace."""

    def __init__(self, space, path):
        space.kubectl("create", "serviceaccount", "ada")
        space.kubectl("create", "rolebinding", "ada", "--clusterrole=edit", f"--serviceaccount={space.name}:ada")
        self.settings, self.path = json.loads((cluster_folder() / "kubeconfig").read_text()), path
        self.settings["users"].append(
            {"name": "ada", "user": {"token": space.kubectl("create", "token", "ada").stdout}}
        )
        self.settings["contexts"].append(
            {"name": "ada", "context": {"cluster": "test", "user": "ada", "namespace": space.name}}
        )
        self.settings["current-context"] = "ada"
        self.save()
        eventually(lambda: self.invoke("list").exit_code == 0)

    def save(self):
        self.path.write_text(json.dumps(self.settings))

    def invoke(self, line, send=None):
        arguments = ["--kubeconfig", str(self.path), *shlex.split(line)]
        if send:
            self.path.with_name("job.json").write_text(json.dumps(send))
            arguments.append(str(self.path.with_name("job.json")))
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    def finetune(self, line, send=None):
        result = self.invoke(line, send)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    def complaint(self, code, line, send=None):
        result = self.invoke(line, send)
        (only,) = result.stderr.splitlines()
        assert (result.exit_code, result.stdout) == (code, "")
        return only


@pytest.fixture
def ada(space, tmp_path):
    return User(space, tmp_path / "kubeconfig")


def play(space, attempt, state):
    (pod,) = space.await_pods(1, attempt)
    space.bind(pod)
    space.set_trainer(pod, state)
    return pod


def test_the_commands_take_a_job_from_its_file_to_its_end(space, ada):
    env = [{"name": "A", "value": AWKWARD}]
    job = document(resources={"limits": {"cpu": 2}}, env=env, volumes=[DATA_VOLUME], output="/data/out")
    assert ada.finetune("submit", job) == "job\n"
    assert json.loads(ada.finetune("--json get job"))["spec"]["env"] == env
    assert "is still Pending after 0 s" in ada.invoke("wait job --timeout 0").stderr
    play(space, 1, RUNNING)
    assert ada.finetune("wait job --for running") == "job is Running.\n"
    assert ada.finetune("get job").splitlines()[-1].split()[:4] == ["node-0", "Running", "cpu", "2"]

    ada.finetune("suspend job")
    space.await_reason("Suspending")
    assert ada.invoke("wait job --for Suspended --timeout 0").exit_code == 5
    release(space, 1)
    assert json.loads(ada.finetune("wait job --for Suspended --json"))["status"]["phase"] == "Suspended"
    assert "suspend" not in json.loads(ada.finetune("resume job --json"))["spec"]

    play(space, 2, ended(0, Outcome(result=Result(model="/data/out/model", metrics={"f1": 0.5}))))
    assert " ".join(ada.finetune("wait job").split()) == "job is complete. f1 0.5000 restarts 1 model /data/out/model"
    assert ada.finetune("list").splitlines()[1].split()[:3] == ["job", "Complete", "Succeeded"]
    for line in (f"-n {space.name} --context test list --json", f"list --json --context test -n {space.name}"):
        assert [job["metadata"]["name"] for job in json.loads(ada.finetune(line))] == ["job"]
    words = {"_FINETUNE_COMPLETE": "bash_complete", "COMP_WORDS": f"finetune --kubeconfig {ada.path} logs j"}
    assert CliRunner().invoke(main, prog_name="finetune", env=words | {"COMP_CWORD": "4"}).stdout == "plain,job\n"

    ada.finetune("delete job")
    assert ada.finetune("list --json") == "[]\n"


def test_each_refusal_is_one_helpful_line(space, ada):
    for verb in ("get", "logs", "wait", "suspend", "resume", "delete", "download"):
        assert f"There is no job absent in the namespace {space.name}." in ada.complaint(4, f"{verb} absent")
    ada.finetune("submit", document(suspend=True))
    assert "There is no job ''" in ada.complaint(4, "delete ''")
    assert "The job job exists already." in ada.complaint(2, "submit", document())
    rejected = document("other", {"metadata.labels": {"a": "not a value"}})
    assert "The cluster rejects the job" in ada.complaint(2, "submit", rejected)
    elsewhere = document(changes={"metadata.namespace": "default"})
    assert "the role edit in the namespace default" in ada.complaint(3, "submit", elsewhere)
    assert "names the namespace default, but other is chosen" in ada.complaint(2, "submit -n other", elsewhere)
    assert "There is no namespace absent." in ada.complaint(3, "submit --context test -n absent", document())

    ada.settings["users"][1]["user"]["token"] = "expired"
    ada.save()
    assert "may have expired. Log in again." in ada.complaint(3, "list")


def test_a_cluster_without_the_crd_is_one_helpful_line(ada, monkeypatch):
    # The other tests need the CRD, so this asks the server for a group that it really lacks.
    monkeypatch.setattr("finetune_client.backends.kubernetes.backend._GROUP", "/apis/finetune.dev/v0")
    for line, send in (("list", None), ("get job", None), ("runtimes", None), ("submit", document())):
        assert "has no FineTuneJob CRD. Install the Helm chart" in ada.complaint(3, f"--context test {line}", send)


def test_an_editor_is_told_how_to_get_the_runtimes(space, ada):
    assert "add your group to the chart's runtimeReaders" in ada.complaint(3, "runtimes")
    readers = f"--set=runtimeReaders={{system:serviceaccounts:{space.name}}}"
    rendered = helm("template", "finetune-operator", CHART, readers, "--show-only=templates/rbac.yaml").stdout
    (binding,) = (item for item in yaml.safe_load_all(rendered) if item.get("subjects", [{}])[0].get("kind") == "Group")
    space.apply(binding)
    try:
        assert "torch-cuda" in eventually(lambda: ada.invoke("runtimes").stdout)
    finally:
        space.kubectl("delete", "-f", "-", send=binding)


def test_a_failure_is_its_cause_and_a_new_run_is_not_taken_for_it(space, ada):
    ada.finetune("submit", document())
    play(space, 1, failed("InvalidInput"))
    result = ada.invoke("wait job --json")
    assert (result.exit_code, json.loads(result.stdout)["status"]["phase"]) == (1, "Failed")
    assert result.stderr.splitlines()[-1] == "Error: job failed (InvalidInput): it broke."

    space.patch("ftj", "job", {"spec": {"runId": "2"}})
    with pytest.raises(WaitTimedOut):
        Client(kubeconfig=ada.path).wait_for_job_status("job", timeout=0)


def test_waiting_outlasts_an_outage_and_ends_when_the_job_is_deleted(space, ada):
    with ApiProxy() as proxy, ThreadPoolExecutor() as pool:
        ada.settings["clusters"][0]["cluster"] = {"server": proxy.url}
        ada.save()
        client = Client(kubeconfig=ada.path)
        name = client.train(recipe=document()["spec"]["recipe"], spec={"suspend": True})
        answers = iter([None, 503, 502, 500])
        proxy.refuse = lambda request: next(answers, None)
        waiting = pool.submit(client.wait_for_job_status, name, polling_interval=0.1, timeout=120)
        eventually(lambda: len(proxy.refused) == 3)
        client.delete_job(name)
        with pytest.raises(JobNotFound, match="has been deleted"):
            waiting.result()


def test_a_failed_rerun_does_not_hide_the_good_run(space, ada):
    job = document(volumes=[DATA_VOLUME], output="/data/$(FINETUNE_RUN)") | {"metadata": {"generateName": "weekly-"}}
    name = ada.finetune("submit", job).strip()
    space.set_trainer(space.await_pods(1)[0], ended(0, Outcome(result=Result(model="/data/a", metrics={"f1": 0.9}))))
    good = space.await_reason("Succeeded", name)["run"]
    run_id = ada.finetune(f"rerun {name}").split()[-1].rstrip(".")
    space.set_trainer(space.await_pods(1, attempt=2)[0], failed("Diverged"))
    assert space.await_reason("Diverged", name)["run"].startswith(f"{run_id}-")

    assert f"{good} Complete f1 0.9000 /data/{good}" in " ".join(ada.finetune(f"get {name}").split())
    assert json.loads(ada.finetune(f"get {name} --run {good} --json"))["model"] == "/data/a"
    assert ada.complaint(2, f"download {name}").endswith(f"add --run {good}.")
    for command in ("get", "logs", "download"):
        assert "lists no run 'other'. Name one of its runs" in ada.complaint(2, f"{command} {name} --run other")
    space.kubectl("label", "ftj", name, "kustomize.toolkit.fluxcd.io/name=apps")
    assert "Flux manages" in ada.complaint(2, f"rerun {name}")

    selected = (space.get("ftj", f"--field-selector=status.phase={phase}")["items"] for phase in ("Failed", "Running"))
    assert list(map(len, selected)) == [1, 0]
    assert "Choose one namespace with -n" in ada.invoke("list -A").stderr
    everywhere = CliRunner().invoke(main, ["--kubeconfig", str(cluster_folder() / "kubeconfig"), "list", "-A"]).stdout
    assert f"{space.name} {name} Failed" in " ".join(everywhere.split())
