"""The commands for a cluster. Each is a call or two of the Client."""

import json
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from finetune_client.cli.job_options import GivenJob, job_command
from finetune_client.cli.options import cluster_options, connected, job_names, print_json, with_client
from finetune_client.cli.result_commands import exit_with_ranking
from finetune_client.errors import JobFailed

if TYPE_CHECKING:
    from finetune_api import FineTuneJob
    from finetune_api.status import Phase
    from finetune_client.client import Client

_name = click.argument("name", shell_complete=job_names)
_run = click.option("--run", metavar="RUN", help="A run by its name or its runId, as `finetune get` lists them.")
_STATUSES = ("Pending", "Running", "Restarting", "Suspended", "Complete", "Failed")


def _print(as_json: bool, value: Callable[[], object], text: str) -> None:
    """`value` is only called for JSON, since it may need another request."""
    click.echo(json.dumps(value(), indent=2) if as_json else text)


@job_command(
    volume_help="First upload the new and changed files of DIR to this volume's claim.", has_grid=True, has_code=True
)
@click.option("--create-claims", metavar="SIZE", help="Make the claims that are missing, each of a size such as 10Gi.")
@click.option("--storage-class", metavar="NAME", help="The StorageClass of new claims, if not the default one.")
@click.option(
    "--access-mode",
    type=click.Choice(["ReadWriteMany", "ReadWriteOnce"]),
    help="The access mode of new claims. ReadWriteMany by default.",
)
@click.option("--force", is_flag=True, help="Let an upload replace files that no upload has put there.")
@click.option("--wait", "waits", is_flag=True, help="Then wait, as `finetune wait` does. A grid ends with its table.")
@cluster_options
def submit(
    given: GivenJob,
    create_claims: str | None,
    storage_class: str | None,
    access_mode: str | None,
    force: bool,
    waits: bool,
    namespace: str | None,
    kube_context: str | None,
    kubeconfig: str | None,
    as_json: bool,
) -> None:
    """Start a job on the cluster, and print its name."""
    from finetune_client.backends.base import Inputs, NewClaims

    if (storage_class or access_mode) and not create_claims:
        raise click.UsageError("--storage-class and --access-mode are for --create-claims.")
    new_claims = NewClaims(create_claims, storage_class, access_mode or "ReadWriteMany") if create_claims else None
    files, snapshot = given.read((), is_local=False)
    job = files[0].job
    if others := files[0].other_kinds:
        click.echo(f"Note: only the job is submitted, not the file's {', '.join(others)}.", err=True)
    if "namespace" in job.metadata.model_fields_set:
        namespace = namespace or job.metadata.namespace
    with connected(namespace, kube_context, kubeconfig) as client:
        inputs = Inputs(given.folders, {}, snapshot, new_claims, force)
        names = client.start([file.job for file in files], inputs, is_grid=bool(given.grid))
        if snapshot and not job.spec.output:
            click.echo("Note: the job has no output, so it keeps no file. Add --volume, or --set output=URL.", err=True)
        if given.grid:
            _after_grid(client, job, names, waits, as_json)
        elif waits:
            _wait(client, names[0], ("Complete",), None, as_json)
        else:
            _print(as_json, lambda: client.get_job(names[0]).resource, names[0])


def _after_grid(client: "Client", first: "FineTuneJob", names: list[str], waits: bool, as_json: bool) -> None:
    from finetune_api.names import GRID_LABEL
    from finetune_client.comparison.ranking import ComparedRun

    selector = f"{GRID_LABEL}={first.metadata.labels[GRID_LABEL]}"
    if not waits:
        _print(as_json, lambda: [client.get_job(name).resource for name in names], "\n".join(names))
        click.echo(f"To see which is best: finetune compare -l {selector} -n {client.namespace}", err=True)
        return
    jobs = [client.wait_for_job_status(name, ("Complete", "Failed")) for name in names]
    exit_with_ranking([ComparedRun.of_job(job.name, job.resource["spec"], job.stored_status) for job in jobs], as_json)


@click.command("list")
@click.option("-A", "--all-namespaces", is_flag=True, help="List those of all namespaces.")
@click.option("-l", "--selector", help="Only those with these labels, such as finetune.dev/grid=NAME.")
@with_client
def list_jobs(client: "Client", all_namespaces: bool, selector: str | None, as_json: bool) -> None:
    """List the jobs of a namespace."""
    from finetune_client.formatting import job_table

    jobs = client.list_jobs(all_namespaces=all_namespaces, selector=selector)
    if as_json:
        print_json([job.resource for job in jobs])
    elif jobs:
        click.echo(job_table(jobs, datetime.now(UTC), with_namespaces=all_namespaces))
    else:
        place = "any namespace" if all_namespaces else f"the namespace {client.namespace}"
        click.echo(f"There are no {'such jobs' if selector else 'jobs'} in {place}.", err=True)


