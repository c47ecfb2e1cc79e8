"""A lock that makes one attempt of one job the only writer of an output, without file locks or synchronised clocks.

Each contender has a lease file of its own, and rewrites it as a heartbeat. An attempt holds the lock for as long as its
lease exists, so deleting the lease fences it.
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
from finetune_api.names import RECORD_FILE
from finetune_trainer.runtime.errors import ExplainedError, Fenced, InvalidInput
from finetune_trainer.storage.base import Storage
from finetune_trainer.storage.bucket import Bucket

log = logging.getLogger(__name__)

BEAT_SECONDS = 2.0
_BEATS_UNTIL_EXPIRY = 5
_LAST_BEAT_SECONDS = 5
LEASE_PREFIX, _SUFFIX = ".writer-", ".json"
_LEASE_BYTES = 1024
Verdict = Literal["replace", "wait", "yield", "refuse"]


class Writer(Record):
    job: str
    uid: str
    attempt: int


class Lease(Writer):
    token: str
    beat: int = 0
    state: Literal["contending", "writing", "stopping"] = "contending"


def resolve_conflict(mine: Lease, other: Lease | None, *, has_renewed: bool, is_silent: bool) -> Verdict:
    """`other` is None while that lease cannot be read."""
    if other and other.uid == mine.uid and other.attempt != mine.attempt:
        return "replace" if other.attempt < mine.attempt else "yield"
    if is_silent:
        return "replace"
    if (
        other
        and has_renewed
        and (other.state == "writing" or (other.state == "contending" and other.token < mine.token))
    ):
        return "refuse"
    return "wait"


class OutputLock:
    """Acquires and renews the lease. Write through its `folder`, which raises Fenced once the lease is lost."""

    def __init__(self, folder: Storage, writer: Writer) -> None:
        self.folder = folder.fenced(self.check)
        self._lease = Lease(**writer.model_dump(), token=uuid.uuid4().hex)
        self._leases = _BucketLeases(folder) if isinstance(folder, Bucket) else _Leases(folder)
        self._beat_seconds = BEAT_SECONDS * self._leases.interval_factor

    def check(self) -> None:
        if not self._leases.holds(self._lease.token):
            if not self._leases.tokens() and self.folder.read(RECORD_FILE) is None:
                raise Fenced(
                    f"the output {self.folder} was deleted during the run, so the next attempt starts from step 0."
                )
            raise Fenced(f"another attempt or job has taken over the output {self.folder}.")

    @contextlib.contextmanager
    def held(self, is_stopping: Callable[[], bool]) -> Iterator[None]:
        released, token = threading.Event(), self._lease.token
        renewer = threading.Thread(target=self._renew, args=(released, is_stopping), daemon=True)
        try:
            self._leases.write(token, self._lease.model_dump_json().encode(), is_new=True)
            renewer.start()
            for other in self._leases.tokens() - {token}:
                self._wait_for(other)
            self._lease = self._lease.replace(state="writing")
            yield
        finally:
            released.set()
            if renewer.is_alive():  # a beat that is under way would leave its lease behind
                renewer.join(_LAST_BEAT_SECONDS)
            with contextlib.suppress(OSError, ExplainedError):
                self._leases.remove(token, retries=False)  # a lease that stays behind expires

    def _renew(self, released: threading.Event, is_stopping: Callable[[], bool]) -> None:
        for beat in itertools.count(1):
            if released.wait(self._beat_seconds):
                return
            with contextlib.suppress(OSError, ExplainedError):
                lease = self._lease.replace(beat=beat, state="stopping" if is_stopping() else self._lease.state)
                self._leases.write(lease.token, lease.model_dump_json().encode(), is_new=False)

    def _wait_for(self, token: str) -> None:
        first = latest = self._leases.read(token)
        silent_seconds, read_at, told = 0.0, time.monotonic(), False
        while (content := self._leases.read(token)) is not None:
            # While the storage is unreachable no lease can be renewed, so a long read counts as one beat.
            waited, read_at = min(time.monotonic() - read_at, self._beat_seconds), time.monotonic()
            latest, silent_seconds = content, silent_seconds + waited if content == latest else 0
            other = _parse(content)
            is_silent = silent_seconds > self._beat_seconds * _BEATS_UNTIL_EXPIRY
            match resolve_conflict(self._lease, other, has_renewed=content != first, is_silent=is_silent):
                case "replace":
                    self._leases.remove(token)
                case "yield":
                    raise Fenced(f"a later attempt writes to the output {self.folder}.")
                case "refuse":
                    raise InvalidInput(
                        f"The job {other and other.job} is running and writes to {self.folder}. Choose another output."
                    )
                case "wait":
                    if not told:
                        log.info("Waiting to see whether the last writer of %s is still running", self.folder)
                        told = True
                    time.sleep(self._beat_seconds / 10)


def _parse(content: bytes) -> Lease | None:
    try:
        return Lease.model_validate_json(content)
    except ValidationError:
        return None


def _lease_file(token: str) -> str:
    return f"{LEASE_PREFIX}{token}{_SUFFIX}"


def _held_file(token: str) -> str:
    return f"{LEASE_PREFIX}{token}.held"


class _Leases:
    """The lease files on a volume, each named by its writer's token."""

    interval_factor = 1.0

    def __init__(self, folder: Storage) -> None:
        self._folder = folder

    def tokens(self) -> set[str]:
        names = self._folder.list(LEASE_PREFIX)
        return {name[len(LEASE_PREFIX) : -len(_SUFFIX)] for name in names if name.endswith(_SUFFIX)}

    def write(self, token: str, content: bytes, *, is_new: bool) -> None:
        """Renews in place and at one size, which works on a full disk and never brings back a deleted lease."""
        with Path(str(self._folder), _lease_file(token)).open("xb" if is_new else "r+b") as file:
            file.write(content.ljust(_LEASE_BYTES))

    def read(self, token: str) -> bytes | None:
        return self._folder.read(_lease_file(token))

    def holds(self, token: str) -> bool:
        return self.read(token) is not None  # not by a stat, which NFS answers from its cache

    def remove(self, token: str, *, retries: bool = True) -> None:
        self._folder.delete(_lease_file(token))


class _BucketLeases(_Leases):
    """A renewal can bring back a deleted object, so the right to write is a second object, which is written once."""

    # Requests cost money, and their bytes must stay below what the stall watchdog takes for progress.
    interval_factor = 2.5
    _folder: Bucket

    def write(self, token: str, content: bytes, *, is_new: bool) -> None:
        bucket = replace(self._folder, retries=is_new)  # the next renewal is the retry
        if is_new:
            bucket.write(_held_file(token), b"")
        if is_new or bucket.has(_held_file(token)):
            bucket.write(_lease_file(token), content)

    def holds(self, token: str) -> bool:
        return self._folder.has(_held_file(token))

    def remove(self, token: str, *, retries: bool = True) -> None:
        for name in (_held_file(token), _lease_file(token)):
            replace(self._folder, retries=retries).delete(name)
