"""Copies a model or a whole output to this machine. A file gets its real name only once it is complete.

Unfinished files wait in a hidden folder under names made from their versions, so the same command resumes them.
"""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from finetune_api.messages import one_line
from finetune_client.display import Display, TransferBar
from finetune_client.errors import ClientError, ClusterError, Unusable
from finetune_client.formatting import listed
from finetune_client.transfer.agent import BROKEN_LINK
from finetune_client.transfer.folders import (
    BucketFolder,
    Entry,
    FileChanged,
    Folder,
    OnBytes,
    Unreadable,
    explained,
    size_of,
)
from finetune_trainer.client_api import DRAFT_NAME, Bucket, check_copy, model_objects

DOWNLOADED = ".finetune-download.json"
_DRAFTS = f"(.*/)?{DRAFT_NAME.pattern}"
# A recipe's checkpoints and a Hugging Face Trainer's, and what a job keeps only for its own use.
_NOT_RESULTS = (
    rf"{_DRAFTS}|checkpoints|(.*/)?(incomplete-)?checkpoint-[0-9]+"
    r"|\.(cache|cache-of-this-run|probe-.*|writer-.*|staged|finetune-(?!run\.json$).*)"
)
_TRIES = 3
Parts = dict[str, tuple[Entry, Path]]


def check_destination(destination: Path) -> None:
    with _writing(destination):
        is_empty = destination.is_dir() and not destination.is_symlink() and not any(destination.iterdir())
        if os.path.lexists(destination) and not (is_empty and not destination.samefile(Path.cwd())):
            raise Unusable(f"{destination} exists already. Remove it, or choose a new folder.")


def download_model(folder: Folder, destination: Path) -> None:
    """The destination appears with all of its files at once."""
    with explained():
        bucket = Bucket.at(folder.url) if isinstance(folder, BucketFolder) else None
        objects = model_objects(bucket) if bucket else {}
    with _writing(destination), _staging(destination.with_name(f".download-{destination.name[:200]}")) as staging:
        if not (files := folder.list(skipped=_DRAFTS)):
            raise ClientError(f"There is no model in {folder} any more.")
        if broken := [name for name, entry in files.items() if entry.size == BROKEN_LINK]:
            raise ClientError(f"The model cannot be copied, since {one_line(broken[0])} is a broken symlink.")
        parts = _fetch(folder, files, staging)
        if parts.keys() != files.keys() or folder.list(skipped=_DRAFTS) != files:
            raise FileChanged(f"The model in {folder} changed while it was downloaded. Try again.")
        _place(parts, draft := Path(tempfile.mkdtemp(dir=staging), "model"))
        if bucket:
            with explained():
                check_copy(bucket, objects, draft)
        draft.rename(destination)  # which fails if the destination has been filled meanwhile


def download_output(folder: Folder, destination: Path, run: str) -> None:
    """Adds to an earlier download of the same run. Only what that wrote, and nobody has changed, is replaced."""
    with _writing(destination):
        if not (files := folder.list(skipped=_NOT_RESULTS)):
            raise ClientError(f"There is nothing in {folder}.")
        if broken := [name for name, entry in files.items() if entry.size == BROKEN_LINK]:
            Display().line(f"Left out, as broken symlinks: {listed(broken)}")
        earlier = _downloaded(destination, run)
        wanted = {
            name: entry
            for name, entry in files.items()
            if name not in broken and earlier.get(name) != [entry.version, _stamp(destination / name)]
        }
        for name in wanted:
            if (stamp := _stamp(destination / name)) and stamp != earlier.get(name, [None])[-1]:
                problem = "was changed here, or is not from this run"
                raise Unusable(f"{destination / one_line(name)} {problem}. Move it, or choose a new folder.")
        if skipped := len(files) - len(broken) - len(wanted):
            Display().line(f"Skipping {skipped:,} of the {len(files):,} files, which are here already.")
        with _staging(destination / ".finetune-download-parts") as staging:
            parts = _fetch(folder, wanted, staging)
            if changing := [name for name in wanted if name not in parts]:
                Display().line(f"Left out, as still being written: {listed(changing)}")
            stamps = {name: [entry.version, _stamp(part)] for name, (entry, part) in parts.items()}
            for name in parts.keys() & earlier.keys():  # or an interruption would leave files that look foreign
                (destination / name).unlink(missing_ok=True)
            (staging / DOWNLOADED).write_text(json.dumps({"formatVersion": 1, "run": run, "files": earlier | stamps}))
            (staging / DOWNLOADED).replace(destination / DOWNLOADED)
            _place(parts, destination)


@contextlib.contextmanager
def copies(folder: Folder, files: Mapping[str, Entry]) -> Iterator[dict[str, Path]]:
    """Yields temporary copies of small files."""
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        with _writing(Path(scratch)):
            parts = {
                name: _fetch_one(folder, name, entry, Path(scratch), _no_progress) for name, entry in files.items()
            }
        if changing := [name for name, part in parts.items() if not part]:
            raise FileChanged(f"{one_line(changing[0])} in {folder} kept changing while it was read. Try again.")
        yield {name: part[1] for name, part in parts.items() if part}


def _no_progress(_: int) -> None:
    pass


def _downloaded(destination: Path, run: str) -> dict[str, list[str | None]]:
    """For each file, its version in the output and its stamp here."""
    if not (destination / DOWNLOADED).exists():
        return {}
    with contextlib.suppress(ValueError):
        match json.loads((destination / DOWNLOADED).read_bytes()):
            case {"formatVersion": 1, "run": str(earlier), "files": dict(files)} if earlier == run:
                return files
    raise Unusable(f"{destination} holds the download of another run. Choose a new folder.")


def _stamp(path: Path) -> str | None:
    return f"{path.lstat().st_size}-{path.lstat().st_mtime_ns}" if os.path.lexists(path) else None


def _fetch(folder: Folder, files: Mapping[str, Entry], staging: Path) -> Parts:
    """Leaves out the files that a running job keeps writing, or has removed."""
    for name in files:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ClientError(f"The job's image sent {one_line(name)}, which is outside its folder.")
    done = sum(size_of(_part(folder, name, entry, staging)) for name, entry in files.items())
    with TransferBar("Downloading", sum(entry.size for entry in files.values()), done) as bar:
        parts = {name: _fetch_one(folder, name, entry, staging, bar.advance) for name, entry in files.items()}
    return {name: part for name, part in parts.items() if part}


def _part(folder: Folder, name: str, entry: Entry, staging: Path) -> Path:
    return staging / hashlib.sha256(json.dumps([str(folder), name, *entry]).encode()).hexdigest()


def _fetch_one(folder: Folder, name: str, entry: Entry, staging: Path, on_bytes: OnBytes) -> tuple[Entry, Path] | None:
    """A running job rewrites its logs, and then the newer version is taken."""
    for _ in range(_TRIES):
        with contextlib.suppress(FileChanged):
            folder.copy(name, entry, part := _part(folder, name, entry, staging), on_bytes)
            return entry, part
        if not (latest := folder.list(name).get(name)):
            break
        entry = latest
    return None


def _place(parts: Parts, destination: Path) -> None:
    for name, (_, part) in parts.items():
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        part.replace(destination / name)


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """It stays after an interruption, and after an error of the cluster that says nothing against the files."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    try:
        yield folder
    except Exception as error:
        if isinstance(error, Unreadable) or not (isinstance(error, ClusterError) and any(folder.iterdir())):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _writing(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClientError(f"The files cannot be copied to {destination}: {error}") from None
