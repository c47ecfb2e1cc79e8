"""Runs a script on one node: sets it up, starts its ranks, and keeps its output."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import TypeVar

from finetune_api import messages
from finetune_api.names import PARENT_PID_VARIABLE
from finetune_api.script import Script
from finetune_api.status import Result
from finetune_trainer.launcher.stalls import Limits
from finetune_trainer.launcher.torchrun_process import TICK_SECONDS, StopRequest, exit_code, start_torchrun
from finetune_trainer.launcher.watchdog import Watchdog
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.faults import explain
from finetune_trainer.script import packages
from finetune_trainer.script.output import Output
from finetune_trainer.script.reporting import OUTPUT_FOLDER_VARIABLE
from finetune_trainer.script.workspace import Invocation, invocation_for, write_code

log = logging.getLogger(__name__)

T = TypeVar("T")
_RANK_MODULE = "finetune_trainer.script.rank"


class ScriptNode:
    def __init__(self, script: Script, channel: WorkerChannel, limits: Limits, stop: StopRequest) -> None:
        self._script = script
        self._channel = channel
        self._limits = limits
        self._stop = stop
        self._output = Output(os.environ.get("FINETUNE_OUTPUT", ""), channel.folder)
        self._watchdog = Watchdog(channel, limits, is_script=True)

    def run(self, environment: Mapping[str, str], *, under_torchrun: bool) -> int:
        try:
            invocation = self._await_set_up(_in_background(lambda: self._set_up(under_torchrun)))
            if invocation is None:
                return 1
            code = self._run_ranks(invocation, {**environment, OUTPUT_FOLDER_VARIABLE: str(self._output.folder)})
            # A script that exits with 0 after it was told to stop has saved its work, and has not finished it.
            code = code or int(self._channel.is_stop_requested())
            # A script that was cut short may have left half a checkpoint, which must not follow a whole one.
            if os.environ["RANK"] == "0" and not (code and self._channel.has_checkpointed()):
                self._output.upload()
                if code == 0:
                    result = self._channel.result() or Result()
                    self._channel.post_result(result.replace(model=self._output.model))
        except Exception as error:
            reason, message = explain(error, "the launcher")
            log.error(message)
            self._channel.post_fault("launcher", reason, message)
            return 1
        return code

    def _set_up(self, under_torchrun: bool) -> Invocation:
        script, scratch = self._script, self._channel.folder
        write_code(script, scratch / "code")
        self._output.open()
        overlay = packages.install(script.packages, scratch / "packages", scratch / "code") if script.packages else None
        return invocation_for(script, scratch / "code", overlay, under_torchrun=under_torchrun)

    def _await_set_up(self, set_up: Future[Invocation]) -> Invocation | None:
        deadline = time.monotonic() + self._limits.startup_seconds
        while not self._stop:
            if wait([set_up], TICK_SECONDS).done:
                return set_up.result()
            if time.monotonic() > deadline:
                message = (
                    f"the packages and the output were not ready within {self._limits.startup_seconds} s. "
                    "If they only need longer, raise startupDeadlineSeconds."
                )
                self._channel.post_fault("launcher", messages.STARTUP_DEADLINE_EXCEEDED, message)
                break
        return None

    def _run_ranks(self, invocation: Invocation, environment: dict[str, str]) -> int:
        channel = self._channel
        invocation.write(channel.folder)
        if invocation.is_for_each_process:
            process = start_torchrun(_RANK_MODULE, environment)
        else:
            environment[PARENT_PID_VARIABLE] = str(os.getpid())
            process = subprocess.Popen([sys.executable, "-m", _RANK_MODULE], env=environment, start_new_session=True)
        told: set[int] = set()
        upload: Future[None] | None = None
        while process.poll() is None:
            groups = channel.groups()
            if self._stop:
                channel.request_stop()
                if not channel.is_training():  # such a script asks whether to stop
                    _signal(groups - told, signal.SIGTERM)
                    told |= groups
            if self._stop and not any(map(_is_alive, groups)):
                process.kill()  # torchrun would go on to wait for the other nodes
            elif self._watchdog.has_stalled():
                process.kill()
                self._watchdog.kill_ranks()  # those that a command starts can have groups of their own
            if (upload is None or upload.done()) and channel.is_upload_requested():
                upload = _in_background(self._upload_checkpoint)
            time.sleep(TICK_SECONDS)
        _signal(channel.groups(), signal.SIGKILL)
        if upload:
            upload.result()
        return exit_code(process.returncode)

    def _upload_checkpoint(self) -> None:
        try:
            self._output.upload()
        except Exception as error:
            log.warning("The checkpoint is on this node only. %s", explain(error, "The upload")[1])
            self._channel.answer_upload(is_behind=True)
        else:
            self._channel.answer_upload(is_behind=False)


def _signal(groups: set[int], number: int) -> None:
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _in_background(work: Callable[[], T]) -> Future[T]:
    """Not an executor's thread, which Python would wait for when the launcher is told to stop."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
