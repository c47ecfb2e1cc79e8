"""A rank's start and end, which every restart waits for."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from finetune_api.names import PARENT_PID_VARIABLE


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """The collector would spend a quarter of the time looking through objects that all stay."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def exit_with_parent() -> None:
    """Each rank has its own session, so outside a container nothing else would end it and its children."""

    def watch() -> None:
        while os.getppid() == int(os.environ[PARENT_PID_VARIABLE]):
            time.sleep(1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def exit_at_once(code: int) -> NoReturn:
    """A normal exit takes a second, and can hang on a collective that the other ranks never join."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)
