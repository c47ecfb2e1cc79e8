"""The options that several commands share."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from finetune_client.errors import INTERRUPTED, ClientError

if TYPE_CHECKING:
    from finetune_client.client import Client

Command = Callable[..., None]
_CHOICES = ("namespace", "kube_context", "kubeconfig")
_OPTIONS = (
    click.option("--json", "as_json", is_flag=True, help="Print JSON on stdout, and nothing else there."),
    click.option("--kubeconfig", type=click.Path(), help="Use this file, not $KUBECONFIG or ~/.kube/config."),
    click.option("--context", "kube_context", metavar="NAME", help="Use this context of the kubeconfig."),
    click.option("-n", "--namespace", metavar="NAME", help="Use this namespace, not the context's."),
)


def cluster_options(command: Command) -> Command:
    for option in _OPTIONS:
        command = option(command)
    return command


def with_client(command: Command) -> Command:
    """Adds the options, and gives the command a client in place of those that choose the cluster."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        with connected(*map(options.pop, _CHOICES)) as client:
            command(client, **options)

    return cluster_options(wrapper)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)  # click's own code would mean that the job has failed


@contextlib.contextmanager
def connected(namespace: str | None, context: str | None, kubeconfig: str | None) -> Iterator["Client"]:
    with interruptible():
        from finetune_client.client import Client

        yield Client(namespace=namespace, context=context, kubeconfig=kubeconfig)


def job_names(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """For the shell's completion, where an error would garble the line."""
    chosen = [context.params.get(name) or context.find_root().params.get(name) for name in _CHOICES]
    with contextlib.suppress(ClientError), connected(*chosen) as client:
        return [job.name for job in client.list_jobs() if job.name.startswith(typed)]
    return []


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def _parse_columns(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, int | str]:
    columns: dict[str, int | str] = {}
    for pair in pairs:
        role, _equals, column = pair.partition("=")
        if not role or not column:
            raise click.BadParameter(f"{pair!r} is not of the form ROLE=COLUMN")
        columns[role] = int(column) if column.isdecimal() else column
    return columns


def data_options(command: Callable[..., None]) -> Callable[..., None]:
    columns = click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="ROLE=COLUMN",
        callback=_parse_columns,
        help="A column by name or by position from 0, as in data.columns: text=3, question=query.",
    )
    header = click.option(
        "--header/--no-header", default=None, help="Whether a CSV or TSV file has a row of column names."
    )
    encoding = click.option(
        "--encoding", metavar="NAME", help="Of a text file, as in data.encoding: cp1250, shift_jis."
    )
    return columns(header(encoding(command)))


runtime_option = click.option(
    "--runtime",
    "runtime_files",
    multiple=True,
    type=click.File("rb"),
    metavar="FILE",
    help="FineTuneRuntimes that spec.runtime can name, such as from `kubectl get ftr -o yaml`. It can be repeated.",
)
