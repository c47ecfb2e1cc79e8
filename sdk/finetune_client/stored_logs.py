"""Reads the logs that a run's nodes have stored in its output."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from finetune_api.base import is_bucket_url
from finetune_api.runs import LOG_FILE, LOGS_FOLDER
from finetune_api.status import EarlierRun
from finetune_client.backends.base import Backend
from finetune_client.errors import ClientError, NoSuchFolder
from finetune_client.types import Job, LogLine
from finetune_operator.planning import name_prefix


def read(backend: Backend, job: Job, run: EarlierRun, node: int | None) -> Iterator[LogLine]:
    """By attempt, and then by node. A job of the same name that was deleted may have left logs there too."""
    subfolder, prefix = f"{LOGS_FOLDER}/{run.run}", name_prefix(job.name, job.uid)
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        _copy(backend, job, f"{(run.output or '').rstrip('/')}/{subfolder}", copy := Path(scratch, "logs"))
        names = (LOG_FILE.fullmatch(f"{subfolder}/{path.name}") for path in copy.glob("*"))
        files = sorted(
            (int(name["attempt"]), int(name["node"]), Path(name[0]).name)
            for name in names
            if name and name["job"] == prefix and node in (None, int(name["node"]))
        )
        for attempt, number, name in files:
            if files[0][0] != files[-1][0]:
                yield LogLine(number, f"(Attempt {attempt})")
            with (copy / name).open("rb") as file:
                yield from (LogLine.of(number, line.removesuffix(b"\n")) for line in file)


def _copy(backend: Backend, job: Job, folder: str, destination: Path) -> None:
    from finetune_trainer.client_api import Bucket, ExplainedError

    try:
        if not is_bucket_url(folder):
            return backend.copy_folder(job, folder, destination)
        for name in (bucket := Bucket.at(folder)).list():
            bucket.download(name, bucket.place(name, destination))
    except NoSuchFolder:
        pass
    except ExplainedError as error:
        raise ClientError(f"The log is in {folder}. {error}") from None
    return None
