"""Inference with a trained model, through the same windows and decoding as evaluation."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.names import SETTINGS_FILE
from finetune_api.tasks import TASKS
from finetune_trainer.data import locations
from finetune_trainer.data.arrow_dataset import chunks
from finetune_trainer.data.columns import ID, ColumnSpec
from finetune_trainer.data.locations import find_files
from finetune_trainer.data.reader import BadValue, ValueReader, Values, as_text, well_formed
from finetune_trainer.export.model import read_settings
from finetune_trainer.models.loading import ModelLocation, open_source
from finetune_trainer.models.packing.model import maybe_pack
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks import task_type
from finetune_trainer.tasks.batch import Batch
from finetune_trainer.tasks.task import AnyTask
from finetune_trainer.training.evaluation import infer

__all__ = ["InvalidInput", "Predictor"]


class Predictor:
    """Runs a model that a recipe exported, or that a script saved with `save_pretrained`."""

    def __init__(self, model_folder: Path, *, trust_remote_code: bool = False) -> None:
        is_plain = (model_folder / "config.json").is_file() and not (model_folder / SETTINGS_FILE).exists()
        self._settings = None if is_plain else read_settings(model_folder)
        if self._settings and (name := self._settings.get("task")) not in TASKS:
            raise InvalidInput(f"{model_folder} is for the task {name}, which needs a later release.")
        self._source = open_source(ModelLocation(str(model_folder), trust_remote_code=trust_remote_code))
        loaded = self._source.load(self._task_for(()))
        if loaded.new_weights:
            raise InvalidInput(
                f"{model_folder} lacks the weight {min(loaded.new_weights)}, so its answers would be chance. "
                "A model of a class of your own needs that class to load it."
            )
        self._model = maybe_pack(loaded.model)

    def for_inputs(self, inputs: Mapping[str, str]) -> JsonObject:
        """`inputs` has the keys of `data.columns`, such as `text`, or `question` and `context`."""
        task = self._task_for(inputs)
        return self._answers(task, [task.example_from({role: well_formed(text) for role, text in inputs.items()})])[0]

    def for_file(self, location: str, chosen: Mapping[str, int | str], header: bool | None) -> Iterator[JsonObject]:
        """Yields one answer for each row, in order."""
        task = self._task_for(chosen)
        roles = task.input_roles
        if unknown := sorted(chosen.keys() - {*roles, ID.role}):
            raise InvalidInput(f"--column {unknown[0]}: this model reads {', '.join(roles)} and {ID.role}.")
        columns = [replace(column, required=column.role in roles) for column in task.reader.columns]
        reader = ValueReader(ColumnSpec.by_options(columns, chosen, header))
        with locations.downloads() as scratch:
            is_remote = is_bucket_url(location)
            files = (
                locations.fetch_from_bucket(location, "eval", scratch) if is_remote else find_files(location, "eval")
            )
            for rows in chunks(reader.read(files, location)):
                task = self._task_for(rows[0].by_role)
                answers = self._answers(task, [_example(task, row) for row in rows])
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
        rows = task.encode(examples, first_index=0).rows
        order = sorted(range(len(rows)), key=lambda index: -rows[index].length)
        outputs = infer(self._model, Batch.of(rows, task.target_type, torch.device("cpu"))[order], None)
        by_row = dict(
            zip(order, (one for batch, output in outputs for one in task.predict(output, batch)), strict=True)
        )
        by_example: list[list[Any]] = [[] for _ in examples]
        for index, row in enumerate(rows):
            by_example[row.example].append(by_row[index])
        return list(map(task.decode, examples, by_example))


def _example(task: AnyTask, row: Values) -> Any:
    try:
        return task.example_from({role: as_text(row.by_role[role], role) or "" for role in task.input_roles})
    except BadValue as error:
        raise InvalidInput(f"{row.file}, {row.place}: {error}.") from None
