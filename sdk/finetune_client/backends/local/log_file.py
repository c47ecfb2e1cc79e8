"""Keeps a local job's log in a file without a name, which goes with the job."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator

from finetune_client.types import LogLine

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
