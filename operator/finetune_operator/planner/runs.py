"""Decides when an edit starts a new run, and keeps the record of the earlier ones."""

from datetime import datetime
from posixpath import normpath

from finetune_api import FineTuneJob
from finetune_api.names import MODEL_FOLDER
from finetune_api.runs import RUN_VARIABLE, expand_output
from finetune_api.status import KEPT_RUNS, EarlierRun, JobStatus
from finetune_operator.planner import reasons
from finetune_operator.planner import status as transitions
from finetune_operator.planner.pod_spec import spec_digest


def with_run(status: JobStatus, job: FineTuneJob, run: str, now: datetime) -> JobStatus:
    """Returns the status of the run that the spec asks for."""
    spec, output = job.spec, expand_output(job.spec.output, job.metadata.name, run)
    if status.run is None and status.start_time and not _was_edited_into_another_run(status, job):
        return status.replace(run=run, output=spec.output)  # its pods took the variables for plain text
    if status.run is None and status.start_time is None:
        return status.replace(run=run, run_id=spec.run_id, output=output)
    if (status.run, status.run_id) == (run, spec.run_id) and status.output in (output, spec.output):
        return status

    if status.run_id != spec.run_id:
        reason, message = reasons.RUN_ID_CHANGED, f"runId changed, so the run {run} starts."
    else:
        reason = reasons.SPEC_CHANGED
        message = f"The {'recipe' if spec.recipe else 'script'} changed, so the run {run} starts."
    if transitions.live_attempt(status):
        status = transitions.end_attempt(status, reason, message, now)
    # The attempts stay, since their numbers keep the new pods' names apart from the old.
    fresh = JobStatus(run=run, run_id=spec.run_id, output=output, runs=_runs_after(status), attempts=status.attempts)
    return transitions.waiting(fresh, reason, message, now)


def _was_edited_into_another_run(status: JobStatus, job: FineTuneJob) -> bool:
    """For a status of release 0.3.0, which has no run's name to compare."""
    if status.run_id != job.spec.run_id:
        return True
    output, model = job.spec.output or "", status.result and status.result.model
    is_moved = normpath(model) != normpath(f"{output}/{MODEL_FOLDER}") if model else RUN_VARIABLE in output
    return is_moved and status.attempts[-1].spec_digest != spec_digest(job.spec)


def without_replaced_models(status: JobStatus) -> JobStatus:
    """For a run that writes over the model in its output, which an earlier run must then no longer claim."""
    runs = [one.replace(model=None) if one.output == status.output else one for one in status.runs or []]
    return status.replace(runs=runs or None)


def _runs_after(status: JobStatus) -> list[EarlierRun] | None:
    """A run that never started is not listed, and a return to a complete one does not make it any less so."""
    if status.start_time is None or (status.completed_before and status.phase != "Complete"):
        return status.runs
    return [status.as_earlier_run(), *(status.other_runs or [])][:KEPT_RUNS]
