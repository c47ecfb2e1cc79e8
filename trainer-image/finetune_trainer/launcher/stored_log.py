"""Copies a node's log and its metrics to `logs/` in the output, with credentials hidden, so that they outlive it."""

import contextlib
import logging
import math
import os
import select
import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from finetune_api.credentials import redacted
from finetune_api.messages import Assignment
from finetune_api.names import RECORD_FILE
from finetune_api.runs import LOGS_FOLDER, StoredCurves
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage import open_storage
from finetune_trainer.storage.base import Storage
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.storage.run_record import read_record
from finetune_trainer.storage.volume import draft_name
from finetune_trainer.tracking.delivery import MetricsQueue

log = logging.getLogger(__name__)

HEAD_BYTES, TAIL_BYTES = 2**20, 3 * 2**20
MAX_CURVES, MAX_POINTS, _LONGEST_NAME = 64, 2000, 250
# The whole file is written each time, so a long one is written less often.
_PAUSE_SECONDS, _BYTES_A_SECOND = 5, 2**16
_LAST_WRITE_SECONDS = 10
_CHUNK_BYTES, _CHUNKS_IN_A_PIPE = 2**16, 16


class BoundedLog:
    """Keeps a log's start and its end. It is cut between lines, since half a credential is not recognised."""

    def __init__(self) -> None:
        self._head, self._tail = bytearray(), bytearray()
        self._lock = threading.Lock()
        self.size = 0

    def add(self, lines: bytes) -> None:
        with self._lock:
            is_in_head = not self._tail and len(self._head) == self.size
            fitting = _end_of_lines(lines[: HEAD_BYTES - len(self._head)]) if is_in_head else 0
            self._head += lines[:fitting]
            self._tail += lines[fitting:]
            self.size += len(lines)
            if (excess := len(self._tail) - TAIL_BYTES) > 0:
                ends = [end for mark in (b"\n", b"\r") if (end := self._tail.find(mark, excess - 1) + 1)]
                del self._tail[: min(ends, default=len(self._tail))]

    def text(self) -> str:
        with self._lock:
            left_out = self.size - len(self._head) - len(self._tail)
            note = f"({left_out:,} bytes of the log are left out here.)\n" if left_out else ""
            return (self._head + note.encode() + self._tail).decode(errors="replace")


def _end_of_lines(content: bytes) -> int:
    return max(content.rfind(b"\n"), content.rfind(b"\r")) + 1


class BoundedCurves:
    """Collects the metrics that rank 0 reports. A curve that grows too long keeps every other point, and its last."""

    def __init__(self, channel: WorkerChannel) -> None:
        self._queues = [MetricsQueue(channel.metrics_file(replayed=replayed)) for replayed in (True, False)]
        self._start_time = time.time()
        self._curves: dict[str, dict[int, float]] = {}
        self._strides: dict[str, int] = {}
        self._counts: Counter[str] = Counter()

    @property
    def size(self) -> int:
        """The number of values reported so far."""
        for point in (point for queue in self._queues for points in queue.batches() for point in points):
            for name, value in point.metrics.items():
                if math.isfinite(value) and (name in self._curves or len(self._curves) < MAX_CURVES):
                    self._add(name[:_LONGEST_NAME], point.step, value)
        return self._counts.total()

    def _add(self, name: str, step: int, value: float) -> None:
        curve, stride = self._curves.setdefault(name, {}), self._strides.get(name, 1)
        if step not in curve:
            if curve and (self._counts[name] - 1) % stride:  # it was kept only for being the last
                curve.popitem()
            if len(curve) >= MAX_POINTS:
                curve = self._curves[name] = dict([*curve.items()][::2])
                self._strides[name] = 2 * stride
            self._counts[name] += 1
        elif curve[step] != value:
            self._counts[""] += 1
        curve[step] = value

    def text(self) -> str:
        curves = {name: sorted(curve.items()) for name, curve in self._curves.items()}
        return StoredCurves(start_time=self._start_time, curves=curves).model_dump_json()


