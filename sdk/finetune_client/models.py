"""Finds a job's model, and opens a model for `predict`."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic.alias_generators import to_camel

from finetune_api.base import is_bucket_url
from finetune_client.errors import ClientError, Unusable, require_trainer
from finetune_client.transfer.download import download_model
from finetune_client.transfer.folders import BucketFolder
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
            download_model(BucketFolder(model), folder)
        from finetune_trainer.client_api import ExplainedError, InvalidInput, Predictor

        try:
            yield Predictor(folder, trust_remote_code=trust_remote_code, device=device, max_new_tokens=max_new_tokens)
        except InvalidInput as error:
            raise Unusable(str(error)) from None
        except ExplainedError as error:
            raise ClientError(str(error)) from None
