"""Works out a file's code page. A detector can be wrong, so only `finetune init` has one, and shows its result."""

from pathlib import Path

import chardet

from finetune_trainer.data.files import lines_beyond_ascii

# What spreadsheets and editors save in. The detector takes short texts for rarer code pages.
_CODE_PAGES = [
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))),
    "gb18030",
    "big5",
    "euc_jp",
    "koi8-r",
]


def detect(path: Path) -> tuple[str, str] | None:
    """Returns the encoding and a line in it, or None for UTF-8 with a few stray bytes."""
    lines = lines_beyond_ascii(path)
    sample = b"".join(lines)
    if _is_mostly_utf8(sample):
        return None
    detected = chardet.detect(sample, include_encodings=_CODE_PAGES, compat_names=False, prefer_superset=True)
    if not (encoding := detected["encoding"]):
        return None
    shown = max(lines[:100], key=lambda line: len({byte for byte in line[:100] if byte > 127}))
    return encoding.lower(), shown[:400].decode(encoding, errors="replace").strip()[:100]


def _is_mostly_utf8(sample: bytes) -> bool:
    """Two bytes of a code page can be valid UTF-8 by chance, so a tie is not enough."""
    text = sample.decode(errors="replace")
    return 3 * text.count("\ufffd") <= sum(not character.isascii() for character in text)
