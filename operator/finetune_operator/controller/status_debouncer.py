"""Debounces per-pod status updates, so that one write serves many changes of pods."""

from dataclasses import dataclass

from finetune_api import FineTuneJob
from finetune_api.status import JobStatus
from finetune_operator.kube.client import JobKey
from finetune_operator.planner.actions import Plan

SHORTEST_SECONDS = 1.0
LONGEST_SECONDS = 15.0
# When many jobs change at once, their pods and phases come first.
_SECONDS_FOR_EACH_OTHER = 0.1


@dataclass(frozen=True)
class _Pending:
    status: JobStatus
    uid: str
    stored: JobStatus | None
    due: float


class StatusDebouncer:
    """Holds the status that each job would have, until it is due or something more urgent changes."""

    def __init__(self) -> None:
        self._pending: dict[JobKey, _Pending] = {}

    def applied_to(self, job: FineTuneJob) -> FineTuneJob:
        """The next plan starts from the held status, or it could forget that a pod was there, and create it again."""
        held = self._of(job)
        return job.model_copy(update={"status": held.status}) if held else job

    def defer(self, job: FineTuneJob, decided: Plan, now: float) -> float | None:
        """Returns the seconds until the status is due, or None if it must be stored now."""
        held = self._of(job)
        delay = min(SHORTEST_SECONDS + _SECONDS_FOR_EACH_OTHER * len(self._pending), LONGEST_SECONDS)
        due = held.due if held else now + delay
        if due <= now or not decided.can_wait(job.status):
            return None
        self._pending[JobKey.of(job)] = _Pending(decided.status, job.metadata.uid, job.status, due)
        return due - now

    def drop(self, key: JobKey) -> None:
        self._pending.pop(key, None)

    def _of(self, job: FineTuneJob) -> _Pending | None:
        held = self._pending.get(JobKey.of(job))
        return held if held and (held.uid, held.stored) == (job.metadata.uid, job.status) else None
