"""Runs one node."""

import os
import shlex
import signal
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from finetune_api import names
from finetune_api.messages import INVALID_INPUT, TRAINER_ERROR, VALUE_LINE_PREFIX, Assignment, Outcome
from finetune_api.script import Script
from finetune_trainer.launcher import threads
from finetune_trainer.launcher.metrics import Gauges
from finetune_trainer.launcher.outcome import fitted
from finetune_trainer.launcher.progress_server import serving_progress
from finetune_trainer.launcher.script_node import ScriptNode
from finetune_trainer.launcher.stalls import Limits
from finetune_trainer.launcher.torchrun_process import TICK_SECONDS, StopRequest, exit_code, start_torchrun
from finetune_trainer.launcher.watchdog import Watchdog
from finetune_trainer.runtime.channel import FOLDER_VARIABLE, WorkerChannel
from finetune_trainer.runtime.environment import read_assignment, read_script
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.runtime.logs import check_log_format, start_logging
from finetune_trainer.tracking.process import tracking

_FOR_EVER_SECONDS = 30 * 24 * 3600  # the watchdog judges, since it can say why
# A step frees what the next one needs. Left alone, malloc gives that back, and the kernel must clear it again.
# Its lists of small free blocks are off, since those keep large free neighbours from joining.
_MALLOC = {"mmap_max": 0, "trim_threshold": 2**40, "tcache_count": 0, "mxfast": 0}
KEEP_FREED_MEMORY = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())}


def launch() -> int:
    stop = StopRequest()
    start_logging("launcher")
    host, _, port = os.environ.get(names.PROGRESS_ADDRESS_VARIABLE, f":{names.PROGRESS_PORT}").rpartition(":")
    with tempfile.TemporaryDirectory(prefix="finetune-", ignore_cleanup_errors=True) as scratch:
        channel = WorkerChannel(Path(scratch))
        try:
            check_log_format()
            assignment = read_assignment(os.environ)
            script = read_script(assignment, os.environ)
        except InvalidInput as error:
            channel.post_fault("launcher", INVALID_INPUT, str(error))
            return _conclude(channel, 1, stop)[0]
        tracked = assignment if os.environ["RANK"] == "0" else assignment.replace(tracking=None)
        gauges = Gauges(channel, int(os.environ["FINETUNE_ATTEMPT"]), has_output=bool(os.environ["FINETUNE_OUTPUT"]))
        with (
            serving_progress(channel, gauges, host, int(port)),
            tracking(channel, tracked, _parameters(script)) as finish,
        ):
            code, outcome = _conclude(channel, _run(assignment, script, channel, stop), stop)
            finish(outcome, bool(stop))
        if outcome.result and outcome.result.value_in_log:
            print(f"\n{VALUE_LINE_PREFIX}{channel.value()}", flush=True)
    return code


def _conclude(channel: WorkerChannel, code: int, stop: StopRequest) -> tuple[int, Outcome]:
    if code and stop:
        code = 128 + signal.SIGTERM
        channel.post_fault("launcher", TRAINER_ERROR, "the launcher was told to stop.")
    elif code and not channel.first_fault():
        channel.post_fault("launcher", TRAINER_ERROR, f"training ended with code {code}. See the log.")
    progress = channel.progress().progress
    ending = Outcome(fault=channel.first_fault()) if code else Outcome(result=channel.result())
    outcome = fitted(ending.replace(progress=progress), channel.value())
    outcome_file = Path(os.environ.get(names.OUTCOME_FILE_VARIABLE, "/dev/termination-log"))
    outcome_file.write_text(outcome.encode(), encoding="utf-8")
    return code, outcome


def _run(assignment: Assignment, script: Script | None, channel: WorkerChannel, stop: StopRequest) -> int:
    processes = int(os.environ["PET_NPROC_PER_NODE"])
    count = threads.threads_per_process(threads.cpu_limit(), threads.usable_cores(), processes)
    environment = worker_environment(os.environ, channel.folder, count)
    limits = Limits(processes, assignment.startup_deadline_seconds, assignment.stall_timeout_seconds)
    if script:
        return ScriptNode(script, channel, limits, stop).run(environment, under_torchrun=assignment.launcher is None)
    torchrun = start_torchrun("finetune_trainer.worker", KEEP_FREED_MEMORY | environment)
    watchdog = Watchdog(channel, limits)
    while torchrun.poll() is None:
        if stop:
            # Not by a signal: torchrun would kill the workers 30 s later, and a checkpoint can take longer.
            channel.request_stop()
        if (stop and not channel.is_training()) or watchdog.has_stalled():
            watchdog.kill_ranks()
            torchrun.kill()
            torchrun.wait()
        time.sleep(TICK_SECONDS)
    return exit_code(torchrun.returncode)


def _parameters(script: Script | None) -> dict[str, str]:
    given = {"command": script.command, "args": script.args, "packages": script.packages} if script else {}
    return {name: shlex.join(words) for name, words in given.items() if words}


def worker_environment(given: Mapping[str, str], scratch: Path, thread_count: int) -> dict[str, str]:
    count = given.get("OMP_NUM_THREADS", str(thread_count))
    defaults = {
        "OMP_NUM_THREADS": count,
        "RAYON_NUM_THREADS": count,  # the tokenizer's
        "PET_RDZV_CONF": f"timeout={_FOR_EVER_SECONDS}",
        "PET_LOG_DIR": str(scratch / "torchrun"),
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        # Otherwise torch looks up the user's name, and the UID may have none.
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
    }
    if not os.access(given.get("HOME", "/nonexistent"), os.W_OK):
        defaults |= {"HF_HOME": str(scratch / "huggingface"), "MPLCONFIGDIR": str(scratch / "matplotlib")}
    given = {name: value for name, value in given.items() if not name.startswith(names.SCRIPT_VARIABLE_PREFIX)}
    return {**defaults, **given, FOLDER_VARIABLE: str(scratch)}
