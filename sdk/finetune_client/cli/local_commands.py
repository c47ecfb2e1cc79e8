"""The commands that need no cluster: `init`, `run`, `check` and `render`."""

import contextlib
import dataclasses
import errno
import os
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NoReturn

import click

from finetune_client.cli.job_options import GivenJob, job_command
from finetune_client.cli.options import data_options, interruptible, print_json, runtime_option
from finetune_client.cli.result_commands import exit_with_ranking
from finetune_client.errors import INTERRUPTED, Unusable, require_trainer

if TYPE_CHECKING:
    from finetune_api.job import JobSpec
    from finetune_api.recipe import TaskName
    from finetune_api.status import JobStatus
    from finetune_client.backends.local.placement import LocalJob
    from finetune_client.job_input import JobFile
    from finetune_client.transfer.project import Snapshot

_REPEAT_SECONDS = 1
# Importing them from finetune_api would slow `--help` down.
_TASKS = [
    "text-classification",
    "multi-label-classification",
    "text-regression",
    "token-classification",
    "embedding",
    "question-answering",
    "text-generation",
]


@click.command()
@click.argument("data_file", type=click.Path())
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the job here, and not to stdout."
)
@click.option("--force", is_flag=True, help="Replace that file if it exists.")
@click.option("--task", type=click.Choice(_TASKS), help="What the model learns.")
@data_options
@click.option("--model", help="The model to start from.")
@click.option("--name", help="The job's name.")
def init(
    data_file: str,
    output: Path | None,
    force: bool,
    task: "TaskName | None",
    columns: dict[str, int | str],
    header: bool | None,
    encoding: str | None,
    model: str | None,
    name: str | None,
) -> None:
    """Look at a data file, and write a job that fits it.

    DATA_FILE can also be a folder or a glob. The options settle what the data does not.
    """
    require_trainer("`finetune init`")
    from finetune_trainer.client_api import Given, InvalidInput, suggest

    try:
        suggestion = suggest(data_file, Given(task, columns, header, encoding, model, name))
    except InvalidInput as error:
        raise Unusable(str(error)) from None
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise Unusable("The temporary folder has no room for a copy of the data. Set TMPDIR to another.") from None
        raise Unusable(f"{data_file} cannot be read: {error.strerror}.") from None
    if output and str(output) != "-":
        if output.resolve() == Path(data_file).resolve():
            raise Unusable(f"{output} is the data. Write the job to another file.")
        _write(output, suggestion.text, force=force)
        file, first = shlex.quote(str(output)), f"Wrote {output}."
    else:
        click.echo(suggestion.text.encode(), nl=False)
        file, first = "job.yaml", "Save the job as job.yaml, or add -o job.yaml."
    uploads = (f" --volume {shlex.quote(f'{use}={os.path.relpath(at)}')}" for use, at in suggestion.uploads.items())
    steps = [
        f"{first} Then try it out, and train here:",
        f"  finetune check {file}",
        f"  finetune run {file}",
        "Or train on a cluster. This uploads all that is in the folder, except keys and outputs:",
        f"  finetune submit {file}{''.join(uploads)} --create-claims {suggestion.claim_size}",
    ]
    click.echo("\n".join([*suggestion.findings, "", *steps]), err=True)


def _write(path: Path, text: str, *, force: bool) -> None:
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise Unusable(f"{path} exists. Choose another name, or add --force to replace it.") from None
    except OSError as error:
        raise Unusable(f"{path} cannot be written: {error.strerror}.") from None


def _interrupt_on_signals() -> None:
    """The first signal stops the nodes, which then save. Only a person's second Ctrl-C cuts that short.

    `timeout`, a closing terminal and wrapper programs deliver one request as several signals.
    """
    first: float | None = None

    def interrupt(number: int, _: object) -> None:
        nonlocal first
        if first is None or (number == signal.SIGINT and time.monotonic() - first > _REPEAT_SECONDS):
            first = time.monotonic()
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)


_device_option = click.option(
    "--device", type=click.Choice(["auto"]), help="Use this machine's GPUs, though the job asks for none."
)
_VOLUME_HELP = "Use DIR for the paths under this volume's mountPath. Repeat it for each volume."


@job_command(volume_help=_VOLUME_HELP, has_grid=True, has_code=True)
@runtime_option
@_device_option
@click.option("--overwrite", is_flag=True, help="Replace what an earlier run with other settings wrote to the output.")
@click.option("--json", "as_json", is_flag=True, help="Print the final FineTuneJob, or a grid's comparison, as JSON.")
def run(
    given: GivenJob, runtime_files: tuple[BinaryIO, ...], device: str | None, overwrite: bool, as_json: bool
) -> None:
    """Run a job on this machine, with its nodes as processes.

    Exits with 0 if the job completes, 1 if it fails, and 2 if the file is not valid. The jobs of a grid take turns.
    """
    from finetune_client.backends.local.placement import place
    from finetune_client.backends.local.runner import require_launcher
    from finetune_client.formatting import summary

    if overwrite:
        given = dataclasses.replace(given, settings=(*given.settings, "ifOutputExists=Overwrite"))
    files, snapshot = given.read(runtime_files, is_local=True)
    placed = [place(file, given.folders, uses_gpus=device == "auto") for file in files]
    for local in placed:
        require_launcher(local, "`finetune run`")
    for note in dict.fromkeys(note for local in placed for note in local.notes):
        click.echo(f"Note: {note}", err=True)
    _interrupt_on_signals()
    if given.grid:
        _run_grid(files, placed, snapshot, as_json)
    job, status = files[0].job, _run_one(placed[0], snapshot)
    click.echo(summary(job.metadata.name, status, job.spec.as_written()), err=as_json or status.phase == "Failed")
    if as_json:
        print_json(job.as_written() | {"status": status.to_json()})
    sys.exit(0 if status.phase == "Complete" else 1)


