"""The Client with the local backend. The plain launcher keeps torch out of the jobs."""

import contextlib
import json
import os
import pickle
import pty
import signal
import subprocess
import sys
import uuid
from pathlib import Path
from types import MappingProxyType

import nbformat
import psutil
import pytest
from click.testing import CliRunner
from nbclient import NotebookClient

from bucket_servers import gcs_server
from client_functions import (
    AWKWARD,
    count_until,
    counted,
    counts,
    divide,
    echo,
    files_in,
    long_text,
    model_files,
    save_model,
)
from finetune_api.recipe import Recipe
from finetune_api.validation import parse
from finetune_client import Client, ClientError, JobFailed, JobNotFound, Runtime, Unusable, WaitTimedOut
from finetune_client.cli import main
from finetune_client.formatting import summary
from jobs import DATA_VOLUME, ROOT, document, reviews
from local_runs import is_alive
from waiting import eventually

RECIPE = document()["spec"]["recipe"]
PRELUDE = f"""
import sys
sys.path.append({str(ROOT / "tests/support")!r})
from client_functions import count_until
from finetune_client import Client, Runtime
client = Client("local", runtimes=[Runtime("plain", launcher="plain")])
name = client.train(count_until, func_args={{"gate": GATE}}, runtime="plain")
"""


@pytest.fixture
def client(tmp_path):
    runtimes = [Runtime("plain", launcher="plain")]
    made = Client("local", namespace=uuid.uuid4().hex, volumes={"data": tmp_path}, runtimes=runtimes)
    yield made
    for job in made.list_jobs():
        made.delete_job(job.name)


def descendants(parent=None):
    return [child for child in psutil.Process(parent).children(recursive=True) if is_alive(child)]


def test_run_returns_the_value_of_rank_0_and_shows_every_log(client, tmp_path, capsys):
    value = {"text": AWKWARD, "paths": ["/data/x", "/data/x/", "/database"]}
    arguments = MappingProxyType({"value": value})
    returned = client.run(echo, func_args=arguments, num_nodes=2, runtime="plain", volumes=[DATA_VOLUME])

    assert returned == {"text": AWKWARD, "paths": [f"{tmp_path}/x", f"{tmp_path}/x/", "/database"]}
    assert {"[node-0] rank 0 of 2", "[node-1] rank 1 of 2"} <= set(capsys.readouterr().err.splitlines())
    (job,) = client.list_jobs("plain")
    assert [(node.name, node.status, node.device, node.device_count) for node in job.steps] == [
        (f"node-{number}", "Succeeded", "cpu", 1) for number in (0, 1)
    ]
    assert (job.name[:5], client.list_jobs("torch-cpu")) == ("echo-", [])
    assert all(line.startswith("[node-1] ") for line in client.get_job_logs(job.name, "node-1"))
    text = summary(job.name, job.stored_status, job.resource["spec"])
    assert "None" not in text
    assert "not kept" not in text
    with pytest.raises(Unusable, match="has no node 2, but node-0 to node-1"):
        client.get_job_logs(job.name, 2)
    with pytest.raises(Unusable, match="kept no model: it has no output"):
        client.download_model(job.name)
    with pytest.raises(JobFailed, match="is complete, so it will not become Suspended"):
        client.wait_for_job_status(job.name, "Suspended")
    with pytest.raises(Unusable, match="has finished"):
        client.suspend(job.name)


def test_a_long_value_ends_the_log_and_run_returns_it_without_showing_it(client, capsys):
    assert client.run(long_text, name="long", runtime="plain") == long_text()
    assert client.get_job("long").result.value_in_log
    assert "finetune-value" not in capsys.readouterr().err
    *_, last = client.get_job_logs("long")
    assert json.loads(last.removeprefix("[node-0] finetune-value: ")) == long_text()


