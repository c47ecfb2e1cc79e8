"""Runs a script's command for one rank, as the leader of its process group, and works out why it failed."""

import os
import re
import selectors
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import PurePath

from finetune_api import messages
from finetune_api.messages import INVALID_INPUT
from finetune_trainer.runtime.channel import ProcessGroup, StopRequested, WorkerChannel
from finetune_trainer.runtime.errors import LOST_PEER, LOST_PEER_ERRORS, NO_MEMORY, describe_exit, may_follow_lost_peer
from finetune_trainer.runtime.heartbeat import remove_heartbeat
from finetune_trainer.runtime.logs import redacted, start_logging
from finetune_trainer.runtime.process import exit_with_parent, wait_for_master_name
from finetune_trainer.script.workspace import Invocation

TRACEBACK_HEADER = "Traceback (most recent call last):"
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
_KEPT_CHARACTERS = 2**16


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
        last = next((line.strip() for line in reversed(lines) if line.strip()), "") if code > 0 else ""
        ending = f"exited with code {code}: {last[-300:].rstrip('.')}." if last else describe_exit(code)
        return Failure(messages.TRAINER_ERROR, f"{process} {ending}")
    kind = raised.exception.partition(":")[0]
    is_torchs = kind == "RuntimeError" or kind.startswith("torch.")
    if kind.endswith("MemoryError") or (is_torchs and NO_MEMORY.search(raised.exception)):
        return Failure(messages.OUT_OF_MEMORY, f"{process} ran out of memory{raised.place}.", raised.traceback)
    if kind.endswith(LOST_PEER_ERRORS) or (is_torchs and LOST_PEER.search(raised.exception)):
        return Failure(messages.PEER_LOST, f"{process} lost its connection to another rank.", raised.traceback)
    message = f"{process} raised {raised.exception[:600].rstrip('. ')}{raised.place}."
    return Failure(messages.TRAINER_ERROR, message, raised.traceback)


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


@dataclass
class _StderrTail:
    text: str = ""
    raised_at: float | None = None
    unfinished: bytes = b""

    def add(self, chunk: bytes, *, is_last: bool = False) -> None:
        """Passes on complete lines, since a credential that is cut in two is no longer recognised."""
        chunk = self.unfinished + chunk
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if is_last or len(chunk) - end > _KEPT_CHARACTERS:
            end = len(chunk)
        self.unfinished = chunk[end:]
        text = redacted(chunk[:end].decode(errors="surrogateescape"), os.environ)
        sys.stderr.buffer.write(text.encode(errors="surrogateescape"))
        sys.stderr.buffer.flush()
        if TRACEBACK_HEADER in text:
            self.raised_at = time.time()
        self.text = (self.text + text)[-_KEPT_CHARACTERS:]


def _relay(process: subprocess.Popen[bytes]) -> _StderrTail:
    """Does not wait for the pipe to close, since a child of the command may keep it open."""
    assert process.stderr
    tail, last_read = _StderrTail(), float("inf")
    with selectors.DefaultSelector() as selector:
        selector.register(process.stderr, selectors.EVENT_READ)
        while time.monotonic() < last_read:
            has_ended = process.poll() is not None
            if selector.select(0 if has_ended else 0.2):
                if not (chunk := os.read(process.stderr.fileno(), _KEPT_CHARACTERS)):
                    break
                tail.add(chunk)
            elif has_ended:
                break
            if has_ended:
                last_read = min(last_read, time.monotonic() + 1)
    tail.add(b"", is_last=True)
    return tail


def main() -> int:
    exit_with_parent()
    rank, channel = int(os.environ["RANK"]), WorkerChannel.from_environment()
    invocation = channel.read(Invocation)
    assert invocation
    if not invocation.runs_for_each_rank:
        start_logging("launcher")
        wait_for_master_name(seconds_since_start=0)
    # It reaches the whole group, and is for the command to answer. A command would inherit SIG_IGN.
    signal.signal(signal.SIGTERM, lambda *_: None)
    channel.send(ProcessGroup(id=os.getpid()), f"rank-{rank}")
    try:
        process = subprocess.Popen(
            invocation.argv, cwd=invocation.folder, env=invocation.environment(os.environ), stderr=subprocess.PIPE
        )
    except OSError as error:
        channel.send_fault(f"rank-{rank}", INVALID_INPUT, f"script.command: {invocation.argv[0]}: {error.strerror}.")
        return 1
    if channel.has(StopRequested):  # the signal may have come before the command was there
        process.terminate()
    tail = _relay(process)
    code = process.wait()
    remove_heartbeat(channel.folder, rank)
    if code == 0 or channel.has(StopRequested):
        return 0  # after a failure, torchrun would give the other ranks only 30 s to save
    failure = parse_failure(f"rank {rank}", code, tail.text.encode(errors="surrogateescape").decode(errors="replace"))
    if code == -signal.SIGTERM and failure.traceback is None and invocation.runs_for_each_rank:
        # torchrun ends the survivors of a failure so, and must see that they are no more than that.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    channel.send_fault(
        f"rank-{rank}",
        failure.reason,
        failure.message,
        is_secondary=may_follow_lost_peer(code) and not failure.traceback,
        at=tail.raised_at if failure.traceback else None,
        traceback=failure.traceback,
        exit_code=code,
    )
    return 1


if __name__ == "__main__":
    sys.exit(main())
