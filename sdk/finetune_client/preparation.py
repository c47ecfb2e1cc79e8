"""From a job as it was given, and the options beside it, to the jobs that are started."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypedDict

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject
from finetune_client.backends.base import Inputs, NewClaims
from finetune_client.errors import Unusable
from finetune_client.grid import Axis, grid_jobs
from finetune_client.job_input import as_json, checked, checked_folders
from finetune_client.overrides import Override, overridden
from finetune_client.transfer import tables
from finetune_client.transfer.project import Snapshot, with_command, with_snapshot


class SubmitOptions(TypedDict, total=False):
    overrides: Mapping[str, object] | None
    code: str | os.PathLike[str] | None
    command: Sequence[str] | None
    upload: Mapping[str, str | os.PathLike[str]] | None
    create_claims: str | None
    storage_class: str | None
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"]
    force: bool


@dataclass(frozen=True)
class Changes:
    overrides: Sequence[Override] = ()
    axes: Sequence[Axis] = ()
    project: Path | None = None
    command: Sequence[str] = ()
    name: str | None = None
    folders: Mapping[str, Path] = field(default_factory=dict)
    """Those that stand for volumes."""

    def __bool__(self) -> bool:
        return bool(self.overrides or self.axes or self.project or self.name)

    def edit(self, document: JsonObject) -> JsonObject:
        """Comes before validation, since a required field may be in the options alone."""
        if not isinstance(spec := document.get("spec", {}), dict) or not isinstance(document.get("metadata", {}), dict):
            return document
        spec = with_command(spec, self.command) if self.project else spec
        # Each of the grid's jobs sets these again. A value that removes something could not be given twice.
        firsts = [value for axis in self.axes if all(one.value is not None for one in axis) for value in axis[:1]]
        spec = overridden(spec, [*self.overrides, *firsts])
        named = {"metadata": document.get("metadata", {}) | {"name": self.name}} if self.name else {}
        return document | {"spec": spec} | named

    def jobs_of(self, edited: FineTuneJob) -> tuple[list[FineTuneJob], Snapshot | None]:
        job, snapshot = with_snapshot(edited, self.project, self.folders) if self.project else (edited, None)
        return grid_jobs(job, self.axes) if self.axes else [job], snapshot


def uploaded_folders(options: SubmitOptions) -> dict[str, Path]:
    return checked_folders(options.get("upload") or {}, "upload")


@contextlib.contextmanager
def prepared(
    job: object, grid: Mapping[str, Iterable[object]], options: SubmitOptions, own_folders: dict[str, Path]
) -> Iterator[tuple[list[FineTuneJob], Inputs]]:
    """For the arguments of the Client, whose `own_folders` stand for volumes too. Tables are in temporary files."""
    if unknown := options.keys() - SubmitOptions.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    code, command, size = options.get("code"), options.get("command"), options.get("create_claims")
    if isinstance(command, str) or (command and not code):
        raise Unusable("command is a list such as ['python', 'train.py'], and needs a project folder as code.")
    axes = [[Override.of(path, as_json(value)) for value in values] for path, values in grid.items()]
    if any(tables.is_table(one.value) for axis in axes for one in axis):
        raise Unusable("A grid's values cannot be DataFrames or Datasets. Submit a job for each.")
    overrides = [Override.of(path, as_json(value)) for path, value in (options.get("overrides") or {}).items()]
    project, folders = Path(code).expanduser() if code else None, uploaded_folders(options)
    changes = Changes(overrides, axes, project, as_json(command or ()), folders=own_folders | folders)
    claims = (
        NewClaims(size, options.get("storage_class"), options.get("access_mode", "ReadWriteMany")) if size else None
    )
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        valid, files = _validated(job, changes, Path(scratch))
        jobs, snapshot = changes.jobs_of(valid)
        yield jobs, Inputs(folders, files, snapshot, claims, options.get("force", False))


def _validated(job: object, changes: Changes, scratch: Path) -> tuple[FineTuneJob, dict[str, Path]]:
    """Also returns the files of its DataFrames and Datasets, by the locations that the job has for them."""
    document = as_json(tables.with_locations(job, lambda _, table: table))  # refuses a DatasetDict while it is one
    document = changes.edit(document) if changes and isinstance(document, dict) else document
    folder, files = tables.folder_for(checked(tables.with_locations(document, lambda *_: "table")).spec), {}

    def store(data_field: str, table: object) -> str:
        name = tables.write(data_field, table, file := scratch / f"{uuid.uuid4().hex}.parquet")
        files[location := f"{folder}/{name}"] = file
        return location

    return checked(tables.with_locations(document, store)), files
