"""torchrun itself, with a worker's death by a signal reported in place of its long traceback."""

import logging
import os
import signal
import sys
import time

from finetune_api.messages import TRAINER_ERROR
from finetune_api.names import PARENT_PID_VARIABLE
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.faults import describe_exit, explain, may_follow_lost_peer
from finetune_trainer.runtime.logs import log_traceback, start_logging
from finetune_trainer.runtime.master_name import await_name
from finetune_trainer.runtime.process import exit_at_once, importing

with importing():
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main() -> int:
    channel = WorkerChannel.from_environment()
    os.environ[PARENT_PID_VARIABLE] = str(os.getpid())
    start_logging("launcher")
    # Importing torch has used this much of the wait.
    await_name(os.environ["PET_MASTER_ADDR"], seconds_since_start=time.process_time())
    # Its notes on signals and exit codes would stand after the cause, at the end of the log.
    logging.disable(logging.ERROR)
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except ChildFailedError as error:
        # torchrun itself sends SIGTERM to the survivors, so that counts only if nothing else happened.
        deaths = {rank: failure.exitcode for rank, failure in error.failures.items()}
        causes = {rank: code for rank, code in deaths.items() if code != -signal.SIGTERM} or deaths
        for rank, code in causes.items():
            message = f"rank {rank} {describe_exit(code)}"
            channel.post_fault(f"rank-{rank}", TRAINER_ERROR, message, is_secondary=may_follow_lost_peer(code))
        return 1
    except SignalException as error:
        return 128 + error.sigval
    except Exception as error:
        log_traceback()
        channel.post_fault("torchrun", *explain(error, "torchrun"))
        return 1
    return 0


if __name__ == "__main__":
    exit_at_once(main())
