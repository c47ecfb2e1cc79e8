"""The one supervision loop for recipes and scripts, up to the outcome in the pod's termination message.

What differs between them is in `launchers.py` and `script_launchers.py`.
"""

import contextlib
import json
import logging
import os
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import wait
from pathlib import Path

import psutil

from finetune_api import names
from finetune_api.credentials import credentials_among, redacted_json
from finetune_api.messages import (
    STARTUP_DEADLINE_EXCEEDED,
    TRAINER_ERROR,
    VALUE_LINE_PREFIX,
    Outcome,
)
from finetune_api.names import OUTCOME_FILE_VARIABLE
from finetune_trainer.launcher.launchers import Launcher, RecipeLauncher, worker_environment
from finetune_trainer.launcher.script_launchers import script_launcher
from finetune_trainer.launcher.status_server import NodeCollector, serving_status, with_warnings
from finetune_trainer.launcher.stored_log import stored_log
from finetune_trainer.launcher.tracker import tracking
from finetune_trainer.launcher.watchdog import Limits, Watchdog
from finetune_trainer.runtime.channel import (
    ProgressUpdate,
    ReturnValue,
    RunResult,
    StopRequested,
    WorkerChannel,
)
from finetune_trainer.runtime.errors import InvalidInput, explain
from finetune_trainer.runtime.logs import check_log_format, start_logging
from finetune_trainer.runtime.process import in_background, read_assignment, read_script

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_CUT = "  [more is in the log]"
# The first frames are the user's own.
_FIRST_LINES = 5


class StopSignal:
    """True after SIGTERM or SIGINT, or, outside a pod, after the death of the process that started the launcher."""

    def __init__(self) -> None:
        self._signalled = False
        self._parent = int(os.environ.get(names.PARENT_PID_VARIABLE, os.getppid()))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def __bool__(self) -> bool:
        return self._signalled or self.is_orphaned

    @property
    def is_orphaned(self) -> bool:
        return os.getppid() != self._parent


def _stand_in_for_killed_parent(stop: StopSignal, grace_seconds: int) -> None:
    """On this machine `finetune run` enforces the grace period, unless it was killed."""
    while not stop.is_orphaned:
        time.sleep(0.5)
    time.sleep(grace_seconds)
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


def _remove_node_folder() -> None:
    """The last node to end also removes the job's."""
    folder = Path(os.environ[OUTCOME_FILE_VARIABLE]).parent
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()


def main() -> int:
    stop = StopSignal()
    if (grace := os.environ.get(names.GRACE_SECONDS_VARIABLE)) is None:
        return _run(stop)
    threading.Thread(target=_stand_in_for_killed_parent, args=(stop, int(grace)), daemon=True).start()
    try:
        return _run(stop)
    finally:
        if stop.is_orphaned:
            _remove_node_folder()


def _run(stop: StopSignal) -> int:
    start_logging("launcher")
    host, _, port = os.environ.get(names.PROGRESS_ADDRESS_VARIABLE, f":{names.PROGRESS_PORT}").rpartition(":")
    with (
        tempfile.TemporaryDirectory(prefix="finetune-", ignore_cleanup_errors=True) as scratch,
        contextlib.ExitStack() as logs,
    ):
        channel = WorkerChannel(Path(scratch))
        try:
            check_log_format()
            assignment = read_assignment(os.environ)
            script = read_script(assignment, os.environ)
        except InvalidInput as error:
            channel.send_fault("launcher", error.reason, str(error))
            write_outcome(channel, has_failed=True)
            return 1
        for number, secret in enumerate(
            credentials_among([*(script.command or []), *(script.args or [])]) if script else ()
        ):
            os.environ[f"{names.SECRET_VARIABLE_PREFIX}ARGUMENT_{number}"] = secret  # every process here then hides it
        processes = int(os.environ["PET_NPROC_PER_NODE"])
        limits = Limits(processes, assignment.startup_deadline_seconds, assignment.stall_timeout_seconds)
        tracked = assignment if os.environ["RANK"] == "0" else assignment.replace(tracking=None)
        collector = NodeCollector(channel, int(os.environ["FINETUNE_ATTEMPT"]), bool(os.environ["FINETUNE_OUTPUT"]))
        if os.environ["FINETUNE_OUTPUT"] and assignment.run and assignment.pod:
            logs.enter_context(stored_log(os.environ["FINETUNE_OUTPUT"], assignment, channel))
        with serving_status(collector, host, int(port)), tracking(channel, tracked, script) as finish_tracking:
            try:
                channel.reserve_room()
                launcher = script_launcher(assignment, script, channel) if script else RecipeLauncher(channel)
                with contextlib.closing(launcher):
                    code = _supervise(launcher, channel, limits, stop)
            except Exception as error:
                code, (reason, message) = 1, explain(error, "the launcher")
                log.error(message)
                channel.send_fault("launcher", reason, message)
            if code and stop:
                code = 128 + signal.SIGTERM
                channel.send_fault("launcher", TRAINER_ERROR, "the launcher was told to stop.")
            elif code and not channel.first_fault():
                channel.send_fault("launcher", TRAINER_ERROR, f"training ended with code {code}. See the log.")
            outcome = write_outcome(channel, has_failed=code != 0)
            finish_tracking(outcome, bool(stop))
        if outcome.result and outcome.result.value_in_log and (value := _value(channel)):
            print(f"\n{VALUE_LINE_PREFIX}{value}", flush=True)
    return code


