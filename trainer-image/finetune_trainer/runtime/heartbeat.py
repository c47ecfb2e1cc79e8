"""A rank's heartbeat: a counter and a state in a small file, which the launcher's watchdog reads."""

import contextlib
import enum
import faulthandler
import os
import signal
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

DUMP_SIGNAL = signal.SIGUSR1
_LAYOUT = struct.Struct("qqq")


class State(enum.IntEnum):
    LOADING = 0
    JOINING = 1
    WORKING = 2
    WAITING = 3
    """In a collective, for the other ranks."""


@dataclass(frozen=True)
class Heartbeat:
    rank: int
    pid: int
    beats: int
    state: State


class _HeartbeatWriter:
    """Writes nothing until `start` is called."""

    def __init__(self) -> None:
        self._file: int | None = None
        self._beats = 0
        self.is_waiting = False
        self._state = State.LOADING
        self._last_beat = time.monotonic()

    def start(self, folder: Path, rank: int, state: State = State.LOADING) -> None:
        if self._file is not None:
            os.close(self._file)
        faulthandler.register(DUMP_SIGNAL, (folder / f"stack-{rank}").open("a"), all_threads=True)
        self._file = os.open(folder / f"heartbeat-{rank}", os.O_WRONLY | os.O_CREAT, 0o600)
        self.beat(state)

    @property
    def has_started(self) -> bool:
        return self._file is not None

    def beat(self, state: State | None = None) -> None:
        self._beats, self._state = self._beats + 1, self._state if state is None else state
        self._last_beat = time.monotonic()
        if self._file is not None:
            os.pwrite(self._file, _LAYOUT.pack(os.getpid(), self._beats, self._state), 0)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        before = self._state
        self.beat(State.WAITING)
        self.is_waiting = True
        try:
            yield
        finally:
            self.is_waiting = False
        self.beat(before)

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._last_beat


heartbeat = _HeartbeatWriter()


def read_heartbeats(folder: Path) -> list[Heartbeat]:
    found = []
    for path in folder.glob("heartbeat-*"):
        with contextlib.suppress(struct.error, FileNotFoundError):  # not written yet, or just removed
            pid, beats, state = _LAYOUT.unpack(path.read_bytes())
            found.append(Heartbeat(int(path.name.removeprefix("heartbeat-")), pid, beats, State(state)))
    return sorted(found, key=lambda entry: entry.rank)


def remove_heartbeat(folder: Path, rank: int) -> None:
    (folder / f"heartbeat-{rank}").unlink(missing_ok=True)


def read_stack(folder: Path, rank: int) -> str:
    return (folder / f"stack-{rank}").read_text(errors="replace")
