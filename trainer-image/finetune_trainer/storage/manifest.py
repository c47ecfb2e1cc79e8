"""A folder of files that never change. It counts once its manifest, which is written last, vouches for them."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from finetune_api.base import JsonObject, Record

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


class Damaged(Exception):
    """The message completes "the folder is not whole: ..."."""


class TooNew(Exception):
    pass


class _Version(Record):
    format_version: int


class SealedFile(Record):
    size: int
    sha256: str


class Manifest(_Version):
    files: dict[str, SealedFile]
    details: JsonObject
    details_sha256: str


def seal(folder: Path, details: JsonObject) -> None:
    files = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        flush(path)
        files[path.relative_to(folder).as_posix()] = SealedFile(size=path.stat().st_size, sha256=digest_of(path))
    manifest = Manifest(format_version=FORMAT_VERSION, files=files, details=details, details_sha256=digest(details))
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    flush(folder / MANIFEST)


def read_manifest(folder: Path) -> Manifest:
    """Checks the files' sizes, which is quick. `verify` reads them."""
    try:
        return check_manifest(
            (folder / MANIFEST).read_bytes(), str(folder), lambda name: (folder / name).stat().st_size
        )
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Damaged(f"{Path(error.filename).name} is missing") from None


def check_manifest(text: bytes, folder: str, size_of: Callable[[str], int | None]) -> Manifest:
    try:
        if (version := _Version.model_validate_json(text).format_version) > FORMAT_VERSION:
            raise TooNew(f"{folder} has format {version}, and this release reads {FORMAT_VERSION}")
        manifest = Manifest.model_validate_json(text)
    except ValidationError:
        raise Damaged(f"{MANIFEST} is cut short or damaged") from None
    if digest(manifest.details) != manifest.details_sha256:
        raise Damaged(f"{MANIFEST} has changed")
    for name, file in manifest.files.items():
        if (size := size_of(name)) != file.size:
            raise Damaged(f"{name} is missing" if size is None else f"{name} has {size} bytes, not {file.size}")
    return manifest


def verify(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    for name, file in manifest.files.items():
        if digest_of(folder / name) != file.sha256:
            raise Damaged(f"{name} has changed")
    return manifest


def remove(folder: Path) -> None:
    """The manifest goes first, so that a removal which is cut short leaves nothing that counts."""
    (folder / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush(path: Path) -> None:
    """Otherwise the manifest, or a rename, can reach the disk before the data does."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
