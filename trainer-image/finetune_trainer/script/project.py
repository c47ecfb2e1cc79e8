"""Unpacks the snapshot of a project folder on a node, and finds what pip must install for it."""

import hashlib
import io
import os
import tomllib
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune_api.job import Project
from finetune_api.names import PROJECT_FOLDER_VARIABLE, PROJECT_MOUNT
from finetune_trainer.runtime.errors import InvalidInput

_REQUIREMENTS, _PYPROJECT = "requirements.txt", "pyproject.toml"


@dataclass(frozen=True)
class Requirements:
    packages: Sequence[str] = ()
    file: str | None = None
    origin: str = "script.packages"
    """For messages."""


def unpack(project: Project, folder: Path) -> Requirements:
    parts = [Path(os.environ.get(PROJECT_FOLDER_VARIABLE, PROJECT_MOUNT), name) for name in project.part_names]
    content = b"".join(part.read_bytes() for part in parts if part.is_file())
    if hashlib.sha256(content).hexdigest() != project.digest:
        raise InvalidInput("The snapshot of script.project is missing or was changed. Start the job again with --code.")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for entry in archive.infolist():
            Path(archive.extract(entry, folder)).chmod(entry.external_attr >> 16 & 0o777)
    return requirements_in(folder)


def requirements_in(folder: Path) -> Requirements:
    """A project is built and installed only if its dependencies cannot be read, since many are no packages."""
    if (folder / _REQUIREMENTS).is_file():
        return Requirements(file=_REQUIREMENTS, origin=_REQUIREMENTS)
    if not (folder / _PYPROJECT).is_file():
        return Requirements()
    try:
        settings = tomllib.loads((folder / _PYPROJECT).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InvalidInput(f"{_PYPROJECT} is not valid TOML in UTF-8: {error}.") from None
    match settings:
        case {"project": {"dependencies": list(packages)}}:
            return Requirements(list(map(str, packages)), origin=_PYPROJECT)
        case {"project": {"dynamic": list(dynamic)}} if "dependencies" in dynamic:
            return Requirements(["."], origin=_PYPROJECT)
        case {"tool": {"poetry": {"dependencies": _}}}:
            return Requirements(["."], origin=_PYPROJECT)
    return Requirements()
