"""Pulls progress from node 0 of each running job, so that training pods need no API rights."""

import asyncio
import logging
from collections.abc import Callable
from weakref import WeakValueDictionary

from finetune_api.messages import ProgressReport
from finetune_api.names import PROGRESS_PATH
from finetune_operator.controller.pod_http import NoAnswer, request
from finetune_operator.kube.client import JobKey
from finetune_operator.planner.observation import Pod, Report

log = logging.getLogger(__name__)

POLLS_AT_ONCE = 64
# So that the silent pods of one namespace cannot hold up the others.
POLLS_PER_NAMESPACE = 8
MAX_SECONDS = 3.0
_FIRST_PAUSE_SECONDS = 0.5


class ProgressPoller:
    """Keeps one polling task for each running job, and calls `notify` when its progress changes."""

    def __init__(self, interval: float, notify: Callable[[JobKey], None]) -> None:
        self._interval = interval
        self._notify = notify
        self._slots = asyncio.Semaphore(POLLS_AT_ONCE)
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._polls: dict[JobKey, tuple[tuple[str, str, int], asyncio.Task[None]]] = {}
        self._reports: dict[JobKey, Report] = {}

    def latest(self, key: JobKey) -> Report | None:
        return self._reports.get(key)

    def follow(self, key: JobKey, pod: Pod | None, attempt: int = 0) -> None:
        """Polls this pod from now on, or no pod."""
        target = pod and pod.progress_address and (pod.name, pod.progress_address, attempt)
        if key in self._polls:
            followed, task = self._polls[key]
            if target == followed:
                return
            task.cancel()
            del self._polls[key]
            self._reports.pop(key, None)
        if target:
            self._polls[key] = target, asyncio.create_task(self._poll(key, *target))

    async def _poll(self, key: JobKey, pod: str, address: str, attempt: int) -> None:
        """After a restart it asks more often at first, since the next restart depends on whether this one worked."""
        share = self._shares.setdefault(key.namespace, asyncio.Semaphore(POLLS_PER_NAMESPACE))
        pause = _FIRST_PAUSE_SECONDS if attempt > 1 else self._interval
        while True:
            try:
                async with share, self._slots:
                    report = Report.of(pod, await ask_for_progress(address))
            except NoAnswer as error:
                log.debug("No progress from %s: %s", key, error)
            else:
                if report and report != self._reports.get(key):
                    self._reports[key] = report
                    self._notify(key)
                if report and report.attempt == attempt and report.progress.has_advanced:
                    pause = self._interval
            await asyncio.sleep(pause := min(pause * 1.5, self._interval))


async def ask_for_progress(address: str) -> ProgressReport:
    return await request(address, PROGRESS_PATH, ProgressReport, MAX_SECONDS)
