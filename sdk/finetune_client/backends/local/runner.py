"""Carries out the planner's plans with processes."""

import contextlib
import http.client
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

from finetune_api import FineTuneJob, FineTuneRuntime, names
from finetune_api.base import JsonObject
from finetune_api.messages import ProgressReport
from finetune_api.status import JobStatus
from finetune_client.backends.local.environment import LOOPBACK, Placement
from finetune_client.backends.local.process_pod import ProcessPod
from finetune_client.errors import require_trainer
from finetune_client.types import LogLine
from finetune_operator.planning import Observation, Pod, Report, plan, resolve_pod_spec

_TICK_SECONDS = 0.25


class Watcher(Protocol):
    def line(self, text: str) -> None: ...

    def log(self, line: LogLine) -> None: ...

    def update(self, status: JobStatus) -> None: ...


def require_launcher(job: FineTuneJob, runtimes: Sequence[FineTuneRuntime], user: str) -> None:
    if resolve_pod_spec(job.spec, runtimes, None, None).launcher == "torchrun":
        require_trainer(user)


def run_locally(wanted: Callable[[], FineTuneJob], runtimes: Sequence[FineTuneRuntime], watcher: Watcher) -> JobStatus:
    """`wanted` is asked before each reconcile, so that the job can be edited. If it raises, the nodes are stopped."""
    with contextlib.closing(_Machine(watcher)) as machine:
        status, report = None, None
        while True:
            job = wanted().model_copy(update={"status": status})
            seen = Observation(job, runtimes, machine.observe(), has_service=True, report=report)
            decided = plan(seen, None, datetime.now(UTC))
            status = decided.status
            if status.finished:
                return status
            watcher.update(status)
            for event in decided.events:
                watcher.line(f"{'Warning: ' * (event.type == 'Warning')}{event.message}")
            machine.delete(decided.delete)
            machine.create([manifest for manifest in decided.create if manifest["kind"] == "Pod"])
            report = _ask_progress(decided.poll) if decided.poll else None
            time.sleep(_TICK_SECONDS)


class _Machine:
    """Stands in for the kubelets: it starts, observes and stops the pods' processes."""

    def __init__(self, watcher: Watcher) -> None:
        # Not a TemporaryDirectory, whose exit handler could remove the folder while the nodes are still saving.
        self._scratch = Path(tempfile.mkdtemp(prefix="finetune-"))
        self._watcher = watcher
        self._pods: dict[str, ProcessPod] = {}

    def observe(self) -> list[Pod]:
        pods = [process.observe() for process in self._pods.values()]
        for pod in pods:
            if pod.deletion_deadline and not pod.active:
                del self._pods[pod.name]
        return [pod for pod in pods if pod.name in self._pods]

    def create(self, manifests: Sequence[JsonObject]) -> None:
        """Takes the pods of one attempt, which share a master port."""
        if not manifests:
            return
        master_port, *progress_ports = _free_ports(len(manifests) + 1)
        for manifest, port in zip(manifests, progress_ports, strict=True):
            name = manifest["metadata"]["name"]
            self._pods[name] = self._start(manifest, Placement(master_port, f"{LOOPBACK}:{port}", self._scratch / name))

    def _start(self, manifest: JsonObject, placement: Placement) -> ProcessPod:
        node = int(manifest["metadata"]["labels"][names.NODE_LABEL])
        return ProcessPod(manifest, placement, lambda text: self._watcher.log(LogLine(node, text)))

    def delete(self, pod_names: Sequence[str]) -> None:
        for name in pod_names:
            self._pods[name].terminate()

    def close(self) -> None:
        """Gives the nodes their grace period, unless a second Ctrl-C cuts it short."""
        try:
            self.delete(list(self._pods))
            while self.observe():
                time.sleep(0.05)
        finally:
            for process in self._pods.values():
                process.kill()
            shutil.rmtree(self._scratch, ignore_errors=True)


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def _ask_progress(pod: Pod) -> Report | None:
    with contextlib.closing(http.client.HTTPConnection(pod.progress_address or "", timeout=1)) as connection:
        try:
            connection.request("GET", names.PROGRESS_PATH)
            answer = ProgressReport.decode(connection.getresponse().read())
        except (OSError, http.client.HTTPException):
            return None
    return Report(pod.name, answer.progress) if answer and answer.progress else None
