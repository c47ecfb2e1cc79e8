"""Pulls progress from node 0 of each running job, so that training pods need no API rights.

A user's image may do anything behind the progress port. An HTTP client bounds only the body, and would parse interim
responses for as long as they come, so the response is read first, up to a limit, and parsed afterwards.
"""

import asyncio
import http.client
import io
import logging
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from finetune_api.messages import MAX_MESSAGE_BYTES, ProgressReport
from finetune_api.names import PROGRESS_PATH
from finetune_operator.kube.client import JobKey
from finetune_operator.planner.observation import Pod, Report

log = logging.getLogger(__name__)

POLLS_AT_ONCE = 64
# So that the silent pods of one namespace cannot hold up the others.
POLLS_PER_NAMESPACE = 8
MAX_SECONDS = 3.0
MAX_ANSWER_BYTES = 4 * MAX_MESSAGE_BYTES  # leaves room for the headers of a service mesh


class ProgressPoller:
    """Keeps one polling task for each running job, and calls `notify` when its progress changes."""

    def __init__(self, interval: float, notify: Callable[[JobKey], None]) -> None:
        self._interval = interval
        self._notify = notify
        self._slots = asyncio.Semaphore(POLLS_AT_ONCE)
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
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
        share = self._shares.setdefault(key.namespace, asyncio.Semaphore(POLLS_PER_NAMESPACE))
        while True:
            try:
                async with share, self._slots:
                    answer = await ask_for_progress(pod.progress_address or "")
            except NoProgress as error:
                log.debug("No progress from %s: %s", key, error)
            else:
                report = answer.progress and Report(pod.name, answer.progress, answer.warnings)
                if report and report != self._reports.get(key):
                    self._reports[key] = report
                    self._notify(key)
            await asyncio.sleep(self._interval)


class NoProgress(Exception):
    pass


async def ask_for_progress(address: str) -> ProgressReport:
    try:
        async with asyncio.timeout(MAX_SECONDS):
            answer = await _exchange(address)
    except TimeoutError:
        raise NoProgress(f"the answer takes more than {MAX_SECONDS} s") from None
    except OSError as error:
        raise NoProgress(f"the connection failed: {error}") from None
    report = ProgressReport.decode(_body(answer))
    if report is None:
        raise NoProgress("the answer is no progress report")
    return report


async def _exchange(address: str) -> bytes:
    target = urlsplit(f"//{address}")
    reader, writer = await asyncio.open_connection(target.hostname, target.port, limit=MAX_ANSWER_BYTES)
    try:
        writer.write(f"GET {PROGRESS_PATH} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n".encode())
        await reader.readexactly(MAX_ANSWER_BYTES + 1)
    except asyncio.IncompleteReadError as closed:
        return closed.partial
    finally:
        writer.transport.abort()
    raise NoProgress(f"the answer has more than {MAX_ANSWER_BYTES} bytes")


class _Received(io.BytesIO):
    """Enough of a socket for http.client to read from."""

    def makefile(self, mode: str) -> io.BytesIO:
        return self


def _body(answer: bytes) -> bytes:
    response = http.client.HTTPResponse(_Received(answer))  # type: ignore[arg-type]
    try:
        response.begin()
        body = response.read(MAX_MESSAGE_BYTES + 1)
    except Exception:  # odd headers make the parser raise all kinds
        raise NoProgress("the answer is not HTTP") from None
    if response.status != HTTPStatus.OK:
        raise NoProgress(f"the answer has the status {response.status}")
    return body
