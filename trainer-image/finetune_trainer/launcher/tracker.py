"""The launcher's side of the tracker: starts its process, and waits for it at the end, but never for long."""

import contextlib
import logging
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from finetune_api.credentials import redacted_arguments
from finetune_api.job import Script
from finetune_api.messages import Assignment, Outcome
from finetune_api.status import Result
from finetune_trainer.launcher.watchdog import bytes_moved
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.tracking.delivery import Ending, State, TrackerConfig

log = logging.getLogger(__name__)

RESTART_SECONDS = 10
IDLE_SECONDS = 90
UPLOAD_SECONDS = 3600
_BYTES_FOR_PROGRESS = 2**16
_TICK_SECONDS = 0.05
_QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


@contextlib.contextmanager
def tracking(
    channel: WorkerChannel, assignment: Assignment, script: Script | None
) -> Iterator[Callable[[Outcome, bool], None]]:
    """Yields `finish(outcome, was_stopped)`. Enter it before the workers start. No fault of a tracker is raised.

    After a fault or a stop, `finish` returns within RESTART_SECONDS. Otherwise it waits for as long as the tracker
    moves data, up to UPLOAD_SECONDS, and for IDLE_SECONDS if it does not.
    """
    tracker = _start(channel, assignment, script) if any((assignment.tracking or {}).values()) else None

    def finish(outcome: Outcome, was_stopped: bool) -> None:
        if tracker:
            _finish(tracker, channel, outcome, was_stopped)

    try:
        yield finish
    finally:
        if tracker:
            tracker.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a dead mount can hold even a killed process
                tracker.wait(1)


def _start(channel: WorkerChannel, assignment: Assignment, script: Script | None) -> subprocess.Popen[bytes] | None:
    given = {"command": script.command, "args": script.args, "packages": script.packages} if script else {}
    job = os.environ["FINETUNE_JOB"]
    config = TrackerConfig(
        job=job,
        uid=assignment.job_uid or job,
        run_id=assignment.run_id,
        run=assignment.run,
        attempt=int(os.environ["FINETUNE_ATTEMPT"]),
        output=os.environ.get("FINETUNE_OUTPUT") or None,
        processes=int(os.environ["WORLD_SIZE"]),
        tracking=assignment.tracking or {},
        recipe=assignment.recipe,
        script_parameters={name: shlex.join(redacted_arguments(words)) for name, words in given.items() if words},
    )
    try:
        channel.send(config)
        # Its input is a pipe that closes with the launcher. With -P a user's mlflow.py does not hide the real one.
        command = [sys.executable, "-P", "-m", "finetune_trainer.tracking", str(channel.folder)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | _QUIET_MLFLOW)
    except OSError as error:
        log.warning("The job continues without tracking, which could not start: %s", error)
        return None


def _finish(tracker: subprocess.Popen[bytes], channel: WorkerChannel, outcome: Outcome, was_stopped: bool) -> None:
    state = State.FINISHED if outcome.fault is None else State.KILLED if was_stopped else State.FAILED
    result = outcome.result if state is State.FINISHED else None
    try:
        channel.send(Ending(state=state, result=result or Result()))
    except OSError as error:
        log.warning("The tracker could not be told of the end: %s", error)
        return
    code = _wait(tracker, UPLOAD_SECONDS if state is State.FINISHED and not was_stopped else RESTART_SECONDS)
    if code is None:
        log.warning("Not waiting any longer for the tracker, so its last points, the model or the state may be missing")
    elif code:
        log.warning("The tracker ended early with code %d, so what it recorded is incomplete", code)


def _wait(tracker: subprocess.Popen[bytes], most_seconds: float) -> int | None:
    started = progressed = time.monotonic()
    moved_before = 0
    while (code := tracker.poll()) is None:
        moved, now = bytes_moved(tracker.pid), time.monotonic()
        # Where the system counts none, the time-outs of the tracker's own requests end a hang.
        if not moved or moved - moved_before >= _BYTES_FOR_PROGRESS:
            moved_before, progressed = moved, now
        if now - started > most_seconds or now - progressed > IDLE_SECONDS:
            break
        time.sleep(_TICK_SECONDS)
    return code
