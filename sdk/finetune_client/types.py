"""Jobs and runtimes as the client returns them. A field of a later release is ignored."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from finetune_api.base import JsonObject
from finetune_api.messages import VALUE_LINE_PREFIX, node_in_banner, readable
from finetune_api.runs import RUN_VARIABLE, expand_output
from finetune_api.runtime import Launcher
from finetune_api.status import FINISHED_PHASES, EarlierRun, JobStatus, JobWarning, NodePhase, Phase, Progress, Result
from finetune_client.errors import ClusterError, Unusable
from finetune_operator.planning import node_name


@dataclass(frozen=True)
class Runtime:
    name: str
    image: str = "local"
    launcher: Launcher = "torchrun"
    accelerator: str | None = None
    default: bool = False

    @classmethod
    def of(cls, resource: JsonObject) -> Self:
        spec = resource["spec"]
        known = {key: spec[key] for key in ("image", "launcher", "accelerator", "default") if key in spec}
        return cls(resource["metadata"]["name"], **known)


@dataclass(frozen=True)
class Node:
    name: str
    status: NodePhase
    pod_name: str
    device: str
    device_count: int


@dataclass(frozen=True)
class Job:
    name: str
    status: Phase
    reason: str | None
    message: str
    """Why the job has this status."""
    runtime: str | None
    num_nodes: int
    nodes: list[Node]
    """At most 16. Of more, those in trouble."""
    restarts: int
    progress: Progress | None
    result: Result | None
    creation_timestamp: datetime = field(repr=False)
    traceback: str | None = field(repr=False)
    """Of the script's exception that ended the latest attempt."""
    resource: JsonObject = field(repr=False)
    """The whole FineTuneJob."""

    @property
    def steps(self) -> list[Node]:
        """Kubeflow's name for the nodes."""
        return self.nodes

    @property
    def warnings(self) -> list[JobWarning]:
        return self.stored_status.warnings or []

    @property
    def uid(self) -> str:
        return str(self.resource["metadata"]["uid"])

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.resource["metadata"].get("labels", {}))

    @property
    def is_current(self) -> bool:
        """False from an edit until the operator has seen it."""
        generation: int = self.resource["metadata"]["generation"]
        return self.stored_status.observed_generation == generation

    @property
    def finished(self) -> bool:
        """An edit that the operator has not seen yet may start a new run."""
        spec = self.resource["spec"]
        may_start = self.stored_status.run_id != spec.get("runId") or RUN_VARIABLE in spec.get("output", "")
        is_moved = self.stored_status.run and self.stored_status.output != self._output_by_spec
        return self.status in FINISHED_PHASES and (self.is_current or not (may_start or is_moved))

    @property
    def _output_by_spec(self) -> str | None:
        return expand_output(self.resource["spec"].get("output"), self.name, self.stored_status.run or "")

    @property
    def namespace(self) -> str:
        return str(self.resource["metadata"].get("namespace", "default"))

    @property
    def run(self) -> str | None:
        """The name of the present run."""
        return self.stored_status.run

    @property
    def runs(self) -> list[EarlierRun]:
        """The latest earlier runs, newest first."""
        return self.stored_status.runs or []

    def find_run(self, wanted: str) -> EarlierRun:
        """By its name or its runId. The present run is given as it would be listed if it ended now."""
        status = self.stored_status
        present = [status.as_earlier_run()] if status.run and not status.completed_before else []
        known = [*present, *(self.runs if not present else status.other_runs or [])]
        found = [run for run in known if run.run == wanted] or [run for run in known if wanted and run.run_id == wanted]
        if len({run.run for run in found}) == 1:
            return found[0]
        if found:
            raise Unusable(f"Several runs have the runId {wanted!r}. Name one: {', '.join(run.run for run in found)}.")
        listed = ", ".join(run.run for run in known) or "none yet"
        raise Unusable(f"{self.name} lists no run {wanted!r}. Name one of its runs: {listed}.")

    @property
    def stored_status(self) -> JobStatus:
        return JobStatus.model_validate(self.resource.get("status", {}))

    @classmethod
    def of(cls, resource: JsonObject) -> Self:
        status, spec = JobStatus.model_validate(resource.get("status", {})), resource["spec"]
        nodes = sorted(status.nodes, key=lambda node: (len(node.name), node.name))
        return cls(
            name=resource["metadata"]["name"],
            status=status.phase,
            reason=status.cause.reason if status.cause else None,
            message=status.cause.message if status.cause else "The operator has not seen the job yet.",
            runtime=status.runtime.name if status.runtime else spec.get("runtime"),
            num_nodes=spec.get("nodes", 1),
            nodes=[Node(node.name, node.phase, node.pod, node.device, node.device_count) for node in nodes],
            restarts=status.restarts,
            progress=status.progress,
            result=status.result,
            creation_timestamp=datetime.fromisoformat(resource["metadata"]["creationTimestamp"]),
            traceback=status.attempts[-1].traceback if status.attempts else None,
            resource=resource,
        )


@dataclass(frozen=True)
class LogLine:
    node: int
    text: str

    @classmethod
    def of(cls, node: int, line: bytes) -> Self:
        """Of a progress bar, which redraws itself after a carriage return, only the last drawing counts."""
        return cls(node, line.decode(errors="replace").rstrip("\r").rpartition("\r")[2])

    @property
    def is_value(self) -> bool:
        return self.node == 0 and self.text.startswith(VALUE_LINE_PREFIX)

    def __str__(self) -> str:
        return f"[{node_name(self.node)}] {readable(self.text)}"


class PodLog:
    """Reads a pod's log line by line. The pod of an elastic job can become another node at each restart."""

    def __init__(self, node: int) -> None:
        self.node = node

    def line(self, content: bytes) -> LogLine:
        line = LogLine.of(self.node, content)
        if (node := node_in_banner(line.text)) is not None:
            self.node = node
        return LogLine(self.node, line.text)


JobUpdate = Job | LogLine | ClusterError
"""What following a job yields. An error is one that is being retried."""
