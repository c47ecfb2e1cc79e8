"""Detects ranks that stall or never join, decides which one is to blame, and says where it is stuck."""

import contextlib
import logging
import os
import re
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil

from finetune_api import messages
from finetune_trainer.runtime.channel import HandlesStop, ProcessGroup, WorkerChannel
from finetune_trainer.runtime.heartbeat import DUMP_SIGNAL, Heartbeat, State, read_heartbeats, read_stack
from finetune_trainer.runtime.process import resolves

log = logging.getLogger(__name__)

# Downloading and saving have no steps, but they move bytes. A log or a heartbeat moves far fewer.
_BYTES_FOR_PROGRESS = 2**22
_IDLE_BYTES_A_SECOND = 2**11
_DUMP_SECONDS = 1
# A script's rank 0 seems to work also while it waits in a collective.
_HOPELESS_WAIT_SECONDS, _HOPELESS_WORK_SECONDS = 3, 20
_FRAME = re.compile(r'File ".*?([^/"]+)", line (\d+) in (.+)')
# A node that only waits reports this much later, so that the node it waits for reports first.
_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Limits:
    processes: int
    startup_seconds: int
    stall_seconds: int

    @property
    def waiting_seconds(self) -> int:
        """A long save or download on another node looks like a stall from here, and its own launcher knows better."""
        return 3 * self.stall_seconds + _GRACE_SECONDS


@dataclass(frozen=True)
class Rank:
    number: int
    state: State
    idle_seconds: float
    frozen_seconds: float | None = None
    """How long its process has been stopped. A profiler such as py-spy stops it for a moment."""

    @property
    def is_frozen(self) -> bool:
        return self.frozen_seconds is not None


@dataclass(frozen=True)
class Stall:
    reason: str
    culprit: int | None
    """None where this node only waits for another."""


def find_stall(ranks: Sequence[Rank], limits: Limits, age_seconds: float, *, is_training: bool) -> Stall | None:
    if len(ranks) < limits.processes or any(rank.state < State.WORKING for rank in ranks):
        culprit = next((rank.number for rank in ranks if rank.is_frozen or rank.state == State.LOADING), None)
        is_late = age_seconds > limits.startup_seconds + (_GRACE_SECONDS if culprit is None else 0)
        return Stall(messages.STARTUP_DEADLINE_EXCEEDED, culprit) if is_late else None
    for rank in sorted(ranks, key=lambda rank: not rank.is_frozen):
        stalled_seconds = rank.idle_seconds if rank.state == State.WORKING else rank.frozen_seconds or 0
        if stalled_seconds > limits.stall_seconds:
            return Stall(messages.STALLED, rank.number)
    if not ranks:
        return None
    # Before training, rank 0 may rightly take hours over the data, and its own launcher watches it.
    may_wait_for_ever = not is_training and ranks[0].number != 0
    has_waited_too_long = all(rank.idle_seconds > limits.waiting_seconds for rank in ranks)
    return Stall(messages.STALLED, None) if has_waited_too_long and not may_wait_for_ever else None


def describe(stall: Stall, limits: Limits, place: str) -> str:
    """`place` is where the culprit is stuck, or what is known about a node that is missing."""
    if stall.reason == messages.STALLED:
        limit = limits.waiting_seconds if stall.culprit is None else limits.stall_seconds
        setting = "stallTimeoutSeconds"
        what = "the ranks waited for others" if stall.culprit is None else f"rank {stall.culprit} made no progress"
        summary = f"{what} for {limit} s"
    else:
        limit, setting = limits.startup_seconds, "startupDeadlineSeconds"
        who = "not all ranks joined" if stall.culprit is None else f"rank {stall.culprit} did not join"
        summary = f"{who} within {limit} s"
    return f"{summary}{place}. The log has each rank's stack. If it only needs longer, raise {setting}."


