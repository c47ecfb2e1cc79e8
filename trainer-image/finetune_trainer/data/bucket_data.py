"""Fetches the files that a bucket URL stands for, and no others.

Empty files stand in for the objects, so that a folder or a glob chooses just as it does on a volume.
"""

import contextlib
import logging
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from finetune_trainer.data import locations
from finetune_trainer.runtime.errors import InvalidInput, StorageFailed
from finetune_trainer.storage.bucket import Bucket

log = logging.getLogger(__name__)

_READ_TO_CHOOSE = ("dataset_dict.json", "state.json")
_WILDCARD = re.compile(r"[*?\[]")


@contextlib.contextmanager
def downloads(parent: Path | None = None) -> Iterator[Path]:
    """A folder for `fetch_files`. Meanwhile errors and the log call the files in it by their URLs."""
    with tempfile.TemporaryDirectory(prefix="data-", dir=parent) as scratch:
        copies = re.compile(rf"{re.escape(scratch)}/\w+/(\w+)/")

        def by_url(record: logging.LogRecord) -> bool:
            record.msg, record.args = copies.sub(r"\1://", record.getMessage()), ()
            return True

        loggers = [logging.getLogger(name) for name in list(log.manager.loggerDict) if name.startswith(__package__)]
        for logger in loggers:
            logger.addFilter(by_url)
        try:
            yield Path(scratch)
        except InvalidInput as error:
            error.args = (copies.sub(r"\1://", str(error)),)
            raise
        finally:
            for logger in loggers:
                logger.removeFilter(by_url)


def fetch_files(url: str, purpose: locations.Purpose, scratch: Path, output: Bucket | None = None) -> list[Path]:
    """The `output` may lie among the data."""
    wanted = Bucket.at(url)
    whole, root = Bucket(wanted.scheme, wanted.name, ""), scratch / purpose / wanted.scheme / wanted.name
    keys = _candidates(whole, wanted.folder)
    if output and not wanted.is_within(output):
        keys = [key for key in keys if not (whole / key).is_within(output)]
    if not keys:
        raise InvalidInput(f"The data {url} does not exist: no object, folder or match of that name.")
    for key in keys:
        path = whole.place(key, root)
        _stand_in(path, whole / key)
        if path.name in _READ_TO_CHOOSE:
            whole.download(key, path)
    files = locations.find_files(str(root / wanted.folder), purpose)
    log.info("Downloading %s", url if len(files) == 1 else f"{len(files)} files of {url}")
    for file in files:
        whole.download(file.relative_to(root).as_posix(), file)
    return files


def _candidates(whole: Bucket, key: str) -> list[str]:
    """As on a volume, a name that exists is no glob, even with brackets in it."""
    listed = whole.list(key)
    if key in listed:
        return [key]
    inside = [name for name in listed if not key or name.startswith(f"{key}/")]
    if inside or not (wildcard := _WILDCARD.search(key)):
        return inside
    return list(whole.list(key[: wildcard.start()]))


def _stand_in(path: Path, source: Bucket) -> None:
    try:
        if path.parent.is_file():  # Hadoop marks a folder by an empty object of its name
            path.parent.unlink()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise StorageFailed(f"could not make a file for {source}: {error.strerror}.") from None
