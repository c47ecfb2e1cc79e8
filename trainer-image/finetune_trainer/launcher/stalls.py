"""Decides whether a node's ranks have stalled or failed to join, and whose fault that is."""

from collections.abc import Sequence
from dataclasses import dataclass

from finetune_api import messages
from finetune_trainer.runtime.heartbeat import State

# A node that only waits gives the node that it waits for this long to speak first.
COURTESY_SECONDS = 10


@dataclass(frozen=True)
class Limits:
    processes: int
    startup_seconds: int
    stall_seconds: int

    @property
    def waiting_seconds(self) -> int:
        """A long save or download on another node looks like a stall from here, and its own launcher knows better."""
        return 3 * self.stall_seconds + COURTESY_SECONDS


@dataclass(frozen=True)
class Rank:
    number: int
    state: State
    idle_seconds: float
    is_frozen: bool = False


@dataclass(frozen=True)
class Stall:
    reason: str
    culprit: int | None
    """None where this node only waits for another."""


def find_stall(ranks: Sequence[Rank], limits: Limits, age_seconds: float, *, is_training: bool) -> Stall | None:
    if len(ranks) < limits.processes or any(rank.state < State.WORKING for rank in ranks):
        culprit = next((rank.number for rank in ranks if rank.is_frozen or rank.state == State.LOADING), None)
        is_late = age_seconds > limits.startup_seconds + (COURTESY_SECONDS if culprit is None else 0)
        return Stall(messages.STARTUP_DEADLINE_EXCEEDED, culprit) if is_late else None
    for rank in sorted(ranks, key=lambda rank: not rank.is_frozen):
        if rank.idle_seconds > limits.stall_seconds and (rank.is_frozen or rank.state == State.WORKING):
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
        limit, setting = (
            limits.waiting_seconds if stall.culprit is None else limits.stall_seconds,
            "stallTimeoutSeconds",
        )
        what = "the ranks waited for others" if stall.culprit is None else f"rank {stall.culprit} made no progress"
        summary = f"{what} for {limit} s"
    else:
        limit, setting = limits.startup_seconds, "startupDeadlineSeconds"
        who = "not all ranks joined" if stall.culprit is None else f"rank {stall.culprit} did not join"
        summary = f"{who} within {limit} s"
    return f"{summary}{place}. The log has each rank's stack. If it only needs longer, raise {setting}."
