"""The option of the commands that cannot ask a cluster for its runtimes."""

import click

runtime_option = click.option(
    "--runtime",
    "runtime_files",
    multiple=True,
    type=click.File("rb"),
    metavar="FILE",
    help="FineTuneRuntimes that spec.runtime can name, such as from `kubectl get ftr -o yaml`. It can be repeated.",
)
