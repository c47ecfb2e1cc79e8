"""The client's jobs on this machine, each adapted to it. They belong to the process, so all local Clients see them."""

import atexit
import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

from finetune_api import FineTuneJob, FineTuneRuntime, names
from finetune_api.base import is_bucket_url
from finetune_api.job import JobSpec
from finetune_api.runs import expand_output
from finetune_api.validation import InvalidResource, parse
from finetune_client.backends.base import LogFeed
from finetune_client.backends.local.background_job import BackgroundJob, LogReader
from finetune_client.backends.local.runner import require_launcher
from finetune_client.display import Display
from finetune_client.errors import JobNotFound, NoSuchFolder, Unusable
from finetune_client.job_input import JobFile, bundled_runtimes
from finetune_client.types import Job, LogLine, Runtime
from finetune_operator.planning import Blocked, resolve_pod_spec

MAX_PROCESSES = 64
_ONLY_FOR_A_CLUSTER = (
    *("image", "serviceAccountName", "secrets", "queue", "suspend"),
    *("podRetentionSeconds", "ttlSecondsAfterFinished"),
)
_NAMESPACES: dict[str, dict[str, BackgroundJob]] = {}


@dataclass(frozen=True)
class LocalJob:
    job: FineTuneJob
    run: str
    """Named before the paths were mapped, and so as on a cluster."""
    accelerator: str | None
    notes: list[str]


def adapt(
    file: JobFile,
    folders: Mapping[str, Path],
    how_to_map: str = "--volume {}=DIR",
    how_to_add_runtime: str = "--runtime FILE",
) -> LocalJob:
    spec = file.job.spec
    volumes = {volume.name: volume for volume in spec.volumes or []}
    if unknown := sorted(folders.keys() - volumes.keys()):
        raise Unusable(f"--volume {unknown[0]}: the job has no such volume (it has {', '.join(volumes) or 'none'})")
    mounts = {PurePosixPath(volume.mount_path): folders.get(name) for name, volume in volumes.items()}

    document = file.job.as_written()
    # Each run is a job of its own, so that two runs of one file cannot share an output.
    document["metadata"]["uid"] = str(uuid.uuid4())
    written = document["spec"]
    run = spec.run_name(spec.run_id)
    if spec.output:
        written["output"] = expand_output(spec.output, file.job.metadata.name, run)
    if spec.lacks_output:
        written["output"] = f"runs/{file.job.metadata.name}"
    recipe, script = written.get("recipe", {}), written.get("script", {})
    places = [(written, "output"), (recipe, "model"), (script, "workingDir")]
    places += [
        (recipe.get("data", {}), key) for key in ("train", "eval", "trainFiles", "evalFiles", "predict", "cacheDir")
    ]

    def local_path(path: str) -> str:
        return posixpath.expanduser(_path_mapped(path, mounts))

    for parent, field in places:
        if field in parent:
            given = parent[field]
            parent[field] = list(map(local_path, given)) if isinstance(given, list) else local_path(given)
    if "output" in written and not is_bucket_url(written["output"]):
        written["output"] = str(Path(written["output"]).absolute())
    for variable in written.get("env", []):
        if "value" in variable:
            variable["value"] = on_this_machine(variable["value"], mounts)
    for field in ("command", "args"):
        if field in script:
            script[field] = [_word_mapped(word, mounts) for word in script[field]]
    has_runtime = any(runtime.metadata.name == spec.runtime for runtime in file.runtimes)
    if not has_runtime:
        written.pop("runtime", None)
    written.pop("suspend", None)  # nothing could ever resume it
    try:
        job = parse(FineTuneJob, document)
        pod_spec = resolve_pod_spec(job.spec, file.runtimes, None, None)
    except (InvalidResource, Blocked) as error:
        raise Unusable(f"{file.name}: {error}") from None
    if (count := spec.nodes * pod_spec.processes) > MAX_PROCESSES:
        raise Unusable(f"{file.name}: spec.nodes makes {count} processes, and one machine runs {MAX_PROCESSES} at most")

    if pod_spec.launcher == "none" and not Path(script.get("workingDir", ".")).is_dir():
        raise Unusable(f"{file.name}: spec.script.workingDir {script['workingDir']} is not a folder")

    notes = [
        f"paths under {volume.mount_path} are used as they are. To map them, add {how_to_map.format(name)}."
        for name, volume in volumes.items()
        if name not in folders
    ]
    if spec.lacks_output:
        notes.append(f"spec.output is not set, so the model and checkpoints go to {job.spec.output}.")
    if spec.runtime and not has_runtime:
        stand_in = f"{pod_spec.runtime.name} stands in for the runtime {spec.runtime}, which is not known here"
        notes.append(f"{stand_in}. To use it, add {how_to_add_runtime}.")
    if ignored := list(_ignored_fields(spec, pod_spec.accelerator)):
        notes.append(f"these fields mean nothing on this machine: {', '.join(ignored)}.")
    return LocalJob(job, run, pod_spec.accelerator, notes)


def on_this_machine(text: str, mounts: Mapping[PurePosixPath, Path | None]) -> str:
    """Keeps a slash at the end, since the user's code may append a file's name to it."""
    mapped = _path_mapped(text, mounts)
    return f"{mapped}/" if text.endswith("/") and not mapped.endswith("/") else mapped


def _path_mapped(text: str, mounts: Mapping[PurePosixPath, Path | None]) -> str:
    path = PurePosixPath(posixpath.normpath(text))
    innermost = max(filter(path.is_relative_to, mounts), key=lambda mount: len(mount.parts), default=None)
    folder = mounts[innermost] if innermost else None
    return str(folder / path.relative_to(innermost)) if innermost and folder else text


def _word_mapped(word: str, mounts: Mapping[PurePosixPath, Path | None]) -> str:
    flag, equals, value = word.partition("=")
    return (
        f"{flag}={on_this_machine(value, mounts)}" if equals and flag.startswith("-") else on_this_machine(word, mounts)
    )


def _ignored_fields(spec: JobSpec, accelerator: str | None) -> Iterator[str]:
    written = spec.as_written()
    yield from (field for field in _ONLY_FOR_A_CLUSTER if field in written)
    if spec.pod_template:
        yield "podTemplate (but for the trainer's env and GPUs)"
    for kind, amounts in written.get("resources", {}).items():
        yield from (f"resources.{kind}.{name}" for name in amounts if name != accelerator)
    yield from (f"env.{variable.name}.valueFrom" for variable in spec.env or [] if variable.value_from)
    for volume in written.get("volumes", []):
        fields = ("subPath", "readOnly", "parallelstore")
        yield from (f"volumes.{volume['name']}.{field}" for field in fields if field in volume)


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
        background = BackgroundJob(local.job, local.run, self._runtimes)
        background.set_suspended(suspended)
        if self._jobs.setdefault(name, background) is not background:
            raise Unusable(f"The job {name} exists already. Delete it, or choose another name.")
        background.start()
        for note in local.notes:
            Display().line(f"Note: {note}")

    def jobs(self, *, all_namespaces: bool = False) -> list[Job]:
        namespaces = list(_NAMESPACES.values()) if all_namespaces else [self._jobs]
        return [job.view() for namespace in namespaces for job in list(namespace.values())]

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

    def copy_folder(self, job: Job, folder: str, destination: Path) -> None:
        if destination.resolve().is_relative_to(Path(folder).resolve()):
            raise Unusable(f"The model cannot be copied into its own folder, {folder}.")
        if not Path(folder).exists():
            raise NoSuchFolder(f"{folder} does not exist.")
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
