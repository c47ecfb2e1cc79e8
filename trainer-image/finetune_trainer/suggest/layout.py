"""Settles the task and the columns of the data, and finds the evaluation data beside it."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from finetune_api.recipe import Columns, TaskName
from finetune_trainer.data.columns import ID, shown
from finetune_trainer.data.formats import format_of
from finetune_trainer.data.locations import choose_split, find_files
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.suggest import roles
from finetune_trainer.suggest.sample import (
    READERS,
    Choices,
    Start,
    first_values,
    start_of,
    survey,
    wanted_for,
)

log = logging.getLogger(__name__)

_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
ROLES = [column.alias or name for name, column in Columns.model_fields.items()]


@dataclass(frozen=True)
class Given:
    """What the user has settled."""

    task: TaskName | None = None
    columns: Choices = field(default_factory=dict)
    header: bool | None = None
    encoding: str | None = None
    model: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class Layout:
    task: TaskName
    columns: Mapping[str, int | str | list[int | str]]
    header: bool | None
    are_usual: bool = False
    """The columns were found by their names, as a job would find them."""


def infer_layout(location: str, files: Sequence[Path], given: Given) -> Layout:
    with start_of(location, files, given.encoding) as start:
        if "labels" in given.columns:
            return _with_multi_hot_labels(start, given)
        tasks = _possible_tasks(given)
        return _by_names(start, tasks, given) or _by_values(start, tasks, given)


def _with_multi_hot_labels(start: Start, given: Given) -> Layout:
    """`--column labels=a,b` names a column for each label. The first stands in for all while the text is looked for."""
    if given.task not in (None, roles.MULTI_LABEL):
        raise InvalidInput(f"--column labels is for the task {roles.MULTI_LABEL}.")
    multi_hot = [int(name) if name.isdecimal() else name for name in str(given.columns["labels"]).split(",")]
    others = {role: at for role, at in given.columns.items() if role != "labels"}
    given = replace(given, task=roles.MULTI_LABEL, columns=others | {"label": multi_hot[0]})
    layout = _by_values(start, _possible_tasks(given), given)
    return replace(layout, columns={r: at for r, at in layout.columns.items() if r != "label"} | {"labels": multi_hot})


def _possible_tasks(given: Given) -> list[TaskName]:
    tasks = [given.task] if given.task else list(READERS)
    for role in given.columns:
        fitting = [task for task in tasks if role in _roles_of(task)]
        if not fitting:
            known = "; ".join(f"{task} has {', '.join(_roles_of(task))}" for task in tasks)
            raise InvalidInput(f"--column {role}: there is no such role. The task {known}.")
        tasks = fitting
    return tasks


def _roles_of(task: TaskName) -> list[str]:
    return [column.role for column in (*READERS[task].columns, ID) if column.role in ROLES]


def _by_names(start: Start, tasks: Sequence[TaskName], given: Given) -> Layout | None:
    """Without names to go by, the first row may be data, which only its values can tell."""
    for task in tasks:
        wanted = wanted_for(task, given.columns, given.header, start.encoding)
        with suppress(InvalidInput):  # if it is the file that is broken, the survey says so
            head = first_values(start, wanted)
            found = wanted.find(list(head), start.name)
            is_positional = not wanted.needs_names and task != "token-classification"
            if is_positional or (tasks[1:] and not roles.confirms(task, found, head)):
                continue
            columns = {role: found[role] for role in found if role in ROLES} | dict(given.columns)
            return Layout(task, columns, given.header, are_usual=True)
    return None


def _named(names: list[str], task: TaskName, given: Given, file: str) -> dict[str, str]:
    wanted = wanted_for(task, {role: at for role, at in given.columns.items() if role in _roles_of(task)}, given.header)
    return replace(wanted, columns=[replace(c, required=False, form="") for c in wanted.columns]).find(names, file)


def _by_values(start: Start, tasks: Sequence[TaskName], given: Given) -> Layout:
    found = survey(start, given.columns, given.header)
    guess = roles.guess(found, tasks, {t: _named(list(found.values), t, given, start.name) for t in tasks}, start.name)
    label = guess.columns.get("label")
    if label and not found.has_names and given.header is None and roles.may_be_header(found, label):
        first = ", ".join(shown(str(values[0])) for values in found.values.values())
        raise InvalidInput(
            f"Cannot tell whether {start.name} begins with names ({first}). Add --header or --no-header."
        )
    if guess.other_labels:
        others = " or ".join(map(shown, guess.other_labels))
        log.warning("Column %s could also be the label. --column label=COLUMN chooses.", others)

    def chosen(name: str) -> int | str:
        return name if found.has_names else int(name)

    columns = {role: chosen(name) for role, name in guess.columns.items() if role in ROLES} | dict(given.columns)
    multi_hot = {"labels": list(map(chosen, guess.multi_hot))} if guess.multi_hot else {}
    return Layout(guess.task, {**columns, **multi_hot}, found.has_names if start.is_delimited else None)


def neighbours(location: str, files: Sequence[Path], output: Path) -> Iterator[tuple[str, Sequence[Path]]]:
    """Of `train-v1.json`, these are `dev-v1.json` and then `test-v1.json`."""
    path = Path(location)
    if path.is_dir():
        with suppress(InvalidInput):
            if set(parts := find_files(location, "eval", [output])).isdisjoint(files):
                yield location, parts
        return
    stem = _without_suffixes(path.name)
    if not path.is_file() or not (word := _TRAIN.search(stem)):
        return
    pattern = f"{re.escape(stem[: word.start()])}[a-z]+{re.escape(stem[word.end() :])}"
    beside = sorted(path.parent.iterdir(), key=lambda other: (other.suffixes != path.suffixes, other.name))
    names = [p.name for p in beside if re.fullmatch(pattern, _without_suffixes(p.name), re.IGNORECASE) and p.is_file()]
    with suppress(InvalidInput):  # once no more are named for evaluation
        while name := next((n for n in choose_split(names, "eval", location) if not _TRAIN.search(n)), None):
            names.remove(name)
            if format_of(path.with_name(name)):
                yield str(path.with_name(name)), [path.with_name(name)]


def _without_suffixes(name: str) -> str:
    return re.sub(r"\.[a-z]+(\.(gz|xz|bz2|zst|zip))?$", "", name, flags=re.IGNORECASE)


def name_for(location: Path) -> str:
    """`reviews_train.csv` and `reviews/train.csv` both give `reviews`."""
    for text in (_without_suffixes(location.name), location.parent.name):
        words = re.findall("[a-z0-9]+", _TRAIN.sub("", text).lower())
        if any(word.isalpha() and word not in ("data", "dev", "test", "of") for word in words):
            return "-".join(words)[:63].rstrip("-")
    return "job"
