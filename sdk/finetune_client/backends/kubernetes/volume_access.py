"""Calls the transfer agent in a pod that has a job's volumes, and survives the loss of the connection or of the pod."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import tenacity

from finetune_api.base import JsonObject
from finetune_api.messages import one_line
from finetune_client.backends.kubernetes import claims
from finetune_client.backends.kubernetes.api import Absent, Api, Command, QuotaExceeded
from finetune_client.backends.kubernetes.transfer_pod import CONTAINER, LABEL, TransferPod
from finetune_client.display import Display
from finetune_client.errors import ClientError, ClusterError, Unreachable
from finetune_client.transfer.folders import Entry, FileChanged, OnBytes, Unreadable, resume_file

T = TypeVar("T")
START_SECONDS, STALL_SECONDS, _END_SECONDS, _QUOTA_SECONDS = 600, 120, 60, 15
# Long enough for an autoscaler to add a node without GPUs.
_CPU_NODE_SECONDS = 300
# The agent's source follows on stdin, since a URL may be only a few kilobytes long.
_BOOTSTRAP = "import sys; exec(sys.stdin.buffer.read(int(sys.argv[1])))"


class VolumeError(ClusterError):
    """An OSError in the pod."""

    def __init__(self, code: str, cause: str | None, path: str | None) -> None:
        super().__init__(one_line(f"{cause}: {path}" if path else str(cause)))
        self.code, self.path = code, path


class AgentConnection:
    def __init__(self, start: Callable[[list[str]], Command]) -> None:
        source = (resources.files("finetune_client.transfer") / "agent.py").read_bytes()
        self._command = start(["python", "-c", _BOOTSTRAP, str(len(source))])
        self._command.write(source)
        self._received = bytearray()
        self._result: Any = None

    def call(self, *request: object, content: Iterable[bytes] = ()) -> Any:
        for _ in self.blocks(*request, content=content):
            pass
        return self._result

    def blocks(self, *request: object, content: Iterable[bytes] = ()) -> Iterator[bytes]:
        self._command.write(json.dumps(request).encode() + b"\n")
        for block in content:
            self._command.write(block)
        while "bytes" in (answer := self._line()):
            yield self._take(answer["bytes"])
        if "error" in answer:
            raise VolumeError(*answer["error"])
        self._result = answer["result"]

    def _line(self) -> JsonObject:
        searched = 0
        while (end := self._received.find(b"\n", searched)) < 0:
            searched = len(self._received)
            self._received += self._command.read()
        try:
            answer: JsonObject = json.loads(line := self._take(end + 1))
        except ValueError:
            raise ClusterError(f"The image's python prints text of its own: {line[:100]!r}") from None
        return answer

    def _take(self, count: int) -> bytes:
        while len(self._received) < count:
            self._received += self._command.read()
        taken = bytes(self._received[:count])
        del self._received[:count]
        return taken

    def close(self) -> None:
        self._command.close()


class VolumeAccess:
    """The pod starts at the first use."""

    def __init__(self, api: Api, namespace: str, pod: TransferPod) -> None:
        self.manifest, self._fallback_tolerations = pod
        self._api, self._namespace = api, namespace
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self._pod: str | None = None
        self._connection: AgentConnection | None = None
        self._failing_since: float | None = None
        self._display = Display()

    def run(self, work: Callable[[AgentConnection], T]) -> T:
        """Calls `work` again after each lost connection, so it must resume, and call `note_progress` as it goes."""
        self.note_progress()
        while True:
            try:
                self._connection = self._connection or self._connect()
                return work(self._connection)
            except VolumeError:
                raise
            except (Unreachable, Absent) as error:
                self._disconnect()
                now = time.monotonic()
                self._failing_since = self._failing_since or now
                if now - self._failing_since >= STALL_SECONDS:
                    raise Unreachable(f"{error} Run the command again, and it resumes.") from None
                self._display.say_once(f"{error} Trying again.")
                time.sleep(1)
            except BaseException:  # in the middle of a request
                self._disconnect()
                raise

    def note_progress(self) -> None:
        self._failing_since = None

    def _connect(self) -> AgentConnection:
        if self._pod and self._has_ended(self._pod):
            self._delete_pod()
        if not self._pod:
            self._remove_ended_pods()
            node = claims.node_holding(self._api, self._namespace, claims.claims_of(self.manifest["spec"]))
            spec = self.manifest["spec"] | ({"nodeName": node, "nodeSelector": {}} if node else {})
            self._pod = f"{self._pods}/{self._create(self.manifest | {'spec': spec})['metadata']['name']}"
        self._await_start(pod := self._pod)
        return AgentConnection(lambda command: self._api.start_command(pod, CONTAINER, command))

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(QuotaExceeded),
        wait=tenacity.wait_fixed(1),
        stop=tenacity.stop_after_delay(_QUOTA_SECONDS),
        reraise=True,
    )
    def _create(self, pod: JsonObject) -> JsonObject:
        """The pods of a job that has just finished hold their quota for a few seconds more."""
        return self._api.call("POST", self._pods, pod)

    def _has_ended(self, pod: str) -> bool:
        with contextlib.suppress(Absent):
            found = self._api.call("GET", pod)
            return found["status"]["phase"] in ("Succeeded", "Failed") or "deletionTimestamp" in found["metadata"]
        return True

    def _remove_ended_pods(self) -> None:
        """Those of clients that were killed."""
        ended = "status.phase!=Pending,status.phase!=Running"
        with contextlib.suppress(ClusterError):
            self._api.call("DELETE", self._pods, labelSelector=LABEL, fieldSelector=ended)

    def _await_start(self, pod: str) -> None:
        began = time.monotonic()
        while (status := (found := self._api.call("GET", pod))["status"])["phase"] != "Running":
            cause = _status_message(status)
            if status["phase"] != "Pending" or time.monotonic() > began + START_SECONDS:
                advice = f"See `kubectl events --for pod/{pod.rpartition('/')[2]}`."
                raise ClusterError(f"The pod that copies the files did not start. {one_line(cause or advice)}")
            if cause and time.monotonic() > began + 2:
                claims.refuse_unbindable(self._api, self._namespace, claims.claims_of(self.manifest["spec"]))
                self._display.say_once(f"Waiting for the pod that copies the files. {one_line(cause)}")
            if (
                self._fallback_tolerations
                and time.monotonic() > began + _CPU_NODE_SECONDS
                and "nodeName" not in found["spec"]
            ):
                self._display.line(
                    "No other node takes that pod, so it may now run on one of the job's. It takes no GPU."
                )
                tolerations = [*found["spec"].get("tolerations", []), *self._fallback_tolerations]
                self._fallback_tolerations = []
                self._api.call("PATCH", pod, {"spec": {"tolerations": tolerations}})
            time.sleep(0.3)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _delete_pod(self) -> None:
        with contextlib.suppress(Absent):
            self._api.call("DELETE", self._pod or "")
        self._pod = None

    def close(self, *, waits: bool = False) -> None:
        """With `waits`, the pod's quota and its volumes are free afterwards."""
        self._disconnect()
        deadline = time.monotonic() + _END_SECONDS * waits
        with contextlib.suppress(ClientError):  # it also ends by itself
            if pod := self._pod:
                self._delete_pod()
                while time.monotonic() < deadline and self._api.call("GET", pod):
                    time.sleep(0.2)


