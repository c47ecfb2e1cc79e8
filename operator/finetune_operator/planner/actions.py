"""What the planner asks the controller to do, and the Events that follow from a change of status."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject
from finetune_api.messages import Order
from finetune_api.status import JobStatus
from finetune_operator.planner import reasons
from finetune_operator.planner.observation import Pod, PodGroup
from finetune_operator.pods.scheduling import KUEUE_QUEUE_LABEL


@dataclass(frozen=True)
class Event:
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


@dataclass(frozen=True)
class Manifests(Sequence[JsonObject]):
    """Each is built when it is asked for. A job can have thousands of large pods, and the first may be refused."""

    builders: Sequence[Callable[[], JsonObject]]

    def __len__(self) -> int:
        return len(self.builders)

    def __iter__(self) -> Iterator[JsonObject]:
        return (build() for build in self.builders)

    def __getitem__(self, index: Any) -> Any:
        return Manifests(self.builders[index]) if isinstance(index, slice) else self.builders[index]()


@dataclass(frozen=True)
class Plan:
    """The controller stores `status` first, and does the rest only if that worked.

    A crash at any point then leaves a record from which the next plan follows, so that no attempt is
    doubled or counted twice.
    """

    status: JobStatus
    events: Sequence[Event] = ()
    create: Sequence[JsonObject] = ()
    """Each kind must exist before the next is created."""
    delete: Sequence[str] = ()
    stop: Sequence[str] = ()
    """Pods whose containers are to end, while their logs stay."""
    force_delete: Sequence[str] = ()
    """Terminating pods whose kubelet will never confirm their end."""
    delete_service: bool = False
    delete_network_policy: bool = False
    delete_job: bool = False
    delete_groups: Sequence[PodGroup] = ()
    orders: Sequence[tuple[Pod, Order]] = ()
    """What each launcher is told, for as long as no later plan says otherwise."""
    poll: Pod | None = None
    """The pod to ask for progress."""
    dry_run: JsonObject | None = None
    """A pod to try as a dry run before all else. If it is refused, the controller reports that and plans again."""
    wake_at: datetime | None = None

    def must_store(self, stored: JobStatus | None) -> bool:
        """Storing fails for a job that has changed, so it also proves that the actions are still due."""
        return self._has_actions or (stored or JobStatus()).to_json() != self.status.to_json()

    def is_irreversible(self, stored: JobStatus | None) -> bool:
        """It charges a retry or fails the job. Nothing takes that back, so it must rest on the latest pods."""
        before = stored or JobStatus()
        return self.status.failures > before.failures or self.status.phase == "Failed" != before.phase

    def can_wait(self, stored: JobStatus | None) -> bool:
        """Pods change one by one, and often only the list of nodes with them.

        The controller may debounce such a status, as long as it bases the next plans on it.
        """
        if self._has_actions or self.events or stored is None or stored.progress != self.status.progress:
            return False
        return _but_nodes(stored) == _but_nodes(self.status)

    @property
    def _has_actions(self) -> bool:
        removals = self.delete, self.force_delete, self.delete_service, self.delete_network_policy, self.delete_groups
        return any((self.create, self.stop, self.delete_job, *removals))


def _but_nodes(status: JobStatus) -> JsonObject:
    of_nodes: Any = {
        "nodes": True,
        "ready_nodes": True,
        "runtime": {"pinned"},
        "attempts": {-1: {"launched", "scheduled_time"}},
    }
    return status.model_dump(exclude=of_nodes)


def events_for(job: FineTuneJob, after: JobStatus) -> list[Event]:
    before = job.status or JobStatus()
    events = []
    old, new = before.cause, after.cause
    if new and not (old and (old.reason, old.message) == (new.reason, new.message)):
        events.append(Event("Normal" if new.reason in reasons.NORMAL else "Warning", new.reason, new.message))
    known = {warning.reason for warning in before.warnings or []}
    events += [Event("Warning", one.reason, one.message) for one in after.warnings or [] if one.reason not in known]
    run_began = after.start_time and (before.start_time is None or before.start_time != after.start_time)
    if run_began and not (job.spec.output or job.spec.discard_output):
        events.append(Event("Warning", reasons.NO_OUTPUT, "spec.output is not set, so nothing is kept or resumed."))
    if run_began and KUEUE_QUEUE_LABEL in job.metadata.labels and not job.spec.queue:
        message = f"The label {KUEUE_QUEUE_LABEL} does nothing on a FineTuneJob. Name the queue in spec.queue."
        events.append(Event("Warning", reasons.QUEUE_LABEL_IGNORED, message))
    return events
