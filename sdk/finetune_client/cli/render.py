"""`finetune render`."""

from typing import TYPE_CHECKING, BinaryIO

import click

from finetune_client.cli.options import print_json, runtime_option
from finetune_client.errors import Unusable

if TYPE_CHECKING:
    from finetune_api.base import JsonObject
    from finetune_client.job_file import JobFile


@click.command()
@click.argument("file", type=click.File("rb"))
@runtime_option
@click.option("--json", "as_json", is_flag=True, help="Print them as one List in JSON.")
def render(file: BinaryIO, runtime_files: tuple[BinaryIO, ...], as_json: bool) -> None:
    """Print the Service, the pods and any PodGroup that the operator would create."""
    from finetune_api.kubectl_yaml import dump_documents
    from finetune_client.job_file import read_job_file

    objects = _objects_for(read_job_file(file, runtime_files))
    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        click.echo(dump_documents(objects), nl=False)


def _objects_for(file: "JobFile") -> list["JsonObject"]:
    from finetune_api.status import JobStatus
    from finetune_operator import planning

    job = file.job
    try:
        pod_spec = planning.resolve_pod_spec(job.spec, file.runtimes, None, None)
    except planning.Blocked as blocked:
        raise Unusable(f"{file.name}: {blocked.message}") from None
    try:
        planning.resolve_pod_spec(job.spec, file.runtimes, None, planning.Policy())
        planning.check_has_output(job.spec, JobStatus())
    except planning.Blocked as blocked:
        warning = f"Warning: An operator with the chart's default values would refuse this. {blocked.message}"
        click.echo(warning, err=True)
    group = planning.build_pod_group(job, pod_spec, 1)
    pods = [planning.build_pod(job, pod_spec, 1, node) for node in range(job.spec.nodes)]
    return [planning.build_service(job), *([group] if group else []), *pods]
