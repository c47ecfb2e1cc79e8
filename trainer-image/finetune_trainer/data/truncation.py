"""Turns the counts of examples that tokenising truncated or dropped into a warning or a refusal."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from finetune_api.status import JobWarning
from finetune_trainer.data.validation import MANY_ROWS, warning
from finetune_trainer.runtime.errors import InvalidInput


@dataclass(frozen=True)
class Truncation:
    """A way in which an example can lose something when it is tokenised."""

    what: str
    """Completes "12% ..."."""
    reason: str
    tolerated: float
    advice: str
    is_left_out: bool = False
    """The example gives no row, so past the tolerated share the data is refused."""
    is_by_length: bool = True

    def at(self, max_length: int) -> str:
        return f", at a maxLength of {max_length}" if self.is_by_length else ""


def refuse_many_left_out(counts: Mapping[Truncation, int], total: int, max_length: int, name: str) -> None:
    for kind, count in counts.items():
        if kind.is_left_out and count > kind.tolerated * total:
            raise InvalidInput(
                f"In {name}, {count:,} {kind.what}, of {total:,}{kind.at(max_length)}. "
                f"That is over {kind.tolerated:.0%}. {kind.advice}"
            )


def about_truncation(counts: Mapping[Truncation, int], total: int, max_length: int) -> Iterator[JobWarning]:
    for kind, count in counts.items():
        if count > (MANY_ROWS if kind.is_left_out else kind.tolerated) * total:
            yield warning(kind.reason, f"{count / total:.0%} {kind.what}{kind.at(max_length)}. {kind.advice}")
