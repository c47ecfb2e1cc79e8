"""The `status` of a FineTuneJob."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from finetune_api.base import JsonObject, Record, matching

Phase = Literal["Pending", "Running", "Restarting", "Suspended", "Complete", "Failed"]
FINISHED_PHASES: tuple[Phase, ...] = ("Complete", "Failed")
NodePhase = Literal["Pending", "Running", "Succeeded", "Failed"]
KEPT_RUNS = 10
MAX_METRICS = 32
MAX_WARNINGS = 16
MAX_WARNING_LENGTH = 1000
Tally = Annotated[int, Field(ge=0, le=2**53)]
Timestamp = Annotated[float, Field(ge=0, le=2**40)]


class Condition(Record):
    type: str
    """`Running`, `Suspended`, `Complete` or `Failed`, and for Flux and Helm `Reconciling` or `Stalled`."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word for programs."""
    message: str
    """The cause, for people."""
    last_transition_time: datetime
    """When `status` last changed."""
    observed_generation: int | None = None
    """The generation of the spec that the condition is about."""


class Attempt(Record):
    number: int
    """Counts from 1, and keeps counting in a new run."""
    nodes: int
    """The number of nodes that the attempt ran on."""
    device: str
    """`cpu`, or the name of the accelerator."""
    device_count: int
    """Accelerators on each node. On a CPU, the CPU limit, or without one the processes."""
    spec_digest: str
    """Identifies the settings that the pods were made from."""
    gang_scheduling: str | None = None
    """The scheduler for which the attempt has a PodGroup."""
    launched: bool = False
    """Every pod has been seen, so one that is missing from now on was deleted."""
    keeps_pods_of: int | None = None
    """For a restart in place: the latest attempt that created all of its pods."""
    pods: list[str] | None = None
    """How the name of each node's pod ends, if the attempt is in place or elastic. Only the latest attempt has this."""
    is_waiting_for_nodes: bool | None = None
    """The attempt is elastic, and its nodes are not yet chosen."""
    offers_pods: bool | None = None
    """The attempt has ended, and the next one may keep its healthy pods."""
    has_dead_node: bool | None = None
    """It ended because a machine stopped answering."""
    resumed_from_step: int | None = None
    """The step of the checkpoint that the attempt resumed from."""
    start_time: datetime
    """When the attempt began."""
    scheduled_time: datetime | None = None
    """When its first pod had a node. The deadlines count from here."""
    end_time: datetime | None = None
    """When it ended."""
    reason: str | None = None
    """Why it ended, as one word."""
    message: str | None = None
    """Why it ended, for people."""
    traceback: str | None = None
    """Of the script's exception that ended it. A long one is cut in the middle, and is complete in the node's log."""

    @property
    def group(self) -> int:
        """The attempt after which the pod group is named. Earlier attempts' pods have no part in this one."""
        return self.keeps_pods_of or self.number


class NodeStatus(Record):
    name: str
    """`node-0`, `node-1` and so on."""
    pod: str
    """The node's pod in the latest attempt."""
    phase: NodePhase
    """The state of the pod's `trainer` container."""
    device: str
    """`cpu`, or the name of the accelerator."""
    device_count: int
    """Accelerators on the node. On a CPU, the CPU limit, or without one the processes."""


class Progress(Record):
    step: Tally
    """Optimizer steps done."""
    total_steps: Tally
    """Optimizer steps in all, or 0 if a script has not said."""
    epoch: float
    """Passes over the data so far."""
    loss: float | None = None
    """The mean training loss of the last 10 steps."""
    examples_per_second: float | None = None
    """The mean speed, over all nodes."""
    eta_seconds: Tally | None = None
    """The training time that is left at that speed."""
    checkpoint_step: Tally | None = None
    """The step of the latest checkpoint."""
    resumed_from_step: Tally | None = None
    """The step of the checkpoint that this attempt resumed from."""
    metrics: Annotated[dict[str, float], Field(max_length=MAX_METRICS)] | None = None
    """The scores of a recipe's latest evaluation."""
    summary: Annotated[str, Field(max_length=64)] | None = None
    """`step/totalSteps`, for `kubectl get`."""

    @property
    def has_advanced(self) -> bool:
        """The attempt has taken a step of its own."""
        return self.step > (self.resumed_from_step or 0)


class StepTimes(Record):
    attempt: Tally
    """The attempt that took these steps."""
    first_step: Tally
    """The first step that it reported."""
    first_time: Timestamp
    """When it did, in seconds since the epoch."""
    last_step: Tally
    """The latest step that it reported."""
    last_time: Timestamp
    """When it did."""


class Result(Record):
    model: Annotated[str, Field(max_length=2048)] | None = None
    """The folder of the exported model."""
    metrics: Annotated[dict[str, float], Field(max_length=MAX_METRICS)] | None = None
    """The model's scores on the evaluation examples."""
    positive_label: Annotated[str, Field(max_length=256)] | None = None
    """With two classes, the one that `f1` is about."""
    step: Tally | None = None
    """The step that the model is from: the last one, or the best by `bestMetric`."""
    train_examples: Tally | None = None
    """Examples in the training set."""
    eval_examples: Tally | None = None
    """Examples evaluated."""
    train_seconds: float | None = None
    """Wall time of the training steps, in all attempts. Loading, evaluating and saving are outside it."""
    value: str | None = None
    """What a script reported as its value, in JSON."""
    value_in_log: bool | None = None
    """The value is too long for the status, and ends the log of node 0 instead."""


