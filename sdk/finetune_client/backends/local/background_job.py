"""A local job on a thread of its own, with its log. It can be queried and edited like one on a cluster."""

import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from datetime import UTC, datetime

from finetune_api import FineTuneJob
from finetune_api.status import JobStatus
from finetune_client.backends.local.placement import LocalJob
from finetune_client.backends.local.runner import run_locally, stored_status
from finetune_client.transfer.project import Snapshot
from finetune_client.types import Job, LogLine
from finetune_operator.planning import reasons, transitions

_BLOCK_BYTES = 2**16


class LogFile:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="finetune-")  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close).atexit = False  # nodes still write while Python ends

    def append(self, line: LogLine) -> None:
        with self._lock:
            self._file.write(f"{line.node} {line.text}\n".encode())
            self._file.flush()

    def block_at(self, offset: int) -> bytes:
        return os.pread(self._file.fileno(), _BLOCK_BYTES, offset)


class LogReader:
    def __init__(self, file: LogFile, node: int | None) -> None:
        self._file = file
        self._node = node
        self._offset = 0
        self._unfinished = b""

    def new_lines(self) -> Iterator[LogLine]:
        while block := self._file.block_at(self._offset):
            self._offset += len(block)
            *records, self._unfinished = (self._unfinished + block).split(b"\n")
            for record in records:
                node, _, text = record.decode().partition(" ")
                if self._node in (None, int(node)):
                    yield LogLine(int(node), text)
            if len(block) < _BLOCK_BYTES:
                return  # or a node that never stops writing would keep the caller here

    def last_lines(self) -> Iterator[LogLine]:
        return self.new_lines()

    def close(self) -> None:
        pass


class _Deleted(Exception):
    pass


class BackgroundJob:
    def __init__(self, local: LocalJob, project: Snapshot | None, after: "BackgroundJob | None") -> None:
        """It starts once the job `after` has ended."""
        self.log_file = LogFile()
        self._job, self._after = local.job, after
        self._status = JobStatus()
        self._created = datetime.now(UTC)
        self._is_deleted = False
        self._has_planned = threading.Event()
        # A daemon, or Python would wait for the job to finish before it ran the handler that stops it.
        self._thread = threading.Thread(
            target=self._run, args=(local, project), name=local.job.metadata.name, daemon=True
        )

    def start(self) -> None:
        self._thread.start()
        self._has_planned.wait()

    def view(self) -> Job:
        resource = self._job.as_written() | {"status": self._status.to_json()}
        resource["metadata"] |= {
            "generation": self._job.metadata.generation,
            "creationTimestamp": self._created.isoformat(),
        }
        return Job.of(resource)

    def set_suspended(self, suspended: bool) -> None:
        job = self._job
        metadata = job.metadata.model_copy(update={"generation": job.metadata.generation + 1})
        spec = job.spec.model_copy(update={"suspend": suspended or None})
        self._job = job.model_copy(update={"metadata": metadata, "spec": spec})

    def stop(self) -> None:
        self._is_deleted = True

    def join(self) -> None:
        self._thread.join()

    def line(self, text: str) -> None:
        """The status says all that the Events do."""

    def log(self, line: LogLine) -> None:
        self.log_file.append(line)

    def update(self, status: JobStatus) -> None:
        self._status = status
        self._has_planned.set()

    def _wanted(self) -> FineTuneJob:
        if self._is_deleted:
            raise _Deleted
        return self._job

    def _is_busy(self) -> bool:
        return self._thread.is_alive() or bool(self._after and self._after._is_busy())

    def _run(self, local: LocalJob, project: Snapshot | None) -> None:
        try:
            while self._after and self._after._is_busy() and self._wanted():
                message = "The job waits for the earlier ones of its grid."
                self.update(transitions.waiting(self._status, reasons.QUEUED, message, datetime.now(UTC)))
                time.sleep(0.2)
            self.update(stored_status(local) or run_locally(self._wanted, local.run, local.runtimes, self, project))
        except _Deleted:
            self._has_planned.set()
        except Exception as error:  # whoever waits must hear of it
            message = f"This machine cannot run the job: {type(error).__name__}: {error}"
            status = self._status.replace(run_id=self._job.spec.run_id)
            self.update(transitions.with_phase(status, "Failed", reasons.POD_FAILED, message, datetime.now(UTC)))
