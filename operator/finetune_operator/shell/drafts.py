"""Holds back a status that has news only of single nodes, so that one write serves many changes of pods."""

from dataclasses import dataclass

from finetune_api import FineTuneJob
from finetune_api.status import JobStatus
from finetune_operator.planner.actions import Plan
from finetune_operator.shell.cluster import JobKey

SHORTEST_SECONDS = 1.0
LONGEST_SECONDS = 15.0
# When many jobs change at once, their pods and phases come first.
_SECONDS_FOR_EACH_OTHER = 0.1


@dataclass(frozen=True)
class _Draft:
    status: JobStatus
    uid: str
    stored: JobStatus | None
    due: float


class Drafts:
    def __init__(self) -> None:
        self._drafts: dict[JobKey, _Draft] = {}

    def applied_to(self, job: FineTuneJob) -> FineTuneJob:
        """The next plan starts from the draft, or it could forget that a pod was there, and create it again."""
        draft = self._of(job)
        return job.model_copy(update={"status": draft.status}) if draft else job

    def put_off(self, job: FineTuneJob, decided: Plan, now: float) -> float | None:
        """Returns the seconds until the status is due, or None if it must be stored now."""
        draft = self._of(job)
        patience = min(SHORTEST_SECONDS + _SECONDS_FOR_EACH_OTHER * len(self._drafts), LONGEST_SECONDS)
        due = draft.due if draft else now + patience
        if due <= now or not decided.can_wait(job.status):
            return None
        self._drafts[JobKey.of(job)] = _Draft(decided.status, job.metadata.uid, job.status, due)
        return due - now

    def drop(self, key: JobKey) -> None:
        self._drafts.pop(key, None)

    def _of(self, job: FineTuneJob) -> _Draft | None:
        draft = self._drafts.get(JobKey.of(job))
        return draft if draft and (draft.uid, draft.stored) == (job.metadata.uid, job.status) else None
