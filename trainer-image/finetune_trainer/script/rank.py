"""Runs a script's command for one rank, and reports how it ended. It leads the command's process group."""

import os
import selectors
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

from finetune_api.messages import INVALID_INPUT
from finetune_trainer.runtime.channel import ProcessGroup, StopRequested, WorkerChannel
from finetune_trainer.runtime.errors import may_follow_lost_peer
from finetune_trainer.runtime.heartbeat import remove_heartbeat
from finetune_trainer.runtime.logs import redacted, start_logging
from finetune_trainer.runtime.process import exit_with_parent, wait_for_master_name
from finetune_trainer.script.failure_parser import TRACEBACK_HEADER, parse_failure
from finetune_trainer.script.workspace import Invocation

_KEPT_CHARACTERS = 2**16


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
    )
    return 1


if __name__ == "__main__":
    sys.exit(main())
