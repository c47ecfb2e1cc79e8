"""Pulls progress from node 0 of each running job, so that training pods need no API rights."""

import asyncio
import logging
from collections.abc import Callable

import aiohttp

from finetune_api.messages import MAX_MESSAGE_BYTES, ProgressReport
from finetune_api.names import PROGRESS_PATH
from finetune_api.status import Progress
from finetune_operator.planner.observation import Pod, Report
from finetune_operator.shell.cluster import JobKey

log = logging.getLogger(__name__)

_POLLS_AT_ONCE = 64
_TIMEOUT = aiohttp.ClientTimeout(total=3)


class ProgressPoller:
    def __init__(self, session: aiohttp.ClientSession, interval: float, notify: Callable[[JobKey], None]) -> None:
        self._session = session
        self._interval = interval
        self._notify = notify
        self._slots = asyncio.Semaphore(_POLLS_AT_ONCE)
        self._polls: dict[JobKey, tuple[Pod, asyncio.Task[None]]] = {}
        self._reports: dict[JobKey, Report] = {}

    def latest(self, key: JobKey) -> Report | None:
        return self._reports.get(key)

    def follow(self, key: JobKey, pod: Pod | None) -> None:
        """Polls this pod from now on, or no pod."""
        if key in self._polls:
            followed, task = self._polls[key]
            if pod and (pod.name, pod.progress_address) == (followed.name, followed.progress_address):
                return
            task.cancel()
            del self._polls[key]
            self._reports.pop(key, None)
        if pod and pod.progress_address:
            self._polls[key] = pod, asyncio.create_task(self._poll(key, pod))

    async def _poll(self, key: JobKey, pod: Pod) -> None:
        while True:
            async with self._slots:
                progress = await self._fetch(f"http://{pod.progress_address}{PROGRESS_PATH}")
            if progress and (report := Report(pod.name, progress)) != self._reports.get(key):
                self._reports[key] = report
                self._notify(key)
            await asyncio.sleep(self._interval)

    async def _fetch(self, url: str) -> Progress | None:
        """The pod runs a user's image: it may not redirect the operator, hold it up or flood it."""
        content = b""
        try:
            async with self._session.get(
                url, timeout=_TIMEOUT, allow_redirects=False, auto_decompress=False
            ) as response:
                async for chunk in response.content.iter_chunked(MAX_MESSAGE_BYTES):
                    content += chunk
                    if len(content) > MAX_MESSAGE_BYTES:
                        return None
        except (aiohttp.ClientError, TimeoutError) as error:
            log.debug("No progress from %s: %r", url, error)
            return None
        report = ProgressReport.decode(content)
        return report.progress if report else None
