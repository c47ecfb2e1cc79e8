"""The launchers `mpi` and `mlx`, with the real libraries, as two local nodes."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from jobs import ROOT, reviews, write_lines
from script_runs import run_script

pytestmark = pytest.mark.integration


@pytest.fixture(params=["mpi", "mlx"])
def launcher(request):
    return request.param


JOIN = {
    "mpi": "from mpi4py import MPI\nworld = MPI.COMM_WORLD\nrank, total = world.rank, world.allreduce\n",
    "mlx": "import mlx.core as mx\nrank = mx.distributed.init().rank()\n"
    "total = lambda value: mx.distributed.all_sum(mx.array(value)).item()\n",
}


def program(launcher, body):
    return {"source": f"import os, signal, sys, time\nfrom finetune_trainer import *\n{JOIN[launcher]}{body}"}


@pytest.mark.parametrize(("nodes", "processes"), [(1, 1), (2, 2)])
def test_each_rank_joins_and_logs_on_its_own_node(launcher, nodes, processes):
    body = "print('sum', total(rank + 1), *(os.environ[name] for name in ('RANK', 'LOCAL_RANK', 'SETTING')), rank)"
    env = [{"name": "SETTING", "value": "kept"}]
    status, log = run_script(program(launcher, body), launcher, nodes=nodes, processesPerNode=processes, env=env)
    size = nodes * processes
    assert status.phase == "Complete"
    assert sorted(line for line in log.lines if "sum" in line) == [
        f"[node-{rank // processes}] sum {size * (size + 1) // 2} {rank} {rank % processes} kept {rank}"
        for rank in range(size)
    ]


FAULTS = {
    "raise KeyError('f1')": "raised KeyError: 'f1' (main.py, line",
    "sys.exit(3)": "exited with code 3",
    "os.kill(os.getpid(), signal.SIGKILL)": "was killed by SIGKILL",
}


@pytest.mark.parametrize(("rank", "fault"), list(zip((3, 0, 2), FAULTS, strict=True)))
def test_the_rank_that_fails_is_named(launcher, rank, fault):
    body = f"total(1)\nif rank == {rank}:\n    {fault}\nwhile True:\n    total(1)\n"
    status, _ = run_script(program(launcher, body), launcher, nodes=2, processesPerNode=2)
    (attempt,) = status.attempts
    assert (status.phase, attempt.reason) == ("Failed", "TrainerError")
    words = "called MPI_Abort with code 3" if (launcher, fault) == ("mpi", "sys.exit(3)") else FAULTS[fault]
    assert attempt.message.startswith(f"On node-{rank // 2}, rank {rank} {words}")


def test_mpi_abort_ends_its_rank_at_once():
    body = "total(1)\nif rank == 1:\n    print('no data', file=sys.stderr)\n    world.Abort(0)\n"
    body += "    time.sleep(0.5)\ntotal(1)\nprint('WENT ON')\n"
    status, log = run_script(program("mpi", body), "mpi", nodes=2)
    assert (status.attempts[0].message, "WENT ON" in str(log)) == (
        "On node-1, rank 1 called MPI_Abort with code 0: no data.",
        False,
    )


def test_a_restart_in_place_joins_again(launcher):
    """Rank 0 is in a collective, and gets no signal since it calls `should_stop`."""
    body = """\
should_stop()
if rank == 1 and os.environ["FINETUNE_ATTEMPT"] == "1":
    raise ValueError
report_result(value=total(1))
"""
    spec = {"backoffLimit": 1, "restartStrategy": "InPlace", "terminationGracePeriodSeconds": 10_000}
    status, _ = run_script(program(launcher, body), launcher, nodes=2, **spec)
    assert (status.result.value, status.failures, status.attempts[-1].pods) == ("2", 1, ["a1-n0", "a1-n1"])


def test_a_rank_may_work_on_after_the_other_nodes_have_finished():
    body = "MPI.Finalize()\ntime.sleep(4 * (rank == 0))\nreport_result(value='saved')\n"
    assert run_script(program("mpi", body), "mpi", nodes=2)[0].result.value == '"saved"'


def test_the_ranks_agree_to_stop(launcher):
    body = """\
import psutil
step = 0
while os.environ["FINETUNE_ATTEMPT"] == "1" and not should_stop():
    if (step := step + 1) == 5 and rank == 1:
        next(p for p in psutil.Process().parents() if p.cmdline()[-1] == "finetune_trainer.launcher").terminate()
    time.sleep(0.05)
print("stopped at", step)
"""
    status, log = run_script(program(launcher, body), launcher, nodes=2, backoffLimit=1)
    first, second, *_ = (int(line.split()[-1]) for line in log.lines if "stopped at" in line)
    assert (first, status.attempts[0].message) == (second, "On node-1, the launcher was told to stop.")
    assert first >= 5


def test_the_example_gives_one_result_at_any_size(launcher, tmp_path):
    source, data = (ROOT / f"examples/{launcher}/train.py").read_text(), write_lines(tmp_path / "a.jsonl", reviews(21))
    weights = []
    for nodes in (1, 2):
        output = tmp_path / str(nodes)
        status, _ = run_script({"source": source, "args": [str(data)]}, launcher, nodes=nodes, output=str(output))
        assert (status.result.metrics, status.result.model) == ({"train_accuracy": 1}, f"{output}/model")
        (file,) = (output / "model").iterdir()
        weights.append(np.load(file)["weights"] if launcher == "mpi" else load_file(file)["hidden"])
    assert np.allclose(*weights, atol=1e-4)
