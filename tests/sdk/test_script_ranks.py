"""Scripts as people write them: their ranks join or the job fails, and a stop leaves them time to save."""

import json
import signal

import psutil
import pytest
import yaml

from jobs import document, script
from local_runs import is_alive, started
from script_runs import run_script
from waiting import eventually

STEPS = "import torch\nweight = torch.ones(1, requires_grad=True)\ntorch.optim.SGD([weight]).step()\n"
# Without the barrier, a rank can leave while its peer is still connecting, which gloo reports as a crash.
JOIN = """\
import torch.distributed as dist
dist.init_process_group('gloo')
dist.barrier()
print('world', dist.get_world_size())
"""
ACCELERATE = """\
import torch
from accelerate import Accelerator
accelerator, model = Accelerator(), torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.rand(32, 4), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
for rows in loader:
    accelerator.backward(model(rows).square().mean())
    optimizer.step()
print("world", accelerator.num_processes, len(loader), next(model.parameters()).sum().item())
accelerator.end_training()
"""
TRAINER = """\
import torch
from transformers import Trainer, TrainingArguments
class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}
rows = [{"x": torch.rand(4), "labels": torch.ones(1)} for _ in range(64)]
trainer = Trainer(Net(4, 1), TrainingArguments("out", num_train_epochs=1, disable_tqdm=True), train_dataset=rows)
trainer.train()
print("world", trainer.args.world_size, trainer.state.global_step, trainer.model.weight.sum().item())
"""


def printed(log, word):
    return [line.partition("] ")[2] for line in log.lines if line.partition("] ")[2].startswith(word)]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("command", "source"),
    [(["python"], TRAINER), (["python"], ACCELERATE), (["accelerate", "launch"], ACCELERATE)],
    ids=["Trainer", "Accelerator", "accelerate launch"],
)
def test_two_cpu_nodes_train_one_model(command, source):
    status, log = run_script({"command": [*command, "fit.py"], "files": {"fit.py": source}}, "torchrun", nodes=2)
    first, second = printed(log, "world")
    assert (status.phase, first, first.split()[1:3]) == ("Complete", second, ["2", "4"])


@pytest.mark.parametrize(
    ("written", "phase"),
    [
        ({"source": STEPS}, "Failed"),
        ({"source": STEPS, "independentRanks": True}, "Complete"),
        ({"source": f"{STEPS}{JOIN}dist.destroy_process_group()\n{STEPS}"}, "Complete"),
        (
            {"source": JOIN.replace("'gloo'", "'gloo', store=dist.HashStore(), rank=0, world_size=1") + STEPS},
            "Failed",
        ),
        ({"command": ["sh", "-c", "torchrun --standalone fit.py; true"], "files": {"fit.py": JOIN}}, "Failed"),
    ],
    ids=["never joins", "may train alone", "warms up first", "joins only itself", "standalone"],
)
def test_ranks_that_train_alone_fail_the_job(written, phase):
    status, _ = run_script(written, nodes=2, backoffLimit=2)
    assert (status.phase, status.restarts) == (phase, 0)
    assert ("script.independentRanks" in status.cause.message) == (phase == "Failed")


def test_a_launcher_behind_a_shell_runs_once_and_one_in_a_file_is_stopped():
    files = {"fit.py": f"{JOIN}dist.destroy_process_group()", "start.sh": "torchrun fit.py"}
    written = {"command": ["bash", "-ec"], "args": ["export A=1\ntorchrun fit.py"], "files": files}
    status, log = run_script(written, "torchrun", processesPerNode=2)
    assert (status.phase, printed(log, "world")) == ("Complete", ["world 2"] * 2)
    status, _ = run_script({"command": ["sh", "start.sh"], "files": files}, "torchrun", processesPerNode=2)
    assert status.cause.message.startswith("The script starts torchrun, but it already runs once for each rank.")


