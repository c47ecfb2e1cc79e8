"""What Linux says of another process. Of one that has ended, or on another system, it says nothing."""

import re
from pathlib import Path


def is_frozen(pid: int) -> bool:
    return _about(pid, "stat").rpartition(") ")[2].startswith(("T", "t"))


def bytes_moved(pid: int) -> int:
    return sum(map(int, re.findall(r"^[rw]char: (\d+)", _about(pid, "io"), re.MULTILINE)))


def _about(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""
