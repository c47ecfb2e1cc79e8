"""Real launchers that restart their ranks in place, and jobs that shrink and grow."""

import contextlib
import json
import re
import threading
import time
import types
import urllib.error
import urllib.request

import pytest

from bucket_servers import free_ports
from finetune_api.messages import LauncherState, Order, Outcome, Rendezvous, Start
from finetune_client.backends.kubernetes import logs
from finetune_trainer.launcher import orders as orders_module
from finetune_trainer.launcher.launchers import oom_kills
from finetune_trainer.launcher.orders import Orders
from finetune_trainer.launcher.status_server import NodeCollector, serving_status
from finetune_trainer.runtime.channel import WorkerChannel
from injected_faults import in_third_step
from jobs import reviews
from local_runs import job_file
from package_index import private_index
from script_runs import run_script
from simulation import SimulationWithLaunchers
from training import finetune, recipe_for, weights_digest
from waiting import eventually

START = Start(rendezvous=Rendezvous(node=0, nodes=1, master="a", port=1), startup_deadline_seconds=9)


def order(ended, start=None):
    return Order(ended=ended, grace_seconds=1, start=start)


@pytest.fixture
def served(tmp_path):
    """A launcher's port during attempt 1. Yields its orders, and a function that posts to it."""
    orders, (port,) = Orders("token", 1), free_ports(1)

    def post(body, token="token", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/order", body.encode(), {"Authorization": f"Bearer {token}", **headers}
        )
        with urllib.request.urlopen(request) as answer:
            return LauncherState.decode(answer.read())

    with serving_status(NodeCollector(WorkerChannel(tmp_path), 1, False), orders, "127.0.0.1", port):
        yield orders, post


@pytest.mark.parametrize(
    ("body", "token", "status"),
    [(order(1).encode(), "", 403), (order(1).encode(), "tokeñ", 403), ("{}", "token", 400), ("[" * 9999, "token", 400)],
    ids=["no token", "another token", "no order", "too long"],
)
def test_only_a_valid_order_with_the_pods_token_is_taken(served, body, token, status):
    orders, post = served
    with pytest.raises(urllib.error.HTTPError, match=str(status)) as refused:
        post(body, token)
    refused.value.close()
    assert (orders.stop, orders.has_heard) == (None, False)


def test_a_launcher_with_no_token_takes_no_order_and_never_waits():
    assert (Orders("", 1).accepts("Bearer "), Orders("", 1).is_silent) == (False, True)


def test_a_request_is_held_until_the_state_changes(served):
    orders, post = served
    running = post(order(0).encode())
    threading.Timer(0.2, orders.begin_waiting, [Outcome(attempt=1)]).start()
    waiting = post(order(0).encode(), If_None_Match=running.tag)
    assert (running.is_waiting, waiting) == (
        False,
        LauncherState(attempt=1, is_waiting=True, outcome=Outcome(attempt=1)),
    )


def test_a_late_order_cannot_start_an_attempt_that_has_ended(monkeypatch):
    monkeypatch.setattr(orders_module, "HOLD_SECONDS", 0)
    orders = Orders("token", 1)
    orders.begin_waiting(Outcome(attempt=1))
    assert orders.receive(order(2), None) == LauncherState(attempt=2, is_waiting=True)
    orders.receive(order(1, START), None)
    assert orders.take_start(0) is None
    orders.receive(order(2, START), None)
    assert (orders.take_start(0), orders.attempt, orders.stop) == (START, 3, None)


@pytest.mark.parametrize("file", ["memory.events", "memory/memory.oom_control"])
def test_oom_kills_in_both_cgroup_versions(tmp_path, file):
    (tmp_path / "memory").mkdir()
    assert oom_kills(tmp_path) == 0
    (tmp_path / file).write_text("oom_kill_disable 0\noom_kill 2\n")
    assert oom_kills(tmp_path) == 2


