"""Jobs and runtimes as the client returns them. A field of a later release is ignored."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from finetune_api.base import JsonObject
from finetune_api.messages import VALUE_LINE_PREFIX, readable
from finetune_api.runtime import Launcher
from finetune_api.status import FINISHED_PHASES, JobStatus, JobWarning, NodePhase, Phase, Progress, Result
from finetune_client.errors import ClusterError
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
    def is_current(self) -> bool:
        """False from an edit until the operator has seen it."""
        generation: int = self.resource["metadata"]["generation"]
        return self.stored_status.observed_generation == generation

    @property
    def finished(self) -> bool:
        """A new runId starts a finished job again."""
        same_run = self.stored_status.run_id == self.resource["spec"].get("runId")
        return same_run and self.status in FINISHED_PHASES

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

    @property
    def is_value(self) -> bool:
        return self.node == 0 and self.text.startswith(VALUE_LINE_PREFIX)

    def __str__(self) -> str:
        return f"[{node_name(self.node)}] {readable(self.text)}"


JobUpdate = Job | LogLine | ClusterError
"""What following a job yields. An error is one that is being retried."""
