"""Touches the Service of a job whose pods may be waiting for DNS names, which makes Kubernetes publish them.

The EndpointSlice controller doubles its backoff with each failure, and an outage of the API server can cause ten in a
few seconds. Nodes then wait minutes for the name of node 0. Any change to the Service makes it retry at once.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from finetune_operator.kube import logs
from finetune_operator.kube.client import ApiError, JobKey

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.5


class DnsRefresher:
    """Sends the touches one by one. When many jobs start at once, that controller is behind already."""

    def __init__(self, pause: float = _PAUSE_SECONDS) -> None:
        self._pause = pause
        self._due: dict[JobKey, Callable[[], Awaitable[None]]] = {}

    def add(self, key: JobKey, touch: Callable[[], Awaitable[None]]) -> None:
        """A job that is already queued keeps its place."""
        self._due[key] = touch

    def drop(self, key: JobKey) -> None:
        self._due.pop(key, None)

    async def send(self) -> None:
        """Runs for ever. The job's next reconcile queues a failed touch again."""
        while True:
            await asyncio.sleep(self._pause)
            if key := next(iter(self._due), None):
                try:
                    await self._due.pop(key)()
                except ApiError as error:
                    with logs.about(key):
                        log.warning("%s: Could not touch the Service: %s", key, error)