def test_run_raises_with_the_remote_traceback_and_does_not_retry(client):
    with pytest.raises(JobFailed, match=r"(?s)ZeroDivisionError.*Traceback.*return 1 / by") as caught:
        client.run(divide, func_args={"by": 0}, runtime="plain")
    assert (caught.value.job.restarts, "\n" in caught.value.message) == (0, False)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_log_is_followed_through_a_suspension(client, tmp_path):
    before = descendants()
    name = client.train(count_until, func_args={"gate": tmp_path / "gate"}, num_nodes=2, runtime="plain")
    followed, lines = client.get_job_logs(name, follow=True), []
    while len(counted(lines, 0) + counted(lines, 1)) < 200:
        lines.append(next(followed))
    client.wait_for_job_status(name, "Running", polling_interval=0.1)  # the log can be ahead of the status
    with pytest.raises(WaitTimedOut, match=r"is still Running after 0\.1 s"):
        client.wait_for_job_status(name, timeout=0.1)
    started = set(descendants()) - set(before)
    assert started

    client.suspend(name)
    assert client.wait_for_job_status(name, {"Suspended"}, polling_interval=0.1).reason == "Suspended"
    eventually(lambda: not any(map(is_alive, started)))
    (tmp_path / "gate").touch()
    client.resume(name)
    lines += followed

    assert counted(lines, 0) == counted(lines, 1) == counts(1, 2)
    assert lines == list(client.get_job_logs(name))
    assert client.get_job(name).status == "Complete"


def test_deleting_stops_the_nodes_and_ends_whoever_follows(client, tmp_path):
    before = descendants()
    name = client.train(count_until, func_args={"gate": tmp_path / "gate"}, runtime="plain")
    followed = client.get_job_logs(name, follow=True)
    assert any("count 1 99" in line for line in followed)
    started = set(descendants()) - set(before)

    Client("local", namespace=client.namespace).delete_job(name)
    assert started
    eventually(lambda: not any(map(is_alive, started)))
    with pytest.raises(JobNotFound, match="has been deleted"):
        list(followed)
    with pytest.raises(JobNotFound, match=f"no local job {name}"):
        client.get_job(name)


def test_run_suspends_its_job_at_the_timeout(client, tmp_path):
    with pytest.raises(WaitTimedOut):
        client.run(count_until, func_args={"gate": tmp_path / "gate"}, runtime="plain", name="slow", timeout=0)
    assert client.wait_for_job_status("slow", "Suspended", polling_interval=0.1).status == "Suspended"


def test_a_model_is_downloaded_whole_and_never_over_anything(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client.run(save_model, func_args={"size": 512}, name="m", runtime="plain", volumes=[DATA_VOLUME], output="/data/o")
    assert client.download_model("m") == tmp_path / "m-model"
    with pytest.raises(Unusable, match="m-model exists already"):
        client.download_model("m")
    assert files_in(tmp_path / "m-model") == model_files(512)

    (tmp_path / "o/model/weights-2").symlink_to("gone")
    with pytest.raises(ClientError, match=r"cannot be copied.*weights-2"):
        client.download_model("m", "second")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m-model", "o"]


@pytest.mark.integration
def test_a_model_in_a_bucket_is_downloaded_and_asked(client, tmp_path, tiny, monkeypatch):
    from bucket_files import upload_file
    from training import recipe_for, run_here

    model = Path(run_here(tmp_path, recipe_for(tmp_path, tiny, reviews(8), maxSteps=1)).model)
    with gcs_server(tmp_path / "server") as server:
        for variable, value in server.environment.items():
            monkeypatch.setenv(variable, value)
        for file in model.iterdir():
            upload_file(file, f"{server.url}/model/{file.name}")
        folder = client.download_model(f"{server.url}/model", tmp_path / "copy")
        asked = CliRunner().invoke(main, ["predict", f"{server.url}/model", "--text", "lovely"])
        with pytest.raises(ClientError, match="There is no model at"):
            client.download_model(f"{server.url}/absent", tmp_path / "absent")

    assert (files_in(folder), (tmp_path / "absent").exists()) == (files_in(model), False)
    assert asked.stdout == f"{client.predict(folder, text='lovely')['label']}\n"


def test_the_arguments_become_the_spec(client, tmp_path):
    name = client.train(
        recipe=parse(Recipe, RECIPE),
        num_nodes=2,
        resources_per_node={"cpu": 2, "gpu": 2},
        processes_per_node=2,
        output=tmp_path,
        env={"A": AWKWARD},
        secrets=("keys",),
        runtime=client.list_runtimes()[-2],
        image="own:1",
        tracking={"tensorboard": True},
        spec={"suspend": True, "backoffLimit": 1},
    )
    assert client.get_job(name).resource["spec"] == {
        "recipe": RECIPE,
        "nodes": 2,
        "resources": {"limits": {"cpu": 2, "nvidia.com/gpu": 2}},
        "processesPerNode": 2,
        "output": str(tmp_path),
        "env": [{"name": "A", "value": AWKWARD}],
        "secrets": ["keys"],
        "runtime": "torch-cuda",
        "image": "own:1",
        "tracking": {"tensorboard": True},
        "suspend": True,
        "backoffLimit": 1,
    }
    assert client.get_job(name).status == "Suspended"
    with pytest.raises(Unusable, match="exists already"):
        client.train(recipe=RECIPE, name=name)
    with pytest.raises(Unusable, match="one or more of Pending"):
        client.wait_for_job_status(name, {"Done"})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "spec.recipe or spec.script is needed"),
        ({"func": RECIPE}, "Give a recipe as recipe="),
        ({"func": long_text, "recipe": RECIPE}, "not both"),
        ({"recipe": RECIPE, "func_args": {"a": 1}}, "need a function"),
        ({"recipe": RECIPE | {"training": {"learning_rate": 1}}}, "did you mean learningRate"),
        ({"recipe": RECIPE, "num_nodes": 2, "spec": {"nodes": 3}}, "spec sets nodes"),
        ({"recipe": RECIPE, "name": "My Job"}, "metadata.name: should be lower-case"),
        ({"recipe": RECIPE, "env": {"TOKEN": None}}, "None for TOKEN"),
        ({"func": long_text, "packages_to_install": "numpy"}, "a list, such as"),
        ({"func": echo, "func_args": {"value": sys.stdin}}, "argument value"),
    ],
)
def test_wrong_arguments_start_nothing(client, arguments, words):
    with pytest.raises(Unusable, match=words):
        client.train(**arguments)
    assert client.list_jobs() == []


