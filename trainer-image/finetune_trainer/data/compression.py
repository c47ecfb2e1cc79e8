"""Opens a file whatever its compression, which its first bytes tell."""

import bz2
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from finetune_trainer.runtime.errors import InvalidInput

COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst", ".zip")
_ZIP = b"PK\x03\x04"
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": lambda raw: io.BufferedReader(pa.CompressedInputStream(raw, "zstd")),
}


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    with blaming(path), ExitStack() as stack:
        raw: Any = stack.enter_context(path.open("rb"))
        start = raw.peek(8)
        if start.startswith(_ZIP):
            archive = stack.enter_context(zipfile.ZipFile(raw))
            raw = stack.enter_context(archive.open(_only_member(archive, path)))
        elif opener := next((o for magic, o in _OPENERS.items() if start.startswith(magic)), None):
            raw = stack.enter_context(opener(raw))
        yield raw


def inner_name(path: Path) -> str:
    """The name that tells the format: without `.gz`, or that of the file in a zip archive."""
    if path.suffix.lower() == ".zip":
        with blaming(path), zipfile.ZipFile(path) as archive:
            return _only_member(archive, path).filename
    return path.stem if path.suffix.lower() in COMPRESSED_SUFFIXES else path.name


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns the errors of reading a bad file into a message about it."""
    try:
        yield
    except PermissionError:
        raise InvalidInput(f"{path} cannot be read by UID {os.geteuid()}.") from None
    except (EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, UnicodeError, pa.ArrowInvalid, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # the storage failed, not the file, and that may pass
        raise InvalidInput(f"{path} is damaged or cut short: {str(error).rstrip('.')}.") from None


def _only_member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    # macOS adds a hidden twin of each file.
    members = [m for m in archive.infolist() if not m.is_dir() and not Path(m.filename).name.startswith(".")]
    if len(members) != 1:
        raise InvalidInput(f"{path} is an archive of {len(members)} files. Unpack it, or save a workbook as CSV.")
    if members[0].flag_bits & 1:
        raise InvalidInput(f"{path} is encrypted. Unpack it.")
    return members[0]