def test_a_killed_rank_restarts_in_place_with_no_import_and_each_attempt_has_its_log(tmp_path, small):
    recipe = recipe_for(tmp_path, small, reviews(32), maxSteps=5, dropout=0.1)
    left = "__import__('glob').glob(os.environ['TMPDIR'] + '/**/upload-*', recursive=True)"
    kill = "__import__('tempfile').mkdtemp(prefix='upload-') and os.kill(os.getpid(), 9)"
    fault = in_third_step(1, f"{kill} if os.environ['FINETUNE_ATTEMPT'] == '1' else print('LEFT', {left})")
    fault += "    print('IMPORTING')\n"
    run = finetune("run", job_file(tmp_path, recipe, fault, nodes=2, output=str(tmp_path / "out")), "--json")
    status = json.loads(run.stdout)["status"]
    first, second = status["attempts"]
    assert first["message"].startswith("On node-1, rank 1 was killed by SIGKILL")
    assert (second["pods"], second["resumedFromStep"], status["failures"]) == (["a1-n0", "a1-n1"], 2, 1)
    assert (run.stderr.count("IMPORTING"), "lostSeconds" in status, status["stepTimes"]["attempt"]) == (2, True, 2)
    assert "LEFT []" in run.stderr
    stored = {path.stem[-5:]: path.read_text() for path in tmp_path.glob("out/logs/*/*.log")}
    assert sorted(stored) == ["a1-n0", "a1-n1", "a2-n0", "a2-n1"]
    assert [("step 1/" in stored[name], "step 5/" in stored[name]) for name in ("a1-n0", "a2-n0")] == [
        (True, False),
        (False, True),
    ]
    finetune("run", job_file(tmp_path, recipe, nodes=2, output=str(tmp_path / "unbroken")))
    assert weights_digest(tmp_path / "out") == weights_digest(tmp_path / "unbroken")


def test_a_script_restarts_in_place_with_nothing_left_of_the_last_attempt(tmp_path):
    source = f"""\
import os, pathlib, subprocess, sys, time, psutil
from finetune_trainer import report_result
assert "FINETUNE_LAUNCHER_TOKEN" not in os.environ and not os.path.exists("litter")
noted = pathlib.Path({str(tmp_path)!r}, os.environ["RANK"])
if os.environ["FINETUNE_ATTEMPT"] == "2":
    sys.exit(report_result(value=psutil.pid_exists(int(noted.read_text()))))
open("litter", "w").close()
noted.write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
while os.environ["RANK"] == "0" or not noted.with_name("0").exists():
    time.sleep(0.05)
sys.exit(1)
"""
    status, _ = run_script({"source": source}, nodes=2, backoffLimit=1, restartStrategy="InPlace")
    assert (status.result.value, status.attempts[-1].pods) == ("false", ["a1-n0", "a1-n1"])


def test_a_restart_in_place_keeps_the_packages(tmp_path):
    source = "import os, sys, in_house; sys.exit(os.environ['FINETUNE_ATTEMPT'] == '1')"
    with private_index(tmp_path, "me:password") as address:
        env = [
            {"name": "PIP_INDEX_URL", "value": f"http://me:password@{address}"},
            {"name": "PIP_CONFIG_FILE", "value": "/dev/null"},
            {"name": "PIP_EXTRA_INDEX_URL", "value": ""},
        ]
        written = {"source": source, "packages": ["in-house"]}
        status, log = run_script(written, env=env, backoffLimit=1, restartStrategy="InPlace")
    assert (status.phase, status.restarts, str(log).count("Installing in-house")) == ("Complete", 1, 1)


@pytest.mark.parametrize(
    "stubborn",
    [
        "signal.signal(signal.SIGTERM, lambda *_: None)",
        "os.system('(trap \"\" TERM; exec sleep 600) >/dev/null 2>&1 &')",
    ],
    ids=["a rank", "its helper"],
)
def test_what_ignores_the_order_to_stop_is_killed_after_the_grace_period(stubborn):
    source = f"""\
import os, signal, sys, time
if os.environ["FINETUNE_ATTEMPT"] == "1":
    {stubborn}
    time.sleep(600 if os.environ["RANK"] == "0" else 1)
    sys.exit(1)
"""
    spec = {"backoffLimit": 1, "restartStrategy": "InPlace", "terminationGracePeriodSeconds": 1}
    status, _ = run_script({"source": source}, nodes=2, **spec)
    assert (status.phase, status.attempts[-1].pods) == ("Complete", ["a1-n0", "a1-n1"])