class StoredLogs:
    """Each attempt has files of its own. A log that cannot be stored fails no job, and delays it only briefly."""

    def __init__(self, output: str, channel: WorkerChannel) -> None:
        self._output, self._channel = output, channel
        self._kept = BoundedLog()
        self._streams: list[_CopiedStream] = []

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Enter it before any child starts."""
        with contextlib.ExitStack() as stack:
            for stream in (sys.stdout, sys.stderr):
                copied = _CopiedStream(stream.fileno(), lambda lines: self._kept.add(lines))
                self._streams.append(stack.enter_context(contextlib.closing(copied)))
            yield

    @contextlib.contextmanager
    def of_attempt(self, assignment: Assignment) -> Iterator[None]:
        files, ended = {"log": self._kept, "curves": BoundedCurves(self._channel)}, threading.Event()
        writer = threading.Thread(target=_keep_writing, args=(files, self._output, assignment, ended), daemon=True)
        writer.start()
        try:
            yield
        finally:
            for stream in self._streams:
                stream.drain()
            self._kept = BoundedLog()
            ended.set()
            writer.join(_LAST_WRITE_SECONDS)


class _CopiedStream:
    """Puts a pipe in the place of a file descriptor, passes on what it gets, and gives `keep` the complete lines."""

    def __init__(self, descriptor: int, keep: Callable[[bytes], None]) -> None:
        self._descriptor, self._keep = descriptor, keep
        self._original, (self._source, sink) = os.dup(descriptor), os.pipe()
        os.dup2(sink, descriptor)
        os.close(sink)
        self._unfinished, self._is_open = b"", True
        self._lock = threading.Lock()
        threading.Thread(target=self._relay, daemon=True).start()

    def drain(self) -> None:
        """Passes on what has been written so far. A stray child that goes on writing does not hold this up."""
        for _ in range(_CHUNKS_IN_A_PIPE):
            self._pass_on()
        with self._lock:
            if self._unfinished:
                self._keep(self._unfinished + b"\n")
                self._unfinished = b""

    def close(self) -> None:
        os.dup2(self._original, self._descriptor)
        self.drain()

    def _relay(self) -> None:
        while self._is_open:
            select.select([self._source], [], [])
            self._pass_on()

    def _pass_on(self) -> None:
        with self._lock:
            if not select.select([self._source], [], [], 0)[0]:
                return
            chunk = os.read(self._source, _CHUNK_BYTES)
            self._is_open, text = bool(chunk), self._unfinished + chunk
            end = len(text) if len(text) > TAIL_BYTES else _end_of_lines(text)
            self._keep(text[:end])
            self._unfinished = text[end:]
            with contextlib.suppress(OSError):  # `finetune run` was killed, and the ranks still have to save
                while chunk:
                    chunk = chunk[os.write(self._original, chunk) :]


def _keep_writing(
    files: Mapping[str, BoundedLog | BoundedCurves], output: str, assignment: Assignment, ended: threading.Event
) -> None:
    written, is_last = dict.fromkeys(files, 0), False
    while not is_last:
        is_last = ended.wait(_PAUSE_SECONDS + min(written["log"], HEAD_BYTES + TAIL_BYTES) / _BYTES_A_SECOND)
        try:
            for kind, kept in files.items():
                if (size := kept.size) != written[kind]:
                    text = redacted(kept.text()) if kind == "log" else kept.text()  # the queue has hidden its own
                    _write(open_storage(output), assignment, kind, text.encode())
                    written[kind] = size
        except Exception as error:
            if is_last:
                log.warning("The log could not be stored in the output: %s", error)


def _write(output: Storage, assignment: Assignment, kind: str, content: bytes) -> None:
    folder, name = output / f"{LOGS_FOLDER}/{assignment.run}", f"{assignment.pod}.{kind}"
    if isinstance(folder, Bucket):
        return replace(folder, retries=False).write(name, content)  # the next write is the retry
    (path := Path(str(folder))).mkdir(parents=True, exist_ok=True)
    (draft := path / draft_name()).touch(0o600)
    try:
        draft.write_bytes(content)
        # A log can quote the data. Only the run's own record, which takes its mode from the data, says who may read it.
        with contextlib.suppress(OSError, InvalidInput):
            if (record := read_record(output)) and (record.uid, record.run) == (assignment.job_uid, assignment.run):
                shutil.copymode(Path(str(output), RECORD_FILE), draft)
        draft.replace(path / name)
    finally:
        draft.unlink(missing_ok=True)
    return None
