"""Where the markers of a claim are kept: on a volume, or in a bucket. Each goes by its writer's token."""

from dataclasses import replace
from pathlib import Path

from finetune_trainer.storage.bucket import Bucket

_START, _END = ".writer-", ".json"
_MARKER_BYTES = 1024


def _token(name: str) -> str:
    return name.removeprefix(_START).removesuffix(_END)


class VolumeMarkers:
    slowness = 1.0

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def tokens(self) -> set[str]:
        return {_token(path.name) for path in self._folder.glob(f"{_START}*{_END}")}

    def create(self, token: str, content: bytes) -> None:
        self._write(token, "xb", content)

    def rewrite(self, token: str, content: bytes) -> None:
        self._write(token, "r+b", content)  # which does not bring back a marker that was deleted

    def read(self, token: str) -> bytes | None:
        try:
            return self._path(token).read_bytes()
        except FileNotFoundError:
            return None

    def holds(self, token: str) -> bool:
        return self.read(token) is not None  # NFS answers a stat from its cache

    def remove(self, token: str) -> None:
        self._path(token).unlink(missing_ok=True)

    def release(self, token: str) -> None:
        self.remove(token)

    def _write(self, token: str, mode: str, content: bytes) -> None:
        # At one size it is rewritten in place, so also on a full disk.
        with self._path(token).open(mode) as file:
            file.write(content.ljust(_MARKER_BYTES))

    def _path(self, token: str) -> Path:
        return self._folder / f"{_START}{token}{_END}"


class BucketMarkers:
    """A heartbeat can bring back a deleted object, so the right to write is a second one, which is written once."""

    # Requests cost money, and their bytes must stay below what the stall watchdog takes for progress.
    slowness = 2.5

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._once = replace(bucket, waits=False)

    def tokens(self) -> set[str]:
        return {_token(name) for name in self._bucket.list(_START) if name.endswith(_END)}

    def create(self, token: str, content: bytes) -> None:
        self._bucket.write(self._right(token), b"")
        self._bucket.write(self._marker(token), content)

    def rewrite(self, token: str, content: bytes) -> None:
        """The next beat is the retry."""
        if self._once.has(self._right(token)):
            self._once.write(self._marker(token), content)

    def read(self, token: str) -> bytes | None:
        return self._bucket.read(self._marker(token))

    def holds(self, token: str) -> bool:
        return self._bucket.has(self._right(token))

    def remove(self, token: str) -> None:
        self._bucket.delete(self._right(token))
        self._bucket.delete(self._marker(token))

    def release(self, token: str) -> None:
        """Does not wait for a bucket that is away. A marker that stays falls silent."""
        BucketMarkers(self._once).remove(token)

    def _marker(self, token: str) -> str:
        return f"{_START}{token}{_END}"

    def _right(self, token: str) -> str:
        return f"{_START}{token}.held"
