"""Writes how a node ended to the pod's termination message, from which the operator reads it."""

import os
from pathlib import Path

from finetune_api.messages import MAX_MESSAGE_BYTES, Outcome
from finetune_api.names import OUTCOME_FILE_VARIABLE
from finetune_trainer.runtime.channel import ProgressUpdate, ReturnValue, RunResult, WorkerChannel

_CUT = "  [more is in the log]"
# The first frames are the user's own.
_FIRST_LINES = 5


def write_outcome(channel: WorkerChannel, *, has_failed: bool) -> Outcome:
    update, finished, value = channel.read(ProgressUpdate), channel.read(RunResult), channel.read(ReturnValue)
    outcome = Outcome(
        progress=update.progress if update else None,
        fault=channel.first_fault() if has_failed else None,
        result=finished.result if finished and not has_failed else None,
    )
    outcome = fitted(outcome, value.as_json if value else None)
    Path(os.environ.get(OUTCOME_FILE_VARIABLE, "/dev/termination-log")).write_text(outcome.encode(), encoding="utf-8")
    return outcome


def fitted(outcome: Outcome, value: str | None) -> Outcome:
    """Shortens an outcome to the size at which Kubernetes would cut it."""
    if outcome.result and value is not None:
        full = outcome.replace(result=outcome.result.replace(value=value))
        outcome = full if _fits(full) else outcome.replace(result=outcome.result.replace(value_in_log=True))
    while not _fits(outcome):
        fault, result = outcome.fault, outcome.result
        if fault and fault.traceback:
            outcome = outcome.replace(fault=fault.replace(traceback=_shorter(fault.traceback)))
        elif result and result.metrics:
            outcome = outcome.replace(result=result.replace(metrics=dict([*result.metrics.items()][:-1])))
        else:
            break
    return outcome


def _fits(outcome: Outcome) -> bool:
    return len(outcome.encode().encode()) <= MAX_MESSAGE_BYTES


def _shorter(traceback: str) -> str | None:
    """Each call takes a tenth of the lines out of the middle."""
    lines = [line for line in traceback.split("\n") if line != _CUT]
    tail = lines[_FIRST_LINES + 1 + len(lines) // 10 :]
    return "\n".join([*lines[:_FIRST_LINES], _CUT, *tail]) if tail else None
