"""The tracker's process. Each destination has a thread, so that one that hangs does not hold up the other."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.logs import start_logging
from finetune_trainer.runtime.process import exit_at_once, fast_imports
from finetune_trainer.tracking.delivery import Destination, TrackerConfig, deliver

log = logging.getLogger("finetune_trainer.tracking")

# Both libraries import these if they are there, at a cost of seconds and of memory that the training needs.
_UNWANTED = ("torch", "pandas", "pyarrow")


def _destinations(channel: WorkerChannel, config: TrackerConfig) -> Iterator[Destination]:
    advice = "tracking.%s is skipped, because the image cannot import it (%s). Install finetune-operator[%s]."
    if config.tracking.get("mlflow"):
        try:
            from finetune_trainer.tracking.mlflow_run import MlflowRun
        except ImportError as error:
            log.warning(advice, "mlflow", error, "mlflow")
        else:
            yield MlflowRun(channel, config)
    if config.tracking.get("tensorboard"):
        try:
            from finetune_trainer.tracking.event_file import EventFile
        except ImportError as error:
            log.warning(advice, "tensorboard", error, "trainer")
        else:
            yield EventFile(channel, config)


def _exit_with_launcher() -> None:
    sys.stdin.buffer.read()
    exit_at_once(1)


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGINT):  # the last points come after a request to stop
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    start_logging("tracker")
    logging.getLogger().addHandler(logging.NullHandler())  # the libraries' own lines are not redacted
    sys.modules.update(dict.fromkeys(_UNWANTED))  # type: ignore[arg-type]
    channel = WorkerChannel(Path(sys.argv[1]))
    config = channel.read(TrackerConfig)
    assert config
    with fast_imports():
        destinations = list(_destinations(channel, config))
    logging.getLogger("mlflow").handlers = [logging.NullHandler()]
    threads = [threading.Thread(target=deliver, args=(destination, channel)) for destination in destinations]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return 0


if __name__ == "__main__":
    exit_at_once(main())
