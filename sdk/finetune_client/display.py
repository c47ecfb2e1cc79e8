"""Shows a running job, in a terminal or a notebook."""

import html
import sys
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from finetune_api.status import JobStatus
from finetune_client.summaries import duration
from finetune_client.types import Job, LogLine
from finetune_client.watch import News


@dataclass(frozen=True)
class Gauge:
    label: str
    done: int = 0
    total: int | None = None
    detail: str = ""


def gauge_of(status: JobStatus, *, is_script: bool) -> Gauge:
    progress = status.progress
    if status.phase != "Running":
        return Gauge(status.phase)
    if progress is None:
        return Gauge("Running" if is_script else "Preparing")  # a script need never report a step
    total = progress.total_steps or None
    parts = [f"step {progress.step}/{total}" if total else f"step {progress.step}"]
    if progress.loss is not None:
        parts.append(f"loss {progress.loss:.4f}")
    if progress.eta_seconds is not None:
        parts.append(f"{duration(progress.eta_seconds)} left")
    label = "Finishing" if total and progress.step >= total else "Training"
    return Gauge(label, progress.step, total, "  ".join(parts))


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
        self._screen.show(gauge_of(status, is_script=self._is_script))

    def tell(self, news: News) -> None:
        match news:
            case LogLine():
                self.log(news)
            case Job():
                self._screen.show(gauge_of(news.stored_status, is_script="script" in news.resource["spec"]))
                if news.is_current or not news.reason:
                    self.say_once(f"{news.name}: {news.message}")
            case _:
                self.say_once(f"{news} Trying again.")

    def say_once(self, message: str) -> None:
        if message != self._last_message:
            self.line(message)
        self._last_message = message


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _Terminal:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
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
        self._console.print(text)

    def show(self, gauge: Gauge) -> None:
        self._bar.update(
            self._task, description=gauge.label, completed=gauge.done, total=gauge.total, detail=gauge.detail
        )


class _Notebook:
    """Replaces one output of the cell in place, which needs no widgets."""

    def __init__(self) -> None:
        self._output: Any = None
        self._shown: Gauge | None = None

    def open(self) -> None:
        self._output = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)

    def close(self) -> None:
        """A bar that stayed would look as if the cell were still waiting."""
        self._output.update({"text/plain": ""}, raw=True)

    def line(self, text: str) -> None:
        print(text)  # a notebook paints stderr as an error

    def show(self, gauge: Gauge) -> None:
        if self._output and gauge != self._shown:
            amount = f' value="{gauge.done}" max="{gauge.total}"' if gauge.total else ""
            markup = f"{gauge.label} <progress{amount}></progress> {html.escape(gauge.detail)}"
            self._output.update({"text/plain": f"{gauge.label} {gauge.detail}", "text/html": markup}, raw=True)
        self._shown = gauge
