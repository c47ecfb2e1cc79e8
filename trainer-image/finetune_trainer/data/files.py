"""Opens a data file whatever its compression, and reads text in UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import io
import logging
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
from xopen import xopen

from finetune_trainer.runtime.errors import InvalidInput

log = logging.getLogger(__name__)

# UTF-32's mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNMARKED = {re.compile(rb"([^\0]\0){4}"): "utf-16-le", re.compile(rb"(\0[^\0]){4}"): "utf-16-be"}
_UNDECODED = re.compile("[\udc80-\udcff\x00]")
_DECODED = re.compile("[\x80-\udc7f\udd00-\U0010ffff]")
# Any bytes decode as Windows-1252. Other scripts then give runs of accents, and Mac Roman capitals inside words.
_NOT_WESTERN = re.compile("[\x00\ufffd]|[À-ÿ]{4}|[a-z][À-ÖØ-ÞŠŽŒŸƒ]")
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


class TextFile:
    def __init__(self, path: Path, file: TextIO) -> None:
        self.path = path
        self._is_windows_1252 = False
        self._is_unicode = False
        self._file = file
        self._line = 1

    def lines(self, limit: int) -> Iterator[tuple[int, str]]:
        """Yields each line with its number. Of one that is longer than `limit`, it yields one character more."""
        while line := self._file.readline(limit + 1):
            # Files joined with `cat` have a byte-order mark in the middle, and DOS ends one with Ctrl-Z.
            yield self._line, self._decoded(line).lstrip("\ufeff").removesuffix("\x1a")

    def read(self, limit: int) -> str:
        return self._decoded(self._file.read(limit))

    def _decoded(self, text: str) -> str:
        first_line = self._line
        self._line += text.count("\n")
        if text.isascii() and "\0" not in text:
            return text
        self._is_unicode = self._is_unicode or bool(_DECODED.search(text))
        bad = _UNDECODED.search(text)
        if bad and not self._is_unicode:
            western = text.encode(errors="surrogateescape").decode("cp1252", errors="replace")
            if not _NOT_WESTERN.search(western):
                self._is_windows_1252 = True
                return western
        if bad:
            line = first_line + text.count("\n", 0, bad.start())
            problem = f"line {line}: the byte 0x{ord(bad[0]) & 0xFF:02X} is not UTF-8 text"
        elif self._is_windows_1252:
            problem = f"line {first_line}: this is UTF-8, but earlier lines are not"
        else:
            return text
        raise InvalidInput(f"{self.path}, {problem}. Save the file as UTF-8.")

    def report_encoding(self) -> None:
        if self._is_windows_1252:
            log.warning("%s is not UTF-8, and was read as Windows-1252", self.path)


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    with open_bytes(path) as raw:
        start = raw.peek(8)
        marked = (encoding for mark, encoding in _MARKS.items() if start.startswith(mark))
        unmarked = (encoding for pattern, encoding in _UNMARKED.items() if pattern.match(start))
        encoding = next(marked, None) or next(unmarked, "utf-8-sig")
        with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
            yield TextFile(path, file)
