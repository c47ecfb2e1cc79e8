"""Applies a job's own rules to all of the data, and finds the settings with which it passes them."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.recipe import Recipe, TaskName
from finetune_api.status import JobWarning
from finetune_api.validation import InvalidResource, M, parse
from finetune_trainer.data import validation
from finetune_trainer.data.columns import normalised
from finetune_trainer.data.examples import Examples, Files, load_examples
from finetune_trainer.data.files import Undecodable, is_unmarked_utf8
from finetune_trainer.data.formats import is_text
from finetune_trainer.runtime.errors import ExplainedError, InvalidInput
from finetune_trainer.suggest.layout import Given, Layout, neighbours
from finetune_trainer.suggest.sample import READERS

if TYPE_CHECKING:
    from finetune_trainer.models.source import ModelSource

log = logging.getLogger(__name__)

_FEW_ROWS = 1000


@dataclass(frozen=True)
class Checked:
    """Settings of `recipe.data` with which a job passes the rules of `validation`."""

    data: JsonObject
    examples: Examples[Any]
    warnings: Sequence[JobWarning]
    guesses: Sequence[validation.Problem]
    """Each was settled by its first fix."""


class OtherTask(InvalidInput):
    """The labels are those of another task."""

    def __init__(self, message: str, task: TaskName) -> None:
        super().__init__(message)
        self.task = task


def open_model(name: str | None) -> "ModelSource | None":
    """The default models fit the text by their choice, and opening one would take seconds and a network."""
    if name is None or is_bucket_url(name):
        return None
    from finetune_trainer.models.source import ModelLocation, open_source

    try:
        return open_source(ModelLocation(name))
    except ExplainedError:
        if Path(name).is_dir():
            raise
        return None


def check_data(
    location: str, files: Sequence[Path], layout: Layout, given: Given, source: "ModelSource | None", scratch: Path
) -> Checked:
    """Evaluates on a neighbour that fits, or else on a share of the rows, or else not at all."""

    def attempt(fields: JsonObject, held_out: Sequence[Path] = ()) -> Checked:
        columns = given.columns if layout.are_usual else layout.columns
        data = without_none({"train": location, **fields, "encoding": given.encoding, "header": layout.header})
        parts: Files = {"train": files, "eval": held_out} if held_out else {"train": files}
        return _check(data | {"columns": dict(columns)}, layout.task, parts, source, scratch)

    for candidate, parts in neighbours(location, files, Path.cwd() / "runs"):
        try:
            checked = attempt({"eval": candidate}, parts)
            ours, theirs = ({**counts.columns, "id": ""} for counts in checked.examples.facts.counts.values())
            if list(map(normalised, ours.values())) != list(map(normalised, theirs.values())):
                raise InvalidInput("Its columns have other names.")
            return checked
        except OtherTask:
            raise
        except InvalidInput as error:
            if isinstance(error, Undecodable) and not (
                given.encoding or any(map(is_unmarked_utf8, filter(is_text, files)))
            ):
                raise  # the training data is ASCII, or is in that code page too
            log.warning("%s is not used for evaluation. %s", candidate, error)
    try:
        checked = attempt({"evalFraction": 0.1})
    except validation.InvalidData:  # if that is not for the split, this fails too
        return attempt({})
    return checked if len(checked.examples.known) >= _FEW_ROWS else attempt({"evalFraction": 0.2})


def _check(data: JsonObject, task: str, files: Files, source: "ModelSource | None", scratch: Path) -> Checked:
    """Reads all of the data as a job would. Where it is ambiguous, takes the likeliest meaning and reads it again."""
    reader, guesses = READERS[task], list[validation.Problem]()
    while True:
        recipe = parsed(Recipe, {"task": task, "model": "unused", "data": data})
        examples = load_examples(recipe, files, reader, Path(tempfile.mkdtemp(dir=scratch)))
        try:
            warnings = validation.check(source.facts_with(examples, reader) if source else examples.facts, reader.rules)
            return Checked(data, examples, warnings, guesses)
        except validation.InvalidData as invalid:
            if other := next((problem.task for problem in invalid.problems if problem.task), None):
                raise OtherTask(str(invalid), other) from None
            # One at a time, since the others may only follow from it.
            guess = next((p for p in invalid.problems if p.fixes and p.can_guess and p not in guesses), None)
            if guess is None:
                raise
            fields = guess.fixes[0].fields
            data = data | fields | {"columns": data["columns"] | fields.get("columns", {})}
            guesses.append(guess)


def parsed(model: type[M], document: JsonObject) -> M:
    try:
        return parse(model, document)
    except InvalidResource as error:
        raise InvalidInput(str(error).replace("metadata.name", "--name")) from None


def without_none(fields: Mapping[str, object]) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}
