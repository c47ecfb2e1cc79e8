"""The manifest of an immutable folder, such as a checkpoint or a cache entry.

It lists every file with its size and checksum, and is written last. So a folder is complete exactly when it agrees
with its manifest, on any file system and in a bucket.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import ValidationError

from finetune_api.base import JsonObject, Record

MANIFEST = "manifest.json"
FORMAT_VERSION = 2
"""The latest that can be read. Only a sharded checkpoint has it, so that earlier releases can read all else."""


class Incomplete(Exception):
    """A file is missing or damaged. The message names it."""


class UnsupportedFormat(Exception):
    """A later release wrote the folder."""


class Versioned(Record):
    format_version: int


class FileEntry(Record):
    size: int
    sha256: str


class Manifest(Versioned):
    files: dict[str, FileEntry]
    details: JsonObject
    details_sha256: str


def write_manifest(folder: Path, details: JsonObject) -> None:
    write_manifest_of(entries_of(folder, files_in(folder)), folder, details)


def entries_of(folder: Path, names: Iterable[str]) -> dict[str, FileEntry]:
    files = {}
    for name in names:
        fsync(folder / name)
        files[name] = FileEntry(size=(folder / name).stat().st_size, sha256=file_digest(folder / name))
    return files


def write_manifest_of(files: dict[str, FileEntry], folder: Path, details: JsonObject, version: int = 1) -> None:
    manifest = Manifest(format_version=version, files=files, details=details, details_sha256=json_digest(details))
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    fsync(folder / MANIFEST)


def parse_manifest(content: bytes | None, sizes: Mapping[str, int] | None = None) -> Manifest:
    """Also checks the sizes of the folder's files, which is quick. `verify` checks their content."""
    if content is None:
        raise Incomplete(f"{MANIFEST} is missing")
    try:
        if (version := Versioned.model_validate_json(content).format_version) > FORMAT_VERSION:
            raise UnsupportedFormat(f"has format {version}, and this release reads {FORMAT_VERSION}")
        manifest = Manifest.model_validate_json(content)
    except ValidationError:
        raise Incomplete(f"{MANIFEST} is truncated or damaged") from None
    if json_digest(manifest.details) != manifest.details_sha256:
        raise Incomplete(f"{MANIFEST} has changed")
    for name, file in manifest.files.items():
        if sizes is not None and (size := sizes.get(name)) != file.size:
            raise Incomplete(f"{name} is missing" if size is None else f"{name} has {size} bytes, not {file.size}")
    return manifest


def verify(folder: Path) -> Manifest:
    """Reads every byte of a local folder, and raises Incomplete unless it agrees with its manifest."""
    sizes = {name: (folder / name).stat().st_size for name in files_in(folder)}
    manifest = parse_manifest((folder / MANIFEST).read_bytes() if MANIFEST in sizes else None, sizes)
    verify_files(folder, manifest, manifest.files)
    return manifest


def verify_files(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        if not (name in manifest.files and (folder / name).is_file()):
            raise Incomplete(f"{name} is missing")
        if file_digest(folder / name) != manifest.files[name].sha256:
            raise Incomplete(f"{name} has changed")


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fsync(path: Path) -> None:
    """Otherwise the manifest, or a rename, can reach the disk before the data does."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
