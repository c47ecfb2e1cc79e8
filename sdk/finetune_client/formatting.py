"""Formats jobs, runtimes, sizes and durations as plain text."""

from collections.abc import Sequence
from datetime import datetime

from finetune_api.base import JsonObject
from finetune_api.messages import one_line
from finetune_api.status import EarlierRun, JobStatus, JobWarning, Progress, Result, metric_title
from finetune_client.types import Job, Runtime

_MOST_LISTED = 8


def summary(name: str, status: JobStatus, spec: JsonObject) -> str:
    """Of a finished job."""
    if status.phase != "Complete":
        cause = status.cause
        return f"{name} failed ({cause.reason}): {cause.message}" if cause else f"{name} failed."
    rows = aligned(list(_result_rows(status, spec).items()), indent="  ")
    return "\n".join([f"{name} is complete.", *rows, *warning_lines(status.warnings)])


def warning_lines(warnings: Sequence[JobWarning] | None) -> list[str]:
    return [f"Warning ({warning.reason}): {one_line(warning.message)}" for warning in warnings or []]


def description(job: Job) -> str:
    rows = {"runtime": job.runtime or "not chosen yet", "nodes": str(job.num_nodes)}
    rows |= {"run": job.run} if job.run else {}
    if job.status == "Complete":
        rows |= _result_rows(job.stored_status, job.resource["spec"])
    else:
        rows |= {"step": _steps(job.progress)} if job.progress else {}
        rows |= {"loss": f"{job.progress.loss:.4f}"} if job.progress and job.progress.loss is not None else {}
        rows["restarts"] = _restarts(job.stored_status)
    lines = [f"{job.name} is {job.status}. {job.message}", *aligned(list(rows.items()), indent="  ")]
    lines += warning_lines(job.stored_status.warnings)
    if job.nodes:
        nodes = [(node.name, node.status, node.device, str(node.device_count), node.pod_name) for node in job.nodes]
        lines += ["", *aligned([("NODE", "STATUS", "DEVICE", "COUNT", "POD"), *nodes])]
    if job.runs:
        runs = [(run.run, run.phase, _scores(run.metrics), one_line(run.output or "")) for run in job.runs]
        lines += ["", *aligned([("EARLIER RUN", "STATUS", "SCORES", "OUTPUT"), *runs])]
    if job.traceback:
        lines += ["", job.traceback.rstrip()]
    return "\n".join(lines)


def run_description(name: str, run: EarlierRun) -> str:
    times = {"started": run.start_time, "ended": run.completion_time}
    rows: dict[str, str | None] = {"runId": run.run_id}
    rows |= {label: f"{time:%Y-%m-%d %H:%M} UTC" for label, time in times.items() if time}
    rows |= {metric: f"{value:.4f}" for metric, value in (run.metrics or {}).items()}
    rows |= {"output": run.output, "model": run.model}
    stated = [(label, one_line(value)) for label, value in rows.items() if value]
    return "\n".join([f"The run {run.run} of {name} is {run.phase}.", *aligned(stated, indent="  ")])


def _scores(metrics: dict[str, float] | None) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in list((metrics or {}).items())[:4])


def job_table(jobs: Sequence[Job], now: datetime, *, with_namespaces: bool = False) -> str:
    def row(job: Job) -> tuple[str, ...]:
        age = duration(max(0, (now - job.creation_timestamp).total_seconds()))
        counts = str(job.num_nodes), _steps(job.progress), str(job.restarts)
        return job.namespace, job.name, job.status, job.reason or "", *counts, age

    rows = [("NAMESPACE", "NAME", "STATUS", "REASON", "NODES", "STEP", "RESTARTS", "AGE"), *map(row, jobs)]
    return "\n".join(aligned([cells[0 if with_namespaces else 1 :] for cells in rows]))


def runtime_table(runtimes: Sequence[Runtime]) -> str:
    rows = [(r.name, r.launcher, r.accelerator or "cpu", "yes" if r.default else "no", r.image) for r in runtimes]
    return "\n".join(aligned([("NAME", "LAUNCHER", "DEVICE", "DEFAULT", "IMAGE"), *rows]))


def byte_count(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} bytes"


def listed(names: Sequence[str]) -> str:
    others = f" and {len(names) - _MOST_LISTED:,} more" if names[_MOST_LISTED:] else ""
    return one_line(", ".join(names[:_MOST_LISTED])) + others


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
    rows |= {
        metric_title(name, result.positive_label): f"{value:.4f}" for name, value in (result.metrics or {}).items()
    }
    if result.step not in (None, steps):
        rows["best step"] = str(result.step)
    if status.restarts:
        rows["restarts"] = _restarts(status)
    if result.value or result.value_in_log:
        rows["value"] = result.value or "at the end of the log of node-0"
    if result.model or ("recipe" in spec and "output" not in spec):
        rows["model"] = result.model or "not kept, because spec.output is not set"
    return rows


def _restarts(status: JobStatus) -> str:
    return str(status.restarts) + (f", which cost {duration(status.lost_seconds)}" if status.lost_seconds else "")


def _steps(progress: Progress | None) -> str:
    if progress is None:
        return ""
    return f"{progress.step}/{progress.total_steps}" if progress.total_steps else str(progress.step)


def aligned(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
