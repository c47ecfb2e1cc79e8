"""Sets the umask so that what a job writes is no more widely readable than its data."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path


@contextlib.contextmanager
def restoring_umask() -> Iterator[None]:
    os.umask(before := os.umask(0o077))
    try:
        yield
    finally:
        os.umask(before)


def inherit_privacy(data: Iterable[Path]) -> None:
    """From now on, this process writes nothing that a group or others can read, unless they can read all the data."""
    mask = os.umask(0o077)
    for mode in (path.stat().st_mode for path in data):
        mask |= (0 if mode & stat.S_IRGRP else stat.S_IRWXG) | (0 if mode & stat.S_IROTH else stat.S_IRWXO)
    os.umask(mask)
