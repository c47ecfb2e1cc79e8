"""Reads the logs that a run's nodes have stored in its output."""

import contextlib
from collections.abc import Iterator

from finetune_api.runs import LOG_FILE, LOGS_FOLDER
from finetune_api.status import EarlierRun
from finetune_client.backends.base import Backend, reading
from finetune_client.transfer.download import copies
from finetune_client.types import Job, LogLine
from finetune_operator.planning import name_prefix


def read(backend: Backend, job: Job, run: EarlierRun, node: int | None) -> Iterator[LogLine]:
    """By attempt, and then by node. A job of the same name that was deleted may have left logs there too."""
    prefix = name_prefix(job.name, job.uid)
    with contextlib.ExitStack() as stack:
        with reading(backend) as open_folder:
            output = open_folder(job, run.output or "")
            entries = output.list(f"{LOGS_FOLDER}/{run.run}")
            logs = sorted(
                (int(name["attempt"]), int(name["node"]), name[0])
                for name in map(LOG_FILE.fullmatch, entries)
                if name and (name["job"], name["kind"]) == (prefix, "log") and node in (None, int(name["node"]))
            )
            files = stack.enter_context(copies(output, {name: entries[name] for *_, name in logs}))
        for attempt, number, name in logs:
            if logs[0][0] != logs[-1][0]:
                yield LogLine(number, f"(Attempt {attempt})")
            with files[name].open("rb") as file:
                yield from (LogLine.of(number, line.removesuffix(b"\n")) for line in file)
