"""Downloads a job's model into a new folder, atomically, and opens a model for `predict`."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic.alias_generators import to_camel

from finetune_api.base import is_bucket_url
from finetune_client.errors import ClientError, Unusable, require_trainer
from finetune_client.types import Job

if TYPE_CHECKING:
    from finetune_trainer.client_api import Predictor

Texts = str | Iterable[str]


def model_location(job: Job, run: str | None) -> str:
    if run is not None:
        if not (found := job.find_run(run)).model:
            raise Unusable(f"The run {found.run} has no model, or a later run has used its output.{_other_model(job)}")
        return found.model
    if job.status == "Complete" and not job.finished:
        raise Unusable(f"{job.name} was just edited, and may start a new run. Wait for it, or name a run with --run.")
    if job.result and job.result.model:
        return job.result.model
    if job.status != "Complete":
        raise Unusable(f"{job.name} is {job.status}, and has a model only once it is Complete.{_other_model(job)}")
    cause = "it wrote no model/ in its output" if "output" in job.resource["spec"] else "it has no output"
    raise Unusable(f"{job.name} kept no model: {cause}.")


def _other_model(job: Job) -> str:
    latest = next((run for run in job.runs if run.model), None)
    return f" For the model of an earlier run, add --run {latest.run}." if latest else ""


@contextlib.contextmanager
def drafted(destination: Path) -> Iterator[Path]:
    """Yields a path that does not exist yet, and afterwards moves what is there to the destination."""
    try:
        if os.path.lexists(destination) and not _is_replaceable(destination):
            raise Unusable(f"{destination} exists already. Remove it, or choose a new folder.")
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".download-") as scratch:
            draft = Path(scratch) / "model"
            yield draft
            draft.rename(destination)  # which fails if the destination has been filled meanwhile
    except OSError as error:
        raise ClientError(f"The model cannot be copied to {destination}: {error}") from None


def _is_replaceable(folder: Path) -> bool:
    is_empty = folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir())
    return is_empty and not folder.samefile(Path.cwd())


def from_bucket(url: str, destination: Path) -> None:
    from finetune_trainer.client_api import ExplainedError, download_model

    try:
        download_model(url, destination)
    except ExplainedError as error:
        raise ClientError(str(error)) from None


def input_rows(**given: Texts | None) -> list[dict[str, object]]:
    """Each argument is one text, or one for each row. A single one beside lists holds for all rows."""
    values = {name: value for name, value in given.items() if value is not None}
    for name, value in values.items():
        if isinstance(value, bytes | Mapping | Set) or not isinstance(value, Iterable):
            raise Unusable(f"{name} must be a string or a list of them, but is of the type {type(value).__name__}.")
    lists = {name: list(value) for name, value in values.items() if not isinstance(value, str)}
    if len(lengths := set(map(len, lists.values()))) > 1:
        raise Unusable(f"{' and '.join(lists)} must be as long as each other.")
    return [
        {to_camel(name): lists[name][row] if name in lists else value for name, value in values.items()}
        for row in range(max(lengths, default=bool(values)))
    ]


@contextlib.contextmanager
def opened(model: str, *, trust_remote_code: bool, device: str, max_new_tokens: int | None) -> Iterator["Predictor"]:
    """`model` is a folder or a bucket URL."""
    if not is_bucket_url(model) and not Path(model).expanduser().is_dir():
        raise Unusable(f"The model {model} does not exist, or is not a folder.")
    require_trainer("`finetune predict`")
    with contextlib.ExitStack() as stack:
        folder = Path(model).expanduser()
        if is_bucket_url(model):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="finetune-"))) / "model"
            from_bucket(model, folder)
        from finetune_trainer.client_api import ExplainedError, InvalidInput, Predictor

        try:
            yield Predictor(folder, trust_remote_code=trust_remote_code, device=device, max_new_tokens=max_new_tokens)
        except InvalidInput as error:
            raise Unusable(str(error)) from None
        except ExplainedError as error:
            raise ClientError(str(error)) from None