def _supervise(launcher: Launcher, channel: WorkerChannel, limits: Limits, stop: StopSignal) -> int:
    """Returns the node's exit code."""
    watchdog = Watchdog(channel, limits, is_script=launcher.runs_script)
    set_up, deadline = in_background(launcher.set_up), time.monotonic() + limits.startup_seconds
    while not wait([set_up], _POLL_SECONDS).done and not stop:
        if time.monotonic() > deadline:
            message = f"the packages and the output were not ready within {limits.startup_seconds} s."
            advice = "If they only need longer, raise startupDeadlineSeconds."
            channel.send_fault("launcher", STARTUP_DEADLINE_EXCEEDED, f"{message} {advice}")
            return 1
    if stop:
        return 1
    set_up.result()
    if launcher.has_stored_result:
        return 0

    process = launcher.start(worker_environment(os.environ, channel.folder, limits.processes))
    try:
        while process.poll() is None:
            if stop:
                # By a message, so that the ranks can agree on a step and take as long as they need to save it.
                channel.send(StopRequested())
            if (stop and launcher.forward_stop()) or watchdog.has_stalled():
                watchdog.kill_ranks()
                launcher.kill()
                break
            launcher.poll()
            time.sleep(_POLL_SECONDS)
    finally:
        process.kill()
        process.wait()
    return launcher.finish(process.returncode if process.returncode >= 0 else 128 - process.returncode)


def write_outcome(channel: WorkerChannel, *, has_failed: bool) -> Outcome:
    update, finished = channel.read(ProgressUpdate), channel.read(RunResult)
    result = finished.result.replace(metrics=redacted_json(finished.result.metrics)) if finished else None
    if (reported := channel.read(ReturnValue)) and json.loads(reported.as_json) != json.loads(_value(channel) or ""):
        channel.warn("ValueRedacted", "The result's value held a credential or a Secret's value, which is now ****.")
    outcome = Outcome(
        progress=update.progress if update else None,
        fault=channel.first_fault() if has_failed else None,
        result=None if has_failed else result,
    )
    outcome = with_warnings(fitted(outcome, _value(channel)), channel)
    Path(os.environ.get(OUTCOME_FILE_VARIABLE, "/dev/termination-log")).write_text(outcome.encode(), encoding="utf-8")
    return outcome


def _value(channel: WorkerChannel) -> str | None:
    value = channel.read(ReturnValue)
    return json.dumps(redacted_json(json.loads(value.as_json)), separators=(",", ":")) if value else None


def fitted(outcome: Outcome, value: str | None) -> Outcome:
    """Shortens an outcome to the size at which Kubernetes would cut it."""
    if outcome.result and value is not None:
        full = outcome.replace(result=outcome.result.replace(value=value))
        outcome = full if full.fits else outcome.replace(result=outcome.result.replace(value_in_log=True))
    while not outcome.fits:
        fault, result = outcome.fault, outcome.result
        if fault and fault.traceback:
            outcome = outcome.replace(fault=fault.replace(traceback=_shorter(fault.traceback)))
        elif outcome.progress and outcome.progress.metrics:
            outcome = outcome.replace(progress=outcome.progress.replace(metrics=None))
        elif result and result.metrics:
            outcome = outcome.replace(result=result.replace(metrics=dict([*result.metrics.items()][:-1])))
        else:
            break
    return outcome


def _shorter(traceback: str) -> str | None:
    """Each call takes a tenth of the lines out of the middle."""
    lines = [line for line in traceback.split("\n") if line != _CUT]
    tail = lines[_FIRST_LINES + 1 + len(lines) // 10 :]
    return "\n".join([*lines[:_FIRST_LINES], _CUT, *tail]) if tail else None
