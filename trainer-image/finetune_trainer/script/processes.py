"""Finds all processes of a script, wherever they have detached to, and decides which of them a stop signals."""

import contextlib
import ctypes
import re
import signal
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import psutil

from finetune_trainer.script.commands import SHELLS
from finetune_trainer.script.startup.finetune_hooks import launcher_of

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_BEFORE_FORKS = 10


@dataclass(frozen=True)
class Member:
    pid: int
    parent: int
    command: Sequence[str]
    catches_sigterm: bool
    is_data_loader_worker: bool = False

    @property
    def is_launcher(self) -> bool:
        """It would pass SIGTERM to each rank's whole process group, and kill them after 30 seconds."""
        return launcher_of(self.command) is not None


def savers(members: Collection[Member], *, with_forks: bool = False) -> set[int]:
    """The processes that may answer SIGTERM by saving. A fork may only have inherited its parent's handler."""
    commands = {member.pid: member.command for member in members if member.catches_sigterm}
    return {
        member.pid
        for member in members
        if member.catches_sigterm and (with_forks or commands.get(member.parent) != member.command)
        if not (member.is_data_loader_worker or member.is_launcher or PurePath(member.command[0]).name in SHELLS)
    }


def to_signal(members: Collection[Member], saving: Collection[int]) -> set[int]:
    """While a process saves, its helpers stay: DataLoader workers, or the `tee` that it prints to.

    What started it is signalled too, or a shell would go on to its next command.
    """
    by_pid = {member.pid: member for member in members}
    chosen = set(saving) & by_pid.keys()
    if not chosen:
        return set(by_pid)
    for member in map(by_pid.__getitem__, list(chosen)):
        while parent := by_pid.get(member.parent):
            # The ranks of torch.multiprocessing.spawn are interrupted when their parent dies.
            if not (parent.is_launcher or "--multiprocessing-fork" in member.command):
                chosen.add(parent.pid)
            member = parent
    return chosen


class ScriptProcesses:
    """The launcher's descendants, apart from this package's own processes."""

    def __init__(self) -> None:
        if sys.platform == "linux":  # orphans then stay descendants, as they do in a container
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._signalled: set[int] = set()
        self._saving: set[int] = set()
        self._began = 0.0

    def running(self) -> list[Member]:
        members = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                command = process.cmdline()
                if command and not _is_our_own(command):
                    is_worker = process.name() == "pt_data_worker"
                    members.append(Member(process.pid, process.ppid(), command, _catches_sigterm(process), is_worker))
        return members

    def terminate(self) -> None:
        """Is called again and again. No process is signalled twice."""
        members = self.running()
        self._began = self._began or time.monotonic()
        self._saving |= savers(members, with_forks=time.monotonic() - self._began > _SECONDS_BEFORE_FORKS)
        chosen = to_signal(members, self._saving) - self._signalled
        self._signalled |= chosen
        _signal([member.pid for member in members if member.pid in chosen], signal.SIGTERM)

    def kill(self) -> None:
        _signal([member.pid for member in self.running()], signal.SIGKILL)


def _is_our_own(command: Sequence[str]) -> bool:
    return ".finetune_trainer." in command[0] or any(word.startswith("finetune_trainer.") for word in command[1:4])


def _catches_sigterm(process: psutil.Process) -> bool:
    if sys.platform != "linux":  # macOS does not say
        return True
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text(errors="replace"))
    return bool(caught and int(caught[1], 16) >> (signal.SIGTERM - 1) & 1)


def _signal(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            psutil.Process(pid).send_signal(number)
