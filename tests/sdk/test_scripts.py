"""Users' own code, under real launchers."""

import contextlib
import json
import os
import signal
from importlib.util import find_spec

import psutil
import pytest

from bucket_servers import s3_server
from finetune_api.messages import VALUE_LINE_PREFIX
from jobs import DATA_VOLUME, ODD_TEXT
from local_runs import is_alive
from package_index import private_index
from script_runs import run_script
from waiting import eventually

ECHO = "import json, sys; print('10%\\rgot', json.dumps(sys.argv[1:]))"


def test_source_files_and_arguments_arrive_unchanged(tmp_path):
    source = f"""\
import pathlib, sys
import finetune_trainer
from lib.words import WORD
# {"語$$" * 20_000}
own = pathlib.Path(__file__).read_bytes().decode()
finetune_trainer.report_result({{"f1": 0.5, "lost": float("nan")}})
finetune_trainer.report_result(value=[sys.argv[1:], WORD, open("notes.txt", "rb").read().decode(), len(own)])
(finetune_trainer.output_folder() / "model").mkdir()
(finetune_trainer.output_folder() / "model/main.py").write_bytes(own.encode())
"""
    files = {"lib/words.py": f"WORD = {ODD_TEXT!r}", "notes.txt": ODD_TEXT}
    written = {"source": source, "files": files, "args": [ODD_TEXT, "", "--data=/data/a", "/data", "/database"]}
    status, _ = run_script(written, folders={"data": tmp_path}, volumes=[DATA_VOLUME], output="/data/out")
    arguments = [ODD_TEXT, "", f"--data={tmp_path}/a", str(tmp_path), "/database"]
    assert json.loads(status.result.value) == [arguments, ODD_TEXT, ODD_TEXT, len(source)]
    assert (status.result.metrics, status.result.model) == ({"f1": 0.5}, f"{tmp_path}/out/model")
    assert (tmp_path / "out/model/main.py").read_bytes() == source.encode()


@pytest.mark.parametrize("launcher", ["plain", "none"])
def test_a_command_runs_once_on_each_node_as_it_is(launcher, tmp_path):
    (tmp_path / "show.py").write_text(ECHO)
    written = {"command": ["env", "python3", "show.py"], "args": [ODD_TEXT], "workingDir": str(tmp_path)}
    status, log = run_script(written, launcher, nodes=2, processesPerNode=2)
    assert (status.phase, status.cause.message) == ("Complete", "The script finished.")
    assert sorted(line for line in log.lines if "got" in line) == [
        f"[node-{node}] got {json.dumps([ODD_TEXT])}" for node in range(2)
    ]


def test_the_rank_that_raised_first_is_quoted_and_the_next_attempt_succeeds():
    source = """\
import os, torch, torch.distributed as dist
import finetune_trainer
dist.init_process_group("gloo")
def load():
    raise KeyError("label")
if (os.environ["FINETUNE_ATTEMPT"], dist.get_rank()) == ("1", 1):
    load()
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
finetune_trainer.report_result(value={"sum": total, "rank": dist.get_rank()})
dist.destroy_process_group()
"""
    status, _ = run_script({"source": source}, "torchrun", nodes=2, backoffLimit=1)
    first = status.attempts[0]
    assert first.message == "On node-1, rank 1 raised KeyError: 'label' (main.py, line 5)."
    assert first.traceback.startswith("Traceback (most recent call last):\n  File ")
    assert 'in load\n    raise KeyError("label")\nKeyError' in first.traceback
    assert (status.phase, status.failures, json.loads(status.result.value)) == ("Complete", 1, {"sum": 3, "rank": 0})


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"source": "print(\n"}, "script.source is not valid Python: '(' was never closed (main.py, line 1)."),
        ({"command": ["no-such-program"]}, "script.command: no-such-program: No such file or directory."),
        ({"source": "pass", "workingDir": "/absent"}, "script.workingDir /absent is not a folder."),
        (
            {"source": "pass", "files": {"a": "", "a/b": ""}},
            "script.files has a file and a folder of one name, in a/b.",
        ),
    ],
)
def test_a_script_that_cannot_start_spends_no_retry(written, message):
    status, _ = run_script(written, backoffLimit=3)
    assert (status.cause.reason, status.cause.message, status.restarts) == ("InvalidInput", message, 0)


