"""Logging for every process of a pod, as text or as JSON lines, with credentials redacted."""

import contextlib
import json
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime

from finetune_api.credentials import redacted
from finetune_api.messages import printable
from finetune_trainer.runtime.errors import InvalidInput

log = logging.getLogger(__name__)

_FORMAT_VARIABLE = "FINETUNE_LOG_FORMAT"


class _TextFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(f"%(asctime)s {process}: %(message)s", "%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        return printable(redacted(super().format(record)))


class _JsonFormatter(logging.Formatter):
    """Writes a `LogRecord` of the API, but not through pydantic, which refuses a file name that is not UTF-8."""

    def __init__(self, process: str) -> None:
        super().__init__()
        self._origin = {
            "logger": process,
            "job": os.environ["FINETUNE_JOB"],
            "attempt": int(os.environ["FINETUNE_ATTEMPT"]),
            "node": int(os.environ["PET_NODE_RANK"]),
        }

    def format(self, record: logging.LogRecord) -> str:
        texts = {"message": record.getMessage().rstrip()}
        if record.exc_info:
            texts["exception"] = self.formatException(record.exc_info)
        return json.dumps(
            {
                "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                **self._origin,
                # Before they are encoded: an escaped credential is no longer recognised.
                **{name: redacted(text) for name, text in texts.items()},
            }
        )


def _chosen_format() -> str:
    return os.environ.get(_FORMAT_VARIABLE) or "text"


def check_log_format() -> None:
    if _chosen_format() not in ("text", "json"):
        raise InvalidInput(f"The variable {_FORMAT_VARIABLE} must be text or json, but is {_chosen_format()!r}.")


def start_logging(process: str) -> None:
    handler = logging.StreamHandler(sys.stdout)
    if _chosen_format() == "json":
        handler.setFormatter(_JsonFormatter(process))
        logging.captureWarnings(True)
        logging.getLogger("py.warnings").handlers = [handler]
    else:
        handler.setFormatter(_TextFormatter(process))
    logger = logging.getLogger("finetune_trainer")
    logger.handlers = [handler]  # a forked rank replaces its parent's
    logger.setLevel(logging.INFO)
    logger.propagate = False


def log_traceback() -> None:
    """Of the exception that is being handled."""
    if _chosen_format() == "json":
        # Critical, since torchrun's process has disabled the levels below.
        log.critical("An unexpected error", exc_info=True)
    else:
        sys.stderr.write(redacted(traceback.format_exc()))


@contextlib.contextmanager
def collected_logs() -> Iterator[list[tuple[int, str]]]:
    """Yields a list that collects each line's level and text, for a caller that has to repeat them."""
    lines: list[tuple[int, str]] = []

    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append((record.levelno, record.getMessage().encode(errors="replace").decode()))

    logger, recorder = logging.getLogger("finetune_trainer"), Recorder()
    logger.addHandler(recorder)
    try:
        yield lines
    finally:
        logger.removeHandler(recorder)
