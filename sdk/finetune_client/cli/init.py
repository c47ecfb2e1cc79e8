"""`finetune init`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from finetune_client.cli.options import data_options
from finetune_client.errors import Unusable, require_trainer

if TYPE_CHECKING:
    from finetune_api.recipe import TaskName


@click.command()
@click.argument("data_file", type=click.Path())
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the job here, and not to stdout."
)
@click.option("--force", is_flag=True, help="Replace that file if it exists.")
@click.option("--task", type=click.Choice(["question-answering", "text-classification"]), help="What the model learns.")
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
    model: str | None,
    name: str | None,
) -> None:
    """Look at a data file, and write a job that fits it.

    DATA_FILE can also be a folder or a glob. The options settle what the data does not.
    """
    require_trainer("`finetune init`")
    from finetune_trainer.client_api import Given, InvalidInput, suggest

    try:
        suggestion = suggest(data_file, Given(task, columns, header, model, name))
    except InvalidInput as error:
        raise Unusable(str(error)) from None
    except OSError as error:
        raise Unusable(f"{data_file} cannot be read: {error.strerror}.") from None
    if output and str(output) != "-":
        _write(output, suggestion.text, data_file, force=force)
        file, first = shlex.quote(str(output)), f"Wrote {output}."
    else:
        click.echo(suggestion.text.encode(), nl=False)
        file, first = "job.yaml", "Save the job as job.yaml, or add -o job.yaml."
    steps = f"{first} Then:\n  finetune run {file}     # here\n  finetune submit {file}  # on a cluster, with your PVCs"
    click.echo("\n".join([*suggestion.findings, "", steps]), err=True)


def _write(path: Path, text: str, data_file: str, *, force: bool) -> None:
    if path.resolve() == Path(data_file).resolve():
        raise Unusable(f"{path} is the data. Write the job to another file.")
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise Unusable(f"{path} exists. Choose another name, or add --force to replace it.") from None
    except OSError as error:
        raise Unusable(f"{path} cannot be written: {error.strerror}.") from None
