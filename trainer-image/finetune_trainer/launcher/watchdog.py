"""Watches a node's ranks, and when they stall, says where they are stuck."""

import contextlib
import logging
import os
import re
import signal
import socket
import time
from dataclasses import replace

from finetune_api import messages
from finetune_trainer.launcher.processes import bytes_moved, is_frozen
from finetune_trainer.launcher.stalls import Limits, Rank, Stall, describe, find_stall
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.heartbeat import DUMP_SIGNAL, Pulse, read_pulses, read_stack

log = logging.getLogger(__name__)

# Downloading and saving have no steps, but they move bytes. A log or a heartbeat moves far fewer.
_BYTES_FOR_PROGRESS = 2**22
_IDLE_BYTES_A_SECOND = 2**11
_DUMP_SECONDS = 1
_FRAME = re.compile(r'File ".*?([^/"]+)", line (\d+) in (.+)')


class Watchdog:
    def __init__(self, channel: WorkerChannel, limits: Limits, *, is_script: bool = False) -> None:
        self._is_script = is_script
        self._channel = channel
        self._limits = limits
        self._started = time.monotonic()
        self._last_progress: dict[int, tuple[int, int, float]] = {}

    def has_stalled(self) -> bool:
        """If so, it has logged the stacks and reported the fault."""
        pulses = read_pulses(self._channel.folder)
        ranks = [Rank(p.rank, p.state, self._idle_seconds(p), is_frozen(p.pid)) for p in pulses]
        age = time.monotonic() - self._started
        if self._is_script:
            # A script has joined once it runs, and has a pulse only if it reports.
            limits = replace(self._limits, processes=0) if self._channel.groups() else self._limits
            stall = find_stall(ranks, limits, age, is_training=False)
        else:
            stall = find_stall(ranks, self._limits, age, is_training=self._channel.is_training())
        if stall is None:
            return False
        frozen = {rank.number for rank in ranks if rank.is_frozen}
        _signal(pulses, DUMP_SIGNAL)
        _signal(pulses, signal.SIGCONT)  # a frozen rank can answer only once it runs
        message_time = time.time()
        time.sleep(_DUMP_SECONDS)
        stacks = {pulse.rank: read_stack(self._channel.folder, pulse.rank) for pulse in pulses}
        for rank, stack in stacks.items():
            log.error("The stack of rank %d:\n%s", rank, stack.rstrip() or "It did not answer.")
        message = describe(stall, self._limits, _place(stall, stacks, frozen))
        log.error(message)
        self._channel.post_fault("launcher", stall.reason, message, is_secondary=stall.culprit is None, at=message_time)
        return True

    def kill_ranks(self) -> None:
        _signal(read_pulses(self._channel.folder), signal.SIGKILL)

    def _idle_seconds(self, pulse: Pulse) -> float:
        moved, now = bytes_moved(pulse.pid), time.monotonic()
        beats, moved_before, since = self._last_progress.get(pulse.rank, (-1, 0, now))
        if beats == pulse.beats and moved - moved_before < _BYTES_FOR_PROGRESS + _IDLE_BYTES_A_SECOND * (now - since):
            return now - since
        self._last_progress[pulse.rank] = pulse.beats, moved, now
        return 0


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
    try:
        socket.getaddrinfo(master, None)
    except OSError:
        return f": the name {master} does not resolve"
    return ". Check that the pods can reach each other"


def _signal(pulses: list[Pulse], number: int) -> None:
    for pulse in pulses:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pulse.pid, number)
