"""Builds a valid FineTuneJob from a job file, as `kubectl apply` would read it, or from the arguments of `train`."""

import hashlib
import os
import secrets
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import resources
from numbers import Real
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from finetune_api import FineTuneJob, FineTuneRuntime, names
from finetune_api.base import JsonObject, Model
from finetune_api.job import JobSpec
from finetune_api.kubectl_yaml import MAX_BYTES, InvalidYaml, parse_documents
from finetune_api.messages import one_line
from finetune_api.runs import UNKNOWN_VARIABLE, has_unknown_variable, slug
from finetune_api.validation import InvalidResource, M, parse
from finetune_client.errors import Unusable
from finetune_client.types import Runtime

_KUBEFLOW_RESOURCES = {"gpu": "nvidia.com/gpu"}
_MAX_DEPTH = 8
_MOST_GENERATED = 57


@dataclass(frozen=True)
class JobFile:
    name: str
    job: FineTuneJob
    runtimes: list[FineTuneRuntime]
    """Those that the user gave, and the bundled ones that they do not replace."""
    other_kinds: tuple[str, ...] = ()
    """Of the file's objects beside the job."""

    @property
    def named_runtime(self) -> FineTuneRuntime | None:
        """The one in `spec.runtime`, if that is set and known here."""
        return next((runtime for runtime in self.runtimes if runtime.metadata.name == self.job.spec.runtime), None)


def read_job_file(
    file: BinaryIO, runtime_files: Sequence[BinaryIO] = (), edit: Callable[[JsonObject], JsonObject] | None = None
) -> JobFile:
    """Other objects in the file, such as a claim, are ignored. `edit` changes the job before it is validated."""
    objects = _objects_in(file)
    jobs = [document for document in objects if document.get("kind") == "FineTuneJob"]
    if len(jobs) != 1:
        raise Unusable(f"{file.name}: needs one object of the kind FineTuneJob, but holds {_kinds(objects)}")
    own = _runtimes_among(objects, file.name)
    job = as_created(edit(jobs[0]) if edit else jobs[0], file.name, in_one_line=bool(edit))
    added = [runtime for runtime_file in runtime_files for runtime in _read_runtime_file(runtime_file)]
    if added and not job.spec.runtime and not any(runtime.spec.default for runtime in added):
        known = " or ".join(sorted({runtime.metadata.name for runtime in added}))
        raise Unusable(f"{file.name}: --runtime adds no default runtime, so set spec.runtime to {known}")
    taken = {runtime.spec.accelerator for runtime in [*own, *added] if runtime.spec.default}
    bundled = [_demoted(runtime) if runtime.spec.accelerator in taken else runtime for runtime in bundled_runtimes()]
    runtimes = {runtime.metadata.name: runtime for runtime in [*bundled, *own, *added]}
    others = tuple(str(document.get("kind")) for document in objects if document is not jobs[0])
    return JobFile(file.name, job, list(runtimes.values()), others)


def bundled_runtimes() -> list[FineTuneRuntime]:
    content = (resources.files("finetune_client") / "runtimes.yaml").read_bytes()
    return [parse(FineTuneRuntime, document) for document in parse_documents(content)]


def with_bundled(runtimes: Sequence[Runtime | FineTuneRuntime]) -> list[FineTuneRuntime]:
    by_name = {runtime.metadata.name: runtime for runtime in [*bundled_runtimes(), *map(_as_resource, runtimes)]}
    return [by_name[name] for name in sorted(by_name)]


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


def _demoted(runtime: FineTuneRuntime) -> FineTuneRuntime:
    return runtime.model_copy(update={"spec": runtime.spec.model_copy(update={"default": False})})


def _read_runtime_file(file: BinaryIO) -> list[FineTuneRuntime]:
    objects = _objects_in(file)
    if not (runtimes := _runtimes_among(objects, file.name)):
        raise Unusable(f"{file.name}: needs an object of the kind FineTuneRuntime, but holds {_kinds(objects)}")
    return runtimes


def _objects_in(file: BinaryIO) -> list[JsonObject]:
    """A List, in which `kubectl get` prints several objects, stands for its items."""
    try:
        documents = parse_documents(file.read(MAX_BYTES + 1))
    except InvalidYaml as error:
        raise Unusable(f"{file.name}: {error}") from None
    objects: list[JsonObject] = []
    for document in documents:
        match document:
            case {"kind": "List", "items": list(items)}:
                objects += (item for item in items if isinstance(item, dict))
            case dict():
                objects.append(document)
    return objects


def _kinds(objects: Sequence[JsonObject]) -> str:
    return ", ".join(str(document.get("kind", "an object with no kind")) for document in objects) or "none"


def _runtimes_among(objects: Sequence[JsonObject], file_name: str) -> list[FineTuneRuntime]:
    return [
        _parse(FineTuneRuntime, document, f"{file_name}: object {number}" if objects[1:] else file_name)
        for number, document in enumerate(objects, 1)
        if document.get("kind") == "FineTuneRuntime"
    ]


