"""What the readers count while they read one location. `validation.py` decides from this alone."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

# Past this many, further labels are not told apart, so that a column of texts cannot fill the memory.
MAX_CLASSES = 10_000


@dataclass
class Tally:
    count: int
    first: str
    """Where it first happened, such as `line 7`, if that is known."""


@dataclass
class Misplaced(Tally):
    value: object
    """In the first such row."""
    lacks_key: bool
    """That row has no key for the role at all, where others only leave it blank."""


class Tallies(dict[str, Tally]):
    """Rows by what is the matter with them. A key completes "3 rows ..."."""

    def add(self, what: str, place: str) -> None:
        self.setdefault(what, Tally(0, place)).count += 1

    def count(self, what: str) -> int:
        return self[what].count if what in self else 0

    @property
    def total(self) -> int:
        return sum(tally.count for tally in self.values())

    def described(self, unit: str = "row") -> list[str]:
        return [
            f"{rows(t.count, unit)} {what}" + (f" (first at {t.first})" if t.first else "") for what, t in self.items()
        ]


@dataclass
class Numbers:
    """Of labels that are numbers."""

    least: float = math.inf
    """Apart from -1, which may mean that there is no label."""
    most: float = -math.inf
    minus_ones: int = 0
    total: float = 0

    def add(self, number: float) -> None:
        self.total += number
        if number == -1:
            self.minus_ones += 1
        else:
            self.least, self.most = min(self.least, number), max(self.most, number)


@dataclass
class RowCounts:
    name: str
    """The location, as the user wrote it."""
    place: str = ""
    """Of the row that is being read."""
    total: int = 0
    rows_by_file: list[int] = field(default_factory=list)
    malformed: Tally | None = None
    """Rows whose cells do not match the columns."""
    unlabelled: Tallies = field(default_factory=Tallies)
    unusable: Tallies = field(default_factory=Tallies)
    """Skipped for another cause than their label. Many of these mean that the file is misread."""
    noted: Tallies = field(default_factory=Tallies)
    """Rows that are kept."""
    elsewhere: dict[tuple[str, str], Misplaced] = field(default_factory=dict)
    """By role and key: rows that lack a value for the role, but fill a key that no complete row fills."""
    utf8_files: list[str] = field(default_factory=list)
    """Those that are UTF-8, though another encoding is set."""
    odd_ids: Tallies = field(default_factory=Tallies)

    columns: dict[str, str] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)
    label_candidates: dict[str, set[tuple[str, str]] | None] = field(default_factory=dict)
    """While it is uncertain which column is the label: each unused one's values, paired with those of the chosen
    one. None where they are too many or too long for classes."""

    labels: Counter[str] = field(default_factory=Counter)
    spellings: dict[str, str] = field(default_factory=dict)
    """Each label as the file first has it, in JSON."""
    unusable_labels: set[str] = field(default_factory=set)
    class_names: Sequence[str] | None = None
    """What a ClassLabel column says that the labels 0, 1 and so on stand for."""
    numbers: Numbers = field(default_factory=Numbers)
    spans: int = 0
    bad_spans: Tallies = field(default_factory=Tallies)
    """Left out of rows that are kept. A key completes "3 spans ..."."""
    system_prompts: set[str | None] = field(default_factory=set)
    """The first two that differ. None stands for a row with none."""
    types: dict[str, object] = field(default_factory=dict)
    """The Arrow types of the columns, where the files have them."""

    @property
    def kept(self) -> int:
        malformed = self.malformed.count if self.malformed else 0
        return self.total - self.unlabelled.total - self.unusable.total - malformed

    def note(self, what: str) -> None:
        self.noted.add(what, self.place)

    def add_label(self, label: str, spelling: str) -> None:
        if label in self.labels or len(self.labels) <= MAX_CLASSES:
            self.labels[label] += 1
            self.spellings.setdefault(label, spelling)


def rows(count: int, unit: str = "row") -> str:
    return f"{count:,} {unit}{'s' * (count != 1)}"
