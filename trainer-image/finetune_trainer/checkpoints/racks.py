"""Where the sealed folders of checkpoints lie: on a volume, or in a bucket."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from finetune_trainer.storage import manifest as sealed
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.storage.retries import NotFound
from finetune_trainer.storage.writing import writing


class VolumeRack:
    def __init__(self, folder: Path) -> None:
        self.place = folder

    def names(self) -> set[str]:
        return {path.name for path in self.place.glob("step-*") if path.is_dir()}

    def read_manifest(self, name: str) -> sealed.Manifest:
        return sealed.read_manifest(self.place / name)

    def fetch(self, name: str) -> Path:
        """A folder that has the files, once every byte of them has been checked."""
        sealed.verify(self.place / name)
        return self.place / name

    @contextlib.contextmanager
    def filling(self, name: str, content: str) -> Iterator[Path]:
        """The caller seals the folder."""
        with writing(content, self.place / name):
            yield self.place / name

    def remove(self, name: str) -> None:
        sealed.remove(self.place / name)


class BucketRack:
    """Files pass through `scratch`, which never holds more than one checkpoint."""

    def __init__(self, bucket: Bucket, scratch: Path) -> None:
        self.place = bucket
        self._scratch = scratch

    def names(self) -> set[str]:
        return {name.partition("/")[0] for name in self.place.list("step-") if "/" in name}

    def read_manifest(self, name: str) -> sealed.Manifest:
        folder = self.place / name
        if (text := folder.read(sealed.MANIFEST)) is None:
            raise sealed.Damaged(f"{sealed.MANIFEST} is missing")
        sizes = {file: stored.size for file, stored in folder.list().items()}
        return sealed.check_manifest(text, str(folder), sizes.get)

    def fetch(self, name: str) -> Path:
        self._clear()
        folder, copy = self.place / name, self._scratch / name
        for file in (*self.read_manifest(name).files, sealed.MANIFEST):
            with contextlib.suppress(NotFound):  # which `verify` then says
                folder.download(file, folder.place(file, copy))
        sealed.verify(copy)
        return copy

    @contextlib.contextmanager
    def filling(self, name: str, content: str) -> Iterator[Path]:
        self._clear()
        draft = self._scratch / name
        try:
            with writing(content, draft, is_scratch=True):
                yield draft
            for file in (*sealed.read_manifest(draft).files, sealed.MANIFEST):
                (self.place / name).upload(draft / file, file)
        finally:
            self._clear()

    def remove(self, name: str) -> None:
        folder = self.place / name
        for file in sorted(folder.list(), key=lambda file: file != sealed.MANIFEST):
            folder.delete(file)

    def _clear(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