class Watchdog:
    """Reads the heartbeats of a node's ranks, and reports a stall with the stack of each."""

    def __init__(self, channel: WorkerChannel, limits: Limits, *, is_script: bool = False) -> None:
        self._is_script = is_script
        self._channel = channel
        self._limits = limits
        self._started = time.monotonic()
        self._last_progress: dict[int, tuple[int, int, float]] = {}
        self._frozen_since: dict[int, float] = {}

    def has_stalled(self) -> bool:
        """If it returns True, it has also logged the stacks and sent the fault."""
        heartbeats = read_heartbeats(self._channel.folder)
        ranks = [Rank(h.rank, h.state, self._idle_seconds(h), self._frozen_seconds(h)) for h in heartbeats]
        age = time.monotonic() - self._started
        if self._is_script:
            # A script has joined once it runs, and has a heartbeat only if it reports.
            limits = replace(self._limits, processes=0) if self._channel.read_all(ProcessGroup) else self._limits
            stall = find_stall(ranks, limits, age, is_training=False)
        else:
            stall = find_stall(ranks, self._limits, age, is_training=self._channel.has(HandlesStop))
        if stall is None:
            return False
        frozen = {rank.number for rank in ranks if rank.is_frozen}
        _signal(heartbeats, DUMP_SIGNAL)
        _signal(heartbeats, signal.SIGCONT)  # a frozen rank can answer only once it runs
        message_time = time.time()
        time.sleep(_DUMP_SECONDS)
        stacks = {heartbeat.rank: read_stack(self._channel.folder, heartbeat.rank) for heartbeat in heartbeats}
        for rank, stack in stacks.items():
            log.error("The stack of rank %d:\n%s", rank, stack.rstrip() or "It did not answer.")
        message = describe(stall, self._limits, _place(stall, stacks, frozen))
        log.error(message)
        self._channel.send_fault("launcher", stall.reason, message, is_secondary=stall.culprit is None, at=message_time)
        return True

    def waits_in_vain(self) -> bool:
        """For when a peer is known to be dead: no rank gets anywhere, and none is writing a checkpoint."""
        idle = [
            self._idle_seconds(h) > (_HOPELESS_WAIT_SECONDS if h.state == State.WAITING else _HOPELESS_WORK_SECONDS)
            for h in read_heartbeats(self._channel.folder)
        ]
        return bool(idle) and all(idle)

    def kill_ranks(self) -> None:
        _signal(read_heartbeats(self._channel.folder), signal.SIGKILL)

    def _idle_seconds(self, heartbeat: Heartbeat) -> float:
        moved, now = bytes_moved(heartbeat.pid), time.monotonic()
        beats, moved_before, since = self._last_progress.get(heartbeat.rank, (-1, 0, now))
        if beats == heartbeat.beats and moved - moved_before < _BYTES_FOR_PROGRESS + _IDLE_BYTES_A_SECOND * (
            now - since
        ):
            return now - since
        self._last_progress[heartbeat.rank] = heartbeat.beats, moved, now
        return 0

    def _frozen_seconds(self, heartbeat: Heartbeat) -> float | None:
        if not _is_frozen(heartbeat.pid):
            self._frozen_since.pop(heartbeat.rank, None)
            return None
        now = time.monotonic()
        return now - self._frozen_since.setdefault(heartbeat.rank, now)


def _place(stall: Stall, stacks: dict[int, str], frozen: set[int]) -> str:
    if stall.culprit in frozen:
        return ": its process was stopped by a signal"
    if stall.culprit is not None:
        main_thread = stacks[stall.culprit].rpartition("(most recent call first)")[2]
        frame = _FRAME.search(main_thread)
        return f", in {frame[3]} ({frame[1]}, line {frame[2]})" if frame else ""
    if stall.reason == messages.STALLED:
        return ""
    master = os.environ["PET_MASTER_ADDR"]
    return ". Check that the pods can reach each other" if resolves(master) else f": the name {master} does not resolve"


def _signal(heartbeats: list[Heartbeat], number: int) -> None:
    for heartbeat in heartbeats:
        with contextlib.suppress(ProcessLookupError):
            os.kill(heartbeat.pid, number)


def _is_frozen(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def bytes_moved(pid: int) -> int:
    """Read and written so far. 0 for a process that has ended, and on macOS, which does not count them."""
    with contextlib.suppress(psutil.Error, AttributeError):
        counters = psutil.Process(pid).io_counters()
        return int(counters.read_chars + counters.write_chars)
    return 0