def test_stalled_nodes_that_are_not_kept_are_ended_at_once():
    source = """\
import os, sys, time
from finetune_trainer import report_progress
report_progress(0)
attempt = os.environ["FINETUNE_ATTEMPT"]
sys.exit(1) if attempt == "1" else time.sleep(600 * (attempt == "2"))
"""
    status, log = run_script({"source": source}, backoffLimit=2, restartStrategy="InPlace", stallTimeoutSeconds=1)
    assert [attempt.reason for attempt in status.attempts] == ["TrainerError", "Stalled", "Succeeded"]
    assert "the operator has not connected" not in str(log)


def test_a_script_goes_on_without_node_0_and_grows_again(tmp_path):
    source = """\
import os, time, psutil
from finetune_trainer import report_progress, should_stop
attempt = int(os.environ["FINETUNE_ATTEMPT"])
print("attempt", attempt, "rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"])
print("an unfinished line", end="", flush=True)
report_progress(attempt, 9)
if (attempt, os.environ["RANK"]) == (1, "0"):
    time.sleep(1)
    next(p for p in psutil.Process().parents() if p.cmdline()[-1] == "finetune_trainer.launcher").kill()
while attempt < 3 and not should_stop():
    time.sleep(0.05)
"""
    status, log = run_script({"source": source}, nodes=2, minNodes=1, backoffLimit=1, output=str(tmp_path))
    assert [(attempt.nodes, attempt.reason) for attempt in status.attempts] == [
        (2, "TrainerError"),
        (1, "NodesJoined"),
        (2, "Succeeded"),
    ]
    lines = sorted(re.findall(r"\[node-(\d)\] attempt (\d) rank (\d) of (\d)", str(log)), key=lambda line: line[1:])
    assert ["".join(line) for line in lines] == ["0102", "1112", "0201", "0302", "1312"]
    assert status.attempts[-1].pods == ["a2-n0", "a1-n1"]
    assert status.attempts[0].message == "node-0 exited with code 137: the launcher was killed."


class PodsWithLogs:
    """Stands in for the API server. Each log is given by its pod's UID, and all pods have one name."""

    def __init__(self, **logs):
        self._logs, self.uid = logs, next(iter(logs))

    def _pod(self):
        labels = {"finetune.dev/attempt": "1", "finetune.dev/node": "1"}
        status = {"containerStatuses": [{"name": "trainer", "state": {"terminated": {"containerID": "a"}}}]}
        return {"metadata": {"name": "job-a1-n1", "uid": self.uid, "labels": labels}, "status": status}

    def call(self, *_, **__):
        return {"items": [self._pod()], "metadata": {"resourceVersion": "1"}}

    def lines(self, path, **_):
        if path.endswith("/log"):
            yield f"2026-01-01T00:00:00Z {self._logs[self.uid]}".encode()
        else:
            time.sleep(0.05)


def shrunken_job():
    sim = SimulationWithLaunchers(minNodes=1).run(but=[0])
    resource = {"spec": sim.job.spec.as_written()}
    return types.SimpleNamespace(uid="uid", resource=resource, stored_status=sim.status)


def test_a_rotated_log_is_of_the_node_that_the_status_names():
    assert list(map(str, logs.read(PodsWithLogs(one="step 9"), "pods", shrunken_job(), 0))) == ["[node-0] step 9"]


def test_a_pod_that_takes_the_name_of_a_lost_one_is_followed_too():
    api = PodsWithLogs(one="first", two="second")
    with contextlib.closing(logs.Follower(api, "pods", shrunken_job(), None)) as follower:
        seen = eventually(lambda: list(follower.new_lines()))
        api.uid = "two"
        assert [line.text for line in (*seen, *follower.last_lines())] == ["first", "second"]
