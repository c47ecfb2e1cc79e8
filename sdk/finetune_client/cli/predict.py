"""`finetune predict`."""

import json

import click

from finetune_client.cli.options import data_options


@click.command()
@click.argument("model", type=click.Path(file_okay=False))
@click.option("--question", help="A question, for a question-answering model.")
@click.option("--context", help="The passage that holds its answer.")
@click.option("--text", help="A text, for a classification model.")
@click.option("--text-pair", help="The second text, for a model that was trained on pairs.")
@click.option("--file", help="Many inputs, in any format that a job can train on. Each row gives one line.")
@data_options
@click.option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with the model.")
@click.option("--json", "as_json", is_flag=True, help="Print each prediction and its details as JSON.")
def predict(
    model: str,
    question: str | None,
    context: str | None,
    text: str | None,
    text_pair: str | None,
    file: str | None,
    columns: dict[str, int | str],
    header: bool | None,
    trust_remote_code: bool,
    as_json: bool,
) -> None:
    """Ask a model that a job exported.

    MODEL is its folder or its bucket URL.
    """
    from finetune_client import models

    inputs = models.inputs_by_role(question, context, text, text_pair)
    if bool(inputs) == bool(file):
        raise click.UsageError("Give --text, or --question and --context, or else --file.")
    if not file and (columns or header is not None):
        raise click.UsageError("--column and --header describe a --file.")
    with models.opened(model, trust_remote_code=trust_remote_code) as predictor:
        for answer in predictor.for_file(file, columns, header) if file else [predictor.for_inputs(inputs)]:
            plain = " ".join(str(answer.get("label", answer["prediction"])).splitlines())
            click.echo(json.dumps(answer, ensure_ascii=False) if as_json else plain)
