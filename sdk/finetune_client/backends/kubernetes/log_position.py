"""Remembers how far a pod's log has been read, so that a new connection neither loses nor repeats a line."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

_STAMPED = re.compile(rb"([-0-9]{10}T[:0-9]{8})(?:\.[0-9]+)?(Z|[-+][:0-9]{5}) ?(.*)", re.DOTALL)
# A log can be asked for only from a whole second, and its two streams can be slightly out of order.
_OVERLAP = timedelta(seconds=1)


class LogPosition:
    def __init__(self) -> None:
        self._recent: dict[datetime, Counter[int]] = {}
        self.complaint: str | None = None
        """The kubelet's, such as that the container has gone. It comes as a line without a time."""

    @property
    def since(self) -> datetime | None:
        return max(self._recent) - _OVERLAP if self._recent else None

    def unseen(self, stamped_lines: Iterable[bytes]) -> Iterator[str]:
        """Takes one connection's lines from `since` on, and yields the text of those that no earlier one gave."""
        expected = sum(self._recent.values(), Counter[int]())
        for stamped in stamped_lines:
            match = _STAMPED.fullmatch(stamped)
            if not match:
                self.complaint = stamped.decode(errors="replace")
                continue
            if expected[key := hash(stamped)]:
                expected[key] -= 1
                continue
            self._remember(datetime.fromisoformat((match[1] + match[2]).decode()), key)
            # Of a progress bar, which redraws itself after a carriage return, only the last drawing counts.
            yield match[3].decode(errors="replace").rstrip("\r").rpartition("\r")[2]

    def _remember(self, second: datetime, key: int) -> None:
        if second not in self._recent:
            oldest = max([second, *self._recent]) - _OVERLAP
            self._recent = {time: keys for time, keys in self._recent.items() if time >= oldest} | {second: Counter()}
        self._recent[second][key] += 1
