"""The cluster backend, as far as it goes without a cluster."""

import json
import os
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from finetune_api.runtime import RuntimeSpec
from finetune_client import Client
from finetune_client.backends.kubernetes.logs import LogPosition
from finetune_client.backends.kubernetes.transfer_pod import Runtimes, reader_pod, writer_pod
from finetune_client.cli import main
from finetune_client.types import Job, LogLine
from jobs import document, pod_spec
from simulation import Simulation

COMMANDS = [
    "list",
    "runtimes",
    "submit job.json",
    *(f"{verb} job" for verb in ("get", "logs", "wait", "suspend", "delete")),
]


@pytest.fixture(autouse=True)
def _no_cluster_of_the_developer(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def _no_connections(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: pytest.fail(f"it connects to {address}"))


def kubeconfig(server="https://127.0.0.1:1", user=None, name="one", **context):
    return json.dumps(
        {
            "clusters": [{"name": name, "cluster": {"server": server} if server else {}}],
            "users": [{"name": name, "user": user or {"token": "secret"}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name} | context}],
            "current-context": name,
        }
    )


def complaint(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout, "secret" in line) == (3, "", False)
    return line


@pytest.mark.usefixtures("_no_connections")
@pytest.mark.parametrize("command", COMMANDS)
def test_with_no_kubeconfig_nothing_is_tried(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.json").write_text(json.dumps(document()))
    assert "There is no kubeconfig at ~/.kube/config" in complaint(*command.split())


def plugin(*command):
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": command[0], "args": command[1:]}}


@pytest.mark.usefixtures("_no_connections")
@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("", [], "There is no kubeconfig"),
        ("token: secret: [", [], "is not YAML, at line 1"),
        ("- a list", [], "is not a kubeconfig"),
        ("kind: Config", [], "no current context"),
        (kubeconfig(), ["--context", "two"], "no context two. Choose one with --context: it has one"),
        (kubeconfig(server=None), [], "needs a server"),
        (kubeconfig(cluster="absent"), [], "absent"),
        (kubeconfig(user=plugin("no-such-plugin")), [], "no-such-plugin"),
        (kubeconfig(user=plugin("sh", "-c", "echo Log in first >&2; exit 1")), [], "Log in first"),
    ],
)
def test_a_kubeconfig_that_cannot_be_used_is_one_line(tmp_path, content, options, words):
    (tmp_path / "config").write_text(content)
    assert words in complaint(*options, "list", "--kubeconfig", tmp_path / "config")


def test_a_server_that_is_down_is_one_line(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{unused.getsockname()[1]}"
        (tmp_path / "config").write_text(kubeconfig(server))
        assert f"{server} cannot be reached: Connection refused." in complaint(
            "--kubeconfig", tmp_path / "config", "list"
        )


@pytest.mark.usefixtures("_no_connections")
def test_of_several_kubeconfigs_the_first_names_the_context_as_in_kubectl(tmp_path, monkeypatch):
    for name in ("one", "two"):
        (tmp_path / name).write_text(kubeconfig(name=name, namespace=f"of-{name}"))
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(tmp_path / name) for name in ("absent", "one", "two")))
    assert [Client().namespace, Client(context="two").namespace] == ["of-one", "of-two"]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "finetune_client", "--help"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in shown.stderr.splitlines()}
    assert "finetune_client" in imported
    assert not imported & {"finetune_api", "finetune_trainer", "kubernetes", "pydantic", "rich", "torch", "yaml"}
    assert all(f"\n  {command.split()[0]} " in shown.stdout for command in [*COMMANDS, "init", "download", "resume"])


def test_json_before_a_command_that_has_none_is_refused():
    result = CliRunner().invoke(main, ["--json", "completion", "bash"])
    assert (result.exit_code, result.stdout, "completion has no --json" in result.stderr) == (2, "", True)


def test_render_prints_a_list_in_json(tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(document(nodes=2)))
    result = CliRunner().invoke(main, ["--json", "render", str(tmp_path / "job.yaml")])
    assert [item["kind"] for item in json.loads(result.stdout)["items"]] == ["Service", "Pod", "Pod"]


def test_the_completion_script_loads_in_bash():
    script = CliRunner().invoke(main, ["completion", "bash"]).stdout
    assert "_finetune_completion" in subprocess.check_output(
        ["bash", "-c", f"{script}\ncomplete -p finetune"], text=True
    )


def test_a_log_that_is_cut_anywhere_gives_each_line_once():
    stamps = ["10.5", "11.2", "11.2", "12.0", "11.999", "12.1", "17", "17.000000001"]
    log = [f"2026-01-01T00:00:{stamp}Z 10%\rsame {stamp}\r".encode() for stamp in stamps]
    for cut in range(len(log) + 1):
        position = LogPosition()
        read = list(position.unseen([*log[:cut], b"unable to retrieve container logs"]))
        for _ in range(2):
            since = position.since.second if position.since else 0
            read += position.unseen(line for line, stamp in zip(log, stamps, strict=True) if float(stamp) >= since)
        assert [LogLine.of(0, line).text for line in read] == [f"same {stamp}" for stamp in stamps]


def test_a_log_that_was_rotated_between_two_connections_reports_the_gap():
    position = LogPosition()
    assert list(position.unseen([b"2026-01-01T00:00:10Z one"])) == [b"one"]
    later = [b"2026-01-01T00:00:20Z five", b"2026-01-01T00:00:21Z six"]
    assert (list(position.unseen(later)), list(position.unseen(later))) == ([None, b"five", b"six"], [])


def test_the_pods_of_a_gpu_jobs_transfers_ask_for_no_gpu_node():
    selector = {"cloud.google.com/gke-accelerator": "nvidia-l4", "topology.kubernetes.io/zone": "b"}
    tolerations = [{"key": "nvidia.com/gpu"}, {"key": "sku", "value": "GPU"}, {"operator": "Exists"}, {"key": "team"}]
    template = pod_spec(nodeSelector=selector, tolerations=tolerations)
    sim = Simulation(resources={"limits": {"nvidia.com/gpu": 8}}, podTemplate=template).run()
    resource = sim.job.as_written() | {"status": sim.status.to_json()}
    resource["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    spec, runtimes = sim.job.spec, Runtimes(RuntimeSpec(**sim.status.runtime.spec), RuntimeSpec(image="cpu:1"))
    reader = reader_pod(Job.of(resource), spec, "/data/out/model", runtimes)
    for manifest, last_resort in (reader, writer_pod(sim.job, spec.volumes, runtimes)):
        pod = manifest["spec"]
        assert last_resort == tolerations[:3]
        assert (pod["nodeSelector"], pod["containers"][0]["image"]) == ({"topology.kubernetes.io/zone": "b"}, "cpu:1")
        assert (pod["tolerations"], "gpu" in str(pod["containers"][0]["resources"])) == ([{"key": "team"}], False)