def test_ranks_that_share_a_pipe_do_not_mix_their_lines():
    slowly = "import time\nfor word in 'one', 'whole': print(word, end=' '); time.sleep(0.2)\nprint('line')"
    written = {"command": ["sh", "-c", "python -u fit.py & python -u fit.py; wait"], "files": {"fit.py": slowly}}
    assert printed(run_script(written)[1], "one") == ["one whole line"] * 2


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_that_exits_with_0_too_early_is_named(leaver):
    source = f"{JOIN}import os\nos._exit(0) if dist.get_rank() == {leaver} else dist.barrier()"
    status, _ = run_script({"source": source}, "torchrun", nodes=2)
    assert f"rank {leaver} exited with code 0 while others still needed it" in status.attempts[0].message


SAVES_SLOWLY = """\
import signal, sys, time, torch
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
next(batches)
print("TRAINING", flush=True)
while not asked:
    time.sleep(0.05)
for part in range(10):
    next(batches)
    print("part", part, flush=True)
    time.sleep(0.15)
open(sys.argv[1], "w").write(str(len(asked)))
"""


def job_with(folder, changes, **spec):
    (folder / "job.yaml").write_text(yaml.safe_dump(document("a" * 40, script(**changes), **spec)))
    return folder / "job.yaml"


@pytest.mark.parametrize("line", ["python fit.py $0 | tee log; touch $0.next", "torchrun fit.py $0 && touch $0.next"])
def test_a_stop_reaches_the_script_behind_a_shell_and_spares_its_helpers(line, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    written = {"command": ["bash", "-c", line, str(folder / "saved")], "files": {"fit.py": SAVES_SLOWLY}}
    with started(job_with(folder, written), "TRAINING") as run:
        run.send_signal(signal.SIGINT)
        assert "will start from the beginning" in run.communicate()[1]
    assert ((folder / "saved").read_text(), (folder / "saved.next").exists()) == ("1", False)


def test_a_killed_command_leaves_no_process_or_folder_and_no_port_was_ever_open(tmp_path):
    source = f"""{JOIN}
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run(["sh", "-c", "setsid sleep 600 &"])
print("TRAINING")
time.sleep(600)
"""
    with started(job_with(tmp_path, {"source": source}, terminationGracePeriodSeconds=2), "TRAINING") as run:
        children = run.children(recursive=True)
        assert "sleep" in [child.name() for child in children]
        sockets = [found for child in children for found in child.net_connections()]
        assert {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        run.kill()
    eventually(lambda: not any(map(is_alive, children)) and not list(tmp_path.glob("finetune-*")))


def test_a_huge_line_is_bounded_and_odd_progress_is_harmless():
    source = """\
import sys, finetune_trainer
finetune_trainer.report_progress(1, 5, epoch=0.5)
finetune_trainer.report_progress(2, float("inf"), epoch=float("nan"), tokens=-1)
for _ in range(50): sys.stdout.write("x" * 10**5)
"""
    status, log = run_script({"source": source})
    assert (status.progress.summary, status.progress.epoch) == ("2/5", 0.5)
    assert sum(line.count("x") for line in log.lines if "xxx" in line) == 5 * 10**6
    assert max(map(len, log.lines)) < 2**21


def test_no_secret_reaches_the_log_or_the_status(monkeypatch):
    monkeypatch.setenv("FINETUNE_SECRET_0_PLAIN", "madeup 'one'")  # as the operator has the kubelet copy them
    monkeypatch.setenv("FINETUNE_SECRET_0_LINES", "madeup-two\nmadeup-three")
    source = """\
import os, sys, finetune_trainer
values = ["madeup" + " 'one'", "madeup" + "-two\\nmadeup" + "-three"]
print(*values, values)
finetune_trainer.report_result({values[0]: 1}, {values[0]: values})
if os.environ["FINETUNE_ATTEMPT"] == "1": raise KeyError(values)
"""
    status, log = run_script({"source": source}, backoffLimit=1)
    assert json.loads(status.result.value) == {"****": ["****", "****"]}
    assert not {word for word in ("'one", "madeup-t") if word in f"{status.to_json()}{log}"}


def test_a_script_need_not_destroy_its_process_group():
    source = """\
import atexit
atexit.register(lambda: print("still joined:", dist.is_initialized()))
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
"""
    status, log = run_script({"source": source}, nodes=2)
    assert (status.phase, str(log).count("still joined: False")) == ("Complete", 2)
