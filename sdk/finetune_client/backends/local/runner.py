"""Carries out the planner's plans on this machine, with a process for each pod's trainer container."""

import contextlib
import http.client
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Protocol, TypeVar

from finetune_api import FineTuneJob, FineTuneRuntime, names
from finetune_api.base import JsonObject
from finetune_api.messages import MAX_VALUE_BYTES, Assignment, LauncherState, Message, Order, ProgressReport
from finetune_api.pod_template import parse_quantity
from finetune_api.status import JobStatus
from finetune_client.backends.local.placement import LocalJob
from finetune_client.errors import require_trainer
from finetune_client.transfer.project import Snapshot
from finetune_client.types import LogLine, PodLog
from finetune_operator.planning import (
    Exit,
    Launcher,
    Observation,
    Pod,
    Report,
    plan,
    reasons,
    resolve_pod_spec,
    set_token,
    token_of,
    trainer_of,
    transitions,
)
from finetune_trainer.client_api import ExplainedError, finished_result

M = TypeVar("M", bound=Message)
LOOPBACK = "127.0.0.1"
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_TICK_SECONDS = 0.2
# gloo's, and those of the two libraries that MPICH can use.
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE")
# A longer line is shown in pieces. A script's value must fit into one.
_LONGEST_LINE = MAX_VALUE_BYTES + 2**10


@dataclass(frozen=True)
class Placement:
    """What a node would have to itself in a pod."""

    master_port: int
    progress_address: str
    folder: Path

    @property
    def outcome_file(self) -> Path:
        return self.folder / "outcome.json"


def process_environment(
    container: JsonObject, placement: Placement, inherited: Mapping[str, str], cores: int
) -> dict[str, str]:
    own = _expanded(container["env"])
    shared = {
        "OMP_NUM_THREADS": str(max(1, cores // int(own["WORLD_SIZE"]))),
        **dict.fromkeys(_INTERFACE_VARIABLES, "lo" if sys.platform == "linux" else "lo0"),
    }
    placed = {
        **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), LOOPBACK),
        **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(placement.master_port)),
        names.PROGRESS_ADDRESS_VARIABLE: placement.progress_address,
        names.OUTCOME_FILE_VARIABLE: str(placement.outcome_file),
        **dict.fromkeys(("TMPDIR", names.PROJECT_FOLDER_VARIABLE), str(placement.folder)),
    }
    if Assignment.model_validate_json(own[names.ASSIGNMENT_VARIABLE]).launcher != "none":
        placed["PYTHONSAFEPATH"] = "1"  # a user's own tokenize.py must not hide Python's
    return {**shared, **inherited, **own, **placed, **_gpu_share(container, own, inherited)}


def process_command(container: JsonObject) -> list[str]:
    """The shell looks the program up, and says as a container's runtime would when there is none."""
    program, *arguments = (word.replace("$$", "$") for word in container["command"])
    if program == "python":
        return [sys.executable, *arguments]
    return ["/bin/sh", "-c", 'exec "$@"', "finetune", program, *arguments]


def _expanded(variables: list[JsonObject]) -> dict[str, str]:
    """Reads `$$` and `$(NAME)` as the kubelet does."""
    values: dict[str, str] = {}
    for variable in variables:
        if "valueFrom" not in variable:
            values[variable["name"]] = _REFERENCE.sub(
                lambda match: "$" if match[1] is None else values.get(match[1], match[0]),
                variable.get("value", ""),
            )
    return values


def _gpu_share(container: JsonObject, own: Mapping[str, str], inherited: Mapping[str, str]) -> dict[str, str]:
    """A node that gets too few says so itself, as it would in a pod."""
    accelerator = Assignment.model_validate_json(own[names.ASSIGNMENT_VARIABLE]).accelerator
    if accelerator is None:
        return {}
    each = int(parse_quantity(container["resources"]["limits"][accelerator]))
    first = int(own["PET_NODE_RANK"]) * each
    visible = inherited.get("CUDA_VISIBLE_DEVICES")
    devices = [str(index) for index in range(first + each)] if visible is None else visible.split(",")
    return {"CUDA_VISIBLE_DEVICES": ",".join(devices[first : first + each])}


