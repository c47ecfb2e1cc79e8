"""Reads and follows the logs of a job's pods."""

import contextlib
import json
import queue
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from finetune_api import names
from finetune_api.base import JsonObject
from finetune_client.backends.kubernetes.api import READ_SECONDS, Absent, Api, Silent
from finetune_client.errors import Unreachable
from finetune_client.types import Job, LogLine, PodLog
from finetune_operator.planning import pod_suffix

_PAUSE_SECONDS = 1
_TRIES_AFTER_THE_END = 3
# The log of a pod on a dead node never ends, and must not hold back that of the next attempt.
_PREDECESSOR_SECONDS = 10
_STAMPED = re.compile(rb"([-0-9]{10}T[:0-9]{8})(?:\.[0-9]+)?(Z|[-+][:0-9]{5}) ?(.*)", re.DOTALL)
# A log can be asked for only from a whole second, and its two streams can be slightly out of order.
_OVERLAP = timedelta(seconds=1)


class LogPosition:
    """How far a pod's log has been read, so that a new connection neither loses nor repeats a line."""

    def __init__(self) -> None:
        self._recent: dict[datetime, Counter[int]] = {}
        self.complaint: str | None = None
        """The kubelet's, such as that the container has gone. It comes as a line without a time."""

    @property
    def since(self) -> datetime | None:
        return max(self._recent) - _OVERLAP if self._recent else None

    def unseen(self, stamped_lines: Iterable[bytes]) -> Iterator[bytes | None]:
        """Takes one connection's lines from `since` on, and yields the text of those that no earlier one gave.

        Yields None where lines may be missing: the first must be a known one, unless the log was rotated meanwhile.
        """
        expected = sum(self._recent.values(), Counter[int]())
        is_joined = not expected
        for stamped in stamped_lines:
            match = _STAMPED.fullmatch(stamped)
            if not match:
                self.complaint = stamped.decode(errors="replace")
                continue
            if not (is_joined or expected[hash(stamped)]):
                yield None
            is_joined = True
            if expected[key := hash(stamped)]:
                expected[key] -= 1
                continue
            self._remember(datetime.fromisoformat((match[1] + match[2]).decode()), key)
            yield match[3]

    def _remember(self, second: datetime, key: int) -> None:
        if second not in self._recent:
            oldest = max([second, *self._recent]) - _OVERLAP
            self._recent = {time: keys for time, keys in self._recent.items() if time >= oldest} | {second: Counter()}
        self._recent[second][key] += 1


@dataclass(frozen=True, order=True)
class _Pod:
    attempt: int
    node: int
    name: str
    uid: str
    has_log: bool
    has_ended: bool

    @classmethod
    def of(cls, pod: JsonObject) -> Self:
        labels, status = pod["metadata"]["labels"], pod.get("status", {})
        trainers = [c for c in status.get("containerStatuses", []) if c["name"] == names.TRAINER_CONTAINER]
        state = trainers[0].get("state", {}) if trainers else {}
        return cls(
            int(labels[names.ATTEMPT_LABEL]),
            int(labels[names.NODE_LABEL]),
            pod["metadata"]["name"],
            pod["metadata"].get("uid", ""),
            has_log="running" in state or bool(state.get("terminated", {}).get("containerID")),
            has_ended="terminated" in state or status.get("phase") in ("Succeeded", "Failed"),
        )

    def log_in(self, job: Job) -> PodLog:
        """The kubelet may have rotated away the line that says which node it is, so it starts as the status has it."""
        suffixes = next((attempt.pods for attempt in job.stored_status.attempts[-1:]), None) or []
        suffix = pod_suffix(self.attempt, self.node)
        return PodLog(suffixes.index(suffix) if suffix in suffixes else self.node)

    def gap(self, cause: object) -> LogLine:
        return LogLine(self.node, f"(Lines of attempt {self.attempt} may be missing here. {cause})")


def _selector(job: Job, node: int | None) -> str:
    """An elastic job numbers its nodes in the order of their labels, and leaves out those that it lacks."""
    selector, spec = f"{names.JOB_UID_LABEL}={job.uid},{names.NODE_LABEL}", job.resource["spec"]
    if node is None:
        return selector
    most_lacking = spec.get("nodes", 1) - spec["minNodes"] if "minNodes" in spec else 0
    return f"{selector} in ({','.join(str(node + lacking) for lacking in range(most_lacking + 1))})"


