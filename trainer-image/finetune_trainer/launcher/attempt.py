"""The one supervision loop for recipes and scripts: a node's part of one attempt.

What differs between them is in `launchers.py` and `script_launchers.py`.
"""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass

from finetune_api.job import Script
from finetune_api.messages import STARTUP_DEADLINE_EXCEEDED, TRAINER_ERROR, VALUE_LINE_PREFIX, Assignment, Outcome
from finetune_trainer.launcher.launchers import Launcher, RecipeLauncher, RecipeWorker, worker_environment
from finetune_trainer.launcher.orders import Orders
from finetune_trainer.launcher.outcome import redacted_value, write_outcome
from finetune_trainer.launcher.script_launchers import script_launcher
from finetune_trainer.launcher.tracker import tracking
from finetune_trainer.launcher.watchdog import Limits, Watchdog
from finetune_trainer.runtime.channel import StopRequested, WorkerChannel
from finetune_trainer.runtime.errors import explain
from finetune_trainer.runtime.process import in_background

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


@dataclass
class NodeAttempt:
    assignment: Assignment
    script: Script | None
    channel: WorkerChannel
    worker: RecipeWorker
    orders: Orders
    is_terminating: Callable[[], bool]
    has_ended_cleanly: bool = False
    """The launcher itself has not failed, and has left no thread at work, so it could run another attempt."""

    def run(self) -> tuple[int, Outcome]:
        """Returns the node's exit code with its outcome."""
        channel, assignment, script = self.channel, self.assignment, self.script
        tracked = assignment if os.environ["RANK"] == "0" else assignment.replace(tracking=None)
        with tracking(channel, tracked, script) as finish_tracking:
            try:
                channel.reserve_room()
                launcher = (
                    script_launcher(assignment, script, channel) if script else RecipeLauncher(channel, self.worker)
                )
                with contextlib.closing(launcher):
                    code = self._supervise(launcher)
            except Exception as error:
                code, (reason, message) = 1, explain(error, "the launcher")
                log.error(message)
                channel.send_fault("launcher", reason, message)
            if code and self._must_stop():
                code = 128 + signal.SIGTERM
                self._report_stop()
            elif code and not channel.first_fault():
                channel.send_fault("launcher", TRAINER_ERROR, f"training ended with code {code}. See the log.")
            outcome = write_outcome(channel, self.orders.attempt, has_failed=code != 0)
            finish_tracking(outcome, self._must_stop())
        if outcome.result and outcome.result.value_in_log and (value := redacted_value(channel)):
            print(f"\n{VALUE_LINE_PREFIX}{value}", flush=True)
        return code, outcome

    def _must_stop(self) -> bool:
        return self.is_terminating() or self.orders.stop is not None

    def _report_stop(self) -> None:
        self.channel.send_fault("launcher", TRAINER_ERROR, "the launcher was told to stop.")

    def _supervise(self, launcher: Launcher) -> int:
        processes, assignment = int(os.environ["PET_NPROC_PER_NODE"]), self.assignment
        limits = Limits(processes, assignment.startup_deadline_seconds, assignment.stall_timeout_seconds)
        watchdog = Watchdog(self.channel, limits, is_script=launcher.runs_script)
        self.orders.set_up(is_under_way=launcher.runs_script)
        if not self._set_up(launcher, limits):
            return 1
        self.orders.set_up(is_under_way=False)
        if launcher.has_stored_result:
            return 0
        launcher.start(worker_environment(os.environ, self.channel.folder, processes))
        try:
            code = self._watch(launcher, watchdog)
        except BaseException:
            launcher.kill()
            raise
        code = launcher.finish(code if code >= 0 else 128 - code, lambda: self.orders.is_grace_over)
        self.has_ended_cleanly = True
        return code

    def _set_up(self, launcher: Launcher, limits: Limits) -> bool:
        set_up, deadline = in_background(launcher.set_up), time.monotonic() + limits.startup_seconds
        while not wait([set_up], _POLL_SECONDS).done and not self._must_stop():
            if time.monotonic() > deadline:
                message = f"the packages and the output were not ready within {limits.startup_seconds} s."
                advice = "If they only need longer, raise startupDeadlineSeconds."
                self.channel.send_fault("launcher", STARTUP_DEADLINE_EXCEEDED, f"{message} {advice}")
                return False
        if self._must_stop():
            return False
        set_up.result()
        return True

    def _watch(self, launcher: Launcher, watchdog: Watchdog) -> int:
        while (code := launcher.poll()) is None:
            if must_stop := self._must_stop():
                # By a message, so that the ranks can agree on a step and take as long as they need to save it.
                self.channel.send(StopRequested())
            if must_stop and (launcher.forward_stop() or self._is_stop_overdue(watchdog)):
                self._report_stop()
            elif not watchdog.has_stalled():
                time.sleep(_POLL_SECONDS)
                continue
            watchdog.kill_ranks()
            return launcher.kill()
        return code

    def _is_stop_overdue(self, watchdog: Watchdog) -> bool:
        """A pod that lives on has no kubelet to enforce the grace period."""
        order = self.orders.stop
        return bool(order and (self.orders.is_grace_over or (order.has_dead_node and watchdog.waits_in_vain())))
