"""Installs a script's packages over those that are there, which stay untouched and need no second download."""

import logging
import re
import site
import subprocess
import sysconfig
import venv
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from finetune_trainer.runtime.errors import ExplainedError, InvalidInput

log = logging.getLogger(__name__)

_PIP = ["-m", "pip", "install", "--no-input", "--no-cache-dir", "--disable-pip-version-check", "--progress-bar=off"]
_UNREACHABLE = re.compile(r"Retrying \(Retry|connection broken|timed out|too many 5\d\d|HTTP error (429|5\d\d)", re.I)
_WRONG_REQUEST = re.compile(r"No matching distribution|ResolutionImpossible|Invalid requirement|User for |\b40[13]\b")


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
