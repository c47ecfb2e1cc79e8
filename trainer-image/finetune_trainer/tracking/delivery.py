"""Keeps one destination up to date, and decides when to try again and when to give up."""

import logging
import os
import time
from typing import Protocol

from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.errors import causes_of
from finetune_trainer.runtime.logs import redacted
from finetune_trainer.tracking.messages import Ending, State

log = logging.getLogger(__name__)

SEND_SECONDS = 2.0
PATIENCE_SECONDS = 10
_TICK_SECONDS = 0.05
_MOST_CAUSE_CHARACTERS = 400


class Destination(Protocol):
    """Either call can be made again after it has raised, and then loses and doubles nothing."""

    name: str

    def catch_up(self) -> None: ...

    def finish(self, ending: Ending) -> None: ...


def gives_up(ending: Ending | None, failing_seconds: float) -> bool:
    """Only an attempt that has no successor waits for a server."""
    return ending is not None and (ending.state is not State.FINISHED or failing_seconds >= PATIENCE_SECONDS)


def deliver(destination: Destination, channel: WorkerChannel) -> None:
    failing_since: float | None = None
    outages = 0
    while True:
        ending = channel.read(Ending)
        try:
            if ending:
                destination.finish(ending)
            else:
                destination.catch_up()
        except Exception as error:
            if failing_since is None:
                failing_since, outages = time.monotonic(), outages + 1
                if outages == 1 and not gives_up(ending, 0):
                    log.warning(
                        "%s fails. The job continues, and it is tried again: %s", destination.name, _cause(error)
                    )
            if gives_up(ending, time.monotonic() - failing_since):
                log.warning(
                    "Giving up on %s, where this attempt's record is incomplete: %s", destination.name, _cause(error)
                )
                return
        else:
            if failing_since is not None and outages == 1:
                log.info("%s works again, and has caught up", destination.name)
            failing_since = None
            if ending:
                return
        next_try = time.monotonic() + SEND_SECONDS
        while time.monotonic() < next_try and (ending or not channel.read(Ending)):
            time.sleep(_TICK_SECONDS)


def _cause(error: BaseException) -> str:
    """The system's words, such as `Connection refused`, where three libraries have wrapped them in their own."""
    *_, root = causes_of(error)
    text = str(root if isinstance(root, OSError) else error) or type(error).__name__
    # Redacted first, since a credential that is cut short is no longer recognised.
    return " ".join(redacted(text, os.environ).split())[:_MOST_CAUSE_CHARACTERS]
