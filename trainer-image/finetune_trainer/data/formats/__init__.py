"""The data formats. A new one is a file here and a line in `_READERS`."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from finetune_trainer.data.formats.json_files import read_json
from finetune_trainer.data.record import Record
from finetune_trainer.data.text_file import COMPRESSED_SUFFIXES
from finetune_trainer.errors import InvalidInput

_READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
}


def read_records(path: Path) -> Iterator[Record]:
    _check_is_file(path)
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in COMPRESSED_SUFFIXES]
    reader = _READERS.get(suffixes[-1]) if suffixes else None
    if reader is None:
        raise InvalidInput(
            f"{path} is not in a format that can be read. The name must end in {', '.join(_READERS)}, "
            f"which {', '.join(COMPRESSED_SUFFIXES)} may follow."
        )
    return reader(path)


def _check_is_file(path: Path) -> None:
    try:
        if path.is_file():
            return
        if path.exists():
            raise InvalidInput(f"The data {path} is not a file.")
        nearest = next(parent for parent in path.absolute().parents if parent.is_dir())
        names = sorted(entry.name for entry in nearest.iterdir())
    except PermissionError:
        raise InvalidInput(f"{path} cannot be reached by UID {os.geteuid()}.") from None
    listing = ", ".join(names[:8]) + (", ..." if names[8:] else "")
    raise InvalidInput(f"The data file {path} does not exist. {nearest} holds {listing or 'nothing'}.")
