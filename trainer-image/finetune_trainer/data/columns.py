"""Finds which column of a file plays which part."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from finetune_trainer.errors import InvalidInput


@dataclass(frozen=True)
class Column:
    role: str
    """Its key in `data.columns`."""
    usual_names: tuple[str, ...]
    required: bool = True


ID = Column("id", ("id", "idx", "uid", "guid", "qid"), required=False)


def normalised(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def find_columns(
    wanted: Sequence[Column], present: Sequence[str], chosen: Mapping[str, int | str], file: str
) -> dict[str, str]:
    """Returns the column's name for each role that has one."""
    listing = f"Its columns are: {', '.join(present[:20]) or 'none'}."
    found: dict[str, str] = {}
    for role, choice in chosen.items():
        if isinstance(choice, int):
            name = present[choice] if choice < len(present) else None
        else:
            name = choice if choice in present else _match([choice], present)
        if name is None:
            raise InvalidInput(f"{file} has no column {choice!r}, which data.columns.{role} names. {listing}")
        if name in found.values():
            raise InvalidInput(f"data.columns gives the column {name!r} two roles.")
        found[role] = name
    for column in wanted:
        if column.role in found:
            continue
        name = _match(column.usual_names, [name for name in present if name not in found.values()])
        if name is not None:
            found[column.role] = name
        elif column.required:
            raise InvalidInput(
                f"{file} has no {column.role} column. {listing} Name the right one in data.columns.{column.role}."
            )
    return found


def _match(candidates: Sequence[str], present: Sequence[str]) -> str | None:
    matches = (name for wanted in candidates for name in present if normalised(name) == normalised(wanted))
    return next(matches, None)
