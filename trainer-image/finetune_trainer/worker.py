"""One rank, as torchrun starts it."""

import logging
import os
import signal

from finetune_api.messages import PEER_LOST
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.environment import read_assignment, read_recipe
from finetune_trainer.runtime.errors import ExplainedError
from finetune_trainer.runtime.faults import explain
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.runtime.logs import log_traceback, start_logging
from finetune_trainer.runtime.process import exit_at_once, exit_with_parent, importing
from finetune_trainer.storage.lock import Writer

log = logging.getLogger("finetune_trainer.worker")

# A rank that loses its peer after waiting this long was part of a stall, and its stack belongs in the log.
_LONG_WAIT_SECONDS = 3


class _StoppableChannel(WorkerChannel):
    def post_training(self) -> None:
        # torchrun sends SIGTERM when another rank of the node has died, and rank 0 can still save the last step.
        signal.signal(signal.SIGTERM, lambda *_: self.request_stop())
        super().post_training()


def _work(channel: WorkerChannel) -> None:
    with importing():
        from finetune_trainer.run_recipe import RunConfig, run_recipe
        from finetune_trainer.runtime.distributed import joined_world

    assignment = read_assignment(os.environ)
    recipe = read_recipe(assignment)
    job, output = os.environ["FINETUNE_JOB"], os.environ.get("FINETUNE_OUTPUT")
    writer = Writer(job=job, uid=assignment.job_uid or job, attempt=int(os.environ["FINETUNE_ATTEMPT"]))
    with joined_world(assignment.accelerator) as world:
        run_recipe(RunConfig(recipe, output, writer), world, channel)


def main() -> int:
    exit_with_parent()
    rank, channel = os.environ["RANK"], _StoppableChannel.from_environment()
    heartbeat.start(channel.folder, int(rank))  # before torch is imported, which can hang too
    start_logging(f"rank {rank}")
    log.info(" ".join(f"{name}={os.environ[name]}" for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK")))
    if rank != "0":
        logging.getLogger("finetune_trainer").setLevel(logging.ERROR)  # it would repeat rank 0
    try:
        _work(channel)
    except Exception as error:
        reason, message = explain(error, f"rank {rank}")
        channel.post_fault(f"rank-{rank}", reason, message)
        if not isinstance(error, ExplainedError) and (
            reason != PEER_LOST or heartbeat.silent_seconds > _LONG_WAIT_SECONDS
        ):
            log_traceback()
        log.error(message)
        return 1
    return 0


if __name__ == "__main__":
    exit_at_once(main())
