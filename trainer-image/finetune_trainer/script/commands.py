"""Reads a script's command: whether it starts its own ranks, and why it cannot be started."""

import contextlib
import errno
import itertools
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from finetune_trainer.script.startup.finetune_hooks import launcher_of

SHELLS = ("sh", "bash", "dash", "zsh", "ash", "ksh")
# Words that may stand before a program's name, with their options, variables and durations.
_PREFIX = re.compile(
    r"(.*/)?(env|exec|time|timeout|nohup|nice|stdbuf|command|uv|poetry|run|then|else|do|if|[{!])|-.*|\w+=.*|[0-9.]+[smhd]?",
    re.DOTALL,
)


def starts_own_processes(argv: Sequence[str]) -> bool:
    """Whether torchrun, `accelerate launch` or deepspeed is the command, or is in the command line of a shell."""
    words = list(itertools.dropwhile(_PREFIX.fullmatch, argv))
    if not words or PurePath(words[0]).name not in SHELLS:
        return launcher_of(words) is not None
    lines = (line for option, line in itertools.pairwise(words) if re.fullmatch(r"-[a-z]*c[a-z]*", option))
    return any(starts_own_processes(command) for line in lines for command in _simple_commands(line))


def under_mpi4py(argv: Sequence[str]) -> list[str]:
    """Without `-m mpi4py`, a Python rank that raises waits for the others in MPI_Finalize, for ever."""
    program = len(argv) - len(list(itertools.dropwhile(_PREFIX.fullmatch, argv)))
    if program == len(argv) or not re.fullmatch(r"python[0-9.]*", PurePath(argv[program]).name):
        return list(argv)
    code = program + 1
    while code < len(argv) and re.fullmatch("-[WX].*|-[^mc]+", argv[code]):
        code += 2 if argv[code] in ("-W", "-X") else 1
    is_understood = code < len(argv) and (argv[code] in ("-m", "-c") or not argv[code].startswith("-"))
    if not is_understood or list(argv[code : code + 2]) == ["-m", "mpi4py"]:
        return list(argv)
    return [*argv[:code], "-m", "mpi4py", *argv[code:]]


def _simple_commands(line: str) -> Iterator[list[str]]:
    without_comments = re.sub(r"(?m)(^|\s)#[^'\"\n]*$|^\s*#.*", r"\1", line.replace("\\\n", " "))
    without_substitutions = re.sub(r"\$\([^()]*\)", "$_", without_comments)
    lexer = shlex.shlex(without_substitutions, posix=True, punctuation_chars=";&|()\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    with contextlib.suppress(ValueError):  # an open quote, as in a here-document
        for is_separator, words in itertools.groupby(lexer, lambda word: not word.strip(";&|()\n")):
            yield [] if is_separator else list(words)


def why_not_started(program: str, folder: str | None, error: OSError) -> str:
    """For a script whose interpreter is missing, the system says that the script itself is."""
    path = Path(folder or "", program) if "/" in program else Path(shutil.which(program) or "/nonexistent")
    with contextlib.suppress(OSError), path.open("rb") as file:
        first = file.readline(256)
        if first.startswith(b"#!") and first.endswith(b"\r\n"):
            return "it has Windows line ends (CRLF). Save it with LF"
        if first.startswith(b"#!") and error.errno == errno.ENOENT:
            return f"its interpreter {first[2:].decode(errors='replace').strip()} does not exist"
        if error.errno == errno.ENOEXEC:
            return "it does not begin with #! and an interpreter. Add that, with no byte order mark before it"
        if error.errno == errno.EACCES:
            return "it is not executable. Use chmod +x, or put its interpreter first in the command"
    return str(error.strerror)
