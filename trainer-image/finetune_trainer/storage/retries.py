"""Tells a bucket that is busy or away from one that refuses, and waits for the first kind."""

import errno
import logging
import os
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

from finetune_trainer.runtime.errors import ExplainedError, InvalidInput, StorageFailed
from finetune_trainer.runtime.faults import causes_of
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.runtime.redaction import redacted
from finetune_trainer.storage.providers import Provider

log = logging.getLogger(__name__)

T = TypeVar("T")
PATIENCE_SECONDS = 300.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 5.0
_LOG_EVERY_SECONDS = 30
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)
_OF_THIS_DISK = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.EISDIR, errno.ENAMETOOLONG}


class NotFound(InvalidInput):
    """The bucket or the object does not exist."""


def patiently(action: str, provider: Provider, request: Callable[[], T], *, waits: bool = True) -> T:
    """`action` completes "could not ..."."""
    pause, since, told = _FIRST_PAUSE_SECONDS, None, None
    while True:
        try:
            return request()
        except (ExplainedError, MemoryError):
            raise
        except Exception as error:
            trouble = _passing_trouble(action, provider, error)
        now = time.monotonic()
        since = since or now
        if not waits or now - since >= PATIENCE_SECONDS:
            raise StorageFailed(f"could not {action} in {now - since:.0f} s of trying: {trouble}.")
        if told is None or now - told >= _LOG_EVERY_SECONDS:
            log.warning("Could not %s: %s. Trying for %.0f s more.", action, trouble, since + PATIENCE_SECONDS - now)
            told = now
        # This wait ends by itself, with a better message than a stall's. Another thread's says nothing of the rank.
        if threading.current_thread() is threading.main_thread():
            heartbeat.beat()
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _passing_trouble(action: str, provider: Provider, error: Exception) -> str:
    """Describes an error that may pass, and raises for one that will not."""
    causes = list(causes_of(error))
    status, source = next(((s, cause) for cause in causes if (s := provider.status_of(cause))), (None, error))
    text = _in_brief(source)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise InvalidInput(f"Not allowed to {action}: {text}. Credentials come from {provider.credentials}.") from None
    if status == HTTPStatus.NOT_FOUND:
        raise NotFound(f"Cannot {action}, as the bucket or the object does not exist: {text}.") from None
    if status and (300 <= status < 500 or status == HTTPStatus.NOT_IMPLEMENTED) and status not in _PASSING:
        raise InvalidInput(f"Cannot {action}: {text}.") from None
    if isinstance(error, OSError) and (error.filename or error.errno in _OF_THIS_DISK):
        raise StorageFailed(f"could not {action}, because of this machine's disk: {text}.") from None
    if status is None and isinstance(error, ValueError) and not isinstance(error, OSError):
        raise InvalidInput(f"Cannot {action}: {text}. Credentials come from {provider.credentials}.") from None
    return text


def _in_brief(error: BaseException) -> str:
    """A long text has the address at its start and the cause at its end."""
    text = redacted(str(error), os.environ).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"{text[:150]} ... {text[-150:]}" if len(text) > 300 else text
