"""`finetune render`."""

from typing import BinaryIO

import click

from finetune_client.cli.cluster_options import print_json
from finetune_client.cli.runtime_option import runtime_option


@click.command()
@click.argument("file", type=click.File("rb"))
@runtime_option
@click.option("--json", "as_json", is_flag=True, help="Print them as one List in JSON.")
def render(file: BinaryIO, runtime_files: tuple[BinaryIO, ...], as_json: bool) -> None:
    """Print the Service, the pods and any PodGroup that the operator would create."""
    from finetune_api.kubectl_yaml import dump_documents
    from finetune_client.job_file import read_job_file
    from finetune_client.render import render

    objects = render(read_job_file(file, runtime_files), lambda text: click.echo(f"Warning: {text}", err=True))
    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        click.echo(dump_documents(objects), nl=False)
