"""Works out a file's code page. A detector can be wrong, so only `finetune init` has one, and shows its result."""

import codecs
from pathlib import Path

import chardet

from finetune_trainer.data.files import open_bytes
from finetune_trainer.data.formats import format_of

# What spreadsheets and editors save in. The detector takes short texts for rarer code pages.
_CODE_PAGES = [
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))),
    "gb18030",
    "big5",
    "euc_jp",
    "koi8-r",
]
_TEXT_FORMATS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
_SAMPLE_BYTES = 200_000
_LONGEST_LINE = 2**16


def detect(path: Path) -> tuple[str, str] | None:
    """Returns the encoding and a line in it, or None for UTF-8 with a few stray bytes."""
    lines = _lines_beyond_ascii(path)
    sample = b"".join(lines)
    if _is_mostly_utf8(sample):
        return None
    encoding = chardet.detect(sample, include_encodings=_CODE_PAGES, compat_names=False, prefer_superset=True)[
        "encoding"
    ]
    if not encoding:
        return None
    shown = max(lines[:100], key=lambda line: len({byte for byte in line[:100] if byte > 127}))
    return encoding.lower(), shown[:400].decode(encoding, errors="replace").strip()[:100]


def is_utf8(path: Path) -> bool:
    """Whether a code page would garble the file. It would not garble ASCII, and a byte-order mark overrides it."""
    sample = b"".join(_lines_beyond_ascii(path)) if format_of(path) in _TEXT_FORMATS else b""
    return bool(sample) and _is_mostly_utf8(sample) and not sample.startswith(codecs.BOM_UTF8)


def _is_mostly_utf8(sample: bytes) -> bool:
    """Two bytes of a code page can be valid UTF-8 by chance, so a tie is not enough."""
    text = sample.decode(errors="replace")
    return 3 * text.count("\ufffd") <= sum(not character.isascii() for character in text)


def _lines_beyond_ascii(path: Path) -> list[bytes]:
    lines: list[bytes] = []
    size = 0
    with open_bytes(path) as file:
        while size < _SAMPLE_BYTES and (line := file.readline(_LONGEST_LINE)):
            if not line.isascii():
                lines.append(line)
                size += len(line)
    return lines
