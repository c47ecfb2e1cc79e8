"""What the client needs of a place where jobs run, and how it follows a job and its log there."""

import contextlib
import time
from collections.abc import Collection, Generator, Iterator
from pathlib import Path
from typing import Protocol

from finetune_api import FineTuneJob
from finetune_client.errors import JobFailed, JobNotFound, Unreachable, WaitTimedOut
from finetune_client.types import Job, JobUpdate, LogLine, Runtime
from finetune_operator.planning import reasons

OUTAGE_SECONDS = 300
_TICK_SECONDS = 0.1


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

    def runtimes(self) -> list[Runtime]: ...

    def node_path(self, job: FineTuneJob, text: str) -> str:
        """Where the job's nodes find a path under one of its volumes. Other text stays as it is."""

    def create(self, job: FineTuneJob) -> None: ...

    def jobs(self, *, all_namespaces: bool = False) -> list[Job]: ...

    def job(self, name: str) -> Job: ...

    def set_suspended(self, name: str, suspended: bool) -> None: ...

    def set_run_id(self, name: str, run_id: str) -> None: ...

    def delete(self, name: str) -> None: ...

    def read_log(self, job: Job, node: int | None) -> Iterator[LogLine]: ...

    def follow_log(self, job: Job, node: int | None) -> LogFeed: ...

    def copy_folder(self, job: Job, folder: str, destination: Path) -> None:
        """Makes `destination` a copy of what the job's nodes see at `folder`, or raises NoSuchFolder."""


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
