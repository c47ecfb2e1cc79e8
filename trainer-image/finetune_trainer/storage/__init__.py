"""Reads and writes a folder on a volume and a prefix in a bucket through one interface, `base.Storage`.

The client downloads models with this package, so it imports neither torch nor pyarrow.
"""

from pathlib import Path

from finetune_api.base import is_bucket_url
from finetune_trainer.storage.base import Storage
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.storage.volume import Volume


def open_storage(location: str | Path) -> Storage:
    """Takes a path or a bucket URL. Nothing is read or written yet."""
    return Bucket.at(str(location)) if is_bucket_url(str(location)) else Volume(Path(location).absolute())
