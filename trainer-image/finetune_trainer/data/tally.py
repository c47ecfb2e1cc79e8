"""Counts the rows that were skipped or repaired, and remembers where that first happened."""

import logging
from collections import Counter

from finetune_trainer.data.reader import Skip, Suspect
from finetune_trainer.runtime.errors import InvalidInput

log = logging.getLogger(__name__)

MAX_SUSPECT_SHARE = 0.1


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._first_places: dict[tuple[str, str], str] = {}
        self._suspects = 0
        self.place = ""

    @property
    def skips(self) -> frozenset[str]:
        return frozenset(what for verb, what in self._counts if verb == "skipped")

    def kept(self, what: str) -> None:
        self._count("kept", what)

    def repaired(self, what: str) -> None:
        self._count("repaired", what)

    def skipped(self, skip: Skip) -> None:
        self._count("skipped", str(skip))
        self._suspects += isinstance(skip, Suspect)

    def _count(self, verb: str, what: str) -> None:
        self._counts[verb, what] += 1
        self._first_places.setdefault((verb, what), self.place)

    def judge(self, name: str, kept: int) -> None:
        notes = "; ".join(
            f"{verb} {count} {'row' if count == 1 else 'rows'} {what} (first at {self._first_places[verb, what]})"
            for (verb, what), count in self._counts.most_common()
        )
        if not kept:
            raise InvalidInput(f"{name} has no usable rows: {notes}.")
        if self._suspects > max(1, MAX_SUSPECT_SHARE * (kept + self._suspects)):
            raise InvalidInput(f"{name} has too many rows that cannot be used: {notes}.")
        if notes:
            log.warning("%s: %s", name, notes)