@click.command()
@_name
@_run
@with_client
def get(client: "Client", name: str, run: str | None, as_json: bool) -> None:
    """Show a job's status, result, nodes and earlier runs."""
    from finetune_client.formatting import description, run_description

    job = client.get_job(name)
    if run is not None and (found := job.find_run(run)) in job.runs:
        _print(as_json, found.to_json, run_description(name, found))
    else:
        _print(as_json, lambda: job.resource, description(job))


@click.command()
@_name
@click.option("--node", metavar="NODE", help="Only this node, such as 0 or node-0.")
@click.option("-f", "--follow", is_flag=True, help="Follow the log through restarts, until the job has finished.")
@_run
@with_client
def logs(client: "Client", name: str, node: str | None, follow: bool, run: str | None, as_json: bool) -> None:
    """Print the log of a job's nodes.

    With --run, or once the pods are gone, it comes from the output, which has the logs of all attempts.
    """
    is_empty = True
    for line in client.get_job_logs(name, node, follow, run=run):
        is_empty = False
        origin, _, text = line.removeprefix("[").partition("] ")
        click.echo(json.dumps({"node": origin, "text": text}) if as_json else line)
    if run is not None:
        if is_empty:
            click.echo(f"The output holds no log of the run {run}.", err=True)
    elif is_empty:
        job = client.get_job(name)
        click.echo(f"There is no log. {name} is {job.status}. {job.message}", err=True)
    elif not follow and (job := client.get_job(name)).restarts and job.stored_status.output:
        click.echo(f"Note: for the logs of all its attempts, add --run {job.run}.", err=True)


@click.command()
@_name
@click.option(
    "--for",
    "statuses",
    type=click.Choice(_STATUSES, case_sensitive=False),
    multiple=True,
    default=["Complete"],
    help="The status to wait for, in place of Complete. Repeat it for any of several.",
)
@click.option("--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Give up after this long.")
@with_client
def wait(client: "Client", name: str, statuses: tuple["Phase", ...], timeout: float | None, as_json: bool) -> None:
    """Show a job's progress until it is complete.

    Exits with 1 if the job fails instead, and with 5 at the timeout.
    """
    _wait(client, name, statuses, timeout, as_json)


def _wait(client: "Client", name: str, statuses: tuple["Phase", ...], timeout: float | None, as_json: bool) -> None:
    from finetune_client.formatting import summary

    try:
        job = client.wait_for_job_status(name, statuses, timeout)
    except JobFailed as failure:
        if as_json:
            print_json(failure.job.resource)
        raise
    if as_json:
        print_json(job.resource)
    elif job.finished:
        click.echo(summary(name, job.stored_status, job.resource["spec"]))
    else:
        click.echo(f"{name} is {job.status}.")


@click.command()
@_name
@with_client
def suspend(client: "Client", name: str, as_json: bool) -> None:
    """Have a job save its work and free its nodes."""
    client.suspend(name)
    _print(as_json, lambda: client.get_job(name).resource, f"{name} is being suspended.")


@click.command()
@_name
@with_client
def resume(client: "Client", name: str, as_json: bool) -> None:
    """Resume a suspended job."""
    client.resume(name)
    _print(as_json, lambda: client.get_job(name).resource, f"{name} is resumed.")


@click.command()
@_name
@with_client
def rerun(client: "Client", name: str, as_json: bool) -> None:
    """Start a new run of a job, on its data as it is now.

    It sets runId to the time. With $(FINETUNE_RUN) in the job's output, the earlier runs stay beside the new one.
    """
    run_id = client.rerun(name)
    _print(as_json, lambda: client.get_job(name).resource, f"{name} starts a new run, with the runId {run_id}.")


@click.command()
@_name
@with_client
def delete(client: "Client", name: str, as_json: bool) -> None:
    """Stop a job and remove it. Its output stays."""
    client.delete_job(name)
    _print(as_json, lambda: {"deleted": name}, f"{name} is deleted.")


@click.command()
@_name
@click.argument("destination", type=click.Path(path_type=Path), required=False)
@click.option("--all", "is_all", is_flag=True, help="Copy the whole output, except the checkpoints.")
@_run
@with_client
def download(
    client: "Client", name: str, destination: Path | None, is_all: bool, run: str | None, as_json: bool
) -> None:
    """Copy a job's model to a new folder.

    Without DESTINATION, that is ./NAME-model, or with --all ./NAME-output.
    """
    folder = (client.download_output if is_all else client.download_model)(name, destination, run=run)
    _print(as_json, lambda: {"output" if is_all else "model": str(folder)}, str(folder))


@click.command()
@with_client
def runtimes(client: "Client", as_json: bool) -> None:
    """List the cluster's runtimes."""
    from finetune_client.formatting import runtime_table

    found = client.list_runtimes()
    if as_json:
        print_json(list(map(asdict, found)))
    elif found:
        click.echo(runtime_table(found))
    else:
        click.echo("There are no runtimes. The operator creates the bundled ones when it starts.", err=True)


COMMANDS = (submit, list_jobs, get, logs, wait, suspend, resume, rerun, delete, download, runtimes)
