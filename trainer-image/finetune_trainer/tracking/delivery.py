"""What the tracker receives from the launcher and the ranks, and its delivery to one destination, with retries."""

import contextlib
import enum
import itertools
import json
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from finetune_api.base import JsonObject, Record
from finetune_api.credentials import redacted, redacted_json
from finetune_api.status import Result
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.errors import causes_of

log = logging.getLogger(__name__)

SEND_SECONDS = 2.0
PATIENCE_SECONDS = 10
_TICK_SECONDS = 0.05
_MOST_CAUSE_CHARACTERS = 400
_BATCH_LINES = 250
_MOST_STEP = 2**63 - 1


class TrackerConfig(Record):
    job: str
    uid: str
    run_id: str | None
    run: str | None = None
    attempt: int
    output: str | None
    processes: int
    tracking: JsonObject
    recipe: JsonObject | None
    script_parameters: dict[str, str]


class State(enum.StrEnum):
    """As MLflow spells them."""

    FINISHED = "FINISHED"
    FAILED = "FAILED"
    KILLED = "KILLED"


class Ending(Record):
    state: State
    result: Result


@dataclass(frozen=True)
class Point:
    step: int
    time: float
    metrics: dict[str, float]


class MetricsQueue:
    """Reads the points that the ranks append. The file is the queue, so an outage of any length costs no memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.last_step = 0

    @property
    def has_points(self) -> bool:
        return self._path.exists()

    def batches(self) -> Iterator[list[Point]]:
        """A batch counts as delivered once the next is asked for, and otherwise comes again."""
        while lines := self._next_lines():
            if points := [point for point in map(_parse, lines) if point]:
                yield points
                self.last_step = points[-1].step
            self._offset += sum(map(len, lines))

    def _next_lines(self) -> list[bytes]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            return list(itertools.takewhile(lambda line: line.endswith(b"\n"), itertools.islice(file, _BATCH_LINES)))


def final_point(result: Result, last_step: int) -> Point:
    metrics = {f"final/{name}": value for name, value in (result.metrics or {}).items()}
    return Point(last_step if result.step is None else result.step, time.time(), metrics)


def _parse(line: bytes) -> Point | None:
    """None for what no destination takes, such as a line that a full disk truncated, which would block the rest."""
    with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError):
        posted = redacted_json(json.loads(line))
        metrics = {name.encode(errors="replace").decode(): float(value) for name, value in posted["metrics"].items()}
        if abs(step := int(posted["step"])) <= _MOST_STEP:
            return Point(step, float(posted["time"]), metrics)
    return None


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
    return " ".join(redacted(text).split())[:_MOST_CAUSE_CHARACTERS]
