"""Typed messages between the processes of one node: the launcher, its ranks and the tracker.

Each message is a JSON file in a folder that they share, so a rank's last message outlives the rank. A message replaces
the earlier one of the same type and sender.
"""

import json
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from finetune_api.base import Record
from finetune_api.credentials import redacted
from finetune_api.messages import PEER_LOST, TRAINER_ERROR, Fault
from finetune_api.status import JobWarning, Progress, Result, StepTimes
from finetune_trainer.runtime.errors import describe_exit, may_follow_lost_peer

M = TypeVar("M", bound=Record)
FOLDER_VARIABLE = "FINETUNE_SCRATCH"
# For packages and caches, which outlast a restart in place.
KEPT_FOLDER = "kept"
# With JSON's escapes and the progress beside it, a fault must still fit a termination message.
_MAX_FAULT_BYTES = 1500
_THROUGHPUT_STEPS = 10
_RESERVE, _RESERVE_BYTES = "reserve", 2**16


class ProgressUpdate(Record):
    progress: Progress
    tokens_per_second: float | None
    stepped_at: float
    saved_at: float
    """When the step and the checkpoint's step last changed, in seconds since the epoch."""
    first_step: int
    began_at: float
    """When the first step was reported."""

    def step_times(self, attempt: int) -> StepTimes:
        first, last = round(self.began_at, 2), round(self.stepped_at, 2)
        return StepTimes(
            attempt=attempt, first_step=self.first_step, first_time=first, last_step=self.progress.step, last_time=last
        )


class RunResult(Record):
    result: Result
    is_stored: bool = False
    """The output already held this run's export, and must stay as it is."""


class RunWarnings(Record):
    """All of the run's warnings so far."""

    warnings: list[JobWarning]


class ReturnValue(Record):
    """The `value` of a script's `report_result`."""

    as_json: str


class WorkerReady(Record):
    """A recipe's worker has done its imports, and can fork ranks at once."""


class RanksEnded(Record):
    """All ranks that the worker forked for this attempt have exited."""

    code: int


class StopRequested(Record):
    """The ranks should save a checkpoint and exit."""


class HandlesStop(Record):
    """The ranks poll for `StopRequested` from now on, so the launcher neither signals nor kills them to stop them."""


class ProcessGroup(Record):
    """The process group in which a rank of a script runs."""

    id: int


class CommandEnded(Record):
    """A rank's command has exited, though what it started may still run."""

    rank: int
    code: int


class UploadRequested(Record):
    """A script has completed a checkpoint. The launcher removes this message once it has sent `UploadFinished`."""


class UploadFinished(Record):
    succeeded: bool


