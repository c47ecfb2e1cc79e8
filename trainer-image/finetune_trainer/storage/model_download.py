"""Downloads a model from a bucket, and refuses one that is incomplete."""

import contextlib
import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from finetune_api.names import SETTINGS_FILE
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.base import FileInfo, in_write_order, is_unfinished
from finetune_trainer.storage.bucket import PARTIAL_PREFIX, Bucket

_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
# sentence-transformers keeps a model's pooling in a subfolder.
_NEEDED = re.compile(r"[^/]+|[0-9]+_\w+/config\.json")
_NO_WEIGHTS = (".json", ".txt", ".md", ".model", ".py")


def download_model(url: str, destination: Path, *, with_subfolders: bool = True) -> None:
    """Fills a new or empty folder, and leaves it as it was unless the complete model arrives."""
    bucket = Bucket.at(url)
    objects = model_objects(bucket, with_subfolders)
    is_new = not destination.exists()
    try:
        destination.mkdir(parents=True, exist_ok=True)
        if any(not entry.name.startswith(PARTIAL_PREFIX) for entry in destination.iterdir()):
            raise InvalidInput(f"{destination} is not empty. Choose another folder.")
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=destination) as scratch:
            draft = Path(scratch)
            for name, path in {name: bucket.place(name, draft) for name in objects}.items():
                bucket.download(name, path)
            check_copy(bucket, objects, draft, with_subfolders)
            for name in in_write_order(entry.name for entry in draft.iterdir()):
                (draft / name).rename(destination / name)
    except OSError as error:
        raise InvalidInput(f"{destination} cannot be written: {error.strerror}.") from None
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # it has the model
                destination.rmdir()


def check_copy(bucket: Bucket, objects: dict[str, FileInfo], copy: Path, with_subfolders: bool = True) -> None:
    if model_objects(bucket, with_subfolders) != objects:
        raise InvalidInput(f"The model {bucket} changed while it was downloaded. Try again.")
    if missing := _missing_part(copy, objects if with_subfolders else bucket.list()):
        raise InvalidInput(f"The model {bucket} is incomplete: {missing}.")


def model_objects(bucket: Bucket, with_subfolders: bool = True) -> dict[str, FileInfo]:
    found = bucket.list()
    objects = {name: stored for name, stored in found.items() if with_subfolders or _NEEDED.fullmatch(name)}
    if is_unfinished(objects):
        raise InvalidInput(f"The model {bucket} is incomplete: its upload is in progress, or was interrupted.")
    if "config.json" not in found and f"model/{SETTINGS_FILE}" in found:
        raise InvalidInput(f"{bucket} is not a model. Did you mean {bucket / 'model'}?")
    if not objects:
        raise InvalidInput(f"There is no model at {bucket}: no such folder, or no files in it.")
    return objects


def exported_files(settings: bytes) -> list[str]:
    """The `files` of a `finetune.json`."""
    match _parse(settings):
        case {"files": list(files)}:
            return list(map(str, files))
    return []


def _missing_part(folder: Path, names: Collection[str]) -> str | None:
    """Checks a model against its own file lists, since one that was uploaded by hand has no marker."""
    needed = exported_files((folder / SETTINGS_FILE).read_bytes()) if SETTINGS_FILE in names else []
    if index := next((name for name in _INDEXES if name in names), None):
        match _parse((folder / index).read_bytes()):
            case {"weight_map": dict(shards)}:
                needed += map(str, shards.values())
    present = {*names, *(name.partition("/")[0] for name in names)}
    if missing := [name for name in needed if name not in present]:
        return f"{missing[0]} is missing"
    if "config.json" in names and all(PurePosixPath(name).suffix in _NO_WEIGHTS for name in names):
        match _parse((folder / "config.json").read_bytes()):
            case {"model_type": _}:
                return "it has no weights"
    return None


def _parse(content: bytes) -> object:
    try:
        return json.loads(content)
    except ValueError:
        return None