def as_created(document: JsonObject, file_name: str, *, in_one_line: bool) -> FineTuneJob:
    """Like the API server, drops a status and gives a UID. This one is the same every time."""
    named = _named({key: value for key, value in document.items() if key != "status"})
    job = _parse(FineTuneJob, named, file_name, in_one_line=in_one_line)
    _check_variables(job, f"{file_name}: ")
    digest = hashlib.sha256(f"{job.metadata.namespace}/{job.metadata.name}".encode()).digest()
    created = {"uid": job.metadata.uid or str(uuid.UUID(bytes=digest[:16])), "deletion_timestamp": None}
    return job.model_copy(update={"metadata": job.metadata.model_copy(update=created)})


def _parse(model: type[M], document: JsonObject, place: str, *, in_one_line: bool = False) -> M:
    try:
        return parse(model, document)
    except InvalidResource as error:
        problems = f" {one_line(str(error))}" if in_one_line else "".join(f"\n  {one}" for one in error.problems[:20])
        raise Unusable(f"{place} is not a valid {model.__name__}:{problems}") from None


def build_document(name: str, fields: Mapping[str, object], other_fields: Mapping[str, object]) -> JsonObject:
    """Both hold fields of the spec. None stands for one that is not set."""
    given = {field: value for field, value in fields.items() if value is not None}
    if twice := sorted(given.keys() & other_fields.keys()):
        raise Unusable(f"spec sets {twice[0]}, which another argument sets too.")
    spec = {**given, **other_fields}
    return {"apiVersion": names.API_VERSION, "kind": "FineTuneJob", "metadata": {"name": name}, "spec": spec}


def checked(job: object) -> FineTuneJob:
    try:
        valid = parse(FineTuneJob, _named(as_json(job)))
    except InvalidResource as error:
        raise Unusable(f"The job is not valid: {error}") from None
    _check_variables(valid, "The job is not valid: ")
    return valid


def checked_folders(folders: object, argument: str) -> dict[str, Path]:
    if not isinstance(folders, Mapping):
        raise Unusable(f"{argument} gives a folder for each name, such as {{'data': '~/data'}}.")
    resolved = {name: Path(folder).expanduser().resolve() for name, folder in folders.items()}
    for name, folder in resolved.items():
        if not folder.is_dir():
            raise Unusable(f"{argument} gives {folder} for {name}, which is not a folder.")
    return resolved


def folders_used_by(spec: JobSpec, folders: Mapping[str, Path]) -> dict[str, Path]:
    """Of the folders that stand for volumes, those of the volumes that this job mounts."""
    return {volume.name: folders[volume.name] for volume in spec.volumes or [] if volume.name in folders}


def _named(document: Any) -> Any:
    """Completes a `generateName`, as the API server would."""
    match document:
        case {"metadata": {"generateName": str(start), **others}} if not others.get("name"):
            name = start[:_MOST_GENERATED] + secrets.token_hex(3)
            return {**document, "metadata": others | {"generateName": start, "name": name}}
    return document


def _check_variables(job: FineTuneJob, place: str) -> None:
    """Not a rule of the model, by which the operator must also read the jobs that an earlier release stored."""
    if has_unknown_variable(job.spec.output):
        raise Unusable(f"{place}spec.output {UNKNOWN_VARIABLE}.")


def generated_name(stem: object) -> str:
    return f"{slug(str(stem), 40) or 'job'}-{secrets.token_hex(3)}"


def as_resources(amounts: object) -> object:
    """Kubeflow's flat amounts are limits, which Kubernetes then also reserves."""
    if not isinstance(amounts, Mapping) or amounts.keys() & {"limits", "requests"}:
        return amounts
    return {"limits": {_KUBEFLOW_RESOURCES.get(name, name): amount for name, amount in amounts.items()}}


def as_env(variables: object) -> object:
    if not isinstance(variables, Mapping):
        return variables
    if unset := [name for name, value in variables.items() if value is None]:
        raise Unusable(f"env gives None for {unset[0]}, where it needs a string.")
    return [{"name": name, "value": value} for name, value in variables.items()]


def with_paths(value: object, node_path: Callable[[str], str], depth: int = 0) -> Any:
    """Keeps the arguments' types. Any other, and a list that holds itself, are left for packing to judge."""
    if type(value) is str:
        return node_path(value)
    if isinstance(value, PurePath):
        return type(value)(node_path(str(value)))
    if isinstance(value, Mapping) and (depth == 0 or (depth < _MAX_DEPTH and type(value) is dict)):
        return {key: with_paths(item, node_path, depth + 1) for key, item in value.items()}
    if depth < _MAX_DEPTH and isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(with_paths(item, node_path, depth + 1) for item in value)
    return value


def as_json(value: object) -> Any:
    match value:
        case Model():
            return value.as_written()
        case Mapping():
            return {key: as_json(item) for key, item in value.items() if item is not None}
        case list() | tuple():
            return list(map(as_json, value))
        case os.PathLike():
            return os.fspath(value)
        case Real() if hasattr(value, "item"):  # a NumPy number, as from `logspace`
            return value.item()
    return value
