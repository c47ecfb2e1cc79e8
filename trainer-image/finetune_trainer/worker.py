"""Starts a node's ranks for a recipe: imports torch and transformers once, and forks each rank from this process.

The import takes most of a start, and a fork takes milliseconds, so this process stays for the attempts that restart in
place. CUDA does not survive a fork, so nothing here may initialise it. The ranks get the variables that torchrun would
give them, and rank 0 hosts the rendezvous store.
"""

import contextlib
import json
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Mapping
from multiprocessing.process import BaseProcess
from unittest import mock

from finetune_api.check import CheckRequest
from finetune_api.messages import PEER_LOST
from finetune_api.names import CHECK_VARIABLE, GRACE_SECONDS_VARIABLE, PARENT_PID_VARIABLE
from finetune_trainer.runtime.channel import HandlesStop, RanksEnded, StopRequested, WorkerChannel, WorkerReady
from finetune_trainer.runtime.errors import ExplainedError, NeedsSmallerMicroBatches, explain, is_disk_full
from finetune_trainer.runtime.heartbeat import State, heartbeat
from finetune_trainer.runtime.logs import log_traceback, start_logging
from finetune_trainer.runtime.process import (
    exit_at_once,
    exit_with_parent,
    fast_imports,
    read_assignment,
    read_recipe,
    wait_for_master_name,
)
from finetune_trainer.script.startup.finetune_hooks import keep_stores_on_loopback

log = logging.getLogger("finetune_trainer.worker")

# transformers imports these wherever they are installed, for features that no recipe uses.
_OPTIONAL_IMPORTS = ("accelerate", "scipy", "sklearn", "torchaudio", "torchvision")
# A rank that loses its peer after waiting this long was part of a stall, and its stack belongs in the log.
_LONG_WAIT_SECONDS = 3
# How long the other ranks may take to save a checkpoint after one has failed.
_SAVE_SECONDS = 30


def import_trainer(*, with_peft: bool = False) -> None:
    """peft needs accelerate, and so does transformers to load a model in 4 bits."""
    with fast_imports(*(name for name in _OPTIONAL_IMPORTS if not (with_peft and name == "accelerate"))):
        import finetune_trainer.check_recipe  # noqa: F401

        if with_peft:
            import peft  # noqa: F401
    # pyarrow looks for pandas at its first conversion, and each rank would import it for nothing.
    with mock.patch.object(sys, "path", []):
        sys.modules["pyarrow"].array([0])


def main() -> int:
    """Each line of the standard input has the variables of one attempt."""
    channel, first_rank = WorkerChannel.from_environment(), int(os.environ["RANK"])
    heartbeat.start(channel.folder, first_rank)  # an import can hang too
    start_logging(f"rank {first_rank}")
    try:
        import_trainer(with_peft="lora" in (read_assignment(os.environ).recipe or {}))
    except Exception as error:
        _report(error, first_rank, channel)
        return 1
    channel.send(WorkerReady())
    for line in sys.stdin:
        os.environ.update(json.loads(line))
        channel.send(RanksEnded(code=_run_ranks(channel)))
    return 0


def _run_ranks(channel: WorkerChannel) -> int:
    first_rank = int(os.environ["RANK"])
    heartbeat.start(channel.folder, first_rank, State.JOINING)
    start_logging(f"rank {first_rank}")
    wait_for_master_name(time.process_time())
    os.environ[PARENT_PID_VARIABLE] = str(os.getpid())
    ranks = {
        first_rank + local_rank: multiprocessing.get_context("fork").Process(
            target=_run_rank, args=(first_rank + local_rank, local_rank, channel)
        )
        for local_rank in range(int(os.environ["PET_NPROC_PER_NODE"]))
    }
    for process in ranks.values():
        process.start()
    return _wait_for(ranks, channel)


