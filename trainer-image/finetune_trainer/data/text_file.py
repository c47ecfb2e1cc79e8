"""Reads a text file in UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from finetune_trainer.data.compression import open_bytes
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
