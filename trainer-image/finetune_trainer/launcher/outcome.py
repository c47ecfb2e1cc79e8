"""Sums an attempt up in a message that fits the pod's termination message."""

import json
import os
from pathlib import Path

from finetune_api.credentials import redacted_json
from finetune_api.messages import Outcome
from finetune_api.names import OUTCOME_FILE_VARIABLE
from finetune_trainer.launcher.status_server import with_warnings
from finetune_trainer.runtime.channel import ProgressUpdate, ReturnValue, RunResult, WorkerChannel

_CUT = "  [more is in the log]"
# The first frames are the user's own.
_FIRST_LINES = 5


def write_termination_message(outcome: Outcome | None) -> None:
    text = outcome.encode() if outcome else ""
    Path(os.environ.get(OUTCOME_FILE_VARIABLE, "/dev/termination-log")).write_text(text, encoding="utf-8")


def write_outcome(channel: WorkerChannel, attempt: int | None, *, has_failed: bool) -> Outcome:
    update, finished = channel.read(ProgressUpdate), channel.read(RunResult)
    result = finished.result.replace(metrics=redacted_json(finished.result.metrics)) if finished else None
    if (reported := channel.read(ReturnValue)) and json.loads(reported.as_json) != json.loads(
        redacted_value(channel) or ""
    ):
        channel.warn("ValueRedacted", "The result's value held a credential or a Secret's value, which is now ****.")
    outcome = Outcome(
        attempt=attempt,
        step_times=update.step_times(attempt) if update and attempt else None,
        progress=update.progress if update else None,
        fault=channel.first_fault() if has_failed else None,
        result=None if has_failed else result,
    )
    outcome = with_warnings(fitted(outcome, redacted_value(channel)), channel)
    write_termination_message(outcome)
    return outcome


def redacted_value(channel: WorkerChannel) -> str | None:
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
