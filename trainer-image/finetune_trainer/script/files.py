"""Lists, identifies, moves and links the files that a script has written."""

import contextlib
import hashlib
import itertools
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from finetune_api.names import MODEL_FOLDER, RECORD_FILE
from finetune_api.runs import LOG_FILE
from finetune_trainer.storage.base import in_removal_order, in_write_order
from finetune_trainer.storage.manifest import json_digest
from finetune_trainer.storage.volume import DRAFT_NAME

_HASHED_BYTES = 2**26
_MOST_LISTED = 100_000
_LINKED = ".linked-from-output"


def fingerprint(path: Path) -> str:
    """The SHA-256, or for a large file its size and the SHA-256 of its start: checkpoints can fill terabytes."""
    if path.is_symlink() and not path.is_file():
        return f"link:{json_digest(str(path.readlink()))}"
    with path.open("rb") as file:
        digest, size = hashlib.sha256(file.read(_HASHED_BYTES)).hexdigest(), os.fstat(file.fileno()).st_size
    return digest if size <= _HASHED_BYTES else f"{size}:{digest}"


def files_under(folder: Path, skipped: Collection[str] = (), prefix: str = "") -> Iterator[str]:
    """A link counts as a file. Another job's output within this one is left out."""
    with contextlib.suppress(OSError), os.scandir(folder / prefix) as entries:
        for entry in entries:
            if (name := prefix + entry.name) in skipped or entry.name == "__pycache__":
                continue
            if LOG_FILE.fullmatch(name) or DRAFT_NAME.fullmatch(entry.name):  # the launchers write these
                continue
            if entry.is_symlink() or entry.is_file():
                yield name
            elif entry.is_dir() and not os.path.lexists(Path(entry, RECORD_FILE)):
                yield from files_under(folder, skipped, f"{name}/")


def listing_digest(folders: Iterable[Path], output: Path) -> str:
    """Of the names, sizes and times of their files outside the output, since reading a data set could take hours."""
    listing = []
    for folder in folders:
        for name in sorted(itertools.islice(files_under(folder, [os.path.relpath(output, folder)]), _MOST_LISTED)):
            with contextlib.suppress(OSError):
                found = (folder / name).stat()
                listing.append((name, found.st_size, found.st_mtime_ns))
    return json_digest(listing)


def top_folders(names: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in names}


def stamp_of(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return path.lstat().st_mtime_ns, path.lstat().st_ino
    return None


def move(working_folder: Path, name: str, folder: Path) -> None:
    source, target = working_folder / name, folder / name
    if source.is_symlink() and (linked := source.resolve()).is_relative_to(working_folder.resolve()):
        source.unlink()
        source.symlink_to(os.path.relpath(linked, source.parent.resolve()))
    elif source.is_symlink() and source.resolve().is_relative_to(folder.resolve()):
        return  # it points into the output already
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, draft := target.with_name(f".{target.name[:100]}.partial"))
    draft.replace(target)


def copy(source: Path, names: Iterable[str], folder: Path) -> None:
    for name in in_write_order(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink(missing_ok=True)
        shutil.copy2(source / name, folder / name, follow_symlinks=False)


def remove(folder: Path, names: Iterable[str]) -> None:
    for name in in_removal_order(names):
        (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in list(Path(name).parents)[:-1]:
                (folder / parent).rmdir()


def link_as_model(folder: Path, names: Iterable[str]) -> None:
    """For a model that was saved into the output itself, where checkpoints lie too."""
    model = folder / MODEL_FOLDER
    if os.path.lexists(model) and not (model / _LINKED).exists():
        return
    model.mkdir(exist_ok=True)
    (model / _LINKED).touch()
    linked = (model / _LINKED).read_text(errors="surrogateescape").splitlines()
    remove(model, [path.name for path in model.iterdir() if path.name in linked])
    new = in_write_order(name for name in names if (folder / name).is_file() and not os.path.lexists(model / name))
    (model / _LINKED).write_text("\n".join(new), errors="surrogateescape")
    for name in new:
        try:
            (model / name).hardlink_to((folder / name).resolve())
        except OSError:  # some mounts have no hard links
            shutil.copyfile(folder / name, model / name)
