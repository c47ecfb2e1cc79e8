"""`finetune run`."""

import dataclasses
import json
import signal
import sys
import time
from pathlib import Path
from typing import BinaryIO

import click

from finetune_client.cli.options import runtime_option
from finetune_client.errors import INTERRUPTED

_REPEAT_SECONDS = 1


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


def _parse_volumes(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Path]:
    folders = {}
    for pair in pairs:
        name, _equals, folder = pair.partition("=")
        if not name or not folder:
            raise click.BadParameter(f"{pair!r} is not of the form NAME=DIR")
        if name in folders:
            raise click.BadParameter(f"{name} is given twice")
        folders[name] = Path(folder).expanduser().resolve()
        if not folders[name].is_dir():
            raise click.BadParameter(f"{folder} is not a folder")
    return folders


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option(
    "--volume",
    "folders",
    multiple=True,
    metavar="NAME=DIR",
    callback=_parse_volumes,
    help="Use DIR for the paths under this volume's mountPath. Repeat it for each volume.",
)
@runtime_option
@click.option("--overwrite", is_flag=True, help="Replace what an earlier run with other settings wrote to the output.")
@click.option("--json", "as_json", is_flag=True, help="Print the final FineTuneJob in place of the summary.")
def run(
    file: BinaryIO, folders: dict[str, Path], runtime_files: tuple[BinaryIO, ...], overwrite: bool, as_json: bool
) -> None:
    """Run a job on this machine, with its nodes as processes.

    Exits with 0 if the job completes, 1 if it fails, and 2 if the file is not valid.
    """
    from finetune_client.backends.local.adapt import adapt
    from finetune_client.backends.local.runner import require_launcher, run_locally
    from finetune_client.display import Display
    from finetune_client.job_file import read_job_file
    from finetune_client.summaries import summary

    job_file = read_job_file(file, runtime_files)
    if overwrite:
        spec = job_file.job.spec.model_copy(update={"if_output_exists": "Overwrite"})
        job_file = dataclasses.replace(job_file, job=job_file.job.model_copy(update={"spec": spec}))
    local = adapt(job_file, folders)
    require_launcher(local.job, job_file.runtimes, "`finetune run`")
    _interrupt_on_signals()
    try:
        with Display(is_script=local.job.spec.script is not None) as display:
            for note in local.notes:
                display.line(f"Note: {note}")
            status = run_locally(lambda: local.job, job_file.runtimes, display)
    except KeyboardInterrupt:
        resuming = " Run it again to resume from the last checkpoint." if local.job.spec.output else ""
        click.echo(f"Interrupted. The nodes have been stopped.{resuming}", err=True)
        sys.exit(INTERRUPTED)
    text = summary(job_file.job.metadata.name, status, job_file.job.spec.as_written())
    click.echo(text, err=as_json or status.phase == "Failed")
    if as_json:
        click.echo(json.dumps(job_file.job.as_written() | {"status": status.to_json()}, indent=2))
    sys.exit(0 if status.phase == "Complete" else 1)
