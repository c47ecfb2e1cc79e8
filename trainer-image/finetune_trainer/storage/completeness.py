"""Whether a folder in a bucket is whole. A bucket cannot rename, so a folder is marked while it changes."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from finetune_api.names import SETTINGS_FILE

UNFINISHED = ".unfinished"
# Programs that know nothing of the mark take a folder for a model or a checkpoint by these.
_SIGNS = ("trainer_state.json", "manifest.json", "adapter_config.json", "config.json", SETTINGS_FILE)
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_NO_WEIGHTS = (".json", ".txt", ".md", ".model", ".py")


def is_sign(name: str) -> bool:
    return PurePosixPath(name).name in _SIGNS


def in_order_of_writing(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (is_sign(name), name))


def in_order_of_removal(names: Iterable[str]) -> list[str]:
    return in_order_of_writing(names)[::-1]


def is_unfinished(names: Iterable[str]) -> bool:
    return any(PurePosixPath(name).name == UNFINISHED for name in names)


def exported_files(settings: bytes) -> list[str]:
    match _parse(settings):
        case {"files": list(files)}:
            return list(map(str, files))
    return []


def lack_of(folder: Path, names: Collection[str]) -> str | None:
    """What a downloaded model lacks by its own account. One that was uploaded by hand has no mark to go by."""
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
