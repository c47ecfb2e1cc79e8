"""Runs torchrun for a script, and reports a rank that a signal killed in place of torchrun's long traceback."""

import logging
import os
import signal
import sys
import time

from finetune_api.names import PARENT_PID_VARIABLE
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.errors import explain
from finetune_trainer.runtime.logs import log_traceback, start_logging
from finetune_trainer.runtime.process import exit_at_once, fast_imports, wait_for_master_name

with fast_imports():
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main() -> int:
    channel = WorkerChannel.from_environment()
    os.environ[PARENT_PID_VARIABLE] = str(os.getpid())
    start_logging("launcher")
    wait_for_master_name(time.process_time())
    # Its notes on signals and exit codes would stand after the cause, at the end of the log.
    logging.disable(logging.ERROR)
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except ChildFailedError as error:
        # torchrun itself sends SIGTERM to the survivors, so that counts only if nothing else happened.
        deaths = {rank: failure.exitcode for rank, failure in error.failures.items()}
        causes = {rank: code for rank, code in deaths.items() if code != -signal.SIGTERM} or deaths
        for rank, code in causes.items():
            channel.send_exit(rank, code)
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
