"""Adapts a job to this machine: its paths, its runtime, and what of it means nothing here."""

import posixpath
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from finetune_api import FineTuneJob, FineTuneRuntime
from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.job import JobSpec
from finetune_api.runs import expand_output
from finetune_api.validation import InvalidResource, parse
from finetune_client.backends.base import Inputs
from finetune_client.backends.local import devices
from finetune_client.errors import Unusable
from finetune_client.job_input import JobFile
from finetune_operator.planning import Blocked, resolve_pod_spec

# By each mountPath, the folder that stands for its volume, if there is one.
Mounts = Mapping[PurePosixPath, Path | None]
MAX_PROCESSES = 64
_ONLY_FOR_A_CLUSTER = (
    *("image", "serviceAccountName", "secrets", "queue", "suspend"),
    *("podRetentionSeconds", "ttlSecondsAfterFinished"),
)


@dataclass(frozen=True)
class LocalJob:
    job: FineTuneJob
    run: str
    """Named before the paths were mapped, and so as on a cluster."""
    accelerator: str | None
    notes: list[str]
    runtimes: list[FineTuneRuntime]


def place(file: JobFile, folders: Mapping[str, Path], *, uses_gpus: bool) -> LocalJob:
    """Like `adapt`, and with `uses_gpus` a job that asks for none gets those of this machine."""
    local = adapt(file, folders)
    if local.accelerator is None and uses_gpus:
        accelerator, count = devices.usable_gpus()
        if count:
            return adapt(devices.with_gpus(file, accelerator, count), folders)
        local.notes.append("torch finds no GPU on this machine, so the job runs on the CPU.")
    elif local.accelerator is None and devices.seems_to_have_gpu():
        local.notes.append("the job asks for no GPU, so it runs on the CPU. To use this machine's, add --device auto.")
    return local


def adapt(
    file: JobFile,
    folders: Mapping[str, Path],
    how_to_map: str = "--volume {}=DIR",
    how_to_add_runtime: str = "--runtime FILE",
) -> LocalJob:
    spec = file.job.spec
    Inputs(folders).check_volumes(spec)

    document = file.job.as_written()
    # Each run is a job of its own, so that two runs of one file cannot share an output.
    document["metadata"]["uid"] = str(uuid.uuid4())
    written = document["spec"]
    run = spec.run_name(spec.run_id)
    if spec.output:
        written["output"] = expand_output(spec.output, file.job.metadata.name, run)
    if spec.lacks_output:
        written["output"] = f"runs/{file.job.metadata.name}"
    _map_paths(written, mounts_of(spec, folders))
    if not file.named_runtime:
        written.pop("runtime", None)
    written.pop("suspend", None)  # nothing could ever resume it
    try:
        job = parse(FineTuneJob, document)
        pod_spec = resolve_pod_spec(job.spec, file.runtimes, None, None)
    except (InvalidResource, Blocked) as error:
        raise Unusable(f"{file.name}: {error}") from None
    if (count := spec.nodes * pod_spec.processes) > MAX_PROCESSES:
        raise Unusable(f"{file.name}: spec.nodes makes {count} processes, and one machine runs {MAX_PROCESSES} at most")

    script = written.get("script", {})
    if pod_spec.launcher == "none" and not Path(script.get("workingDir", ".")).is_dir():
        raise Unusable(f"{file.name}: spec.script.workingDir {script['workingDir']} is not a folder")

    notes = [
        f"paths under {volume.mount_path} are used as they are. To map them, add {how_to_map.format(volume.name)}."
        for volume in spec.volumes or []
        if volume.name not in folders
        and not Path(volume.mount_path).is_relative_to(Path.cwd())  # as `init` mounts them
    ]
    if spec.lacks_output:
        notes.append(f"spec.output is not set, so the model and checkpoints go to {job.spec.output}.")
    if spec.runtime and not file.named_runtime:
        stand_in = f"{pod_spec.runtime.name} stands in for the runtime {spec.runtime}, which is not known here"
        notes.append(f"{stand_in}. To use it, add {how_to_add_runtime}.")
    if ignored := list(_ignored_fields(spec, pod_spec.accelerator)):
        notes.append(f"these fields mean nothing on this machine: {', '.join(ignored)}.")
    return LocalJob(job, run, pod_spec.accelerator, notes, file.runtimes)


def mounts_of(spec: JobSpec, folders: Mapping[str, Path]) -> Mounts:
    return {PurePosixPath(volume.mount_path): folders.get(volume.name) for volume in spec.volumes or []}


def _map_paths(written: JsonObject, mounts: Mounts) -> None:
    """Rewrites in place each field of a spec that may hold a path under a volume."""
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


def on_this_machine(text: str, mounts: Mounts) -> str:
    """Keeps a slash at the end, since the user's code may append a file's name to it."""
    mapped = _path_mapped(text, mounts)
    return f"{mapped}/" if text.endswith("/") and not mapped.endswith("/") else mapped


def _path_mapped(text: str, mounts: Mounts) -> str:
    path = PurePosixPath(posixpath.normpath(text))
    innermost = max(filter(path.is_relative_to, mounts), key=lambda mount: len(mount.parts), default=None)
    folder = mounts[innermost] if innermost else None
    return str(folder / path.relative_to(innermost)) if innermost and folder else text


def _word_mapped(word: str, mounts: Mounts) -> str:
    flag, equals, value = word.partition("=")
    return (
        f"{flag}={on_this_machine(value, mounts)}" if equals and flag.startswith("-") else on_this_machine(word, mounts)
    )


def _ignored_fields(spec: JobSpec, accelerator: str | None) -> Iterator[str]:
    written = spec.as_written()
    yield from (field for field in _ONLY_FOR_A_CLUSTER if field in written)
    if spec.pod_template:
        yield "podTemplate (except the trainer's env and GPUs)"
    for kind, amounts in written.get("resources", {}).items():
        yield from (f"resources.{kind}.{name}" for name in amounts if name != accelerator)
    yield from (f"env.{variable.name}.valueFrom" for variable in spec.env or [] if variable.value_from)
    for volume in written.get("volumes", []):
        fields = ("subPath", "readOnly", "parallelstore")
        yield from (f"volumes.{volume['name']}.{field}" for field in fields if field in volume)
