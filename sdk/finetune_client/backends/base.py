"""What the client needs of a place where jobs run, and how it follows a job and its log there."""

import contextlib
import re
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from finetune_api import FineTuneJob
from finetune_api.base import is_bucket_url
from finetune_api.job import JobSpec
from finetune_client.errors import JobFailed, JobNotFound, Unreachable, Unusable, WaitTimedOut
from finetune_client.transfer.folders import BucketFolder, Folder
from finetune_client.transfer.project import Snapshot
from finetune_client.types import Job, JobUpdate, LogLine, Runtime
from finetune_operator.planning import reasons

OUTAGE_SECONDS = 300
_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class NewClaims:
    size: str
    storage_class: str | None = None
    access_mode: str = "ReadWriteMany"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(?=.*[1-9])[0-9]{1,9}(\.[0-9]{1,3})?[MGTP]i?", str(self.size)):
            raise Unusable(f"The size of a claim is such as 10Gi, and not {self.size!r}.")


@dataclass(frozen=True)
class Inputs:
    """What goes from this machine with a job."""

    folders: Mapping[str, Path] = field(default_factory=dict)
    """By the name of a volume."""
    tables: Mapping[str, Path] = field(default_factory=dict)
    """Files, by the path at which the nodes must find them."""
    project: Snapshot | None = None
    new_claims: NewClaims | None = None
    force: bool = False
    """An upload may replace files that no upload has put there."""

    def check_volumes(self, spec: JobSpec) -> None:
        known = [volume.name for volume in spec.volumes or []]
        if unknown := sorted(self.folders.keys() - {*known}):
            raise Unusable(f"--volume {unknown[0]}: the job has no such volume (it has {', '.join(known) or 'none'})")


class VolumeReader(Protocol):
    def folder(self, job: Job, path: str) -> Folder:
        """It can be used until the next call."""

    def close(self) -> None: ...


class LogFeed(Protocol):
    """A job's log from its start, through all restarts. It gives each line once."""

    def new_lines(self) -> Iterator[LogLine]:
        """Those that have arrived, without waiting."""

    def last_lines(self) -> Iterator[LogLine]:
        """All that are left of a job that has finished."""

    def close(self) -> None: ...


class Backend(Protocol):
    """Where a method takes a node, None stands for all."""

    namespace: str
    folders: dict[str, Path]
    """Those of this machine that stand for volumes."""

    def runtimes(self) -> list[Runtime]: ...

    def node_path(self, job: FineTuneJob, text: str, folders: Mapping[str, Path]) -> str:
        """Where the job's nodes find a path under one of its volumes. `folders` are those of `Inputs`."""

    def create(self, jobs: Sequence[FineTuneJob], inputs: Inputs) -> None:
        """One job, or those of a grid. If any is refused, none is created."""

    def jobs(self, *, all_namespaces: bool = False, selector: str = "") -> list[Job]: ...

    def job(self, name: str) -> Job: ...

    def set_suspended(self, name: str, suspended: bool) -> None: ...

    def set_run_id(self, name: str, run_id: str) -> None: ...

    def delete(self, name: str) -> None: ...

    def read_log(self, job: Job, node: int | None) -> Iterator[LogLine]: ...

    def follow_log(self, job: Job, node: int | None) -> LogFeed: ...

    def reader(self) -> VolumeReader: ...


@contextlib.contextmanager
def reading(backend: Backend) -> Iterator[Callable[[Job, str], Folder]]:
    """Yields a function that opens a folder of a job, by its URL or by the path at which its nodes see it."""
    with contextlib.closing(backend.reader()) as reader:
        yield lambda job, location: BucketFolder(location) if is_bucket_url(location) else reader.folder(job, location)


def poll_job(
    backend: Backend, job: Job, interval: float, timeout: float | None
) -> Generator[JobUpdate | None, None, None]:
    """Yields the job at each interval, and None for each tick between. Survives an outage of the API server."""
    began = asked = answered = time.monotonic()
    yield job
    while True:
        time.sleep(_TICK_SECONDS)
        now = time.monotonic()
        is_late = timeout is not None and now - began >= timeout
        if now - asked < interval and not is_late:
            yield None
            continue
        try:
            job = _same_job(backend, job)
        except Unreachable as outage:
            if now - answered > OUTAGE_SECONDS:
                raise
            yield outage
        else:
            yield job
            answered = time.monotonic()
        asked = time.monotonic()
        if is_late:
            raise WaitTimedOut(f"{job.name} is still {job.status} after {timeout:g} s. {job.message}")


def follow_job(
    backend: Backend, job: Job, node: int | None, timeout: float | None = None
) -> Generator[JobUpdate, None, None]:
    """Yields the states and the log together. The last item is the finished job."""
    with contextlib.closing(backend.follow_log(job, node)) as feed:
        try:
            for update in poll_job(backend, job, 1, timeout):
                yield from feed.new_lines()
                if isinstance(update, Job) and update.finished:
                    yield from feed.last_lines()
                    yield update
                    return
                if update:
                    yield update
        except JobNotFound:
            yield from feed.new_lines()
            raise


def has_reached(job: Job, wanted: Collection[str]) -> bool:
    """Raises if the job never will."""
    if not job.finished:
        return job.is_current and job.status in wanted and job.reason != reasons.SUSPENDING
    if job.status in wanted or (job.status == "Complete" and "Running" in wanted):
        return True
    if job.status == "Failed":
        raise JobFailed(" ".join(f"{job.name} failed ({job.reason}): {job.message}".splitlines()), job)
    raise JobFailed(f"{job.name} is complete, so it will not become {' or '.join(sorted(wanted))}.", job)


def _same_job(backend: Backend, job: Job) -> Job:
    with contextlib.suppress(JobNotFound):
        if (latest := backend.job(job.name)).uid == job.uid:
            return latest
    raise JobNotFound(f"The job {job.name} has been deleted.")
