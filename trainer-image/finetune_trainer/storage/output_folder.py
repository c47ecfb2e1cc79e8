"""Finds out, before any training, whether the output folder can be written."""

import os
import tempfile
from pathlib import Path

from finetune_trainer.runtime.errors import InvalidInput


def open_output_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-").close()
    except OSError as error:
        raise InvalidInput(f"The output {folder} cannot be written by UID {os.geteuid()}: {error.strerror}.") from None