@dataclass(frozen=True)
class WorkerChannel:
    """Sends and reads the messages of one node."""

    folder: Path

    @classmethod
    def from_environment(cls) -> Self:
        return cls(Path(os.environ[FOLDER_VARIABLE]))

    def clear(self) -> None:
        """Removes all that an attempt has left in the folder, but for what the next one can use again."""
        for path in self.folder.iterdir():
            if path.name != KEPT_FOLDER:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def reserve_room(self) -> None:
        """The first fault frees it, so that a full disk can be reported too."""
        (self.folder / _RESERVE).write_bytes(bytes(_RESERVE_BYTES))

    def send(self, message: Record, sender: str = "") -> None:
        # A script's own processes and threads may send at the same time.
        draft = self.folder / f"{os.getpid()}.{threading.get_ident()}.draft"
        draft.write_text(message.model_dump_json(), encoding="utf-8")
        draft.replace(self._path(type(message), sender))

    def has(self, kind: type[Record], sender: str = "") -> bool:
        return self._path(kind, sender).exists()

    def read(self, kind: type[M]) -> M | None:
        try:
            return kind.model_validate_json(self._path(kind).read_bytes())
        except FileNotFoundError:
            return None

    def read_all(self, kind: type[M]) -> list[M]:
        return [kind.model_validate_json(path.read_bytes()) for path in self.folder.glob(f"{kind.__name__}.*json")]

    def remove(self, kind: type[Record]) -> None:
        self._path(kind).unlink()

    def send_progress(self, progress: Progress, tokens_per_second: float | None = None) -> None:
        now, last = time.time(), self.read(ProgressUpdate)
        stepped = last.stepped_at if last and last.progress.step == progress.step else now
        saved = last.saved_at if last and last.progress.checkpoint_step == progress.checkpoint_step else now
        # A script may report step 0 before it has loaded its checkpoint.
        has_begun = last and last.progress.resumed_from_step == progress.resumed_from_step
        first_step, began = (last.first_step, last.began_at) if last and has_begun else (progress.step, now)
        self.send(
            ProgressUpdate(
                progress=progress,
                tokens_per_second=tokens_per_second,
                stepped_at=stepped,
                saved_at=saved,
                first_step=first_step,
                began_at=began,
            )
        )

    def send_fault(
        self,
        sender: str,
        reason: str,
        message: str,
        *,
        is_secondary: bool = False,
        at: float | None = None,
        traceback: str | None = None,
        exit_code: int | None = None,
        micro_batch_limit: int | None = None,
    ) -> None:
        """Keeps only a sender's first fault, since later ones are its consequences."""
        if self.has(Fault, sender):
            return
        (self.folder / _RESERVE).unlink(missing_ok=True)
        one_line = " ".join("".join(c if c.isprintable() else " " for c in redacted(message)).split())
        clipped = one_line.encode()[:_MAX_FAULT_BYTES].decode(errors="ignore")
        at = at or time.time()
        fault = Fault(reason=reason, message=clipped, time=at, is_secondary=is_secondary, traceback=traceback)
        self.send(fault.replace(exit_code=exit_code, micro_batch_limit=micro_batch_limit), sender)

    def warn(self, reason: str, message: str | None) -> None:
        """Replaces the warning of this reason, or with None takes it back."""
        earlier = self.read(RunWarnings)
        others = [warning for warning in earlier.warnings if warning.reason != reason] if earlier else []
        if message or earlier:
            self.send(
                RunWarnings(warnings=[*others, JobWarning(reason=reason, message=message)] if message else others)
            )

    def send_exit(self, rank: int, code: int) -> None:
        """Reports a rank that ended without a fault of its own, as when a signal kills it."""
        message = f"rank {rank} {describe_exit(code)}"
        self.send_fault(f"rank-{rank}", TRAINER_ERROR, message, is_secondary=may_follow_lost_peer(code))

    def first_fault(self) -> Fault | None:
        """A rank that only lost its peer is never the cause, even if it was quicker to report."""
        return min(self.read_all(Fault), key=lambda fault: (fault.reason == PEER_LOST, fault.time), default=None)

    def append_metrics(self, step: int, metrics: Mapping[str, float], *, replayed: bool = False) -> None:
        """Queues a point for the tracker. A replayed point is an earlier attempt's, taken from its checkpoint."""
        with self.metrics_file(replayed=replayed).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "time": time.time(), "metrics": dict(metrics)}) + "\n")

    def metrics_file(self, *, replayed: bool = False) -> Path:
        return self.folder / ("replayed-metrics.jsonl" if replayed else "metrics.jsonl")

    def _path(self, kind: type[Record], sender: str = "") -> Path:
        return self.folder / f"{kind.__name__}.{sender}.json"


class TokenRate:
    """The `tokens_per_second` of a `ProgressUpdate`: the throughput of the latest steps."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque(maxlen=_THROUGHPUT_STEPS + 1)

    def mark(self, seconds: float, tokens: int) -> None:
        """Takes the time and the tokens so far, each counted from any origin."""
        if self._marks and tokens < self._marks[-1][1]:  # a script has reset its count
            self._marks.clear()
        self._marks.append((seconds, tokens))

    @property
    def per_second(self) -> float | None:
        if not self._marks:
            return None
        (began, first), (ended, last) = self._marks[0], self._marks[-1]
        return (last - first) / (ended - began) if ended > began else None
