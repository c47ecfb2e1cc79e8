"""Sets a script up on its node: its files, its packages, and the command that runs it."""

import json
import logging
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from finetune_api.base import Record
from finetune_api.job import MAIN_FILE, Script
from finetune_api.names import SECRET_VARIABLE_PREFIX
from finetune_api.runtime import Launcher
from finetune_trainer.runtime.channel import KEPT_FOLDER
from finetune_trainer.runtime.errors import ExplainedError, InvalidInput
from finetune_trainer.script import project
from finetune_trainer.script.commands import under_mpi4py
from finetune_trainer.script.files import files_under
from finetune_trainer.script.startup import finetune_hooks
from finetune_trainer.script.startup.finetune_hooks import NODE_VARIABLE, Node

log = logging.getLogger(__name__)

CODE_FOLDER = "code"
_PIP = ["-m", "pip", "install", "--no-input", "--no-cache-dir", "--disable-pip-version-check", "--progress-bar=off"]
_UNREACHABLE = re.compile(r"Retrying \(Retry|connection broken|timed out|too many 5\d\d|HTTP error (429|5\d\d)", re.I)
_WRONG_REQUEST = re.compile(
    r"No matching distribution|ResolutionImpossible|Invalid requirement|Could not open req|User for |\b40[13]\b"
)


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


def install(wanted: project.Requirements, folder: Path, code: Path) -> Overlay:
    overlay = Overlay(folder)
    venv.create(folder, symlinks=True, with_pip=find_spec("pip") is None)
    below = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    (overlay.packages / "below.pth").write_text("".join(f"import site; site.addsitedir({path!a})\n" for path in below))
    log.info("Installing %s", ", ".join(filter(None, [wanted.file, *wanted.packages])))
    with subprocess.Popen(
        [overlay.python, *_PIP, *(["-r", wanted.file] if wanted.file else []), "--", *wanted.packages],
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
        raise failure(lines, wanted.origin)
    return overlay


def _installed(wanted: project.Requirements, folder: Path, code: Path) -> Overlay:
    """A restart in place keeps the packages, unless pip has built something among the code, which is written anew."""
    if (is_complete := folder / "complete").exists():
        return Overlay(folder)
    shutil.rmtree(folder, ignore_errors=True)
    before = set(files_under(code))
    overlay = install(wanted, folder, code)
    if set(files_under(code)) == before:
        is_complete.touch()
    return overlay


def failure(lines: Sequence[str], origin: str = "script.packages") -> ExplainedError:
    """pip says that a package does not exist also when it cannot reach the index, which is worth another attempt."""
    output = "\n".join(lines)
    errors = [line.split(":", 1)[1].strip() for line in lines if line.lower().startswith("error:")]
    cause = (errors or lines or ["it printed nothing"])[-1].rstrip(".")
    if _UNREACHABLE.search(output):
        return ExplainedError(f"pip could not reach its index: {cause}. Check the pod's network and PIP_INDEX_URL")
    if _WRONG_REQUEST.search(output):
        return InvalidInput(f"{origin}: {cause}. Check the name, and for a private index PIP_INDEX_URL.")
    return ExplainedError(f"pip could not install {origin}: {cause}")


class Invocation(Record):
    """The launcher's message to each rank: what to run, and where."""

    argv: list[str]
    folder: str | None
    search_paths: dict[str, list[str]]
    """Folders that go first in PATH and PYTHONPATH."""
    runs_for_each_rank: bool
    variables: dict[str, str]
    """Defaults, which the job's own replace."""

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        paths = {
            name: os.pathsep.join(filter(None, [*folders, given.get(name)]))
            for name, folders in self.search_paths.items()
        }
        # The safe path guards our own processes. A script expects to import what lies beside it.
        ours = "PYTHONSAFEPATH", SECRET_VARIABLE_PREFIX
        return {
            name: value for name, value in {**self.variables, **given, **paths}.items() if not name.startswith(ours)
        }


def prepare_code(script: Script, scratch: Path) -> Overlay | None:
    """Writes the script's files, and installs its packages."""
    code = scratch / CODE_FOLDER
    code.mkdir()
    own = project.unpack(script.project, code) if script.project else project.Requirements()
    _write_code(script, code)
    wanted = replace(own, packages=[*own.packages, *(script.packages or [])])
    return _installed(wanted, scratch / KEPT_FOLDER / "packages", code) if wanted.packages or wanted.file else None


def prepare_workspace(script: Script, scratch: Path, launcher: Launcher, accelerator: str | None) -> Invocation:
    code, overlay = scratch / CODE_FOLDER, prepare_code(script, scratch)
    has_code = script.source or script.files or script.project
    python = overlay.python if overlay else Path(sys.executable)
    nodes, rank, processes = (int(os.environ[f"PET_{name}"]) for name in ("NNODES", "NODE_RANK", "NPROC_PER_NODE"))
    master = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    runs_for_each_rank, must_join = (
        launcher != "plain",
        launcher in ("torchrun", "plain") and not script.independent_ranks,
    )
    node = Node(str(scratch), nodes, rank, processes, *master, runs_for_each_rank, must_join)
    argv = [*(script.command or [str(python), str(code / MAIN_FILE)]), *(script.args or [])]
    variables = {"PYTHONUNBUFFERED": "1", NODE_VARIABLE: json.dumps(node)}
    if accelerator is None and nodes * processes > 1 and node.must_join:
        variables["ACCELERATE_USE_CPU"] = "true"  # without it, accelerate and the Trainer ignore the other CPU ranks
    return Invocation(
        argv=under_mpi4py(argv) if launcher == "mpi" and find_spec("mpi4py") else argv,
        folder=str(code / (script.working_dir or "")) if has_code or script.working_dir else None,
        search_paths={
            "PATH": [str(python.parent), str(Path(sys.executable).parent)],
            # For the image's own programs, which name its Python in their first line.
            "PYTHONPATH": [
                str(Path(finetune_hooks.__file__).parent),
                str(code),
                *([str(code / "src")] if script.project and (code / "src").is_dir() else []),
                *([str(overlay.packages)] if overlay else []),
            ],
        },
        runs_for_each_rank=runs_for_each_rank,
        variables=variables,
    )


def _write_code(script: Script, folder: Path) -> None:
    files = dict(script.files or {})
    if script.source is not None:
        files[MAIN_FILE] = script.source
        try:
            compile(script.source.encode(), MAIN_FILE, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise InvalidInput(f"script.source is not valid Python: {error}.") from None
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