class ProcessPod:
    def __init__(self, manifest: JsonObject, placement: Placement, show: Callable[[LogLine], None]) -> None:
        self._metadata = manifest["metadata"]
        self._grace = timedelta(seconds=manifest["spec"]["terminationGracePeriodSeconds"])
        self._placement = placement
        self._deadline: datetime | None = None
        self._exit: Exit | None = None
        self._last_line = ""
        self._launcher: Launcher | None = None
        set_token(manifest, secrets.token_urlsafe())
        trainer = trainer_of(manifest)
        self._token = token_of(trainer)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._process = subprocess.Popen(
            process_command(trainer),
            cwd=trainer.get("workingDir"),
            env=process_environment(trainer, placement, os.environ, cores)
            | {
                names.PARENT_PID_VARIABLE: str(os.getpid()),
                names.GRACE_SECONDS_VARIABLE: str(int(self._grace.total_seconds())),
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._relay = threading.Thread(target=self._relay_log, args=(show,), daemon=True)
        self._relay.start()

    def observe(self) -> Pod:
        if self._deadline and datetime.now(UTC) > self._deadline:
            self.kill()
        if self._exit is None and (code := self._process.poll()) is not None:
            self._exit = self._finish(code)
        return Pod(
            name=self._metadata["name"],
            attempt=int(self._metadata["labels"][names.ATTEMPT_LABEL]),
            node=int(self._metadata["labels"][names.NODE_LABEL]),
            started=True,
            exit=self._exit,
            active=self._exit is None,
            deletion_deadline=self._deadline,
            progress_address=self._placement.progress_address,
            ip=LOOPBACK,
            token=self._token,
            launcher=self._launcher,
        )

    def give(self, order: Order) -> None:
        headers = {"Authorization": f"Bearer {self._token}"}
        state = _ask(self._placement.progress_address, names.ORDER_PATH, LauncherState, headers, order.encode())
        if state and state != (self._launcher and self._launcher.state):
            self._launcher = Launcher.since(datetime.now(UTC), state)

    def terminate(self) -> None:
        if self._deadline is None:
            self._deadline = datetime.now(UTC) + self._grace
            self._process.terminate()

    def kill(self) -> None:
        """Ends the launcher's child too, as the end of a container would. The ranks then end themselves."""
        if self._exit is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _finish(self, code: int) -> Exit:
        self.kill()
        self._relay.join(timeout=5)
        outcome = self._placement.outcome_file
        if not (message := outcome.read_text(encoding="utf-8") if outcome.exists() else ""):
            message = self._last_line if code > 0 else "the launcher was killed."
        return Exit(code if code >= 0 else 128 - code, datetime.now(UTC), message)

    def _relay_log(self, show: Callable[[LogLine], None]) -> None:
        assert self._process.stdout
        own = PodLog(int(self._metadata["labels"][names.NODE_LABEL]))
        with self._process.stdout as log:
            for content in iter(lambda: log.readline(_LONGEST_LINE), b""):
                show(line := own.line(content.rstrip()))
                self._last_line = line.text


class Watcher(Protocol):
    def line(self, text: str) -> None: ...

    def log(self, line: LogLine) -> None: ...

    def update(self, status: JobStatus) -> None: ...


def require_launcher(local: LocalJob, user: str) -> None:
    if resolve_pod_spec(local.job.spec, local.runtimes, None, None).launcher == "torchrun":
        require_trainer(user)


def stored_status(local: LocalJob) -> JobStatus | None:
    """Of a grid's script that has completed before. A recipe's own pod finds that out, as it must read the data."""
    spec = local.job.spec
    if (
        not (spec.script and spec.output and names.GRID_LABEL in local.job.metadata.labels)
        or spec.if_output_exists == "Overwrite"
    ):
        return None
    with contextlib.suppress(ExplainedError):  # the run itself then says so
        if result := finished_result(spec.script, spec.output, local.run):
            status = JobStatus(run=local.run, run_id=spec.run_id, output=spec.output, result=result)
            status = transitions.with_generation(status, local.job.metadata.generation)
            message = "The output holds this run's result."
            return transitions.with_phase(status, "Complete", reasons.SUCCEEDED, message, datetime.now(UTC))
    return None


def run_locally(
    wanted: Callable[[], FineTuneJob],
    run: str,
    runtimes: Sequence[FineTuneRuntime],
    watcher: Watcher,
    project: Snapshot | None = None,
) -> JobStatus:
    """`wanted` is asked before each reconcile, so that the job can be edited. If it raises, the nodes are stopped."""
    with contextlib.closing(_Machine(watcher, project)) as machine:
        status, report = wanted().status, None
        while True:
            job = wanted().model_copy(update={"status": status})
            seen = Observation(job, runtimes, machine.observe(), has_service=True, report=report, run=run)
            decided = plan(seen, None, datetime.now(UTC))
            status = decided.status
            if status.finished:
                return status
            watcher.update(status)
            for event in decided.events:
                watcher.line(f"Warning: {event.message}" if event.type == "Warning" else event.message)
            machine.delete([*decided.delete, *decided.stop])
            machine.create([manifest for manifest in decided.create if manifest["kind"] == "Pod"])
            time.sleep(_TICK_SECONDS)
            machine.give(decided.orders)
            report = _ask_progress(decided.poll) if decided.poll else None


class _Machine:
    """Stands in for the kubelets: it starts, observes and stops the pods' processes."""

    def __init__(self, watcher: Watcher, project: Snapshot | None) -> None:
        # Not a TemporaryDirectory, whose exit handler could remove the folder while the nodes are still saving.
        self._scratch = Path(tempfile.mkdtemp(prefix="finetune-"))
        self._watcher, self._project = watcher, project
        self._pods: dict[str, ProcessPod] = {}
        self._reservations = contextlib.ExitStack()
        self._master_ports: dict[int, int] = {}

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
        with contextlib.ExitStack() as probes:
            master, *progress = (probes.enter_context(_bound_socket()) for _ in range(len(manifests) + 1))
            master_port, *progress_ports = (probe.getsockname()[1] for probe in (master, *progress))
            if sys.platform == "linux":  # elsewhere, no server could listen on a port that stays bound
                master.close()  # a user's script may bind it without SO_REUSEADDR
                self._reservations.enter_context(probes.pop_all())
        for manifest, port in zip(manifests, progress_ports, strict=True):
            name = manifest["metadata"]["name"]
            # A short name, since multiprocessing puts sockets in TMPDIR, and their paths end at 107 bytes.
            folder = self._scratch / "-".join(name.split("-")[-2:])
            shutil.rmtree(folder, ignore_errors=True)  # a spare node's name can recur
            self._pods[name] = self._start(manifest, Placement(master_port, f"{LOOPBACK}:{port}", folder))

    def _start(self, manifest: JsonObject, placement: Placement) -> ProcessPod:
        placement.folder.mkdir(parents=True)
        for name, content in self._project.parts.items() if self._project else ():
            (placement.folder / name).write_bytes(content)
        return ProcessPod(manifest, placement, self._watcher.log)

    def give(self, orders: Sequence[tuple[Pod, Order]]) -> None:
        """The planner's port for the ranks may be taken on this machine."""
        for pod, order in orders:
            if start := order.start:
                if order.ended not in self._master_ports:
                    with _bound_socket() as probe:
                        self._master_ports[order.ended] = probe.getsockname()[1]
                rendezvous = start.rendezvous.replace(port=self._master_ports[order.ended])
                order = order.replace(start=start.replace(rendezvous=rendezvous))
            self._pods[pod.name].give(order)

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
            self._reservations.close()
            shutil.rmtree(self._scratch, ignore_errors=True)


def _bound_socket() -> socket.socket:
    """While it is open, Linux assigns its port to no other socket, but a server with SO_REUSEADDR can listen there."""
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind((LOOPBACK, 0))
    return bound


def _ask_progress(pod: Pod) -> Report | None:
    answer = _ask(pod.progress_address or "", names.PROGRESS_PATH, ProgressReport, {})
    return Report.of(pod.name, answer) if answer else None


def _ask(address: str, path: str, kind: type[M], headers: Mapping[str, str], body: str | None = None) -> M | None:
    with contextlib.closing(http.client.HTTPConnection(address, timeout=1)) as connection:
        try:
            connection.request("POST" if body else "GET", path, body, headers)
            return kind.decode(connection.getresponse().read())
        except (OSError, http.client.HTTPException):
            return None
