"""A rank's sign of life, in a small file that its launcher reads. Until `start`, every call does nothing."""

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
    """For other ranks."""


@dataclass(frozen=True)
class Pulse:
    rank: int
    pid: int
    beats: int
    state: State


class _Heart:
    def __init__(self) -> None:
        self._file: int | None = None
        self._beats = 0
        self._state = State.LOADING
        self._last_beat = time.monotonic()

    def start(self, folder: Path, rank: int, state: State = State.LOADING) -> None:
        faulthandler.register(DUMP_SIGNAL, (folder / f"stack-{rank}").open("a"), all_threads=True)
        self._file = os.open(folder / f"pulse-{rank}", os.O_WRONLY | os.O_CREAT, 0o600)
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
        yield
        self.beat(before)

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._last_beat


heartbeat = _Heart()


def read_pulses(folder: Path) -> list[Pulse]:
    pulses = []
    for path in folder.glob("pulse-*"):
        with contextlib.suppress(struct.error, FileNotFoundError):  # not written yet, or just removed
            pid, beats, state = _LAYOUT.unpack(path.read_bytes())
            pulses.append(Pulse(int(path.name.removeprefix("pulse-")), pid, beats, State(state)))
    return sorted(pulses, key=lambda pulse: pulse.rank)


def remove_pulse(folder: Path, rank: int) -> None:
    (folder / f"pulse-{rank}").unlink(missing_ok=True)


def read_stack(folder: Path, rank: int) -> str:
    return (folder / f"stack-{rank}").read_text(errors="replace")
