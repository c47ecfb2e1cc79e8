"""Writes a script's files, and settles the command that runs them."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PurePath
from typing import Self

from finetune_api.script import MAIN_FILE, Script
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.script.packages import Overlay

_INVOCATION_FILE = "invocation.json"
# These start a node's processes themselves.
_LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "torch.distributed.run", "torch.distributed.launch"}


@dataclass(frozen=True)
class Invocation:
    words: list[str]
    folder: str | None
    search_paths: dict[str, list[str]]
    """Folders that go first in PATH and PYTHONPATH."""
    is_for_each_process: bool

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        paths = {
            name: os.pathsep.join(filter(None, [*folders, given.get(name)]))
            for name, folders in self.search_paths.items()
        }
        # The safe path guards our own processes. A script expects to import what lies beside it.
        return {
            name: value
            for name, value in {"PYTHONUNBUFFERED": "1", **given, **paths}.items()
            if name != "PYTHONSAFEPATH"
        }

    def write(self, scratch: Path) -> None:
        (scratch / _INVOCATION_FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, scratch: Path) -> Self:
        return cls(**json.loads((scratch / _INVOCATION_FILE).read_text()))


def write_code(script: Script, folder: Path) -> None:
    files = dict(script.files or {})
    if script.source is not None:
        files[MAIN_FILE] = script.source
        try:
            compile(script.source.encode(), MAIN_FILE, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise InvalidInput(f"script.source is not valid Python: {error}.") from None
    folder.mkdir()
    for name, text in files.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
        except (FileExistsError, IsADirectoryError, NotADirectoryError):
            raise InvalidInput(f"script.files has a file and a folder of one name, in {name}.") from None
        if text.startswith("#!"):
            (folder / name).chmod(0o755)
    if script.working_dir and not (folder / script.working_dir).is_dir():
        raise InvalidInput(f"script.workingDir {script.working_dir} is not a folder.")


def invocation_for(script: Script, code: Path, overlay: Overlay | None, *, under_torchrun: bool) -> Invocation:
    python = overlay.python if overlay else Path(sys.executable)
    words = script.command or [str(python), str(code / MAIN_FILE)]
    has_code = bool(script.source or script.files)
    program = words[2] if words[1:2] == ["-m"] and words[2:] else PurePath(words[0]).name
    return Invocation(
        words=[*words, *(script.args or [])],
        folder=str(code / (script.working_dir or "")) if has_code or script.working_dir else None,
        search_paths={
            "PATH": [str(python.parent), str(Path(sys.executable).parent)],
            # For the image's own programs, which name its Python in their first line.
            "PYTHONPATH": [str(code), *([str(overlay.packages)] if overlay else [])],
        },
        is_for_each_process=under_torchrun and program not in _LAUNCHERS,
    )
