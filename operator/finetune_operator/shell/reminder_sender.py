"""Touches the Services that are due a reminder, in turn and slowly.

When many jobs start at once, the EndpointSlice controller is behind already, and each reminder adds to its work.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from finetune_operator.shell import logs
from finetune_operator.shell.api import ApiError
from finetune_operator.shell.cluster import JobKey

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.5


class ReminderSender:
    def __init__(self, pause: float = _PAUSE_SECONDS) -> None:
        self._pause = pause
        self._due: dict[JobKey, Callable[[], Awaitable[None]]] = {}

    def add(self, key: JobKey, touch: Callable[[], Awaitable[None]]) -> None:
        """A job that is in the line keeps its place."""
        self._due[key] = touch

    def drop(self, key: JobKey) -> None:
        self._due.pop(key, None)

    async def send(self) -> None:
        """Runs for ever. The job's next pass adds again a reminder that failed."""
        while True:
            await asyncio.sleep(self._pause)
            if key := next(iter(self._due), None):
                try:
                    await self._due.pop(key)()
                except ApiError as error:
                    with logs.about(key):
                        log.warning("%s: Could not touch the Service: %s", key, error)
