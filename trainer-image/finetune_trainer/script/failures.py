"""Works out why a script's command failed, from its exit code and the end of its standard error."""

import re
import signal
from dataclasses import dataclass
from pathlib import PurePath

from finetune_api import messages
from finetune_trainer.runtime.errors import LOST_PEER, LOST_PEER_ERRORS, NO_MEMORY, describe_exit, first_line

TRACEBACK_HEADER = "Traceback (most recent call last):"
MPI_ABORT = "application called MPI_Abort"
_ABORT_CODE = re.compile(rf"Abort\((-?\d+)\) on node .*{MPI_ABORT}")
# MPICH's words when its process manager or its network library has lost the other side.
_MPI_LOST_PEER = re.compile(
    r"PMIU_(write|read) error|PMI_\w+ returned|(ucx function returned with failed status|OFI \w+ failed)"
    r".*(reset by|timed? ?out|unreachable|refused|Input/output)",
    re.IGNORECASE,
)
_RANK_PREFIX = re.compile(r"\[rank(\d+)\]: (.*)")  # torch.distributed's, before each line of a fatal traceback
_GROUP_MARGIN = re.compile(r"^ +\| ")
_FRAME = re.compile(r'  File "(.+)", line (\d+)')
_CHAINS = ("During handling of the above", "The above exception was")
_CARETS = re.compile(r"\s*[~^]+")
# A traceback with more unindented lines after it was of an error that the script survived.
_MOST_LINES_AFTER = 60
_MOST_MESSAGE_LINES = 8
_LINE_CHARACTERS = 400
_TORCHRUNS_OWN = ("torch.distributed.elastic.multiprocessing.", "subprocess.CalledProcessError")
# Python exits with 1. On its way out, torchrun may end it, or a library's thread may abort it.
_CODES_AFTER_RAISING = (1, -signal.SIGTERM, -signal.SIGABRT)


@dataclass(frozen=True)
class Failure:
    reason: str
    message: str
    traceback: str | None = None


@dataclass(frozen=True)
class _Raised:
    exception: str
    place: str
    traceback: str


def parse_failure(process: str, code: int, stderr: str) -> Failure:
    if aborted := _ABORT_CODE.search(stderr):  # the process may go on, and end in any way
        code, stderr = int(aborted[1]), stderr[: aborted.start()]
        if TRACEBACK_HEADER not in stderr or code != 1:
            return Failure(
                messages.TRAINER_ERROR,
                f"{process} called MPI_Abort with code {code}{_with_last_line(stderr.splitlines())}",
            )
    if _MPI_LOST_PEER.search(stderr):
        return Failure(messages.PEER_LOST, f"{process} lost its connection to another rank.")
    lines = stderr.replace("\r", "\n").split("\n")
    # A command that starts processes of its own has the tracebacks of them all.
    of_ranks: dict[str, list[str]] = {}
    for line in filter(None, map(_RANK_PREFIX.search, lines)):
        of_ranks.setdefault(f"rank {line[1]}", []).append(line[2])
    raisers = [failure for rank, own in of_ranks.items() if (failure := _explain(rank, code, own)).traceback]
    first = min(raisers, key=lambda failure: failure.reason == messages.PEER_LOST, default=None)
    return first or _explain(process, code, lines)


def _explain(process: str, code: int, lines: list[str]) -> Failure:
    if any(line.endswith(f"Exception Group {TRACEBACK_HEADER}") for line in lines):
        lines = [_GROUP_MARGIN.sub("", line) for line in lines]
    raised = _last_raised(lines) if code in _CODES_AFTER_RAISING else None
    if raised is None:
        ending = f"exited with code {code}{_with_last_line(lines)}" if code > 0 else describe_exit(code)
        return Failure(messages.TRAINER_ERROR, f"{process} {ending}")
    kind = raised.exception.partition(":")[0]
    is_torchs = kind == "RuntimeError" or kind.startswith("torch.")
    if kind.endswith("MemoryError") or (is_torchs and NO_MEMORY.search(raised.exception)):
        return Failure(messages.OUT_OF_MEMORY, f"{process} ran out of memory{raised.place}.", raised.traceback)
    if kind.endswith(LOST_PEER_ERRORS) or (is_torchs and LOST_PEER.search(raised.exception)):
        return Failure(messages.PEER_LOST, f"{process} lost its connection to another rank.", raised.traceback)
    said = first_line(raised.exception + raised.traceback.rpartition(raised.exception[:_LINE_CHARACTERS])[2])
    message = f"{process} raised {said[:600].rstrip('. ')}{raised.place}."
    return Failure(messages.TRAINER_ERROR, message, raised.traceback)


def _with_last_line(lines: list[str]) -> str:
    """The end of a sentence, which quotes what the process last printed."""
    last = next((line.strip() for line in reversed(lines) if line.strip()), "")
    return f": {last[-300:].rstrip('.')}." if last else "."


def _last_raised(lines: list[str]) -> _Raised | None:
    headers = [index for index, line in enumerate(lines) if line.endswith(TRACEBACK_HEADER)]
    found = []
    for start, stop in zip(headers, [*headers[1:], len(lines)], strict=False):
        end = next((index for index in range(start + 1, stop) if not lines[index].startswith(" ")), None)
        is_ignored = start > 0 and lines[start - 1].startswith("Exception ignored")
        if end is not None and not is_ignored and sum(bool(x[:1].strip()) for x in lines[end:]) <= _MOST_LINES_AFTER:
            found.append((start, end, stop))
    # A command that starts processes of its own only repeats that one of them failed.
    own = [block for block in found if not lines[block[1]].startswith(_TORCHRUNS_OWN)] or found
    if not own:
        return None
    start, end, stop = own[-1]
    first = start
    while first >= 2 and lines[first - 2].startswith(_CHAINS) and first != headers[0]:
        first = headers[headers.index(first) - 1]
    shown = [TRACEBACK_HEADER, *lines[first + 1 : min(stop, end + _MOST_MESSAGE_LINES)]]
    text = "\n".join(line[:_LINE_CHARACTERS] for line in shown if not _CARETS.fullmatch(line)).rstrip()
    return _Raised(lines[end], _place(lines[start:end]), text)


def _place(stack: list[str]) -> str:
    """The innermost frame that is not a library's."""
    frames = [frame for frame in map(_FRAME.match, stack) if frame and not re.search(r"/lib/python|^<", frame[1])]
    return f" ({PurePath(frames[-1][1]).name}, line {frames[-1][2]})" if frames else ""
