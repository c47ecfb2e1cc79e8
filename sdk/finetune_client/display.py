"""Shows the progress of a job or a transfer with a progress bar, in a terminal or a notebook."""

import html
import sys
import time
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.control import strip_control_codes
from rich.progress import BarColumn, SpinnerColumn, TextColumn
from rich.progress import Progress as ProgressBar

from finetune_api.status import JobStatus
from finetune_client.formatting import byte_count, duration
from finetune_client.types import Job, JobUpdate, LogLine

_DRAW_SECONDS, _PRINT_SECONDS = 0.25, 10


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