class JobWarning(Record):
    reason: Annotated[str, matching(r"^[A-Za-z0-9]+$", "one word", 64)]
    """The cause, as one word for programs."""
    message: Annotated[str, Field(max_length=MAX_WARNING_LENGTH)]
    """What is disappointing, and what to change."""


Warnings = Annotated[list[JobWarning], Field(max_length=MAX_WARNINGS)]


def metric_title(name: str, positive_label: str | None) -> str:
    """A binary F1 means nothing without its class."""
    is_of_one_class = name in ("f1", "precision", "recall", "average_precision") and positive_label is not None
    return f"{name} ({positive_label})" if is_of_one_class else name


class RecordedRuntime(Record):
    name: str
    """The FineTuneRuntime."""
    request: str
    """What the job asked for."""
    pinned: bool = False
    """A trainer has started, so the runtime is chosen again only when `request` changes."""
    spec: JsonObject
    """The runtime's spec when it was chosen."""


class EarlierRun(Record):
    run: str
    """The run's name."""
    run_id: str = ""
    """Its `spec.runId`."""
    phase: Literal["Complete", "Failed", "Stopped"]
    """How it ended. `Stopped` means that an edit started another run first."""
    output: str | None = None
    """Its output."""
    model: str | None = None
    """The folder of its model, unless a later run has used the same output."""
    metrics: dict[str, float] | None = None
    """That model's scores."""
    start_time: datetime | None = None
    """When its first attempt began."""
    completion_time: datetime | None = None
    """When it completed or failed."""


class JobStatus(Record):
    observed_generation: int | None = None
    """The generation of the spec that this status is about."""
    phase: Phase = "Pending"
    """The job's state in one word."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """`Running` always gives the present cause. `Complete` or `Failed` joins it at the end."""
    run: str | None = None
    """The name of the run that this status is about: a digest of `runId` and the recipe or script."""
    run_id: str | None = None
    """That run's `spec.runId`."""
    output: str | None = None
    """That run's output, with the variables filled in."""
    runs: list[EarlierRun] | None = None
    """The latest 10 earlier runs, newest first."""
    micro_batch_limit: int | None = None
    """Since a GPU ran out of memory: the most tokens in a micro-batch, or with `microBatchSize` the most rows."""
    is_queued_by_default: bool | None = None
    """Kueue takes the pods though the job names no queue."""
    runtime: RecordedRuntime | None = None
    """The runtime as it was when the first trainer started, so that editing it changes no running job."""
    start_time: datetime | None = None
    """When the run's first attempt began."""
    completion_time: datetime | None = None
    """When the job completed or failed."""
    retry_time: datetime | None = None
    """When the next attempt may begin."""
    restarts: int = 0
    """Attempts of this run after its first."""
    failures: int = 0
    """Attempts of this run that count against `backoffLimit`."""
    active_seconds: int | None = None
    """For how long this run's ended attempts held nodes. It counts against `activeDeadlineSeconds`."""
    lost_seconds: int | None = None
    """The time that this run's restarts and repeated steps have cost. Time suspended does not count."""
    down_since: datetime | None = None
    """When an attempt ended, for as long as no later one is running."""
    down_seconds: int | None = None
    """The part of `lostSeconds` that has been counted since `stepTimes` was reported."""
    step_times: StepTimes | None = None
    """The latest steps, from which `lostSeconds` is worked out after a restart."""
    furthest_step: int | None = None
    """The highest step that any attempt of this run has reached."""
    setbacks: int | None = None
    """Attempts that have failed or been disrupted since `furthestStep` last rose. They lengthen the next wait."""
    attempts: list[Attempt] = Field(default_factory=list)
    """The latest 5 attempts."""
    ready_nodes: int = 0
    """Nodes whose trainer is running."""
    nodes: list[NodeStatus] = Field(default_factory=list)
    """At most 16 nodes, troubled ones first."""
    progress: Progress | None = None
    """How far training is."""
    result: Result | None = None
    """What a complete job made."""
    warnings: Warnings | None = None
    """Why a result that is right may disappoint. Those about the data appear by the first step."""

    @property
    def finished(self) -> bool:
        return self.phase in FINISHED_PHASES

    @property
    def completed_before(self) -> bool:
        """An edit has gone back to a run that was complete. It stays in `runs` until it is complete again."""
        return any(self._is_present(earlier) and earlier.phase == "Complete" for earlier in self.runs or [])

    @property
    def other_runs(self) -> list[EarlierRun] | None:
        return [earlier for earlier in self.runs or [] if not self._is_present(earlier)] or None

    def _is_present(self, earlier: EarlierRun) -> bool:
        return (earlier.run, earlier.output) == (self.run, self.output)

    def as_earlier_run(self) -> EarlierRun:
        """Release 0.3.0 gave a run no name, so its last attempt stands for one."""
        result = self.result or Result()
        return EarlierRun(
            run=self.run or f"attempt-{self.attempts[-1].number}",
            run_id=self.run_id or "",
            phase="Complete" if self.phase == "Complete" else "Failed" if self.phase == "Failed" else "Stopped",
            output=self.output,
            model=result.model,
            metrics=result.metrics,
            start_time=self.start_time,
            completion_time=self.completion_time,
        )

    @property
    def cause(self) -> Condition | None:
        """The condition that says why the job is in its phase."""
        wanted = self.phase if self.finished else "Running"
        return next((condition for condition in self.conditions if condition.type == wanted), None)