def test_a_jobs_volumes_are_not_taken_for_a_clients():
    with pytest.raises(Unusable, match="a folder for each name"):
        Client("local", volumes=[DATA_VOLUME])


@pytest.mark.parametrize("is_killed", [False, True])
def test_no_process_outlives_python(tmp_path, is_killed):
    program = f"GATE = 'never'{PRELUDE}any('count' in line for line in client.get_job_logs(name, follow=True))\n"
    command = [sys.executable, "-c", f"{program}print(flush=True)\nsys.stdin.read()"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}  # a process that is killed cannot clean up
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as python:
        python.stdout.readline()
        started = descendants(python.pid)
        if is_killed:
            python.kill()
    assert (bool(started), python.returncode) == (True, -signal.SIGKILL if is_killed else 0)
    eventually(lambda: not any(map(is_alive, started)))


def test_waiting_shows_a_bar_on_a_terminal(tmp_path):
    program = f"GATE = {str(tmp_path / 'gate')!r}{PRELUDE}client.wait_for_job_status(name, polling_interval=0.1)"
    screen, terminal = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", program], stderr=terminal, env=os.environ | {"TERM": "xterm"}) as run:
        os.close(terminal)
        shown = b""
        while b"step 3/10  loss 0.5000" not in shown:
            shown += os.read(screen, 4096)
        (tmp_path / "gate").touch()
        with contextlib.suppress(OSError):  # a terminal that nobody reads fills up, and blocks the program
            while os.read(screen, 4096):
                pass
    os.close(screen)
    assert run.returncode == 0


@pytest.mark.integration
def test_waiting_shows_a_bar_in_a_notebook(tmp_path):
    program = f"GATE = {str(tmp_path / 'gate')!r}{PRELUDE}client.wait_for_job_status(name, polling_interval=0.1)"

    class Reader(NotebookClient):
        def process_message(self, message, *arguments):
            if '<progress value="3" max="10">' in message["content"].get("data", {}).get("text/html", ""):
                (tmp_path / "gate").touch()
            return super().process_message(message, *arguments)

    written = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(program)])
    notebook = Reader(written, timeout=300, startup_timeout=300, iopub_timeout=300).execute()
    assert "status='Complete'" in notebook.cells[0].outputs[-1].data["text/plain"]
    assert [output for output in notebook.cells[0].outputs if output.get("name") == "stderr"] == []
