"""The operator's log: lines of text, or one JSON object a line."""

import json
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from finetune_operator.kube.client import JobKey

log = logging.getLogger(__name__)

FORMATS = ("text", "json")
_subject: ContextVar[object] = ContextVar("subject", default=None)


@contextmanager
def about(subject: object) -> Iterator[None]:
    """If the subject is a job, the lines of this block name it, and so do those of the tasks that it starts."""
    token = _subject.set(subject)
    try:
        yield
    finally:
        _subject.reset(token)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().rstrip(),
        }
        if isinstance(job := _subject.get(), JobKey):
            line |= {"namespace": job.namespace, "job": job.name}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    # kopf logs a line for every event that it hands over.
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)
    if log_format == "json":
        handler.setFormatter(JsonFormatter())
        _log_what_python_would_print()


def _log_what_python_would_print() -> None:
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: log.critical("The operator failed", exc_info=error)
    threading.excepthook = lambda ended: log.error("A thread failed", exc_info=ended.exc_value)
    sys.unraisablehook = lambda ignored: log.warning("An exception was ignored", exc_info=ignored.exc_value)
