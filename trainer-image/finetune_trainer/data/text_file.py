"""Opens a text file whatever its compression and byte-order mark."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from finetune_trainer.errors import InvalidInput

COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2")
_OPENERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}
# UTF-32's mark begins with UTF-16's, so it is tried first.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff\x00]")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Pass what is read through `check_decoded`, which can name the line of a bad byte."""
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(path.open("rb"))
            if opener := next((o for magic, o in _OPENERS.items() if raw.peek(8).startswith(magic)), None):
                raw = stack.enter_context(opener(raw))
            encoding = next((e for mark, e in _ENCODINGS.items() if raw.peek(4).startswith(mark)), "utf-8-sig")
            yield stack.enter_context(io.TextIOWrapper(raw, encoding, errors="surrogateescape"))
    except PermissionError:
        raise InvalidInput(f"{path} cannot be read by UID {os.geteuid()}.") from None
    except (EOFError, lzma.LZMAError, zlib.error, UnicodeError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # the storage failed, not the file, and that may pass
        raise InvalidInput(f"{path} is damaged or cut short: {error}.") from None


def check_decoded(text: str, path: Path, first_line: int) -> None:
    if bad := _UNDECODED.search(text):
        line = first_line + text.count("\n", 0, bad.start())
        byte = ord(bad[0]) & 0xFF
        raise InvalidInput(f"{path}, line {line}: the byte 0x{byte:02X} is not UTF-8 text. Save the file as UTF-8.")
