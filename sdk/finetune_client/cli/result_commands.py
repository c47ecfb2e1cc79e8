"""The commands for what jobs have made: `predict` and `compare`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from finetune_client.cli.options import cluster_options, data_options, interruptible, job_names, print_json
from finetune_client.errors import Unusable

if TYPE_CHECKING:
    from finetune_api.base import JsonObject
    from finetune_client.comparison.ranking import ComparedRun, Comparison


@click.command()
@click.argument("model", type=click.Path(file_okay=False))
@click.option("--question", help="A question, for a question-answering model.")
@click.option("--context", help="The passage that holds its answer.")
@click.option("--prompt", help="What to ask a model that generates text. Its answer is streamed.")
@click.option("--system", help="A system prompt, in place of the one that the model was trained with.")
@click.option("--max-new-tokens", type=click.IntRange(1), metavar="N", help="The most tokens in a generated answer.")
@click.option("--text", help="A text, for any other model.")
@click.option("--text-pair", help="The second text, for a model that was trained on pairs.")
@click.option("--file", help="Many inputs, in any format that a job can train on. Each row gives one line.")
@data_options
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write every row of --file with its answer to this .csv, .jsonl or .parquet file.",
)
@click.option("--force", is_flag=True, help="Replace that file if it exists.")
@click.option(
    "--top-k", type=click.IntRange(1), metavar="K", help="Also give the K likeliest labels, with their scores."
)
@click.option("--device", default="auto", help="Such as cpu, cuda or cuda:1. By default, a GPU if there is one.")
@click.option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with the model.")
@click.option("--json", "as_json", is_flag=True, help="Print each prediction and its details as JSON.")
def predict(
    model: str,
    question: str | None,
    context: str | None,
    prompt: str | None,
    system: str | None,
    max_new_tokens: int | None,
    text: str | None,
    text_pair: str | None,
    file: str | None,
    columns: dict[str, int | str],
    header: bool | None,
    encoding: str | None,
    output: Path | None,
    force: bool,
    top_k: int | None,
    device: str,
    trust_remote_code: bool,
    as_json: bool,
) -> None:
    """Ask a model that a job exported.

    MODEL is its folder or its bucket URL.
    """
    from finetune_api.messages import printable
    from finetune_client import models

    inputs = models.input_rows(
        question=question, context=context, prompt=prompt, system=system, text=text, text_pair=text_pair
    )
    if bool(inputs) == bool(file):
        raise click.UsageError("Give --text, or --prompt, or --question and --context, or else --file.")
    if not file and (columns or encoding or output or header is not None):
        raise click.UsageError("--column, --header, --encoding and --output are for a --file.")
    if output and output.exists() and not force:
        raise Unusable(f"{output} exists. Choose another name, or add --force to replace it.")
    with models.opened(
        model, trust_remote_code=trust_remote_code, device=device, max_new_tokens=max_new_tokens
    ) as predictor:
        from finetune_trainer.client_api import InputFile

        source = InputFile(file or "", columns, header, encoding)
        if output:
            try:
                click.echo(f"Wrote {predictor.score_file(source, output, top_k):,} rows to {output}.", err=True)
            except OSError as error:
                raise Unusable(f"{output} cannot be written: {error.strerror or error}.") from None
            return
        if (
            inputs
            and not as_json
            and predictor.stream(inputs[0], lambda text: click.echo(printable(text), nl=False), top_k)
        ):
            click.echo()
            return
        for answer in predictor.for_file(source, top_k) if file else predictor.for_inputs(inputs, top_k):
            click.echo(printable(json.dumps(answer, ensure_ascii=False) if as_json else _in_one_line(answer)))


def _in_one_line(answer: "JsonObject") -> str:
    value = answer.get("label", answer["prediction"])
    if "top" in answer:
        value = ", ".join(f"{one['label']} ({one['score']:.3f})" for one in answer["top"])
    return " ".join(value.splitlines()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@click.command()
@click.argument("places", metavar="[OUTPUT_OR_JOB]...", nargs=-1, shell_complete=job_names)
@click.option("-l", "--selector", help="Also the jobs with these labels, such as finetune.dev/grid=NAME.")
@click.option("--metric", metavar="NAME", help="Rank by this score. For one of a script's own, add :min or :max.")
@click.option(
    "--plot", type=click.Path(dir_okay=False), help="Plot the runs' curves together in this .png, .svg or .pdf."
)
@cluster_options
def compare(
    places: tuple[str, ...],
    selector: str | None,
    metric: str | None,
    plot: str | None,
    namespace: str | None,
    kube_context: str | None,
    kubeconfig: str | None,
    as_json: bool,
) -> None:
    """Show the settings that differ and the scores, best first.

    Each argument is an output, a folder or bucket URL that holds outputs, or the name of a job on the cluster.
    """
    from finetune_client.backends.base import Backend
    from finetune_client.comparison import sources

    def connect() -> Backend:
        from finetune_client.backends.kubernetes.backend import ClusterBackend

        return ClusterBackend(kubeconfig, kube_context, namespace)

    with interruptible():
        comparison = sources.compare(places, selector, metric, plot, connect)
    _print_comparison(comparison, as_json)


def exit_with_ranking(runs: Sequence["ComparedRun"], as_json: bool) -> NoReturn:
    """Ends a grid's `run` or `submit --wait`, with the exit code 1 unless all of its jobs are complete."""
    from finetune_client.comparison.ranking import rank

    _print_comparison(rank(runs, None), as_json)
    sys.exit(0 if all(run.status == "Complete" for run in runs) else 1)


def _print_comparison(comparison: "Comparison", as_json: bool) -> None:
    if as_json:
        print_json(comparison.to_json())
    else:
        click.echo(comparison)
