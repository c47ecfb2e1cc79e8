"""The trainer's errors, and how an exception or an exit code becomes the reason and message in a job's status."""

import errno
import os
import re
import signal
from collections.abc import Iterator

from finetune_api import messages

# gloo and MLX raise a plain RuntimeError when a peer goes away.
LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exit|Timed out waiting|connection to a peer was lost"
)
LOST_PEER_ERRORS = ("DistNetworkError", "DistStoreError")  # by name, since the launcher does not import torch
NO_MEMORY = re.compile(r"can't allocate memory|not enough memory|out of memory|ALLOC_FAILED")


class ExplainedError(Exception):
    """Its message says all, so no traceback is logged. The job is retried, unless this is a FinalError."""

    reason = messages.TRAINER_ERROR


class StorageFailed(ExplainedError):
    pass


class HubUnavailable(ExplainedError):
    pass


class DeviceFailed(ExplainedError):
    pass


class NeedsSmallerMicroBatches(ExplainedError):
    """A GPU ran out of memory where the ranks cannot repeat the step, so they must start again."""

    reason = messages.OUT_OF_MEMORY

    def __init__(self, limit: int) -> None:
        super().__init__(
            "its GPU ran out of memory while the gradients were summed. The job resumes with smaller micro-batches"
        )
        self.limit = limit


class Fenced(ExplainedError):
    """This attempt may no longer write to the output."""


class Stopped(ExplainedError):
    """The ranks agreed to stop. The cause is with the node that was told to."""

    reason = messages.PEER_LOST


class FinalError(ExplainedError):
    """A retry would fail in the same way."""


class InvalidInput(FinalError):
    """The data, the model, the output or a setting is wrong."""

    reason = messages.INVALID_INPUT


class BadExport(FinalError):
    """The saved model is not the trained one. Its checkpoints stay."""

    reason = messages.INVALID_INPUT


class Diverged(FinalError):
    reason = messages.DIVERGED


def causes_of(error: BaseException | None, *, also_hidden: bool = False) -> Iterator[BaseException]:
    """The error, then what it was raised from. `raise ... from None` hides the rest."""
    while error:
        yield error
        error = error.__cause__ or (error.__context__ if also_hidden or not error.__suppress_context__ else None)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(NO_MEMORY.search(str(error))))


def is_lost_peer(error: BaseException) -> bool:
    by_text = isinstance(error, RuntimeError) and bool(LOST_PEER.search(str(error)))
    return by_text or type(error).__name__ in LOST_PEER_ERRORS


def may_follow_lost_peer(exit_code: int) -> bool:
    """NCCL aborts a process whose peer has gone."""
    return exit_code == -signal.SIGABRT and int(os.environ["PET_NNODES"]) > 1


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_storage_fault(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)


def first_line(message: str) -> str:
    """NCCL's says only "unhandled system error", so its cause, which comes later, is added."""
    cause = re.search(r"Last error:\s*(\S.*)", message)
    return message.strip().partition("\n")[0] + (f" NCCL says: {cause[1]}" if cause else "")


def explain(error: BaseException, process: str) -> tuple[str, str]:
    """Returns the reason and the message for the job's status."""
    if isinstance(error, FinalError):
        return error.reason, str(error)
    if isinstance(error, ExplainedError):
        return error.reason, f"{process}: {str(error).rstrip('.')}."
    text = first_line(str(error))
    if is_out_of_memory(error):
        advice = "Lower training.microBatchSize or training.maxLength."
        return messages.OUT_OF_MEMORY, f"{process} ran out of memory. {advice}"
    if isinstance(error, OSError) and is_disk_full(error):
        place = error.filename or "to the output or to the temporary folder (TMPDIR)"
        cause = f"{process} cannot write {place}: {os.strerror(error.errno or 0)}."
        return messages.TRAINER_ERROR, f"{cause} Free some space there, or enlarge the volume."
    if is_lost_peer(error):
        return messages.PEER_LOST, f"{process} lost its connection to another node."
    return messages.TRAINER_ERROR, f"{process} raised {type(error).__name__}: {text.rstrip('.')}."


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}."
    name = signal.Signals(-code).name
    return f"was killed by {name}" + (", which can mean out of memory." if name == "SIGKILL" else ".")
