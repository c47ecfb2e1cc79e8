"""The volume's side of a transfer. Its source is sent to a pod and runs there, so it needs only the standard library.

A request is a line of JSON, which names a function below. Each answer is a line of JSON, and may follow lines that
announce raw bytes. Every function can be called again after a broken connection, and then resumes.
"""

from __future__ import annotations  # the job's image may have an older Python

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

BLOCK_BYTES = 2**18
# The pod ends once this is no longer touched, so a client that is killed leaves nothing running.
ALIVE_FILE = "/dev/shm/alive"
STAGING, UPLOADS = ".finetune-upload", ".finetune-uploads.json"
BROKEN_LINK = -1
_KEEP_ALIVE_SECONDS = 10
_ABANDONED_SECONDS = 7 * 24 * 3600


def _version(found: os.stat_result) -> str:
    return f"{found.st_size}-{found.st_mtime_ns}"


def list_files(root: str, start: str, skipped: str) -> dict[str, tuple[int, str, int]]:
    """The size, version and mode of the file `start` or of those under it, less the paths that match `skipped`."""
    files = {}

    def visit(name: str, above: frozenset[Path]) -> None:
        path = Path(root, name)
        if name and re.fullmatch(skipped, name):
            return
        try:
            found = path.stat()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            if path.is_symlink():
                files[name] = (BROKEN_LINK, "", 0)
            return
        if stat.S_ISREG(found.st_mode):
            files[name] = (found.st_size, _version(found), found.st_mode & 0o777)
        elif stat.S_ISDIR(found.st_mode) and (real := path.resolve()) not in above:
            for inner in sorted(path.iterdir()):
                visit(f"{name}/{inner.name}".lstrip("/"), above | {real})

    visit(start, frozenset())
    return files


def read(path: str, version: str, offset: int) -> Iterator[bytes]:
    """Raises ESTALE if the file is not of that version from the first byte to the last."""
    with Path(path).open("rb") as file:
        file.seek(offset)
        while _version(os.fstat(file.fileno())) == version:
            if not (block := file.read(BLOCK_BYTES)):
                return
            yield block
    raise OSError(errno.ESTALE, "It changed while it was read", path)


def digest_of(path: Path, on_bytes: Callable[[int], None] = lambda _: None) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
            on_bytes(len(block))
    return digest.hexdigest()


def _part(root: str, name: str, digest: str) -> Path:
    """Named for its content, so whatever is there already is the start of the right file."""
    return Path(root, STAGING, hashlib.sha256(json.dumps([name, digest]).encode()).hexdigest())


def _uploads(root: str) -> dict[str, list[str]]:
    """The digest and the version of each file that an upload has put there."""
    with contextlib.suppress(OSError, ValueError):
        listed = json.loads(Path(root, UPLOADS).read_bytes())
        if isinstance(listed, dict) and listed.get("formatVersion") == 1:
            return dict(listed["files"])
    return {}


def inspect(root: str, files: dict[str, tuple[int, str]]) -> dict[str, Any]:
    """Takes sizes and digests. Gives the free bytes, and for each file that must be sent its state and staged bytes."""
    uploads, lacking = _uploads(root), {}
    for name, (size, digest) in files.items():
        path, part = Path(root, name), _part(root, name, digest)
        if path.is_file():
            known, version = uploads.get(name, ["", ""])
            is_uploaded = version == _version(found := path.stat())
            if found.st_size == size and (known if is_uploaded else digest_of(path)) == digest:
                continue
            state = "uploaded" if is_uploaded else "foreign"
        else:
            is_blocked = os.path.lexists(path) or not next(filter(os.path.lexists, path.parents)).is_dir()
            state = "blocked" if is_blocked else "missing"
        lacking[name] = state, min(size, part.stat().st_size) if part.exists() else 0
    existing = next(folder for folder in (Path(root), *Path(root).parents) if folder.exists())
    return {"files": lacking, "free": shutil.disk_usage(existing).free}


def receive(root: str, pieces: list[tuple[str, str, int, int]]) -> None:
    """Each piece has a name, a digest, an offset and a length. Their bytes follow the request, and are all read."""
    unread = sum(length for *_, length in pieces)
    try:
        Path(root, STAGING).mkdir(parents=True, exist_ok=True)
        for name, digest, offset, length in pieces:
            with os.fdopen(os.open(_part(root, name, digest), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(offset)
                for block in _input(length):
                    unread -= len(block)
                    file.write(block)
                file.flush()
                os.fsync(file.fileno())
    except OSError:
        for _ in _input(unread):
            pass
        raise


def _input(length: int) -> Iterator[bytes]:
    while length:
        if not (block := sys.stdin.buffer.read(min(length, BLOCK_BYTES))):
            sys.exit()
        length -= len(block)
        yield block


def verify(root: str, files: dict[str, tuple[str, int]]) -> None:
    """Takes digests and modes. Does all that can fail for lack of room or of a right, so that `commit` will not."""
    uploads = _uploads(root)
    for name, (digest, mode) in files.items():
        part, folder = _part(root, name, digest), Path(root, name).parent
        if digest_of(part) != digest:
            raise OSError(errno.ESTALE, "It changed while it was read", name)
        with contextlib.suppress(PermissionError):  # some mounts have no file modes
            part.chmod(mode | 0o600)
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(folder))
        uploads[name] = [digest, _version(part.stat())]
    _draft_of_uploads(root, files).write_text(json.dumps({"formatVersion": 1, "files": uploads}))


def _draft_of_uploads(root: str, files: dict[str, tuple[str, int]]) -> Path:
    return _part(root, UPLOADS, json.dumps(files))


def commit(root: str, files: dict[str, tuple[str, int]]) -> None:
    for name, (digest, _) in files.items():
        part, path = _part(root, name, digest), Path(root, name)
        if part.exists() or not path.is_file() or digest_of(path) != digest:
            part.replace(path)
    with contextlib.suppress(FileNotFoundError):
        _draft_of_uploads(root, files).replace(Path(root, UPLOADS))
    discard(root, {})


def discard(root: str, files: dict[str, tuple[str, int]]) -> None:
    """Removes what is staged of these files, and what other uploads have long abandoned."""
    own = {_part(root, name, digest) for name, (digest, _) in files.items()} | {_draft_of_uploads(root, files)}
    for part in Path(root, STAGING).glob("*"):
        with contextlib.suppress(OSError):
            if part in own or part.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                part.unlink()
    with contextlib.suppress(OSError):
        Path(root, STAGING).rmdir()


def serve() -> None:
    writing = threading.Lock()

    def answer(message: dict[str, Any], content: bytes = b"") -> None:
        with writing:
            sys.stdout.buffer.write(json.dumps(message).encode() + b"\n" + content)
            sys.stdout.buffer.flush()

    def keep_alive() -> None:
        """Hashing a large file takes longer than a connection may be silent."""
        while True:
            with contextlib.suppress(OSError):
                os.utime(ALIVE_FILE)
            time.sleep(_KEEP_ALIVE_SECONDS)
            answer({"bytes": 0})

    threading.Thread(target=keep_alive, daemon=True).start()
    for line in sys.stdin.buffer:
        name, *arguments = json.loads(line)
        try:
            result = globals()[name](*arguments)
            if isinstance(result, Iterator):
                for block in result:
                    answer({"bytes": len(block)}, block)
                result = None
        except OSError as error:
            code = errno.errorcode.get(error.errno or 0, "")  # the client's system may number them otherwise
            answer({"error": [code, error.strerror, error.filename and str(error.filename)]})
        else:
            answer({"result": result})


if __name__ == "__main__":
    serve()
