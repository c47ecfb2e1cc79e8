"""Moves one file or one model between a bucket and this machine.

What is wrong with the URL or the credentials raises InvalidInput, and a bucket that stays away StorageFailed.
"""

import contextlib
import tempfile
from pathlib import Path

from finetune_api.names import SETTINGS_FILE
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage import completeness as wholeness
from finetune_trainer.storage.bucket import PARTIAL_PREFIX, Bucket
from finetune_trainer.storage.providers import Stored

__all__ = ["download_file", "download_model", "upload_file"]


def upload_file(path: Path, url: str) -> None:
    if not path.is_file():
        raise InvalidInput(f"{path} is not a file.")
    folder, name = _object_at(url)
    folder.upload(path, name)


def download_file(url: str, path: Path) -> None:
    folder, name = _object_at(url)
    folder.download(name, path)


def download_model(url: str, destination: Path, *, with_subfolders: bool = True) -> None:
    """Fills a new or empty folder, and leaves it as it was unless the whole model arrives."""
    bucket = Bucket.at(url)
    objects = _model_objects(bucket, with_subfolders)
    is_new = not destination.exists()
    try:
        destination.mkdir(parents=True, exist_ok=True)
        if any(not entry.name.startswith(PARTIAL_PREFIX) for entry in destination.iterdir()):
            raise InvalidInput(f"{destination} is not empty. Choose another folder.")
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=destination) as scratch:
            draft = Path(scratch)
            for name, path in {name: bucket.place(name, draft) for name in objects}.items():
                bucket.download(name, path)
            if _model_objects(bucket, with_subfolders) != objects:
                raise InvalidInput(f"The model {bucket} changed while it was downloaded. Try again.")
            if lack := wholeness.lack_of(draft, objects):
                raise InvalidInput(f"The model {bucket} is not whole: {lack}.")
            for name in wholeness.in_order_of_writing(entry.name for entry in draft.iterdir()):
                (draft / name).rename(destination / name)
    except OSError as error:
        raise InvalidInput(f"{destination} cannot be written: {error.strerror}.") from None
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # it has the model
                destination.rmdir()


def _model_objects(bucket: Bucket, with_subfolders: bool) -> dict[str, Stored]:
    found = bucket.list()
    objects = {name: stored for name, stored in found.items() if with_subfolders or "/" not in name}
    if wholeness.is_unfinished(objects):
        raise InvalidInput(f"The model {bucket} is not whole: its upload is under way, or was cut short.")
    if "config.json" not in found and f"model/{SETTINGS_FILE}" in found:
        raise InvalidInput(f"{bucket} is not a model. Did you mean {bucket / 'model'}?")
    if not objects:
        raise InvalidInput(f"There is no model at {bucket}: no such folder, or no files in it.")
    return objects


def _object_at(url: str) -> tuple[Bucket, str]:
    folder, name = Bucket.at(url).split()
    if not name or url.endswith("/"):
        raise InvalidInput(f"{url} names a folder, not a file.")
    return folder, name
