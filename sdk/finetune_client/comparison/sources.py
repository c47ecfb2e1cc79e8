"""Finds the runs that names, folders, bucket URLs and a label selector stand for."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from finetune_api.base import is_bucket_url
from finetune_api.messages import one_line
from finetune_api.names import RECORD_FILE
from finetune_api.status import JobStatus
from finetune_client.backends.base import Backend, reading
from finetune_client.comparison.plot import check_plot_file, plot
from finetune_client.comparison.ranking import ComparedRun, Comparison, rank
from finetune_client.display import Display
from finetune_client.errors import ClientError, Unusable
from finetune_client.history import Curves, curves_of, read_curves
from finetune_client.transfer.folders import BucketFolder, LocalFolder, explained
from finetune_client.types import Job
from finetune_trainer.client_api import open_storage

_MAX_DEPTH = 4


def compare(
    places: Sequence[str | os.PathLike[str]],
    selector: str | None,
    metric: str | None,
    plot_file: str | os.PathLike[str] | None,
    connect: Callable[[], Backend],
) -> Comparison:
    """`connect` is called only for jobs, so that outputs need no cluster."""
    if plot_file:
        check_plot_file(Path(plot_file))
    outputs, names = _outputs_and_names([os.fspath(place) for place in places])
    backend = connect() if names or selector else None
    found = [*map(backend.job, names), *(backend.jobs(selector=selector) if selector else [])] if backend else []
    jobs, runs, notes = list({job.name: job for job in found}.values()), list[ComparedRun](), list[str]()
    for output in outputs:
        with _noting(notes, f"{output} is left out, since its record cannot be read.", is_alone=not outputs[1:]):
            runs.append(ComparedRun.of_output(output))
    if not (runs or jobs):
        if notes:
            raise Unusable(notes[0])
        raise Unusable(
            f"No job has the labels {selector}." if selector else "Name jobs or outputs, or give a selector."
        )
    of_jobs = [ComparedRun.of_job(job.name, job.resource["spec"], _status(job)) for job in jobs]
    comparison = rank([*runs, *of_jobs], metric)
    if plot_file:
        curves = _curves_of(backend, jobs) if backend else {}
        for run in runs:
            with _noting(notes, f"the history in {run.output} cannot be read.", is_alone=not runs[1:]):
                curves[run.output, run.run] = _curves_in(run)
        plot(comparison, curves, Path(plot_file))
    return replace(comparison, notes=[*comparison.notes, *notes])


@contextlib.contextmanager
def _noting(notes: list[str], note: str, *, is_alone: bool) -> Iterator[None]:
    """One damaged output must not hide the others."""
    try:
        yield
    except ClientError:
        if is_alone:
            raise
        notes.append(note)


def _outputs_and_names(places: Sequence[str]) -> tuple[list[str], list[str]]:
    outputs, names = dict[str, str](), []
    for place in places:
        found = outputs_in(place)
        for output in found:
            outputs.setdefault(output if is_bucket_url(output) else os.path.realpath(output), output)
        if not found and not re.fullmatch("[a-z0-9][-.a-z0-9]*", place):
            raise Unusable(f"There is no output in {one_line(place)}. One of release 0.3.0 is named by its job.")
        if not found and Path(place).is_dir():
            Display().line(f"The folder {place} holds no output, so that is taken for a job's name.")
        names += [] if found else [place]
    return list(outputs.values()), names


def _status(job: Job) -> JobStatus:
    """After an edit that the operator has not seen yet, the result is that of other settings."""
    return job.stored_status if job.finished or job.status != "Complete" else JobStatus()


def _curves_in(run: ComparedRun) -> Curves:
    assert run.output
    folder = BucketFolder(run.output) if is_bucket_url(run.output) else LocalFolder(Path(run.output))
    return read_curves(folder, run.run, is_recipe=run.is_recipe, is_complete=run.status == "Complete")


def _curves_of(backend: Backend, jobs: Sequence[Job]) -> dict[tuple[str | None, str | None], Curves]:
    started = [job for job in jobs if job.stored_status.attempts]
    with reading(backend) as open_folder:
        return {
            (job.stored_status.output, job.run): curves_of(job, job.stored_status.as_earlier_run(), open_folder)
            for job in started
        }


def outputs_in(place: str) -> list[str]:
    """The output itself, and those within, as a grid's can be. Anything else has none, and may be a job's name."""

    def found(folder: Path, depth: int) -> Iterator[str]:
        if (folder / RECORD_FILE).exists():
            yield str(folder)
        if depth < _MAX_DEPTH and folder.is_dir():
            for inner in sorted(folder.glob("[!.]*/")):
                with contextlib.suppress(PermissionError):
                    yield from found(inner, depth + 1)

    if is_bucket_url(place):
        with explained():
            names = list((bucket := open_storage(place)).list())
        records = [str(bucket / name) for name in names if name.rpartition("/")[2] == RECORD_FILE]
        return [record.rpartition("/")[0] for record in records] or [place]
    try:
        return list(found(Path(os.path.expanduser(place)), 0))  # noqa: PTH111  # Path's raises for an unknown user
    except OSError as error:
        raise Unusable(f"{place} cannot be read: {error.strerror}.") from None
