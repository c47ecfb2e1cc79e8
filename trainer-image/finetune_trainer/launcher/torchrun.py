"""Runs torchrun for a script, and names a rank that was killed or left early, in place of torchrun's traceback."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from typing import Any

from finetune_api.messages import PEER_LOST, TRAINER_ERROR
from finetune_api.names import PARENT_PID_VARIABLE
from finetune_trainer.runtime.channel import CommandEnded, StopRequested, WorkerChannel
from finetune_trainer.runtime.errors import explain
from finetune_trainer.runtime.logs import log_traceback, start_logging
from finetune_trainer.runtime.process import exit_at_once, fast_imports, wait_for_master_name
from finetune_trainer.script.startup.finetune_hooks import keep_stores_on_loopback

with fast_imports():
    import torch
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

_FINISHED_KEY = "finetune/finished-rank"


def _store(*, is_master: bool = False) -> Any:
    """torchrun's own, which lives until all nodes have finished."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return torch._C._distributed_c10d.TCPStore(
        *address, is_master=is_master, timeout=timedelta(seconds=2), multi_tenant=True
    )


def _announce_finished_rank(channel: WorkerChannel) -> None:
    while not (finished := [ended.rank for ended in channel.read_all(CommandEnded) if ended.code == 0]):
        time.sleep(0.2)
    with contextlib.suppress(RuntimeError):
        _store().compare_set(_FINISHED_KEY, "", str(finished[0]))


def _blame_finished_rank(channel: WorkerChannel) -> None:
    """A rank that exits with 0 too early reports nothing, and the others only see their connection close."""
    if (fault := channel.first_fault()) and fault.reason == PEER_LOST and not channel.has(StopRequested):
        with contextlib.suppress(RuntimeError):
            rank = _store().get(_FINISHED_KEY).decode()
            message = f"rank {rank} exited with code 0 while others still needed it. All must take the same steps."
            channel.send_fault("torchrun", TRAINER_ERROR, message)


def main() -> int:
    channel = WorkerChannel.from_environment()
    os.environ[PARENT_PID_VARIABLE] = str(os.getpid())
    start_logging("launcher")
    wait_for_master_name(time.process_time())
    # Its notes on signals and exit codes would stand after the cause, at the end of the log.
    logging.disable(logging.ERROR)
    keep_stores_on_loopback(torch)
    threading.Thread(target=_announce_finished_rank, args=(channel,), daemon=True).start()
    try:
        _kept_open = _store(is_master=True) if os.environ["PET_NODE_RANK"] == "0" else None
        run.run(run.parse_args(sys.argv[1:]))
    except ChildFailedError as error:
        # torchrun itself sends SIGTERM to the survivors, so that counts only if nothing else happened.
        deaths = {rank: failure.exitcode for rank, failure in error.failures.items()}
        causes = {rank: code for rank, code in deaths.items() if code != -signal.SIGTERM} or deaths
        for rank, code in causes.items():
            channel.send_exit(rank, code)
        _blame_finished_rank(channel)
        return 1
    except SignalException as error:
        return 128 + error.sigval
    except Exception as error:
        log_traceback()
        channel.send_fault("torchrun", *explain(error, "torchrun"))
        return 1
    return 0


if __name__ == "__main__":
    exit_at_once(main())
