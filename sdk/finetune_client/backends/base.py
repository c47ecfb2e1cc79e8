"""What the client needs of a place where jobs run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from finetune_api import FineTuneJob
from finetune_client.types import Job, LogLine, Runtime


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

    def jobs(self) -> list[Job]: ...

    def job(self, name: str) -> Job: ...

    def set_suspended(self, name: str, suspended: bool) -> None: ...

    def delete(self, name: str) -> None: ...

    def read_log(self, job: Job, node: int | None) -> Iterator[LogLine]: ...

    def follow_log(self, job: Job, node: int | None) -> LogFeed: ...

    def copy_folder(self, job: Job, folder: str, destination: Path) -> None:
        """Makes `destination` a copy of what the job's nodes see at `folder`."""
