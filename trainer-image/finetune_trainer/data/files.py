"""Opens a data file whatever its compression, and reads its lines in the encoding that the user named."""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from xopen import xopen

from finetune_trainer.data.columns import ColumnSpec
from finetune_trainer.runtime.errors import InvalidInput

_SAMPLE_BYTES = 200_000
_LONGEST_LINE = 2**16
_LFS_POINTER = b"version https://git-lfs"
COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst", ".zip")
_ZIP = b"PK\x03\x04"
# By name, since xopen chooses among several libraries.
_CODEC_ERRORS = ("LZMAError", "IsalError", "ZstdError", "error")


class Undecodable(InvalidInput):
    def __init__(self, cause: str, advice: str, path: Path) -> None:
        super().__init__(f"{cause} {advice}")
        self.cause, self.path = cause, path


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InvalidInput(f"{path} is a Git LFS pointer, and not the file itself. Fetch it with `git lfs pull`.")


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    with explaining_read_errors(path), ExitStack() as stack:
        refuse_lfs_pointer(path)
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
        with explaining_read_errors(path):
            refuse_lfs_pointer(path)
            with zipfile.ZipFile(path) as archive:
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
        raise InvalidInput(f"{path} is an archive of {len(members)} files. Unpack it, or name a workbook .xlsx.")
    if members[0].flag_bits & 1:
        raise InvalidInput(f"{path} is encrypted. Unpack it.")
    return members[0]


def read_lines(path: Path, wanted: ColumnSpec, limit: int) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. Of one that is longer than `limit`, it yields one character more."""
    with open_bytes(path) as raw:
        marked = json.detect_encoding(raw.peek(4)[:4])  # by the byte-order mark, and otherwise utf-8
        encoding = (wanted.encoding or marked) if marked == "utf-8" else marked
        number = 1
        try:
            with io.TextIOWrapper(raw, encoding) as file:
                while line := file.readline(limit + 1):
                    if "\0" in line:
                        raise InvalidInput(f"{path}, line {number}: has a NUL character, so it is damaged or not text.")
                    # Files joined with `cat` have a byte-order mark in the middle, and DOS ends one with Ctrl-Z.
                    yield number, line.lstrip("\ufeff").removesuffix("\x1a")
                    number += 1
        except LookupError:
            raise InvalidInput(
                f"{wanted.encoding_setting} is {encoding!r}, which is no encoding. Use a name such as cp1252."
            ) from None
        except UnicodeDecodeError as error:  # of a block that begins in the current line
            before = error.object[: error.start].decode(encoding, errors="ignore")
            number += before.count("\n") or before.count("\r")
            setting = wanted.encoding_setting
            advice = (
                f"Correct {setting}, or remove it for UTF-8"
                if wanted.encoding
                else f"Save the file as UTF-8, or set {setting}"
            )
            name = encoding.removesuffix("-sig").upper()
            cause = f"{path}, line {number}: the byte 0x{error.object[error.start]:02X} is not {name} text."
            raise Undecodable(cause, f"{advice}. `finetune init` works its value out.", path) from None


def lines_beyond_ascii(path: Path) -> list[bytes]:
    """The first ones, which are all that can show what a file is encoded in."""
    lines: list[bytes] = []
    size = 0
    with open_bytes(path) as file:
        while size < _SAMPLE_BYTES and (line := file.readline(_LONGEST_LINE)):
            if not line.isascii():
                lines.append(line)
                size += len(line)
    return lines


def is_unmarked_utf8(path: Path) -> bool:
    """Whether a code page would garble the file. It would not garble ASCII, and a byte-order mark overrides it."""
    sample = b"".join(lines_beyond_ascii(path))
    found = {character for character in sample.decode(errors="replace")[:-1] if not character.isascii()}
    # One character can be an accident of two bytes in a code page, but not a letter of Latin-1 or a quotation mark.
    is_telling = len(found) > 1 or any(one < "\u0180" or "\u2000" <= one < "\u2100" for one in found)
    return is_telling and found.isdisjoint("\ufffd\ufeff")
