"""Shows jobs to people: a running one with a progress bar, in a terminal or a notebook, and others as text."""

import html
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.control import strip_control_codes
from rich.progress import BarColumn, SpinnerColumn, TextColumn
from rich.progress import Progress as ProgressBar

from finetune_api.base import JsonObject
from finetune_api.messages import one_line
from finetune_api.status import EarlierRun, JobStatus, Progress, Result, metric_title
from finetune_client.types import Job, JobUpdate, LogLine, Runtime

_DRAW_SECONDS, _PRINT_SECONDS = 0.25, 10
_MOST_LISTED = 8


@dataclass(frozen=True)
class BarState:
    label: str
    done: int = 0
    total: int | None = None
    detail: str = ""


def bar_state_of(status: JobStatus, *, is_script: bool) -> BarState:
    progress = status.progress
    if status.phase != "Running":
        return BarState(status.phase)
    if progress is None:
        return BarState("Running" if is_script else "Preparing")  # a script need never report a step
    total = progress.total_steps or None
    parts = [f"step {progress.step}/{total}" if total else f"step {progress.step}"]
    if progress.loss is not None:
        parts.append(f"loss {progress.loss:.4f}")
    if progress.eta_seconds is not None:
        parts.append(f"{duration(progress.eta_seconds)} left")
    label = "Finishing" if total and progress.step >= total else "Training"
    return BarState(label, progress.step, total, "  ".join(parts))


class Display:
    """Writes lines to stderr. Inside `with`, it also keeps a progress bar, on a terminal and in a notebook."""

    def __init__(self, *, is_script: bool = False) -> None:
        self._is_script = is_script
        self._screen = _Notebook() if _is_notebook() else _Terminal()
        self._last_message = ""

    def __enter__(self) -> Self:
        self._screen.open()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._screen.close()

    def line(self, text: str) -> None:
        self._screen.line(text)

    def log(self, line: LogLine) -> None:
        self.line(str(line))

    def update(self, status: JobStatus) -> None:
        self._screen.show(bar_state_of(status, is_script=self._is_script))

    def show(self, update: JobUpdate) -> None:
        match update:
            case LogLine():
                self.log(update)
            case Job():
                self._screen.show(bar_state_of(update.stored_status, is_script="script" in update.resource["spec"]))
                if update.is_current or not update.reason:
                    self.say_once(f"{update.name}: {update.message}")
            case _:
                self.say_once(f"{update} Trying again.")

    def say_once(self, message: str) -> None:
        if message != self._last_message:
            self.line(message)
        self._last_message = message


class TransferBar(Display):
    """Counts bytes. Where there is no bar, as in a CI log, a long transfer prints a line now and then."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        super().__init__()
        self._label, self._total, self.done = label, total, done
        self._drawn, self._printed = 0.0, time.monotonic()

    def advance(self, count: int) -> None:
        self.done += count
        if (now := time.monotonic()) - self._drawn > _DRAW_SECONDS:
            self._drawn, done = now, min(self.done, self._total)
            detail = f"{byte_count(done)} of {byte_count(self._total)}"
            self._screen.show(BarState(self._label, done, self._total, detail))
            if now - self._printed > _PRINT_SECONDS and not (sys.stderr.isatty() or _is_notebook()):
                self._printed = now
                self.line(f"{self._label}: {detail}")


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _Terminal:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bar = ProgressBar(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[detail]}"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("Starting", total=None, detail="")

    def open(self) -> None:
        if sys.stderr.isatty():
            self._bar.start()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def line(self, text: str) -> None:
        if self._bar.live.is_started:
            self._console.print(text)
        else:  # rich would take most of the time of a job that prints much
            sys.stderr.write(f"{strip_control_codes(text)}\n")

    def show(self, state: BarState) -> None:
        self._bar.update(
            self._task, description=state.label, completed=state.done, total=state.total, detail=state.detail
        )


class _Notebook:
    """Replaces one output of the cell in place, which needs no widgets."""

    def __init__(self) -> None:
        self._output: Any = None
        self._shown: BarState | None = None

    def open(self) -> None:
        self._output = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)

    def close(self) -> None:
        """A bar that stayed would look as if the cell were still waiting."""
        self._output.update({"text/plain": ""}, raw=True)

    def line(self, text: str) -> None:
        print(text)  # a notebook paints stderr as an error

    def show(self, state: BarState) -> None:
        if self._output and state != self._shown:
            amount = f' value="{state.done}" max="{state.total}"' if state.total else ""
            markup = f"{state.label} <progress{amount}></progress> {html.escape(state.detail)}"
            self._output.update({"text/plain": f"{state.label} {state.detail}", "text/html": markup}, raw=True)
        self._shown = state


def summary(name: str, status: JobStatus, spec: JsonObject) -> str:
    """Of a finished job."""
    if status.phase != "Complete":
        cause = status.cause
        return f"{name} failed ({cause.reason}): {cause.message}" if cause else f"{name} failed."
    rows = _result_rows(status, spec)
    return "\n".join([f"{name} is complete.", *aligned(list(rows.items()), indent="  "), *_warnings(status)])


def _warnings(status: JobStatus) -> list[str]:
    return [f"Warning ({warning.reason}): {one_line(warning.message)}" for warning in status.warnings or []]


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
    lines += _warnings(job.stored_status)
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