def _run_one(local: "LocalJob", snapshot: "Snapshot | None") -> "JobStatus":
    from finetune_client.backends.local.runner import run_locally
    from finetune_client.display import Display

    try:
        with Display(is_script=local.job.spec.script is not None) as display:
            return run_locally(lambda: local.job, local.run, local.runtimes, display, snapshot)
    except KeyboardInterrupt:
        click.echo(f"Interrupted. The nodes have been stopped.{_about_resuming(local.job.spec)}", err=True)
        sys.exit(INTERRUPTED)


def _run_grid(files: list["JobFile"], placed: list["LocalJob"], snapshot: "Snapshot | None", as_json: bool) -> NoReturn:
    from finetune_client.backends.local.runner import stored_status
    from finetune_client.comparison.ranking import ComparedRun
    from finetune_client.formatting import summary

    runs = []
    for number, (file, local) in enumerate(zip(files, placed, strict=True), 1):
        name, spec, stored = file.job.metadata.name, file.job.spec.as_written(), stored_status(local)
        note = ", which has finished before" if stored else ""
        click.echo(f"Job {number} of {len(files)}: {name}{note}", err=True)
        status = stored or _run_one(local, snapshot)
        click.echo(f"{summary(name, status, spec)}\n", err=True)
        runs.append(ComparedRun.of_job(name, spec, status))
    exit_with_ranking(runs, as_json)


def _about_resuming(spec: "JobSpec") -> str:
    if not spec.script:
        return " Run it again to resume from the last checkpoint." if spec.output else ""
    folder = Path(spec.output or "")
    saved = (file for file in folder.glob("[!.]*") if file.name != "logs" or any(file.glob("*.*")))
    if not spec.output or ("://" not in spec.output and not any(saved)):
        return " The script has saved nothing in an output, so it will start from the beginning."
    return f" It resumes only if it looks for what it has saved in {spec.output}."


@job_command(volume_help=_VOLUME_HELP)
@runtime_option
@_device_option
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check(given: GivenJob, runtime_files: tuple[BinaryIO, ...], device: str | None, as_json: bool) -> None:
    """Try a job out on this machine, and say how long it would take.

    It reads the data, takes a few steps, and writes nothing to the output. Exits with 1 if the job would fail.
    """
    began = time.time()
    from finetune_client import check as checking
    from finetune_client.backends.base import Inputs

    (file,), _ = given.read(runtime_files, is_local=True)
    _interrupt_on_signals()
    try:
        with interruptible():
            report = checking.check(file, Inputs(given.folders), began, uses_gpus=device == "auto")
    except checking.WouldFail as failure:
        if as_json:
            print_json({"failure": {"reason": failure.reason, "message": failure.cause}})
        raise
    click.echo(report.model_dump_json(indent=2) if as_json else checking.described(file.job.metadata.name, report))


@job_command(has_grid=True)
@runtime_option
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write a grid's jobs here, a file for each.",
)
@click.option("--json", "as_json", is_flag=True, help="Print them as one List in JSON.")
def render(given: GivenJob, runtime_files: tuple[BinaryIO, ...], output: Path | None, as_json: bool) -> None:
    """Print the Service, the pods and any PodGroup that the operator would create.

    With --grid, print the grid's FineTuneJobs instead.
    """
    from finetune_api.kubectl_yaml import dump_documents
    from finetune_client.check import refusal_of, resolved
    from finetune_operator import planning

    if output and (as_json or not given.grid):
        raise click.UsageError("--output is for a --grid, and writes YAML.")
    files, _ = given.read(runtime_files, is_local=False)
    pod_specs = [resolved(file) for file in files]  # raises for any of a grid's jobs
    job, pod_spec = files[0].job, pod_specs[0]
    for refusal in dict.fromkeys(filter(None, map(refusal_of, files))):
        click.echo(f"Warning: {refusal}", err=True)
    if given.grid:
        objects = [file.job.as_written() for file in files]
        for one in objects:
            del one["metadata"]["uid"]
    else:
        pods = [planning.build_pod(job, pod_spec, 1, node) for node in range(job.spec.nodes)]
        objects = [planning.build_service(job), *filter(None, [planning.build_pod_group(job, pod_spec, 1)]), *pods]
    if output:
        for one in objects:
            with contextlib.suppress(OSError):  # writing says why
                output.mkdir(parents=True, exist_ok=True)
            _write(path := output / f"{one['metadata']['name']}.yaml", dump_documents([one]), force=True)
            click.echo(path)
    elif as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        click.echo(dump_documents(objects), nl=False)
