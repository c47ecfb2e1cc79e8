"""Jobs and runtimes as text for people."""

from collections.abc import Sequence
from datetime import datetime

from finetune_api.base import JsonObject
from finetune_api.status import JobStatus, Progress, Result
from finetune_client.types import Job, Runtime


def summary(name: str, status: JobStatus, spec: JsonObject) -> str:
    """Of a finished job."""
    if status.phase != "Complete":
        cause = status.cause
        return f"{name} failed ({cause.reason}): {cause.message}" if cause else f"{name} failed."
    rows = _result_rows(status, spec)
    return "\n".join([f"{name} is complete.", *_aligned(list(rows.items()), indent="  ")])


def description(job: Job) -> str:
    rows = {"runtime": job.runtime or "not chosen yet", "nodes": str(job.num_nodes)}
    if job.status == "Complete":
        rows |= _result_rows(job.stored_status, job.resource["spec"])
    else:
        rows |= {"step": _steps(job.progress)} if job.progress else {}
        rows |= {"loss": f"{job.progress.loss:.4f}"} if job.progress and job.progress.loss is not None else {}
        rows["restarts"] = str(job.restarts)
    lines = [f"{job.name} is {job.status}. {job.message}", *_aligned(list(rows.items()), indent="  ")]
    if job.nodes:
        nodes = [(node.name, node.status, node.device, str(node.device_count), node.pod_name) for node in job.nodes]
        lines += ["", *_aligned([("NODE", "STATUS", "DEVICE", "COUNT", "POD"), *nodes])]
    if job.traceback:
        lines += ["", job.traceback.rstrip()]
    return "\n".join(lines)


def job_table(jobs: Sequence[Job], now: datetime) -> str:
    def row(job: Job) -> tuple[str, ...]:
        age = duration(max(0, (now - job.creation_timestamp).total_seconds()))
        return job.name, job.status, job.reason or "", str(job.num_nodes), _steps(job.progress), str(job.restarts), age

    return "\n".join(_aligned([("NAME", "STATUS", "REASON", "NODES", "STEP", "RESTARTS", "AGE"), *map(row, jobs)]))


def runtime_table(runtimes: Sequence[Runtime]) -> str:
    rows = [(r.name, r.launcher, r.accelerator or "cpu", "yes" if r.default else "no", r.image) for r in runtimes]
    return "\n".join(_aligned([("NAME", "LAUNCHER", "DEVICE", "DEFAULT", "IMAGE"), *rows]))


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s" if minutes else f"{rest} s"


def _result_rows(status: JobStatus, spec: JsonObject) -> dict[str, str]:
    """A script may have reported any part of a result, or none."""
    result, steps = status.result or Result(), status.progress.step if status.progress else 0
    rows = {}
    if result.train_examples is not None:
        rows["trained"] = f"{steps} steps on {result.train_examples} examples in {duration(result.train_seconds or 0)}"
    elif status.progress:
        rows["trained"] = f"{steps} steps"
    if result.metrics and result.eval_examples is not None:
        rows["evaluated"] = f"{result.eval_examples} examples"
    rows |= {metric: f"{value:.4f}" for metric, value in (result.metrics or {}).items()}
    if result.step not in (None, steps):
        rows["best step"] = str(result.step)
    if status.restarts:
        rows["restarts"] = str(status.restarts)
    if result.value or result.value_in_log:
        rows["value"] = result.value or "at the end of the log of node-0"
    if result.model or ("recipe" in spec and "output" not in spec):
        rows["model"] = result.model or "not kept, because spec.output is not set"
    return rows


def _steps(progress: Progress | None) -> str:
    if progress is None:
        return ""
    return f"{progress.step}/{progress.total_steps}" if progress.total_steps else str(progress.step)


def _aligned(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