def _wait_for(ranks: Mapping[int, BaseProcess], channel: WorkerChannel) -> int:
    """When one rank fails, the others get SIGTERM, and SIGKILL if they outlast `_SAVE_SECONDS`."""
    while not (failures := {rank: code for rank, process in ranks.items() if (code := process.exitcode)}):
        if all(process.exitcode == 0 for process in ranks.values()):
            return 0
        multiprocessing.connection.wait([p.sentinel for p in ranks.values() if p.exitcode is None], timeout=0.2)
    for rank, code in failures.items():
        channel.send_exit(rank, code)
    for process in ranks.values():
        process.terminate()
    deadline = time.monotonic() + _SAVE_SECONDS
    for process in ranks.values():
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
    return 1


def _run_rank(rank: int, local_rank: int, channel: WorkerChannel) -> None:
    from finetune_trainer.check_recipe import check_recipe
    from finetune_trainer.run_recipe import RunConfig, run_recipe
    from finetune_trainer.runtime.distributed import joined_world
    from finetune_trainer.storage.lock import Writer

    def stop(*_: object) -> None:
        if not channel.has(HandlesStop):  # there is no step to save yet
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        channel.send(StopRequested())

    def fail(error: Exception) -> None:
        _report(error, rank, channel)
        exit_at_once(1)

    os.setsid()
    tempfile.tempdir = str(channel.folder)  # a killed rank's copy of a checkpoint must not outlast its attempt
    exit_with_parent()
    signal.signal(signal.SIGTERM, stop)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=os.environ["PET_NPROC_PER_NODE"])
    heartbeat.start(channel.folder, rank, State.JOINING)
    start_logging(f"rank {rank}")
    log.info(" ".join(f"{name}={os.environ[name]}" for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK")))
    try:
        assignment = read_assignment(os.environ)
        job, attempt = os.environ["FINETUNE_JOB"], int(os.environ["FINETUNE_ATTEMPT"])
        config = RunConfig(
            read_recipe(assignment),
            os.environ["FINETUNE_OUTPUT"] or None,
            Writer(job=job, uid=assignment.job_uid or job, attempt=attempt),
            assignment.run_id,
            overwrite=assignment.if_output_exists == "Overwrite",
            run=assignment.run,
            micro_batch_limit=assignment.micro_batch_limit,
            unfinished_outputs=assignment.unfinished_outputs or (),
            # Outside a pod, the runtime's image is not what runs.
            provenance=(assignment.provenance or {})
            | ({"image": None} if GRACE_SECONDS_VARIABLE in os.environ else {}),
        )
        if rank:
            logging.getLogger("finetune_trainer").setLevel(logging.ERROR)  # it would repeat rank 0
            _wait_for_store()
        keep_stores_on_loopback(sys.modules["torch"])
        with joined_world(assignment.accelerator, fail) as world:
            if request := os.environ.get(CHECK_VARIABLE):
                check_recipe(config, CheckRequest.model_validate_json(request), world, channel)
            else:
                run_recipe(config, world, channel)
    except Exception as error:
        fail(error)
    exit_at_once(0)


def _wait_for_store() -> None:
    """torch would retry too, but with an exponential backoff that can outlast rank 0's start by many seconds."""
    while True:
        with contextlib.suppress(OSError):
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), timeout=2).close()
            return
        time.sleep(0.05)


def _report(error: Exception, rank: int, channel: WorkerChannel) -> None:
    reason, message = explain(error, f"rank {rank}")
    limit = error.limit if isinstance(error, NeedsSmallerMicroBatches) else None
    channel.send_fault(f"rank-{rank}", reason, message, micro_batch_limit=limit)
    is_explained = isinstance(error, ExplainedError) or is_disk_full(error)
    if not is_explained and (reason != PEER_LOST or heartbeat.silent_seconds > _LONG_WAIT_SECONDS):
        log_traceback()
    log.error(message)


if __name__ == "__main__":
    exit_at_once(main())
