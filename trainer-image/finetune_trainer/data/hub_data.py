"""Fetches `hf://owner/name[/config][:split]`, as Arrow files."""

import re
from pathlib import Path

from finetune_trainer.data.locations import Purpose, choose_split
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage import hub
from finetune_trainer.storage.cache import Cache

_ADDRESS = re.compile(r"hf://(?:datasets/)?(?P<name>\w[\w.-]*/[\w.-]+)(?:/(?P<config>[^/:]+))?(?::(?P<split>[\w.]+))?")
_KIND = "datasets"


def fetch_files(location: str, purpose: Purpose, cache: Cache) -> list[Path]:
    address = _ADDRESS.fullmatch(location)
    if not address:
        raise InvalidInput(f"data.{purpose} is {location}, which is not of the form hf://owner/name[/config][:split].")
    key = [location, purpose]
    if entry := cache.get(_KIND, key):
        return sorted(entry.glob("*.arrow"))
    files = hub.fetch("data set", location, lambda: _download(purpose, **address.groupdict()))
    cache.put(_KIND, key, {f"{number:05}.arrow": file for number, file in enumerate(files)})
    return files


def _download(purpose: Purpose, name: str, config: str | None, split: str | None) -> list[Path]:
    import datasets  # which takes a second, and most jobs do not need

    datasets.disable_progress_bars()
    splits = datasets.load_dataset(name, config)
    if split and split not in splits:
        raise InvalidInput(f"The data set {name} has no split {split}. It has {', '.join(splits)}.")
    chosen = [split] if split else choose_split(list(splits), purpose, f"the data set {name}")
    return [Path(file["filename"]) for part in chosen for file in splits[part].cache_files]