def _status_message(status: JsonObject) -> str | None:
    states = [state for container in status.get("containerStatuses", []) for state in container["state"].values()]
    scheduling = [condition for condition in status.get("conditions", []) if condition["type"] == "PodScheduled"]
    return next((part["message"] for part in (status, *states, *scheduling) if part.get("message")), None)


@dataclass(frozen=True)
class VolumeFolder:
    access: VolumeAccess
    path: str

    def __str__(self) -> str:
        return self.path

    def list(self, start: str = "", skipped: str = "") -> dict[str, Entry]:
        with self._explained():
            files = self.access.run(lambda agent: agent.call("list_files", self.path, start, skipped))
        return {name: Entry(*found) for name, found in files.items()}

    def copy(self, name: str, entry: Entry, target: Path, on_bytes: OnBytes) -> None:
        def counted(count: int) -> None:
            if count:
                self.access.note_progress()
                on_bytes(count)

        def work(agent: AgentConnection) -> None:
            path = f"{self.path}/{name}"
            resume_file(target, entry, lambda offset: agent.blocks("read", path, entry.version, offset), counted)

        with self._explained():
            self.access.run(work)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except VolumeError as error:
            if error.code in ("ESTALE", "ENOENT"):
                raise FileChanged(f"{one_line(str(error.path))} changed while it was read. Try again.") from None
            raise Unreadable(f"{self.path} cannot be read from the volume: {error}") from None
