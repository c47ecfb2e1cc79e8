"""Runs a script's command for one rank, and reports how it ended. It leads the command's process group."""

import os
import selectors
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

from finetune_api.messages import INVALID_INPUT
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.faults import may_follow_lost_peer
from finetune_trainer.runtime.heartbeat import remove_pulse
from finetune_trainer.runtime.logs import start_logging
from finetune_trainer.runtime.master_name import await_name
from finetune_trainer.runtime.process import exit_with_parent
from finetune_trainer.runtime.redaction import redacted
from finetune_trainer.script.last_words import TRACEBACK_HEADER, explain_ending
from finetune_trainer.script.workspace import Invocation

_KEPT_CHARACTERS = 2**16


@dataclass
class _Tail:
    text: str = ""
    raised_at: float | None = None
    unfinished: bytes = b""

    def add(self, chunk: bytes, *, is_last: bool = False) -> None:
        """Passes on whole lines, since a credential that is cut in two is no longer recognised."""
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


def _relay(process: subprocess.Popen[bytes]) -> _Tail:
    """Does not wait for the pipe to close, since a child of the command may keep it open."""
    assert process.stderr
    tail, last_read = _Tail(), float("inf")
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
    invocation = Invocation.read(channel.folder)
    if not invocation.is_for_each_process:
        start_logging("launcher")
        await_name(os.environ["MASTER_ADDR"], seconds_since_start=0)
    # It reaches the whole group, and is for the command to answer. A command would inherit SIG_IGN.
    signal.signal(signal.SIGTERM, lambda *_: None)
    channel.post_group(rank)
    try:
        process = subprocess.Popen(
            invocation.words, cwd=invocation.folder, env=invocation.environment(os.environ), stderr=subprocess.PIPE
        )
    except OSError as error:
        channel.post_fault(f"rank-{rank}", INVALID_INPUT, f"script.command: {invocation.words[0]}: {error.strerror}.")
        return 1
    if channel.is_stop_requested():  # the signal may have come before the command was there
        process.terminate()
    tail = _relay(process)
    code = process.wait()
    remove_pulse(channel.folder, rank)
    if code == 0 or channel.is_stop_requested():
        return 0  # after a failure, torchrun would give the other ranks only 30 s to save
    ending = explain_ending(f"rank {rank}", code, tail.text.encode(errors="surrogateescape").decode(errors="replace"))
    if code == -signal.SIGTERM and ending.traceback is None and invocation.is_for_each_process:
        # torchrun ends the survivors of a failure so, and must see that they are no more than that.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    channel.post_fault(
        f"rank-{rank}",
        ending.reason,
        ending.message,
        is_secondary=may_follow_lost_peer(code) and not ending.traceback,
        at=tail.raised_at if ending.traceback else None,
        traceback=ending.traceback,
    )
    return 1


if __name__ == "__main__":
    sys.exit(main())