def test_only_a_script_that_reports_can_stall():
    source = """\
import os, time, finetune_trainer
os.setsid()  # as the ranks of a command that is torchrun do
print("pid", os.getpid())
time.sleep(3)
finetune_trainer.report_progress(3, 10, loss=0.5)
def wait_for_ever():
    time.sleep(600)
wait_for_ever()
"""
    status, log = run_script({"source": source}, stallTimeoutSeconds=1)
    assert status.attempts[0].message.startswith("On node-0, rank 0 made no progress for 1 s, in wait_for_ever (main")
    assert (status.progress.summary, status.progress.loss) == ("3/10", 0.5)
    (pid,) = (int(line.split()[-1]) for line in log.lines if line.startswith("[node-0] pid"))
    with contextlib.suppress(psutil.NoSuchProcess):
        rank = psutil.Process(pid)
        eventually(lambda: not is_alive(rank))


@pytest.mark.parametrize(
    "waiting",
    [
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('saved')))\nhello()\ntime.sleep(600)",
        "should_stop()\nhello()\nwhile not should_stop():\n    time.sleep(0.05)\ntime.sleep(1)\nprint('saved')",
    ],
    ids=["by signal", "by asking"],
)
def test_a_script_that_saves_and_exits_when_told_to_stop_is_not_complete(waiting):
    source = f"""\
import os, signal, subprocess, sys, time
from finetune_trainer import should_stop
stray = subprocess.Popen(["sleep", "600"])
hello = lambda: print("pids", os.getpid(), stray.pid)
{waiting}
"""
    strays = []

    def stop_the_launcher(line):
        if "pids" in line:
            own, stray = (psutil.Process(int(pid)) for pid in line.split()[-2:])
            strays.append(stray)
            own.parent().parent().send_signal(signal.SIGTERM)

    status, log = run_script({"source": source}, react=stop_the_launcher)
    assert "[node-0] saved" in log.lines
    assert (status.phase, status.attempts[0].message) == ("Failed", "On node-0, the launcher was told to stop.")
    eventually(lambda: not is_alive(strays[0]))


def test_processes_report_at_once_and_a_credential_that_comes_in_pieces_is_hidden():
    source = """\
import multiprocessing, os, time, finetune_trainer
def report(_):
    for step in range(200):
        finetune_trainer.report_progress(step, 200)
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(report, range(2))
for letter in "with " + os.environ["HF_TOKEN"]:
    os.write(2, letter.encode())
    time.sleep(0.01)
"""
    status, log = run_script({"source": source}, env=[{"name": "HF_TOKEN", "value": "a-long-token"}])
    assert (status.phase, log.lines[-1]) == ("Complete", "[node-0] with ****")


def test_a_value_that_is_too_long_for_the_status_ends_the_log():
    status, log = run_script({"source": "import finetune_trainer; finetune_trainer.report_result(value=['é'] * 9999)"})
    assert (status.result.value, status.result.value_in_log) == (None, True)
    assert json.loads(log.lines[-1].removeprefix(f"[node-0] {VALUE_LINE_PREFIX}")) == ["é"] * 9999


