"""A queue that holds each key once, and never gives one key to two workers at a time."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from prometheus_client import Counter as MetricCounter
from prometheus_client import Gauge, Histogram

from finetune_operator.kube import logs
from finetune_operator.kube.client import ApiError

log = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 10.0
QUEUE_DEPTH = Gauge("finetune_operator_queue_depth", "Jobs that wait to be reconciled.")
_SECONDS = Histogram("finetune_operator_reconcile_seconds", "The time of one reconcile of one job.")
_ERRORS = MetricCounter("finetune_operator_reconcile_errors", "Reconciles that failed, and are retried.")


class WorkQueue(Generic[Key]):
    """Works like client-go's: a key whose handler raises is retried with exponential backoff."""

    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._dirty: set[Key] = set()
        self._busy: set[Key] = set()
        self._coming: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._errors: Counter[Key] = Counter()

    def __len__(self) -> int:
        return len(self._dirty)

    def add(self, key: Key) -> None:
        if key not in self._dirty and key not in self._busy:
            self._ready.put_nowait(key)
        self._dirty.add(key)

    def add_within(self, key: Key, seconds: float) -> None:
        """Debounces: all calls for the key until then add it once."""

        def add() -> None:
            self._coming.remove(key)
            self.add(key)

        if key not in self._coming:
            self._coming.add(key)
            asyncio.get_running_loop().call_later(seconds, add)

    async def work(self, handle: Callable[[Key], Awaitable[float | None]]) -> None:
        """Runs until cancelled. `handle` returns the seconds after which it wants the key again, if it does."""
        while True:
            key = await self._ready.get()
            self._dirty.remove(key)
            self._busy.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            try:
                with logs.about(key):
                    delay = await self._run(handle, key)
                # A reconcile need not wait for anything, and a long queue must not starve the Lease.
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                self._busy.remove(key)
                self._dirty.add(key)
                self._ready.put_nowait(key)
                raise
            self._busy.remove(key)
            if key in self._dirty:
                self._ready.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

    async def _run(self, handle: Callable[[Key], Awaitable[float | None]], key: Key) -> float | None:
        try:
            with _SECONDS.time():
                delay = await handle(key)
        except Exception as error:
            _ERRORS.inc()
            self._errors[key] += 1
            delay = min(_FIRST_RETRY_SECONDS * 2.0 ** min(self._errors[key] - 1, 20), _LAST_RETRY_SECONDS)
            log.warning("%s: %s. Trying again in %.1f s", key, error, delay, exc_info=not isinstance(error, ApiError))
        else:
            del self._errors[key]
        return delay
