"""Inference with a trained model, through the same windows and decoding as evaluation."""

import collections
import json
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.names import SETTINGS_FILE
from finetune_api.tasks import TASKS
from finetune_trainer.data import fitness, locations
from finetune_trainer.data.arrow_dataset import chunks, size_of
from finetune_trainer.data.columns import ID, ColumnSpec
from finetune_trainer.data.counts import RowCounts
from finetune_trainer.data.locations import find_files
from finetune_trainer.data.reader import BadValue, ValueReader, Values, as_text
from finetune_trainer.export.model import read_settings
from finetune_trainer.models.loading import load_model
from finetune_trainer.models.packing.model import batch_model
from finetune_trainer.models.source import ModelLocation, open_source
from finetune_trainer.runtime.devices import best_device
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks import task_type
from finetune_trainer.tasks.batch import Batch
from finetune_trainer.tasks.task import AnyTask
from finetune_trainer.training.evaluation import infer
from finetune_trainer.training.micro_batches import MicroBatcher

__all__ = ["InvalidInput", "Predictor"]

log = logging.getLogger(__name__)


class Predictor:
    """Runs a model that a recipe exported, or that a script saved with `save_pretrained`."""

    def __init__(self, model_folder: Path, *, trust_remote_code: bool = False) -> None:
        is_plain = (model_folder / "config.json").is_file() and not (model_folder / SETTINGS_FILE).exists()
        self._settings = None if is_plain else read_settings(model_folder)
        if self._settings and (name := self._settings.get("task")) not in TASKS:
            raise InvalidInput(f"{model_folder} is for the task {name}, which needs a later release.")
        self._source = open_source(ModelLocation(str(model_folder), trust_remote_code=trust_remote_code))
        loaded = load_model(self._source, task := self._task_for(()))
        if loaded.new_weights:
            raise InvalidInput(
                f"{model_folder} lacks the weight {min(loaded.new_weights)}, so its answers would be chance. "
                "A model of a class of your own needs that class to load it."
            )
        self._device = best_device()
        self._batcher = MicroBatcher(batch_model(loaded.model.to(self._device), task), self._device)

    def for_inputs(self, inputs: Mapping[str, str]) -> JsonObject:
        """`inputs` has the keys of `data.columns`, such as `text`, or `question` and `context`."""
        task = self._task_for(inputs)
        try:
            return self._answers(task, [_example(task, inputs)])[0]
        except BadValue as error:
            raise InvalidInput(f"The input cannot be used: {error}.") from None

    def for_file(
        self, location: str, chosen: Mapping[str, int | str], header: bool | None, encoding: str | None = None
    ) -> Iterator[JsonObject]:
        """Yields one answer for each row, in order. A row with no text gets the prediction None."""
        task = self._task_for(chosen)
        roles = task.input_roles
        if unknown := sorted(chosen.keys() - {*roles, ID.role}):
            raise InvalidInput(f"--column {unknown[0]}: this model reads {', '.join(roles)} and {ID.role}.")
        columns = [replace(c, required=c.role in roles, certain_names=()) for c in task.reader.columns]
        wanted = replace(ColumnSpec.by_options(columns, chosen, header, encoding), keeps_blank_rows=True)
        with locations.downloads() as scratch:
            is_remote = is_bucket_url(location)
            files = (
                locations.fetch_from_bucket(location, "eval", scratch) if is_remote else find_files(location, "eval")
            )
            # A first pass, so that a misread file is refused before any answer is given.
            collections.deque(ValueReader(wanted).read(files, counts := RowCounts(location)), maxlen=0)
            for warning in fitness.settle(list(fitness.about_cells(counts))):
                log.warning("Warning: %s", warning.message)
            task = self._task_for(counts.columns)
            for rows in chunks(ValueReader(wanted).read(files, RowCounts(location)), lambda row: row.size):
                answers = self._answers(task, [_example_in(task, row) for row in rows])
                for row, answer in zip(rows, answers, strict=True):
                    yield {"id": json.loads(row.id)} | answer

    def _task_for(self, roles: Collection[str]) -> AnyTask:
        source = self._source
        if self._settings:
            return task_type(self._settings["task"]).from_settings(self._settings, source.tokenizer)
        for kind in map(task_type, TASKS):
            max_length = source.fit_length(None, kind.default_max_length)
            if task := kind.from_config(source.config, source.tokenizer, max_length, roles):
                return task
        architecture = next(iter(source.config.architectures or []), "model of no named kind")
        details = f" for {source.config.problem_type}" if getattr(source.config, "problem_type", None) else ""
        raise InvalidInput(
            f"{source.location.name} is a {architecture}{details}, which fits none of the tasks {', '.join(TASKS)}."
        )

    def _answers(self, task: AnyTask, examples: Sequence[Any]) -> list[JsonObject]:
        """An example that is None has nothing to predict on."""
        present = [example for example in examples if example is not None]
        answers = (answer for chunk in chunks(present, size_of) for answer in self._predict(task, chunk))
        return [{"prediction": None} if example is None else next(answers) for example in examples]

    def _predict(self, task: AnyTask, examples: Sequence[Any]) -> list[JsonObject]:
        rows = task.encode(examples, first_index=0).rows
        order = sorted(range(len(rows)), key=lambda index: -rows[index].length)
        outputs = infer(self._batcher, Batch.of(rows, task.target_type, self._device)[order])
        by_row = dict(
            zip(order, (one for batch, output in outputs for one in task.predict(output, batch)), strict=True)
        )
        by_example: list[list[Any]] = [[] for _ in examples]
        for index, row in enumerate(rows):
            by_example[row.example].append(by_row[index])
        return list(map(task.decode, examples, by_example))


def _example(task: AnyTask, inputs: Mapping[str, object]) -> Any:
    texts = {role: as_text(value, role) or "" for role, value in inputs.items()}
    example = task.example_from(texts)
    needed = (column.role for column in task.reader.columns if column.required and column.role in texts)
    return example if all(texts[role].strip() for role in needed) else None


def _example_in(task: AnyTask, row: Values) -> Any:
    try:
        return _example(task, {role: row.by_role.get(role) for role in task.input_roles})
    except BadValue as error:
        raise InvalidInput(f"{row.file}, {row.place}: {error}.") from None
