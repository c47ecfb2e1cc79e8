"""Adds up `status.lostSeconds`.

The time in which no attempt runs is counted as soon as one does again. Its first step then gives the whole cost: the
time since an earlier attempt was at that same step. That includes a stall, loading, and the steps that are repeated.
"""

from datetime import datetime

from finetune_api.status import JobStatus, StepTimes


def went_down(status: JobStatus, now: datetime) -> JobStatus:
    return status.replace(down_since=status.down_since or now)


def came_up(status: JobStatus, now: datetime) -> JobStatus:
    if status.down_since is None:
        return status
    seconds = max(0, int((now - status.down_since).total_seconds()))
    down = (status.down_seconds or 0) + seconds
    return status.replace(lost_seconds=(status.lost_seconds or 0) + seconds, down_seconds=down, down_since=None)


def paused(status: JobStatus) -> JobStatus:
    """A suspended job has asked for its pause."""
    return status.replace(down_since=None, down_seconds=None, step_times=None)


def with_step_times(status: JobStatus, latest: StepTimes | None, now: datetime) -> JobStatus:
    if latest is None:
        return status
    latest, before = latest.replace(attempt=status.attempts[-1].number), status.step_times
    if before is None or before.attempt == latest.attempt:
        return status.replace(step_times=latest, down_seconds=None if before is None else status.down_seconds)
    if status.attempts[-1].end_time is None:
        status = came_up(status, now)
    # The times are a pod's, which may say anything.
    age = (now - (status.start_time or now)).total_seconds() - (status.lost_seconds or 0)
    more = min(latest.first_time - _time_of(latest.first_step, before) - (status.down_seconds or 0), age)
    lost = (status.lost_seconds or 0) + max(0, round(more))
    return status.replace(lost_seconds=lost, down_seconds=None, step_times=latest)


def _time_of(step: int, times: StepTimes) -> float:
    """At the attempt's mean speed. The step can be later than the last one reported, if node 0 was lost."""
    steps = times.last_step - times.first_step
    seconds_a_step = (times.last_time - times.first_time) / steps if steps > 0 else 0
    return times.last_time - (times.last_step - step) * seconds_a_step
