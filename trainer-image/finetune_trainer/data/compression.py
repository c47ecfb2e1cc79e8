"""Opens a file whatever its compression, which its first bytes tell."""

import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from xopen import xopen

from finetune_trainer.runtime.errors import InvalidInput

COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst", ".zip")
_ZIP = b"PK\x03\x04"
# By name, since xopen chooses among several libraries.
_CODEC_ERRORS = ("LZMAError", "IsalError", "ZstdError", "error")


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    with explaining_read_errors(path), ExitStack() as stack:
        # By descriptor, since xopen would trust the name over the content.
        raw: Any = stack.enter_context(os.fdopen(os.open(path, os.O_RDONLY), "rb"))
        if raw.peek(4).startswith(_ZIP):
            archive = stack.enter_context(zipfile.ZipFile(raw))
            raw = stack.enter_context(archive.open(_only_member(archive, path)))
        else:
            raw = stack.enter_context(xopen(raw, "rb", threads=0))
        yield raw


def inner_name(path: Path) -> str:
    """The name that tells the format: without `.gz`, or that of the file in a zip archive."""
    if path.suffix.lower() == ".zip":
        with explaining_read_errors(path), zipfile.ZipFile(path) as archive:
            return _only_member(archive, path).filename
    return path.stem if path.suffix.lower() in COMPRESSED_SUFFIXES else path.name


@contextmanager
def explaining_read_errors(path: Path) -> Iterator[None]:
    """Turns the errors of reading a bad file into a message about it."""
    try:
        yield
    except PermissionError:
        raise InvalidInput(f"{path} cannot be read by UID {os.geteuid()}.") from None
    except Exception as error:
        is_damage = isinstance(error, EOFError | zipfile.BadZipFile | UnicodeError | pa.ArrowInvalid | OSError)
        # With an errno it is the storage that failed, and that may be transient.
        if getattr(error, "errno", None) or not (is_damage or type(error).__name__ in _CODEC_ERRORS):
            raise
        raise InvalidInput(f"{path} is damaged or cut short: {str(error).rstrip('.')}.") from None


def _only_member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    # macOS adds a hidden copy of each file.
    members = [m for m in archive.infolist() if not m.is_dir() and not Path(m.filename).name.startswith(".")]
    if len(members) != 1:
        raise InvalidInput(f"{path} is an archive of {len(members)} files. Unpack it, or save a workbook as CSV.")
    if members[0].flag_bits & 1:
        raise InvalidInput(f"{path} is encrypted. Unpack it.")
    return members[0]
