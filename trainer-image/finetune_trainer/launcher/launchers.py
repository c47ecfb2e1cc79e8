"""The interface for starting a node's ranks, the launcher of a recipe, and the environment that all ranks get."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import psutil

from finetune_api.names import RESERVED_VARIABLES, SCRIPT_VARIABLE_PREFIX
from finetune_trainer.runtime.channel import (
    FOLDER_VARIABLE,
    KEPT_FOLDER,
    HandlesStop,
    RanksEnded,
    WorkerChannel,
    WorkerReady,
)
from finetune_trainer.runtime.process import in_background

log = logging.getLogger(__name__)

Process = subprocess.Popen[bytes]
_SECONDS_TO_SEE_RANKS_END = 1
_RENDEZVOUS_SECONDS = 30 * 24 * 3600  # the watchdog enforces the real deadline, since it can name the cause
# A step frees the memory that the next one needs. By default malloc returns it, and the kernel must zero it again.
# Its lists of small free blocks are off, since those keep large free neighbours from being merged.
_MALLOC = {"mmap_max": 0, "trim_threshold": 2**40, "tcache_count": 0, "mxfast": 0}
RECIPE_DEFAULTS = {
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items()),
    # The ranks are forked. With this, `torch.cuda.is_available` in an import does not initialise CUDA before that.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # or macOS aborts a forked process that looks up its proxy
}


class Launcher(ABC):
    """Runs all ranks of the node for one attempt."""

    runs_script = False
    has_stored_result = False
    """`set_up` has found this run's result in the output, and so nothing is started."""

    def __init__(self, channel: WorkerChannel) -> None:
        self._channel = channel

    def set_up(self) -> None:  # noqa: B027
        """Runs before `start`, on a thread of its own."""

    @abstractmethod
    def start(self, environment: Mapping[str, str]) -> None: ...

    @abstractmethod
    def poll(self) -> int | None:
        """Is called again and again, until it returns an exit code. That is 0 if all ranks have succeeded."""

    @abstractmethod
    def forward_stop(self) -> bool:
        """Is called again and again once the node must stop. Returns True if nothing is left to wait for."""

    @abstractmethod
    def kill(self) -> int:
        """Ends whatever was started, and returns the exit code."""

    def close(self) -> None:  # noqa: B027
        """Is called last, also after an error."""

    def finish(self, code: int, is_grace_over: Callable[[], bool]) -> int:
        """Takes the ranks' exit code, and returns the node's."""
        return code


class RecipeWorker:
    """The process of `worker.py`, which lives from one attempt to the next."""

    def __init__(self, channel: WorkerChannel) -> None:
        self._channel = channel
        self.process: Process | None = None

    def start(self, environment: Mapping[str, str]) -> Process:
        """Does nothing while it runs."""
        if self.process is None or self.process.poll() is not None:
            command = [sys.executable, "-u", "-m", "finetune_trainer.worker"]
            self.process = Process(command, env={**RECIPE_DEFAULTS, **environment}, stdin=subprocess.PIPE, bufsize=0)
        return self.process

    @property
    def is_importing(self) -> bool:
        return self.process is not None and self.process.poll() is None and not self._channel.has(WorkerReady)

    def close(self) -> None:
        if self.process:
            with self.process:
                self.process.kill()


class RecipeLauncher(Launcher):
    """Has the worker fork the ranks of a recipe."""

    def __init__(self, channel: WorkerChannel, worker: RecipeWorker) -> None:
        super().__init__(channel)
        self._worker = worker

    def start(self, environment: Mapping[str, str]) -> None:
        self._process = self._worker.start(environment)
        line = json.dumps({name: environment[name] for name in RESERVED_VARIABLES if name in environment})
        assert self._process.stdin
        # A long line waits for the imports, and the watchdog must not.
        in_background(partial(self._process.stdin.write, f"{line}\n".encode()))

    def poll(self) -> int | None:
        ended = self._channel.read(RanksEnded)
        return ended.code if ended else self._process.poll()

    def forward_stop(self) -> bool:
        return not self._channel.has(HandlesStop)

    def kill(self) -> int:
        """The worker is spared if it sees its ranks end."""
        deadline = time.monotonic() + _SECONDS_TO_SEE_RANKS_END
        while (code := self.poll()) is None and time.monotonic() < deadline:
            with contextlib.suppress(psutil.Error):
                for rank in psutil.Process(self._process.pid).children():
                    rank.kill()
            time.sleep(0.02)
        if code is None:
            self._worker.close()
        return self._process.returncode if code is None else code


def worker_environment(given: Mapping[str, str], scratch: Path, processes: int) -> dict[str, str]:
    threads = given.get("OMP_NUM_THREADS", str(threads_per_process(cpu_limit(), usable_cores(), processes)))
    defaults = {
        "OMP_NUM_THREADS": threads,
        "RAYON_NUM_THREADS": threads,  # the tokenizer's
        "PET_RDZV_CONF": f"timeout={_RENDEZVOUS_SECONDS}",
        "PET_LOG_DIR": str(scratch / "torchrun"),
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "NCCL_DEBUG": "WARN",  # without which its errors name no cause
        "TORCH_DISABLE_NATIVE_JIT": "1",  # or torch sends some CUDA products to Triton, which needs a C compiler
        # Otherwise torch looks up the user's name, and the UID may have none.
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / KEPT_FOLDER / "inductor"),
    }
    if not os.access(given.get("HOME", "/nonexistent"), os.W_OK):
        defaults |= {
            "HF_HOME": str(scratch / KEPT_FOLDER / "huggingface"),
            "MPLCONFIGDIR": str(scratch / KEPT_FOLDER / "matplotlib"),
        }
    given = {name: value for name, value in given.items() if not name.startswith(SCRIPT_VARIABLE_PREFIX)}
    return {**defaults, **given, FOLDER_VARIABLE: str(scratch)}


def cpu_limit(cgroups: Path = Path("/sys/fs/cgroup")) -> float | None:
    """Reads the container's limit from cgroup v2 or v1. torch ignores it, and counts the cores of the host."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((cgroups / file).read_text() for file in files).split()
        except OSError:
            continue
        return None if quota in ("max", "-1") else int(quota) / int(period)
    return None


def oom_kills(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """How many processes the kernel has killed for the container's memory, by cgroup v2 or v1."""
    for file in ("memory.events", "memory/memory.oom_control"):
        with contextlib.suppress(OSError):
            return int(dict(line.split() for line in (cgroups / file).read_text().splitlines()).get("oom_kill", 0))
    return 0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_per_process(limit: float | None, cores: int, processes: int) -> int:
    """Rounds down, because a thread that is throttled holds up all the others."""
    return max(1, int(min(limit or cores, cores)) // processes)
