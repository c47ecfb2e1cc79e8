"""Brings a model to a new folder, whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from finetune_client.errors import ClientError, Unusable
from finetune_client.types import Job


def model_location(job: Job) -> str:
    if job.result and job.result.model:
        return job.result.model
    if job.status != "Complete":
        raise Unusable(f"{job.name} is {job.status}, and has a model only once it is Complete.")
    cause = "it wrote no model/ in its output" if "output" in job.resource["spec"] else "it has no output"
    raise Unusable(f"{job.name} kept no model: {cause}.")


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
    from finetune_trainer.runtime.errors import ExplainedError
    from finetune_trainer.storage.model_download import download_model

    try:
        download_model(url, destination)
    except ExplainedError as error:
        raise ClientError(str(error)) from None
