"""What the planner is told about a job and its objects."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from finetune_api import FineTuneJob, FineTuneRuntime
from finetune_api.messages import LauncherState, Outcome, ProgressReport
from finetune_api.runtime import GangScheduling
from finetune_api.status import JobWarning, NodePhase, Progress, StepTimes


@dataclass(frozen=True)
class Problem:
    reason: str
    message: str


@dataclass(frozen=True)
class Exit:
    """How a pod's trainer container ended."""

    code: int
    time: datetime
    message: str = ""
    out_of_memory: bool = False

    @property
    def outcome(self) -> Outcome | None:
        return Outcome.decode(self.message)


@dataclass(frozen=True)
class Queued:
    """Where a pod waits behind Kueue's scheduling gate."""

    queue: str | None
    group: str | None
    is_taken: bool = True
    """Kueue has marked the pod as its own. If not, nothing will lift the gate."""
    explanation: str | None = None
    """Why the group waits, by its Workload. The controller looks only once the wait has lasted a little."""


@dataclass(frozen=True)
class Launcher:
    """What a pod's launcher last answered, and since when."""

    state: LauncherState
    time: datetime

    @classmethod
    def since(cls, time: datetime, state: LauncherState) -> Self:
        return cls(state, time.replace(microsecond=0))  # as the planner's clock


@dataclass(frozen=True)
class Pod:
    name: str
    attempt: int
    node: int
    """These two are the labels that the pod was created with. `membership.py` says which node it is now."""
    scheduled: bool = True
    started: bool = False
    exit: Exit | None = None
    active: bool = True
    """Some container, the trainer or another, runs or may yet run."""
    waiting: Problem | None = None
    queued: Queued | None = None
    scheduler: str | None = None
    """Unset for Kubernetes' own."""
    failure: str | None = None
    """Why the pod itself failed, apart from its trainer."""
    disruption: str | None = None
    """Why the cluster is evicting or preempting the pod."""
    is_evicted_for_own_use: bool = False
    """It used more memory or disk than it had requested, until its machine ran short."""
    is_node_silent: bool = False
    """The pod's machine has stopped reporting, so what the pod last said may be untrue."""
    deletion_deadline: datetime | None = None
    is_removed: bool = False
    """The pod's deletion is over, and it would be gone but for a finalizer."""
    has_queue_finalizer: bool = False
    has_default_requests: bool = False
    memory_limit: str | None = None
    machine: str | None = None
    progress_address: str | None = None
    ip: str | None = None
    token: str | None = field(default=None, repr=False)
    """Only the pods of a job that restarts in place have one."""
    launcher: Launcher | None = None
    is_unreachable: bool = False
    """Its launcher was asked, and has not answered."""
    has_given_up: bool = False
    """Its launcher ended while it was waiting for the attempt."""
    creation_time: datetime | None = None
    uid: str = ""

    @property
    def is_waiting(self) -> bool:
        """Its launcher runs no ranks, and awaits the next attempt."""
        return bool(self.launcher and self.launcher.state.is_waiting and not self.exit)

    @property
    def is_leaving(self) -> bool:
        return bool(self.deletion_deadline or self.disruption or self.is_node_silent)

    @property
    def is_healthy(self) -> bool:
        return self.active and not (self.is_leaving or self.exit or self.failure)

    @property
    def waits_for_its_gang(self) -> bool:
        """Volcano says so of a pod that fits. Only one that does not fit explains the wait."""
        return bool(self.waiting and "can possibly be assigned" in self.waiting.message)

    @property
    def phase(self) -> NodePhase:
        if self.exit:
            return "Succeeded" if self.exit.code == 0 else "Failed"
        if self.failure:
            return "Failed"
        return "Running" if self.started else "Pending"


@dataclass(frozen=True)
class PodGroup:
    kind: GangScheduling
    name: str
    attempt: int
    uid: str = ""


@dataclass(frozen=True)
class Claim:
    name: str
    access_mode: str


@dataclass(frozen=True)
class Report:
    """The progress that a pod last gave."""

    pod: str
    progress: Progress
    warnings: list[JobWarning] | None = None
    attempt: int | None = None
    step_times: StepTimes | None = None

    @classmethod
    def of(cls, pod: str, answer: ProgressReport) -> Self | None:
        progress = answer.progress
        return cls(pod, progress, answer.warnings, answer.attempt, answer.step_times) if progress else None


@dataclass(frozen=True)
class Observation:
    job: FineTuneJob
    runtimes: Sequence[FineTuneRuntime]
    pods: Sequence[Pod] = ()
    has_service: bool = False
    report: Report | None = None
    pod_groups: Sequence[PodGroup] = ()
    unshared_claims: Sequence[Claim] = ()
    """Those that cannot be mounted on several machines. The controller looks only while a pod is slow to start."""
    refusal: str | None = None
    """What the API server said when it refused, in this reconcile, to create one of the job's objects."""
    dry_run_refusal: str | None = None
    """What it said when it refused the plan's dry run."""
    run: str | None = None
    """The run's name, where the spec is no longer as it was written, because its paths were mapped to this machine."""
