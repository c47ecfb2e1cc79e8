"""Runs a script's command for one rank, as the leader of its process group, and relays what it prints."""

import codecs
import contextlib
import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

from finetune_api.credentials import Redactor
from finetune_api.messages import INVALID_INPUT
from finetune_trainer.runtime.channel import CommandEnded, ProcessGroup, StopRequested, WorkerChannel
from finetune_trainer.runtime.errors import may_follow_lost_peer
from finetune_trainer.runtime.heartbeat import remove_heartbeat
from finetune_trainer.runtime.logs import start_logging
from finetune_trainer.runtime.process import exit_at_once, exit_with_parent, wait_for_master_name
from finetune_trainer.script.commands import why_not_started
from finetune_trainer.script.failures import MPI_ABORT, TRACEBACK_HEADER, parse_failure
from finetune_trainer.script.workspace import Invocation

_KEPT_CHARACTERS = 2**16


@dataclass
class _Relay:
    """Passes one of the command's streams on, with credentials hidden, and keeps its end."""

    target: BinaryIO
    redactor: Redactor
    text: str = ""
    raised_at: float | None = None
    aborted_at: float | None = None
    unfinished: str = ""
    decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("surrogateescape")
    )

    def add(self, chunk: bytes, *, is_last: bool = False) -> None:
        """Passes on complete lines, since a credential that is cut in two is no longer recognised."""
        text = self.unfinished + self.decoder.decode(chunk, is_last)
        end = len(text) if is_last else max(text.rfind("\n"), text.rfind("\r")) + 1
        text, self.unfinished = self.redactor(text[:end]), text[end:]
        if len(self.unfinished) > _KEPT_CHARACTERS + (held_back := 4096 + self.redactor.longest):
            hidden = self.redactor(self.unfinished)
            text, self.unfinished = text + hidden[:-held_back], hidden[-held_back:]
        with contextlib.suppress(BrokenPipeError):  # `finetune run` was killed, and the script still has to save
            self.target.write(text.encode(errors="surrogateescape"))
            self.target.flush()
        if TRACEBACK_HEADER in text:
            self.raised_at = time.time()
        if MPI_ABORT in text:
            self.aborted_at = time.time()
        self.text = (self.text + text)[-_KEPT_CHARACTERS:]


def _relay(process: subprocess.Popen[bytes], rank: int, channel: WorkerChannel) -> _Relay:
    """Returns the relay of stderr. A child may keep the pipes open, and is waited for only while it may be saving."""
    redactor, last_read = Redactor(os.environ), math.inf
    errors = _Relay(sys.stderr.buffer, redactor)
    relays = {process.stdout: _Relay(sys.stdout.buffer, redactor), process.stderr: errors}
    with selectors.DefaultSelector() as selector:
        for pipe in filter(None, relays):
            selector.register(pipe, selectors.EVENT_READ, relays[pipe])
        while selector.get_map():
            if last_read == math.inf and (code := process.poll()) is not None:
                last_read = time.monotonic() + 1
                channel.send(CommandEnded(rank=rank, code=code), f"rank-{rank}")
            is_ending = last_read < math.inf and not channel.has(StopRequested)
            ready = selector.select(0 if is_ending else 0.2)
            if is_ending and (not ready or time.monotonic() > last_read):
                break
            sizes = [0]
            for key, _ in ready:
                key.data.add(chunk := os.read(key.fd, _KEPT_CHARACTERS))
                sizes.append(len(chunk))
                if not chunk:
                    selector.unregister(key.fileobj)
            if errors.aborted_at and "PMI_FD" in os.environ:
                process.kill()  # MPI_Abort returns, and counts on Hydra, which cannot reach this process group
            if 0 < max(sizes) < 4096:
                time.sleep(0.005)  # lines then come many at a time, which costs far less
    for relay in relays.values():
        relay.add(b"", is_last=True)
    channel.send(CommandEnded(rank=rank, code=process.wait()), f"rank-{rank}")
    return errors


def main(inherited: Sequence[int] = ()) -> int:
    """`inherited` are the file descriptors that the command needs."""
    exit_with_parent()
    rank, channel = int(os.environ["RANK"]), WorkerChannel.from_environment()
    invocation = channel.read(Invocation)
    assert invocation
    if not invocation.runs_for_each_rank:
        start_logging("launcher")
        wait_for_master_name(seconds_since_start=0)
    # torchrun sends it to the whole group, and it is for the command to answer. A command would inherit SIG_IGN.
    signal.signal(signal.SIGTERM, lambda *_: None)
    channel.send(ProcessGroup(id=os.getpid()), f"rank-{rank}")
    try:
        process = subprocess.Popen(
            invocation.argv,
            cwd=invocation.folder,
            env=invocation.environment(os.environ),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=inherited,
        )
    except OSError as error:
        cause = why_not_started(invocation.argv[0], invocation.folder, error)
        channel.send_fault(f"rank-{rank}", INVALID_INPUT, f"script.command: {invocation.argv[0]}: {cause}.")
        return 1
    tail, code = _relay(process, rank, channel), process.wait()
    remove_heartbeat(channel.folder, rank)
    if (code == 0 and not tail.aborted_at) or channel.has(StopRequested):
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
        at=tail.raised_at if failure.traceback else tail.aborted_at,
        traceback=failure.traceback,
        exit_code=code,
    )
    return 1


if __name__ == "__main__":
    exit_at_once(main())
