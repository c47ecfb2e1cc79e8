"""Makes one attempt of one job the only writer of an output folder.

Each contender has a marker file of its own, and rewrites it as a heartbeat. The folder is an attempt's for as
long as its marker exists, so deleting the marker fences it. No decision rests on two machines' clocks.
"""

import contextlib
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from finetune_api.base import Record
from finetune_trainer.runtime.errors import ExplainedError, Fenced, InvalidInput
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.storage.markers import BucketMarkers, VolumeMarkers

log = logging.getLogger(__name__)

BEAT_SECONDS = 2.0
_BEATS_UNTIL_DEAD = 5
_LAST_BEAT_SECONDS = 5
Verdict = Literal["replace", "wait", "yield", "refuse"]


class Writer(Record):
    job: str
    uid: str
    attempt: int


class Marker(Writer):
    token: str
    beat: int = 0
    state: Literal["contending", "writing", "stopping"] = "contending"


def judge(mine: Marker, rival: Marker | None, *, has_beaten: bool, is_silent: bool) -> Verdict:
    """A rival is None while its marker cannot be read."""
    if rival and rival.uid == mine.uid and rival.attempt != mine.attempt:
        return "replace" if rival.attempt < mine.attempt else "yield"
    if is_silent:
        return "replace"
    if (
        rival
        and has_beaten
        and (rival.state == "writing" or (rival.state == "contending" and rival.token < mine.token))
    ):
        return "refuse"
    return "wait"


class OutputLock:
    def __init__(self, folder: Path | Bucket, writer: Writer) -> None:
        self.folder = replace(folder, guard=self.check) if isinstance(folder, Bucket) else folder
        self._marker = Marker(**writer.model_dump(), token=uuid.uuid4().hex)
        self._markers = BucketMarkers(folder) if isinstance(folder, Bucket) else VolumeMarkers(folder)
        self._beat_seconds = BEAT_SECONDS * self._markers.slowness

    def check(self) -> None:
        """Call this before anything that removes or replaces. A bucket's `folder` does so by itself."""
        if not self._markers.holds(self._marker.token):
            raise Fenced(f"another attempt or job has taken over the output {self.folder}.")

    @contextlib.contextmanager
    def held(self, is_stopping: Callable[[], bool]) -> Iterator[None]:
        released, token = threading.Event(), self._marker.token
        heart = threading.Thread(target=self._beat, args=(released, is_stopping), daemon=True)
        try:
            self._markers.create(token, self._marker.model_dump_json().encode())
            heart.start()
            for rival in self._markers.tokens() - {token}:
                self._outlast(rival)
            self._marker = self._marker.replace(state="writing")
            yield
        finally:
            released.set()
            if heart.is_alive():  # a beat that is under way would leave its marker behind
                heart.join(_LAST_BEAT_SECONDS)
            with contextlib.suppress(OSError, ExplainedError):
                self._markers.release(token)

    def _beat(self, released: threading.Event, is_stopping: Callable[[], bool]) -> None:
        for beat in itertools.count(1):
            if released.wait(self._beat_seconds):
                return
            with contextlib.suppress(OSError, ExplainedError):
                marker = self._marker.replace(beat=beat, state="stopping" if is_stopping() else self._marker.state)
                self._markers.rewrite(marker.token, marker.model_dump_json().encode())

    def _outlast(self, token: str) -> None:
        first = latest = self._markers.read(token)
        silent_seconds, read_at, told = 0.0, time.monotonic(), False
        while (content := self._markers.read(token)) is not None:
            # While the storage is away the rival cannot beat, so a long read counts as one beat.
            waited, read_at = min(time.monotonic() - read_at, self._beat_seconds), time.monotonic()
            latest, silent_seconds = content, silent_seconds + waited if content == latest else 0
            rival = _parse(content)
            is_silent = silent_seconds > self._beat_seconds * _BEATS_UNTIL_DEAD
            match judge(self._marker, rival, has_beaten=content != first, is_silent=is_silent):
                case "replace":
                    self._markers.remove(token)
                case "yield":
                    raise Fenced(f"a later attempt writes to the output {self.folder}.")
                case "refuse":
                    raise InvalidInput(
                        f"The job {rival and rival.job} is running and writes to {self.folder}. Choose another output."
                    )
                case "wait":
                    if not told:
                        log.info("Waiting to see whether the last writer of %s is still running", self.folder)
                        told = True
                    time.sleep(self._beat_seconds / 10)


def _parse(content: bytes) -> Marker | None:
    try:
        return Marker.model_validate_json(content)
    except ValidationError:
        return None
