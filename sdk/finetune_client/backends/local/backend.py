"""The client's jobs on this machine. They belong to the process, so all local Clients see them."""

import atexit
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from finetune_api import FineTuneJob, FineTuneRuntime
from finetune_client.backends.base import Inputs, LogFeed
from finetune_client.backends.local.background_job import BackgroundJob, LogReader
from finetune_client.backends.local.placement import LocalJob, adapt, mounts_of, on_this_machine
from finetune_client.backends.local.runner import require_launcher
from finetune_client.display import Display
from finetune_client.errors import JobNotFound, Unusable
from finetune_client.job_input import JobFile, checked_folders, folders_used_by, with_bundled
from finetune_client.transfer.folders import Folder, LocalFolder
from finetune_client.types import Job, LogLine, Runtime

_NAMESPACES: dict[str, dict[str, BackgroundJob]] = {}


@atexit.register
def _stop_all() -> None:
    """If this process is killed instead, each launcher sees that its parent has gone."""
    jobs = [job for namespace in _NAMESPACES.values() for job in namespace.values()]
    for job in jobs:
        job.stop()
    for job in jobs:
        job.join()


class LocalBackend:
    def __init__(
        self,
        namespace: str,
        folders: Mapping[str, str | os.PathLike[str]],
        runtimes: Sequence[Runtime | FineTuneRuntime],
    ) -> None:
        self.namespace = namespace
        self._jobs = _NAMESPACES.setdefault(namespace, {})
        self.folders = checked_folders(folders, "A Client's volumes")
        self._runtimes = with_bundled(runtimes)

    def runtimes(self) -> list[Runtime]:
        return [Runtime.of(runtime.as_written()) for runtime in self._runtimes]

    def node_path(self, job: FineTuneJob, text: str, folders: Mapping[str, Path]) -> str:
        return on_this_machine(text, mounts_of(job.spec, self.folders | {**folders}))

    def create(self, jobs: Sequence[FineTuneJob], inputs: Inputs) -> None:
        """Several take turns, since they would share the machine."""
        placed = [self._adapted(job, inputs) for job in jobs]
        for location, table in inputs.tables.items():
            _store(table, Path(self.node_path(jobs[0], location, inputs.folders)).expanduser())
        background = None
        for job, local in zip(jobs, placed, strict=True):
            background = BackgroundJob(local, inputs.project, after=background)
            background.set_suspended(bool(job.spec.suspend))
            if self._jobs.setdefault(job.metadata.name, background) is not background:
                raise _exists(job)
            background.start()
        for note in dict.fromkeys(note for local in placed for note in local.notes):
            Display().line(f"Note: {note}")

    def _adapted(self, job: FineTuneJob, inputs: Inputs) -> LocalJob:
        if job.metadata.name in self._jobs:
            raise _exists(job)
        job = job.model_copy(update={"spec": job.spec.model_copy(update={"suspend": None}), "status": None})
        advice = "volumes={{{!r}: FOLDER}} to the Client", "it to the Client's runtimes"
        folders = folders_used_by(job.spec, self.folders) | {**inputs.folders}
        local = adapt(JobFile(job.metadata.name, job, self._runtimes), folders, *advice)
        require_launcher(local, "A local job with torchrun")
        return local

    def jobs(self, *, all_namespaces: bool = False, selector: str = "") -> list[Job]:
        namespaces = list(_NAMESPACES.values()) if all_namespaces else [self._jobs]
        jobs = [job.view() for namespace in namespaces for job in list(namespace.values())]
        wanted = [re.fullmatch(r" *([-\w./]+) *==? *([-\w.]*) *", term) for term in selector.split(",") if term]
        if not all(wanted):
            raise Unusable(f"A selector for local jobs is of the form KEY=VALUE,KEY=VALUE, and {selector!r} is not.")
        return [job for job in jobs if all(term and job.labels.get(term[1]) == term[2] for term in wanted)]

    def job(self, name: str) -> Job:
        return self._named(name).view()

    def set_suspended(self, name: str, suspended: bool) -> None:
        self._named(name).set_suspended(suspended)

    def set_run_id(self, name: str, run_id: str) -> None:
        raise Unusable(f"A local job has one run. Delete {name}, and submit it with a new runId, such as {run_id}.")

    def delete(self, name: str) -> None:
        job = self._named(name)
        job.stop()
        job.join()
        self._jobs.pop(name, None)

    def read_log(self, job: Job, node: int | None) -> Iterator[LogLine]:
        return self.follow_log(job, node).new_lines()

    def follow_log(self, job: Job, node: int | None) -> LogFeed:
        return LogReader(self._named(job.name).log_file, node)

    def reader(self) -> Self:
        return self

    def folder(self, job: Job, path: str) -> Folder:
        return LocalFolder(Path(path))

    def close(self) -> None:
        pass

    def _named(self, name: str) -> BackgroundJob:
        if name not in self._jobs:
            raise JobNotFound(f"There is no local job {name}. This process has {', '.join(self._jobs) or 'none'}.")
        return self._jobs[name]


def _exists(job: FineTuneJob) -> Unusable:
    return Unusable(f"The job {job.metadata.name} exists already. Delete it, or choose another name.")


def _store(table: Path, path: Path) -> None:
    """Its name is that of its content, so one that exists is the same."""
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copyfile(table, path.with_name(f".{os.getpid()}.partial"))).replace(path)
    except OSError as error:
        raise Unusable(f"The data cannot be stored in {path.parent}: {error.strerror}.") from None
