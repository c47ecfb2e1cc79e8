"""Sets a script up on its node: its files, its packages, its output folder, and the command that runs it."""

import logging
import os
import re
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePath

from finetune_api.base import Record, is_bucket_url
from finetune_api.job import MAIN_FILE, Script
from finetune_api.names import MODEL_FOLDER
from finetune_trainer.runtime.errors import ExplainedError, InvalidInput
from finetune_trainer.storage.sync import BucketSync
from finetune_trainer.storage.volume import Volume

log = logging.getLogger(__name__)

_PIP = ["-m", "pip", "install", "--no-input", "--no-cache-dir", "--disable-pip-version-check", "--progress-bar=off"]
_UNREACHABLE = re.compile(r"Retrying \(Retry|connection broken|timed out|too many 5\d\d|HTTP error (429|5\d\d)", re.I)
_WRONG_REQUEST = re.compile(r"No matching distribution|ResolutionImpossible|Invalid requirement|User for |\b40[13]\b")
_LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "torch.distributed.run", "torch.distributed.launch"}


@dataclass(frozen=True)
class Overlay:
    """A virtual environment that also sees the packages of this one."""

    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "bin/python"

    @property
    def packages(self) -> Path:
        return Path(sysconfig.get_path("purelib", "venv", {"base": str(self.folder)}))


def install(requirements: Sequence[str], folder: Path, code: Path) -> Overlay:
    overlay = Overlay(folder)
    venv.create(folder, symlinks=True, with_pip=find_spec("pip") is None)
    below = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    (overlay.packages / "below.pth").write_text("".join(f"import site; site.addsitedir({path!a})\n" for path in below))
    log.info("Installing %s", ", ".join(requirements))
    with subprocess.Popen(
        [overlay.python, *_PIP, "--", *requirements],
        cwd=code,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as pip:
        assert pip.stdout
        lines = []
        for line in pip.stdout:
            if not line.startswith("Requirement already satisfied"):
                lines.append(line.rstrip())
                log.info("pip: %s", lines[-1])
    if pip.returncode:
        raise failure(lines)
    return overlay


def failure(lines: Sequence[str]) -> ExplainedError:
    """pip says that a package does not exist also when it cannot reach the index, which is worth another attempt."""
    output = "\n".join(lines)
    errors = [line.split(":", 1)[1].strip() for line in lines if line.lower().startswith("error:")]
    cause = (errors or lines or ["it printed nothing"])[-1].rstrip(".")
    if _UNREACHABLE.search(output):
        return ExplainedError(f"pip could not reach its index: {cause}. Check the pod's network and PIP_INDEX_URL")
    if _WRONG_REQUEST.search(output):
        return InvalidInput(f"script.packages: {cause}. Check the name, and for a private index PIP_INDEX_URL.")
    return ExplainedError(f"pip could not install script.packages: {cause}")


class ScriptOutput:
    """The folder that a script writes to. With an output in a bucket, it is the node's own copy."""

    def __init__(self, location: str, scratch: Path) -> None:
        is_mounted = location and not is_bucket_url(location)
        self.folder = Path(location).absolute() if is_mounted else scratch / "output"
        self._location = str(self.folder) if is_mounted else location.rstrip("/")
        self.upload: Callable[[], None] = lambda: None

    def restore(self) -> None:
        Volume(self.folder).check_writable()
        if is_bucket_url(self._location):
            sync = BucketSync(self._location, self.folder)
            sync.restore()
            self.upload = sync.publish

    @property
    def model(self) -> str | None:
        is_kept = self._location and any((self.folder / MODEL_FOLDER).glob("*"))
        return f"{self._location}/{MODEL_FOLDER}" if is_kept else None


class Invocation(Record):
    """The launcher's message to each rank: what to run, and where."""

    argv: list[str]
    folder: str | None
    search_paths: dict[str, list[str]]
    """Folders that go first in PATH and PYTHONPATH."""
    runs_for_each_rank: bool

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


def starts_own_processes(script: Script) -> bool:
    argv = script.command or ["python"]
    return (argv[2] if argv[1:2] == ["-m"] and argv[2:] else PurePath(argv[0]).name) in _LAUNCHERS


def prepare_workspace(script: Script, scratch: Path, runs_for_each_rank: bool) -> Invocation:
    code = scratch / "code"
    _write_code(script, code)
    overlay = install(script.packages, scratch / "packages", code) if script.packages else None
    python = overlay.python if overlay else Path(sys.executable)
    return Invocation(
        argv=[*(script.command or [str(python), str(code / MAIN_FILE)]), *(script.args or [])],
        folder=str(code / (script.working_dir or "")) if script.source or script.files or script.working_dir else None,
        search_paths={
            "PATH": [str(python.parent), str(Path(sys.executable).parent)],
            # For the image's own programs, which name its Python in their first line.
            "PYTHONPATH": [str(code), *([str(overlay.packages)] if overlay else [])],
        },
        runs_for_each_rank=runs_for_each_rank,
    )


def _write_code(script: Script, folder: Path) -> None:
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