@pytest.mark.integration
def test_packages_come_from_a_private_index_and_leave_this_environment_alone(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    source = "import finetune_trainer, in_house; finetune_trainer.report_result(value=in_house.ANSWER)"
    with private_index(tmp_path, "me:right-word") as address:
        runs = [
            run_script(
                {"source": source, "packages": ["in-house>=1"]},
                env=[{"name": "PIP_INDEX_URL", "value": f"http://me:{word}@{address}"}],
            )
            for word in ("right-word", "wrong-word")
        ]
    (right, _), (wrong, _) = runs
    assert (right.result.value, find_spec("in_house")) == ("42", None)
    assert wrong.cause.reason == "InvalidInput"
    assert "PIP_INDEX_URL" in wrong.cause.message
    assert "-word" not in "".join(f"{status.to_json()}{log}" for status, log in runs)


@pytest.mark.integration
def test_the_stock_trainer_saves_to_a_bucket_when_told_to_stop_and_goes_on_from_there(tmp_path):
    source = """\
import os, signal, time, torch, psutil, urllib.request
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint
from finetune_trainer import output_folder, should_stop
from finetune_trainer.callback import FineTuneCallback

class Line(torch.nn.Linear):
    main_input_name = "x"

    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}

class Evict(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7:
            psutil.Process().parent().parent().send_signal(signal.SIGTERM)
            while not should_stop():
                time.sleep(0.05)

rows = [{"x": torch.ones(1), "labels": torch.ones(1)}] * 8
arguments = TrainingArguments(output_folder(), max_steps=12, logging_steps=4, eval_strategy="steps", disable_tqdm=True)
arguments.include_num_input_tokens_seen = "all"
trainer = Trainer(Line(1, 1), arguments, train_dataset=rows, eval_dataset=rows, callbacks=[Evict(), FineTuneCallback()])
trainer.train(resume_from_checkpoint=get_last_checkpoint(output_folder()))
print("trained in attempt", os.environ["FINETUNE_ATTEMPT"])
trainer.save_model(output_folder() / "model")
print(urllib.request.urlopen(f"http://{os.environ['FINETUNE_PROGRESS_ADDRESS']}/metrics").read().decode())
"""
    with s3_server(tmp_path) as bucket:
        env = [{"name": name, "value": value} for name, value in bucket.environment.items()]
        status, log = run_script({"source": source}, env=env, output=f"{bucket.url}/run", backoffLimit=1)
    assert [line for line in log.lines if "trained in" in line] == ["[node-0] trained in attempt 2"]
    assert (status.attempts[1].resumed_from_step, status.progress.summary) == (7, "12/12")
    assert (status.progress.checkpoint_step, status.progress.loss is None) == (12, False)
    assert (status.result.model, list(status.result.metrics)) == (f"{bucket.url}/run/model", ["loss"])
    assert "[node-0] finetune_trainer_tokens_per_second " in str(log)


@pytest.mark.parametrize(
    ("source", "attempts", "ending"),
    [
        ("import argparse; argparse.ArgumentParser().parse_args(['--lr'])", 1, "unrecognized arguments: --lr."),
        ("raise KeyError('x')", 2, "It happened twice at the same step."),
        ("import os; raise KeyError(os.environ['FINETUNE_ATTEMPT'])", 2, "No retry is left (backoffLimit is 1)."),
    ],
    ids=["usage error", "the same error", "other errors"],
)
def test_what_a_retry_cannot_fix_here_fails_at_once_and_says_nothing_of_run_id(source, attempts, ending):
    status, _ = run_script({"source": source}, backoffLimit=1 if "retry" in ending else 3)
    assert (status.phase, len(status.attempts), status.cause.message[-len(ending) :]) == ("Failed", attempts, ending)


def test_numbers_that_json_cannot_hold_warn():
    status, _ = run_script(
        {"source": "import finetune_trainer as t; t.report_result({'a': 1e999}, [float('nan'), 'NaN'])"}
    )
    assert status.result.value == '[null,"NaN"]'
    assert [warning.reason for warning in status.warnings] == ["MetricsLeftOut", "ValueNotFinite"]


def test_a_local_node_s_progress_port_is_reserved_before_its_server_starts():
    source = """\
import os, socket
address = "127.0.0.1", int(os.environ["FINETUNE_PROGRESS_ADDRESS"].rpartition(":")[2])
try:
    socket.socket().bind(address)
except OSError as error:
    print(error.strerror)
socket.create_server(address).close()
"""
    status, log = run_script({"command": ["python", "-c", source]}, launcher="none")
    assert (status.phase, "[node-0] Address already in use" in log.lines) == ("Complete", True)