def _lines(api: Api, pods: str, pod: _Pod, position: LogPosition, log: PodLog, *, follow: bool) -> Iterator[LogLine]:
    query = {"container": names.TRAINER_CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
    if position.since:
        query["sinceTime"] = f"{position.since.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
    for text in position.unseen(api.lines(f"{pods}/{pod.name}/log", **query)):
        yield pod.gap("The kubelet has rotated the log.") if text is None else log.line(text)
    if pod.has_ended and position.complaint and not position.since:
        yield pod.gap(position.complaint)


def read(api: Api, pods: str, job: Job, node: int | None) -> Iterator[LogLine]:
    for pod in sorted(map(_Pod.of, api.call("GET", pods, labelSelector=_selector(job, node))["items"])):
        try:
            if pod.has_log:
                lines = _lines(api, pods, pod, LogPosition(), pod.log_in(job), follow=False)
                yield from (line for line in lines if node in (None, line.node))
        except (Absent, Unreachable) as error:  # a dead node must not hide the others
            yield pod.gap(error)


class Follower:
    """One thread watches for pods, and one reads each pod at once, since the operator removes it when it fails."""

    def __init__(self, api: Api, pods: str, job: Job, node: int | None) -> None:
        self._api = api
        self._pods = pods
        self._job, self._node, self._selector = job, node, _selector(job, node)
        self._arrived: queue.SimpleQueue[LogLine | Exception] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._readers: dict[tuple[int, int, str], threading.Thread] = {}  # by node, attempt and UID
        self._job_has_ended = False
        self._closed = threading.Event()
        self._start(self._watch)

    def new_lines(self) -> Iterator[LogLine]:
        for _ in range(self._arrived.qsize()):
            if isinstance(item := self._arrived.get(), Exception):
                raise item
            yield item

    def last_lines(self) -> Iterator[LogLine]:
        self._job_has_ended = True
        with contextlib.suppress(Unreachable):
            self._list()  # the watch may be behind
        with self._lock:
            readers = list(self._readers.values())
        for reader in readers:
            while reader.is_alive():
                reader.join(0.1)
                yield from self.new_lines()
        yield from self.new_lines()

    def close(self) -> None:
        """Each thread ends when it next hears from the server, or at its time-out."""
        self._closed.set()

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:  # raised again on the caller's thread
                self._arrived.put(error)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _list(self) -> str:
        listed = self._api.call("GET", self._pods, labelSelector=self._selector)
        for pod in sorted(map(_Pod.of, listed["items"])):
            self._notice(pod)
        return str(listed["metadata"]["resourceVersion"])

    def _watch(self) -> None:
        query = {"labelSelector": self._selector, "watch": "true", "timeoutSeconds": str(READ_SECONDS // 2)}
        while not self._closed.is_set():
            with contextlib.suppress(Unreachable):
                for line in self._api.lines(self._pods, resourceVersion=self._list(), **query):
                    event = json.loads(line)
                    if event["type"] == "ERROR" or self._closed.is_set():
                        break
                    self._notice(_Pod.of(event["object"]))
                else:
                    continue
            self._closed.wait(_PAUSE_SECONDS)

    def _notice(self, pod: _Pod) -> None:
        with self._lock:
            if pod.has_log and (pod.node, pod.attempt, pod.uid) not in self._readers:
                earlier = [key for key in self._readers if key[0] == pod.node and key[1] < pod.attempt]
                predecessor = self._readers[max(earlier)] if earlier else None
                self._readers[pod.node, pod.attempt, pod.uid] = self._start(lambda: self._read(pod, predecessor))

    def _read(self, pod: _Pod, predecessor: threading.Thread | None) -> None:
        for line in self._full_log(pod):
            if predecessor:
                predecessor.join(_PREDECESSOR_SECONDS)
                predecessor = None
            if self._closed.is_set():
                return
            if self._node in (None, line.node):
                self._arrived.put(line)

    def _full_log(self, pod: _Pod) -> Iterator[LogLine]:
        """A stream can end early with no error, so the log must be read once more after the pod has ended."""
        position, log, failures, is_up_to_date = LogPosition(), pod.log_in(self._job), 0, False
        while not self._closed.is_set():
            try:
                if is_up_to_date or failures:
                    pod = _Pod.of(self._api.call("GET", f"{self._pods}/{pod.name}"))
                yield from _lines(self._api, self._pods, pod, position, log, follow=not pod.has_ended)
                if pod.has_ended:
                    return
                is_up_to_date = True
            except Absent:
                if not is_up_to_date:
                    yield pod.gap("The pod has gone.")
                return
            except Unreachable as error:
                is_up_to_date = False
                failures = failures + 1 if self._job_has_ended else 1
                if failures > _TRIES_AFTER_THE_END:
                    yield pod.gap(error)
                    return
                if isinstance(error, Silent):
                    continue
            self._closed.wait(_PAUSE_SECONDS / 4 if is_up_to_date else _PAUSE_SECONDS)
