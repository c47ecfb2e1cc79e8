"""The commands that need no cluster: `init`, `run`, `render` and `predict`."""

import dataclasses
import errno
import json
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from finetune_client.cli.options import data_options, print_json, runtime_option
from finetune_client.errors import INTERRUPTED, Unusable, require_trainer

if TYPE_CHECKING:
    from finetune_api import FineTuneRuntime
    from finetune_api.base import JsonObject
    from finetune_api.job import JobSpec
    from finetune_api.recipe import TaskName
    from finetune_client.backends.local.backend import LocalJob
    from finetune_client.job_input import JobFile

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
@click.option("--device", type=click.Choice(["auto"]), help="Use this machine's GPUs, though the job asks for none.")
@click.option("--overwrite", is_flag=True, help="Replace what an earlier run with other settings wrote to the output.")
@click.option("--json", "as_json", is_flag=True, help="Print the final FineTuneJob in place of the summary.")
def run(
    file: BinaryIO,
    folders: dict[str, Path],
    runtime_files: tuple[BinaryIO, ...],
    device: str | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Run a job on this machine, with its nodes as processes.

    Exits with 0 if the job completes, 1 if it fails, and 2 if the file is not valid.
    """
    from finetune_client.backends.local.runner import require_launcher, run_locally
    from finetune_client.display import Display, summary
    from finetune_client.job_input import read_job_file

    job_file = read_job_file(file, runtime_files)
    if overwrite:
        spec = job_file.job.spec.model_copy(update={"if_output_exists": "Overwrite"})
        job_file = dataclasses.replace(job_file, job=job_file.job.model_copy(update={"spec": spec}))
    local, runtimes = _placed(job_file, folders, uses_gpus=device == "auto")
    require_launcher(local.job, runtimes, "`finetune run`")
    _interrupt_on_signals()
    try:
        with Display(is_script=local.job.spec.script is not None) as display:
            for note in local.notes:
                display.line(f"Note: {note}")
            status = run_locally(lambda: local.job, local.run, runtimes, display)
    except KeyboardInterrupt:
        click.echo(f"Interrupted. The nodes have been stopped.{_about_resuming(local.job.spec)}", err=True)
        sys.exit(INTERRUPTED)
    text = summary(job_file.job.metadata.name, status, job_file.job.spec.as_written())
    click.echo(text, err=as_json or status.phase == "Failed")
    if as_json:
        click.echo(json.dumps(job_file.job.as_written() | {"status": status.to_json()}, indent=2))
    sys.exit(0 if status.phase == "Complete" else 1)


def _placed(
    file: "JobFile", folders: dict[str, Path], *, uses_gpus: bool
) -> tuple["LocalJob", list["FineTuneRuntime"]]:
    from finetune_client.backends.local import devices
    from finetune_client.backends.local.backend import adapt

    local = adapt(file, folders)
    if local.accelerator is None and uses_gpus:
        accelerator, count = devices.usable_gpus()
        if count:
            file = devices.with_gpus(file, accelerator, count)
            return adapt(file, folders), file.runtimes
        local.notes.append("torch finds no GPU on this machine, so the job runs on the CPU.")
    elif local.accelerator is None and devices.seems_to_have_gpu():
        local.notes.append("the job asks for no GPU, so it runs on the CPU. To use this machine's, add --device auto.")
    return local, file.runtimes


def _about_resuming(spec: "JobSpec") -> str:
    if not spec.script:
        return " Run it again to resume from the last checkpoint." if spec.output else ""
    folder = Path(spec.output or "")
    saved = (file for file in folder.glob("[!.]*") if file.name != "logs" or any(file.glob("*.*")))
    if not spec.output or ("://" not in spec.output and not any(saved)):
        return " The script has saved nothing in an output, so it will start from the beginning."
    return f" It resumes only if it looks for what it has saved in {spec.output}."


@click.command()
@click.argument("file", type=click.File("rb"))
@runtime_option
@click.option("--json", "as_json", is_flag=True, help="Print them as one List in JSON.")
def render(file: BinaryIO, runtime_files: tuple[BinaryIO, ...], as_json: bool) -> None:
    """Print the Service, the pods and any PodGroup that the operator would create."""
    from finetune_api.kubectl_yaml import dump_documents
    from finetune_client.job_input import read_job_file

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
        planning.check_new_run(job.spec, JobStatus(), pod_spec)
    except planning.Blocked as blocked:
        warning = f"Warning: An operator with the chart's default values would refuse this. {blocked.message}"
        click.echo(warning, err=True)
    group = planning.build_pod_group(job, pod_spec, 1)
    pods = [planning.build_pod(job, pod_spec, 1, node) for node in range(job.spec.nodes)]
    return [planning.build_service(job), *([group] if group else []), *pods]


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
