import os
import re
import subprocess
import sys
import time

import psutil
import pytest

from finetune_api.job import Script
from finetune_api.messages import Assignment, Outcome
from finetune_api.status import Progress
from finetune_trainer.launcher.launchers import cpu_limit, threads_per_process, worker_environment
from finetune_trainer.launcher.script_launchers import script_launcher
from finetune_trainer.launcher.watchdog import Limits, Rank, Stall, Watchdog, find_stall
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.errors import InvalidInput, explain
from finetune_trainer.runtime.heartbeat import State
from waiting import eventually


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({}, None),
    ],
)
def test_the_cpu_limit_in_both_cgroup_versions(tmp_path, files, limit):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cpu_limit(tmp_path) == limit


@pytest.mark.parametrize(
    ("limit", "cores", "processes", "threads"),
    [(2, 96, 1, 2), (8, 96, 4, 2), (0.5, 96, 1, 1), (None, 8, 2, 4), (16, 4, 1, 4)],
)
def test_threads(limit, cores, processes, threads):
    assert threads_per_process(limit, cores, processes) == threads


def test_the_users_settings_win_and_an_unwritable_home_is_avoided(tmp_path):
    environment = worker_environment({"OMP_NUM_THREADS": "7", "HOME": str(tmp_path / "absent")}, tmp_path, 2)
    assert (environment["OMP_NUM_THREADS"], environment["HF_HOME"]) == ("7", str(tmp_path / "kept/huggingface"))
    assert "HF_HOME" not in worker_environment({"HOME": str(tmp_path)}, tmp_path, 2)


LIMITS = Limits(processes=2, startup_seconds=100, stall_seconds=50)
LOADING, JOINING, WORKING, WAITING = State
STALLED, LATE = "Stalled", "StartupDeadlineExceeded"


@pytest.mark.parametrize(
    ("ranks", "age", "is_training", "expected"),
    [
        ([], 105, False, None),
        ([], 111, False, Stall(LATE, None)),
        ([Rank(0, JOINING, 90), Rank(1, LOADING, 90)], 99, False, None),
        ([Rank(0, JOINING, 90), Rank(1, LOADING, 90)], 101, False, Stall(LATE, 1)),
        ([Rank(0, WAITING, 55), Rank(1, WORKING, 49)], 999, True, None),
        ([Rank(0, WAITING, 55), Rank(1, WORKING, 51)], 999, True, Stall(STALLED, 1)),
        ([Rank(0, WAITING, 51), Rank(1, WAITING, 51, frozen_seconds=51)], 999, True, Stall(STALLED, 1)),
        ([Rank(0, WORKING, 1), Rank(1, WAITING, 900, frozen_seconds=49)], 999, False, None),
        ([Rank(2, WAITING, 155), Rank(3, WAITING, 155)], 999, True, None),
        ([Rank(2, WAITING, 161), Rank(3, WAITING, 161)], 999, True, Stall(STALLED, None)),
        ([Rank(2, WAITING, 900), Rank(3, WAITING, 900)], 999, False, None),
        ([Rank(0, WORKING, 1), Rank(1, WAITING, 900)], 999, False, None),
    ],
)
def test_a_stall_is_blamed_on_the_rank_that_does_not_wait(ranks, age, is_training, expected):
    assert find_stall(ranks, LIMITS, age, is_training=is_training) == expected


WAITS_FOR_PEERS = """
import pathlib, sys
from finetune_trainer.runtime.heartbeat import State, heartbeat
heartbeat.start(pathlib.Path(sys.argv[1]), 1, State.WAITING)
print(flush=True)
input()
"""


def test_a_waiting_rank_may_be_paused_for_a_moment_but_not_stay_stopped(tmp_path):
    channel = WorkerChannel(tmp_path)
    watchdog = Watchdog(channel, Limits(processes=1, startup_seconds=100, stall_seconds=1))
    command = [sys.executable, "-c", WAITS_FOR_PEERS, tmp_path]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        try:
            rank.stdout.readline()
            for _ in range(2):
                rank.resume()
                eventually(lambda: rank.status() != psutil.STATUS_STOPPED)
                assert not watchdog.has_stalled()
                time.sleep(1.1)
                rank.suspend()
                eventually(lambda: rank.status() == psutil.STATUS_STOPPED)
                assert not watchdog.has_stalled()
            eventually(watchdog.has_stalled)
        finally:
            rank.kill()
    assert channel.first_fault().message.startswith("rank 1 made no progress for 1 s: its process was stopped")


def test_the_first_real_fault_is_reported(tmp_path):
    channel = WorkerChannel(tmp_path)
    channel.send_fault("rank-0", "PeerLost", "lost")
    channel.send_fault("rank-1", "TrainerError", "first\nline")
    channel.send_fault("rank-1", "TrainerError", "exited")
    channel.send_fault("rank-2", "TrainerError", "later")
    assert channel.first_fault().message == "first line"


@pytest.mark.parametrize("times", [(10, 30), (30, 10)])
def test_a_refusal_is_the_cause_though_one_rank_exits_before_another_is_refused(tmp_path, monkeypatch, times):
    for name, value in {"FINETUNE_JOB": "job", "FINETUNE_OUTPUT": "", "FINETUNE_ATTEMPT": "1", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    channel = WorkerChannel(tmp_path)
    channel.send_fault("rank-0", "TrainerError", "exited", at=20)
    for process, at in enumerate(times):
        (path := tmp_path / f"refused-{process}").write_text("refused")
        os.utime(path, (at, at))
    with pytest.raises(InvalidInput):
        script_launcher(Assignment(), Script(command=["true"]), channel).poll()
    assert (channel.first_fault().reason, channel.first_fault().message) == ("InvalidInput", "refused")


@pytest.mark.parametrize("character", ['"', "\\", "語", "\x01", "\udc80"], ids=ascii)
def test_any_fault_fits_a_termination_message(tmp_path, character):
    channel = WorkerChannel(tmp_path)
    channel.send_fault("rank-0", "TrainerError", "x" + character * 10_000)
    outcome = Outcome(fault=channel.first_fault(), progress=Progress(step=1, total_steps=2, epoch=0.5))
    assert Outcome.decode(outcome.encode().encode()).fault.message.startswith("x")


def test_a_full_disk_is_explained():
    with pytest.raises(OSError, match="No space") as caught, open("/dev/full", "wb", buffering=0) as full:  # noqa: PTH123
        full.write(b"x")
    _, message = explain(caught.value, "rank 0")
    assert re.fullmatch(r"rank 0 cannot write .*: No space left on device\. Free some space there, .*", message)
