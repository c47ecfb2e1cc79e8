"""The folder that a script writes to. With a bucket, it is the node's own copy of it."""

from collections.abc import Callable
from pathlib import Path

from finetune_api.base import is_bucket_url
from finetune_api.names import MODEL_FOLDER
from finetune_trainer.storage.output_folder import open_output_folder


class Output:
    def __init__(self, location: str, scratch: Path) -> None:
        is_mounted = location and not is_bucket_url(location)
        self.folder = Path(location).absolute() if is_mounted else scratch / "output"
        self._location = str(self.folder) if is_mounted else location.rstrip("/")
        self.upload: Callable[[], None] = lambda: None

    def open(self) -> None:
        open_output_folder(self.folder)
        if is_bucket_url(self._location):
            from finetune_trainer.storage.sync import Mirror

            mirror = Mirror(self._location, self.folder)
            mirror.restore()
            self.upload = mirror.publish

    @property
    def model(self) -> str | None:
        is_kept = self._location and any((self.folder / MODEL_FOLDER).glob("*"))
        return f"{self._location}/{MODEL_FOLDER}" if is_kept else None
