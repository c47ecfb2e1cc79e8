"""The client's jobs on this machine. They belong to the process, so every local Client in it sees them."""

import atexit
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path, PurePosixPath

from finetune_api import FineTuneJob, FineTuneRuntime, names
from finetune_api.validation import InvalidResource, parse
from finetune_client.backends.base import LogFeed
from finetune_client.backends.local.adapt import adapt, on_this_machine
from finetune_client.backends.local.background_job import BackgroundJob
from finetune_client.backends.local.log_file import LogReader
from finetune_client.backends.local.runner import require_launcher
from finetune_client.display import Display
from finetune_client.errors import JobNotFound, Unusable
from finetune_client.job_file import JobFile, bundled_runtimes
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
        if not isinstance(folders, Mapping):
            raise Unusable("A Client's volumes gives a folder for each name, such as {'data': '~/data'}.")
        self.namespace = namespace
        self._jobs = _NAMESPACES.setdefault(namespace, {})
        self._folders = {name: Path(folder).expanduser().resolve() for name, folder in folders.items()}
        for name, folder in self._folders.items():
            if not folder.is_dir():
                raise Unusable(f"volumes gives {folder} for {name}, which is not a folder.")
        by_name = {runtime.metadata.name: runtime for runtime in [*bundled_runtimes(), *map(_as_resource, runtimes)]}
        self._runtimes = [by_name[name] for name in sorted(by_name)]

    def runtimes(self) -> list[Runtime]:
        return [Runtime.of(runtime.as_written()) for runtime in self._runtimes]

    def node_path(self, job: FineTuneJob, text: str) -> str:
        mounts = {PurePosixPath(volume.mount_path): self._folders.get(volume.name) for volume in job.spec.volumes or []}
        return on_this_machine(text, mounts)

    def create(self, job: FineTuneJob) -> None:
        name, suspended = job.metadata.name, bool(job.spec.suspend)
        job = job.model_copy(update={"spec": job.spec.model_copy(update={"suspend": None}), "status": None})
        used = {volume.name for volume in job.spec.volumes or []}
        folders = {volume: folder for volume, folder in self._folders.items() if volume in used}
        advice = "volumes={{{!r}: FOLDER}} to the Client", "it to the Client's runtimes"
        local = adapt(JobFile(name, job, self._runtimes), folders, *advice)
        require_launcher(local.job, self._runtimes, "A local job with torchrun")
        background = BackgroundJob(local.job, self._runtimes)
        background.set_suspended(suspended)
        if self._jobs.setdefault(name, background) is not background:
            raise Unusable(f"The job {name} exists already. Delete it, or choose another name.")
        background.start()
        for note in local.notes:
            Display().line(f"Note: {note}")

    def jobs(self) -> list[Job]:
        return [job.view() for job in list(self._jobs.values())]

    def job(self, name: str) -> Job:
        return self._named(name).view()

    def set_suspended(self, name: str, suspended: bool) -> None:
        self._named(name).set_suspended(suspended)

    def delete(self, name: str) -> None:
        job = self._named(name)
        job.stop()
        job.join()
        self._jobs.pop(name, None)

    def read_log(self, job: Job, node: int | None) -> Iterator[LogLine]:
        return self.follow_log(job, node).new_lines()

    def follow_log(self, job: Job, node: int | None) -> LogFeed:
        return LogReader(self._named(job.name).log_file, node)

    def copy_folder(self, job: Job, folder: str, destination: Path) -> None:
        if destination.resolve().is_relative_to(Path(folder).resolve()):
            raise Unusable(f"The model cannot be copied into its own folder, {folder}.")
        shutil.copytree(folder, destination)

    def _named(self, name: str) -> BackgroundJob:
        if name not in self._jobs:
            raise JobNotFound(f"There is no local job {name}. This process has {', '.join(self._jobs) or 'none'}.")
        return self._jobs[name]


def _as_resource(runtime: Runtime | FineTuneRuntime) -> FineTuneRuntime:
    written: object = runtime
    if isinstance(runtime, Runtime):
        spec = asdict(runtime)
        metadata = {"name": spec.pop("name")}
        written = {"apiVersion": names.API_VERSION, "kind": "FineTuneRuntime", "metadata": metadata, "spec": spec}
    try:
        return parse(FineTuneRuntime, written)
    except InvalidResource as error:
        raise Unusable(f"runtimes holds one that is not valid: {error}") from None
