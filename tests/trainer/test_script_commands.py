"""The decisions about a script's command and processes, with no job."""

import subprocess
import zipfile

import pytest

from finetune_trainer import latest_checkpoint
from finetune_trainer.script.commands import starts_own_processes, under_mpi4py, why_not_started
from finetune_trainer.script.processes import Member, savers, to_signal
from finetune_trainer.script.trainer_checkpoints import MARKER, set_aside_incomplete


@pytest.mark.parametrize(
    ("line", "starts"),
    [
        ("torchrun a.py", True),
        ("cd /x && A=1 exec /opt/bin/torchrun a.py 2>&1 | tee log", True),
        ("# it's a comment\nsource env.sh\npython3 -u -m torch.distributed.run \\\n  a.py", True),
        ("if true; then timeout 2h accelerate launch a.py; fi", True),
        ("N=$(nproc --all) env B=2 sh -c 'deepspeed a.py'", True),
        ("pip install deepspeed accelerate && python a.py --strategy deepspeed", False),
        ("accelerate config default; echo 'torchrun a.py'; python torchrun.py", False),
        ("python a.py # torchrun a.py", False),
    ],
)
def test_a_launcher_is_found_where_a_shell_would_run_it(line, starts):
    assert starts_own_processes(["/bin/bash", "-lc", line]) == starts


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (b"#!/bin/sh\r\ntrue\r\n", 0o755, "Windows line ends"),
        (b"#!/no/python\n", 0o755, "its interpreter /no/python does not exist"),
        (b"\xef\xbb\xbf#!/bin/sh\n", 0o755, "byte order mark"),
        (b"#!/bin/sh\n", 0o644, "not executable"),
    ],
)
def test_a_file_that_cannot_be_run_is_explained(tmp_path, content, mode, cause):
    (tmp_path / "run").write_bytes(content)
    (tmp_path / "run").chmod(mode)
    with pytest.raises(OSError, match="run") as raised:
        subprocess.run(["./run"], cwd=tmp_path)
    assert cause in why_not_started("./run", str(tmp_path), raised.value)


@pytest.mark.parametrize(("has_handler", "signalled"), [(True, {1, 3}), (False, {1, 2, 3, 4, 5, 6})])
def test_helpers_are_spared_only_while_something_saves(has_handler, signalled):
    members = [
        Member(1, 0, ["bash"], True),
        Member(2, 1, ["python", "/bin/torchrun"], True),
        Member(3, 2, ["python", "a.py"], has_handler),
        Member(4, 3, ["python", "a.py"], True, is_data_loader_worker=True),
        Member(5, 3, ["python", "a.py"], has_handler),
        Member(6, 1, ["tee"], False),
    ]
    assert to_signal(members, savers(members)) == signalled


def test_only_complete_checkpoints_count_and_only_the_callbacks_are_set_aside(tmp_path):
    assert latest_checkpoint(tmp_path) is None
    for step, state in ((9, "{}"), (10, "{}"), (11, "{}"), (12, '{"cut')):
        (folder := tmp_path / f"run/checkpoint-{step}").mkdir(parents=True)
        (folder / "trainer_state.json").write_text(state)
        zipfile.ZipFile(folder / "rng_state_1.pth", "w").close()
    (tmp_path / "run/checkpoint-11/rng_state_1.pth").write_bytes(b"PK")
    (tmp_path / "run" / MARKER).touch()
    (tmp_path / "other/checkpoint-20").mkdir(parents=True)
    assert latest_checkpoint(tmp_path) == str(tmp_path / "run/checkpoint-10")
    set_aside_incomplete(tmp_path)
    assert {path.name for path in tmp_path.glob("*/checkpoint-*")} == {"checkpoint-9", "checkpoint-10", "checkpoint-20"}


@pytest.mark.parametrize(
    ("given", "run"),
    [
        ("python train.py -u", "python -m mpi4py train.py -u"),
        ("/opt/bin/python3.11 -u -m package", "/opt/bin/python3.11 -u -m mpi4py -m package"),
        ("python -m mpi4py train.py", None),
        ("env A=1 python -X dev -Wignore train.py", "env A=1 python -X dev -Wignore -m mpi4py train.py"),
        ("python -V", None),
        ("python -um train", None),
        ("python -mtrain", None),
        ("./train", None),
    ],
)
def test_python_runs_under_mpi4py(given, run):
    assert under_mpi4py(given.split()) == (run or given).split()
