"""Retries transient storage errors with exponential backoff, and explains the permanent ones."""

import errno
import logging
import threading
from collections.abc import Callable
from http import HTTPStatus
from typing import NoReturn, TypeVar

import tenacity

from finetune_api.credentials import redacted
from finetune_trainer.runtime.errors import ExplainedError, InvalidInput, StorageFailed, causes_of
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.storage.providers import Provider

log = logging.getLogger(__name__)

T = TypeVar("T")
RETRY_SECONDS = 300.0
_LOG_EVERY_RETRIES = 8
_TRANSIENT = (408, 409, 412, 429)  # 412: the object was replaced in the middle of a download
_LOCAL_DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.EISDIR, errno.ENAMETOOLONG}


class NotFound(InvalidInput):
    """The bucket or the object does not exist."""


class _Transient(Exception):
    """Another try may succeed."""


def with_retries(action: str, provider: Provider, request: Callable[[], T], *, retries: bool = True) -> T:
    """`action` completes "could not ..."."""

    def attempt() -> T:
        try:
            return request()
        except (ExplainedError, MemoryError):
            raise
        except Exception as error:
            raise _Transient(_describe_if_transient(action, provider, error)) from None

    def has_timed_out(state: tenacity.RetryCallState) -> bool:
        if state.attempt_number == 1:  # counted from the first failure, since a transfer can take longer than this
            state.start_time += state.seconds_since_start or 0
        return not retries or (state.seconds_since_start or 0) >= RETRY_SECONDS

    def before_sleep(state: tenacity.RetryCallState) -> None:
        if state.outcome and state.attempt_number % _LOG_EVERY_RETRIES == 1:
            left = RETRY_SECONDS - (state.seconds_since_start or 0)
            log.warning("Could not %s: %s. Trying for %.0f s more.", action, state.outcome.exception(), left)
        # This wait ends by itself, with a better message than a stall's. Another thread's says nothing of the rank.
        if threading.current_thread() is threading.main_thread():
            heartbeat.beat()

    def give_up(state: tenacity.RetryCallState) -> NoReturn:
        cause = state.outcome and state.outcome.exception()
        raise StorageFailed(f"could not {action} in {state.seconds_since_start:.0f} s of trying: {cause}.")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_Transient),
        wait=tenacity.wait_exponential(multiplier=0.5, max=5),
        stop=has_timed_out,
        before_sleep=before_sleep,
        retry_error_callback=give_up,
    )(attempt)


def _describe_if_transient(action: str, provider: Provider, error: Exception) -> str:
    """Raises for a permanent error."""
    causes = list(causes_of(error))
    status, source = next(((s, cause) for cause in causes if (s := provider.status_of(cause))), (None, error))
    text = _shortened(source)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise InvalidInput(f"Not allowed to {action}: {text}. Credentials come from {provider.credentials}.") from None
    if status == HTTPStatus.NOT_FOUND:
        raise NotFound(f"Cannot {action}, as the bucket or the object does not exist: {text}.") from None
    if status and (300 <= status < 500 or status == HTTPStatus.NOT_IMPLEMENTED) and status not in _TRANSIENT:
        raise InvalidInput(f"Cannot {action}: {text}.") from None
    if isinstance(error, OSError) and (error.filename or error.errno in _LOCAL_DISK_ERRORS):
        raise StorageFailed(f"could not {action}, because of this machine's disk: {text}.") from None
    if status is None and isinstance(error, ValueError) and not isinstance(error, OSError):
        raise InvalidInput(f"Cannot {action}: {text}. Credentials come from {provider.credentials}.") from None
    return text


def _shortened(error: BaseException) -> str:
    """A long text has the address at its start and the cause at its end."""
    text = redacted(str(error)).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"{text[:150]} ... {text[-150:]}" if len(text) > 300 else text
