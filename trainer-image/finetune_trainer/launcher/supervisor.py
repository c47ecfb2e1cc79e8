"""A pod's main process. It runs the pod's first attempt, and then those that the operator restarts in place."""

import contextlib
import logging
import os
import re
import shutil
import signal
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from finetune_api import names
from finetune_api.credentials import credentials_among
from finetune_api.job import Script
from finetune_api.messages import (
    FINAL_REASONS,
    STARTUP_DEADLINE_EXCEEDED,
    Assignment,
    Outcome,
    Start,
    attempt_banner,
)
from finetune_api.names import OUTCOME_FILE_VARIABLE
from finetune_trainer.launcher.attempt import NodeAttempt
from finetune_trainer.launcher.launchers import RecipeWorker, oom_kills, worker_environment
from finetune_trainer.launcher.orders import SILENCE_SECONDS, Orders
from finetune_trainer.launcher.outcome import write_outcome, write_termination_message
from finetune_trainer.launcher.status_server import NodeCollector, serving_status
from finetune_trainer.launcher.stored_log import StoredLogs
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.runtime.logs import check_log_format, start_logging
from finetune_trainer.runtime.process import in_background, read_assignment, read_script
from finetune_trainer.script.workspace import prepare_code

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_SECONDS_TO_DIE = 5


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
    token, attempt = os.environ.pop(names.TOKEN_VARIABLE, ""), int(os.environ["FINETUNE_ATTEMPT"])
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="finetune-", ignore_cleanup_errors=True))
        channel = WorkerChannel(Path(scratch))
        try:
            check_log_format()
            assignment = read_assignment(os.environ)
            script = read_script(assignment, os.environ)
        except InvalidInput as error:
            channel.send_fault("launcher", error.reason, str(error))
            write_outcome(channel, None, has_failed=True)
            return 1
        words = [*(script.command or []), *(script.args or [])] if script else []
        for number, secret in enumerate(credentials_among(words)):
            os.environ[f"{names.SECRET_VARIABLE_PREFIX}ARGUMENT_{number}"] = secret  # every process here then hides it
        output = os.environ["FINETUNE_OUTPUT"]
        logs = StoredLogs(output, channel) if output and assignment.run and assignment.pod else None
        if logs:
            stack.enter_context(logs.capturing())
        orders = Orders(token, attempt - bool(assignment.is_standby))
        collector = NodeCollector(
            channel, orders.attempt, bool(output), None if assignment.is_standby else time.monotonic()
        )
        stack.enter_context(serving_status(collector, orders, host, int(port)))
        worker = stack.enter_context(contextlib.closing(RecipeWorker(channel)))
        return _Supervisor(assignment, script, channel, worker, orders, collector, logs, stop).run()


@dataclass
class _Supervisor:
    assignment: Assignment
    script: Script | None
    channel: WorkerChannel
    worker: RecipeWorker
    orders: Orders
    collector: NodeCollector
    logs: StoredLogs | None
    stop: StopSignal

    def run(self) -> int:
        if self.assignment.is_standby and not self._stand_by():
            return 1
        while True:
            kills = oom_kills()
            attempt = NodeAttempt(
                self.assignment, self.script, self.channel, self.worker, self.orders, self.stop.__bool__
            )
            with self.logs.of_attempt(self.assignment) if self.logs else contextlib.nullcontext():
                code, outcome = attempt.run()
            is_final = not outcome.fault or outcome.fault.reason in FINAL_REASONS
            # Only the kubelet can say that the container ran out of memory, and it does so once that has ended.
            if is_final or self.stop or self.orders.is_silent or not attempt.has_ended_cleanly or oom_kills() > kills:
                return code
            if not (self._end_leftover_processes() and self._await_start(outcome)):
                return code

    def _stand_by(self) -> bool:
        """Imports torch or installs the packages first, so that the job stops for this pod only once it can join.

        An error in that is left to the attempt, which meets it again and reports it.
        """
        deadline, folder = time.monotonic() + self.assignment.startup_deadline_seconds, self.channel.folder
        installing = in_background(partial(prepare_code, self.script, folder)) if self.script else None
        if not self.script:
            self.worker.start(worker_environment(os.environ, folder, int(os.environ["PET_NPROC_PER_NODE"])))
        while self.worker.is_importing or (installing and not installing.done()) or not self.orders.has_heard:
            if self.stop:
                return False
            if time.monotonic() > deadline:
                return self._fail_to_stand_by()
            time.sleep(_POLL_SECONDS)
        write_termination_message(Outcome(attempt=self.orders.attempt))
        return self._await_start(None)

    def _fail_to_stand_by(self) -> bool:
        seconds = self.assignment.startup_deadline_seconds
        if self.orders.has_heard:
            message = (
                f"its libraries were not ready within {seconds} s. If they need longer, raise startupDeadlineSeconds."
            )
        else:
            message = f"the operator did not connect within {seconds} s. Let it reach port {names.PROGRESS_PORT}."
        log.error(message)
        self.channel.send_fault("launcher", STARTUP_DEADLINE_EXCEEDED, message)
        write_outcome(self.channel, None, has_failed=True)
        return False

    def _end_leftover_processes(self) -> bool:
        """As the end of the container would. One that is stuck in a driver still holds its GPU."""
        spared = self.worker.process and self.worker.process.pid
        leftovers = [process for process in psutil.Process().children(recursive=True) if process.pid != spared]
        for process in leftovers:
            with contextlib.suppress(psutil.Error):
                process.kill()
        return not psutil.wait_procs(leftovers, _SECONDS_TO_DIE)[1]

    def _await_start(self, outcome: Outcome | None) -> bool:
        """Returns False if this pod is to end instead."""
        self.orders.begin_waiting(outcome)
        while not self.stop:
            if start := self.orders.take_start(_POLL_SECONDS):
                return self._prepare(start, self.orders.attempt)
            if self.orders.is_silent:
                log.error("Exiting, since the operator has not connected for %d s", SILENCE_SECONDS)
                break
        return False

    def _prepare(self, start: Start, attempt: int) -> bool:
        rendezvous = start.rendezvous
        try:
            self.channel.clear()
        except OSError as error:
            log.error("Exiting, since the files of the last attempt cannot be removed: %s", error)
            return False
        write_termination_message(None)
        self.assignment = self.assignment.replace(
            pod=re.sub(r"a\d+-n\d+$", f"a{attempt}-n{rendezvous.node}", self.assignment.pod or ""),  # it names the log
            micro_batch_limit=start.micro_batch_limit,
            if_output_exists=start.if_output_exists,
            startup_deadline_seconds=start.startup_deadline_seconds,
        )
        os.environ.update(rendezvous.variables(attempt, int(os.environ["PET_NPROC_PER_NODE"])))
        os.environ[names.ASSIGNMENT_VARIABLE] = self.assignment.model_dump_json(exclude_none=True)
        self.collector.attempt, self.collector.started = attempt, time.monotonic()
        start_logging("launcher")
        log.info(attempt_banner(attempt, rendezvous))
        return True
