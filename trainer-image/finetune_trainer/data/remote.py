"""Downloads the data files that a bucket URL or `hf://owner/name` stands for."""

import contextlib
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from finetune_api.recipe import Purpose
from finetune_trainer.data.locations import choose_split, find_files
from finetune_trainer.runtime.errors import InvalidInput, StorageFailed
from finetune_trainer.storage import hub
from finetune_trainer.storage.base import Storage
from finetune_trainer.storage.bucket import Bucket

log = logging.getLogger(__name__)

_READ_TO_CHOOSE = ("dataset_dict.json", "state.json")
_WILDCARD = re.compile(r"[*?\[]")
_ADDRESS = re.compile(r"hf://(?:datasets/)?(?P<name>\w[\w.-]*/[\w.-]+)(?:/(?P<config>[^/:]+))?(?::(?P<split>[\w.]+))?")


@contextlib.contextmanager
def downloads(parent: Path | None = None) -> Iterator[Path]:
    """A folder for `fetch_from_bucket`. Meanwhile errors and the log call the files in it by their URLs."""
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


def fetch_from_bucket(url: str, purpose: Purpose, scratch: Path, output: Storage | None = None) -> list[Path]:
    """Empty files stand in for the objects, so that a folder or a glob selects just as it does on a volume."""
    wanted = Bucket.at(url)
    bucket, root = Bucket(wanted.scheme, wanted.name, ""), scratch / purpose / wanted.scheme / wanted.name
    keys = _candidates(bucket, wanted.folder)
    if output and not output.contains(url):
        keys = [key for key in keys if not output.contains(str(bucket / key))]
    if not keys:
        raise InvalidInput(f"The data {url} does not exist: no object, folder or match of that name.")
    for key in keys:
        path = bucket.place(key, root)
        _create_placeholder(path, bucket / key)
        if path.name in _READ_TO_CHOOSE:
            bucket.download(key, path)
    files = find_files(str(root / wanted.folder), purpose)
    log.info("Downloading %s", url if len(files) == 1 else f"{len(files)} files of {url}")
    for file in files:
        bucket.download(file.relative_to(root).as_posix(), file)
    return files


def _candidates(bucket: Bucket, key: str) -> list[str]:
    """As on a volume, a name that exists is no glob, even with brackets in it."""
    listed = bucket.list(key)
    if key in listed:
        return [key]
    inside = [name for name in listed if not key or name.startswith(f"{key}/")]
    if inside or not (wildcard := _WILDCARD.search(key)):
        return inside
    return list(bucket.list(key[: wildcard.start()]))


def _create_placeholder(path: Path, source: Bucket) -> None:
    try:
        if path.parent.is_file():  # Hadoop marks a folder by an empty object of its name
            path.parent.unlink()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise StorageFailed(f"could not make a file for {source}: {error.strerror}.") from None


def fetch_from_hub(location: str, purpose: Purpose, downloads: hub.Downloads) -> list[Path]:
    address = _ADDRESS.fullmatch(location)
    if not address:
        raise InvalidInput(f"data.{purpose} is {location}, which is not of the form hf://owner/name[/config][:split].")
    repository, key = hub.Repository("dataset", address["name"]), [location, purpose]
    if entry := downloads.find(repository, key):
        return sorted(entry.glob("*.arrow"))
    commit = downloads.commit_of(repository)
    files = hub.fetch("data set", location, lambda: _download(purpose, commit, **address.groupdict()))
    downloads.keep(repository, key, {f"{number:05}.arrow": file for number, file in enumerate(files)})
    return files


def _download(purpose: Purpose, commit: str | None, name: str, config: str | None, split: str | None) -> list[Path]:
    import datasets  # which takes a second, and most jobs do not need

    datasets.disable_progress_bars()

    def choose(names: Iterable[object]) -> list[str]:
        offered = list(map(str, names))
        if split and split not in offered:
            raise InvalidInput(f"The data set {name} has no split {split}. It has {', '.join(offered)}.")
        return [split] if split else choose_split(offered, purpose, f"the data set {name}")

    # With no hub, the library's own cache names no files. Otherwise every split would be fetched.
    files = datasets.load_dataset_builder(name, config, revision=commit).config.data_files
    only = {"data_files": {part: list(files[part]) for part in choose(files)}} if files else {}
    splits = datasets.load_dataset(name, config, revision=commit, verification_mode="no_checks", **only)
    return [Path(file["filename"]) for part in choose(splits) for file in splits[part].cache_files]
