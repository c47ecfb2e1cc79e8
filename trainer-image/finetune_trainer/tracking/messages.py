"""What the tracker receives: its configuration, the metrics as they come, and how the attempt ended."""

import contextlib
import enum
import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from finetune_api.base import JsonObject, Record
from finetune_api.status import Result

_BATCH_LINES = 250
_MOST_STEP = 2**63 - 1


class TrackerConfig(Record):
    job: str
    uid: str
    run_id: str | None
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
        posted = json.loads(line)
        metrics = {name.encode(errors="replace").decode(): float(value) for name, value in posted["metrics"].items()}
        if abs(step := int(posted["step"])) <= _MOST_STEP:
            return Point(step, float(posted["time"]), metrics)
    return None
