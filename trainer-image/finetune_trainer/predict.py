"""Inference with a trained model, through the same windows and decoding as evaluation."""

import json
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.names import SETTINGS_FILE
from finetune_api.tasks import TASKS
from finetune_trainer.data import outputs, remote
from finetune_trainer.data.arrow_dataset import chunks
from finetune_trainer.data.columns import ID, ColumnSpec
from finetune_trainer.data.locations import find_files
from finetune_trainer.data.reader import BadValue, Values
from finetune_trainer.export.model import read_settings
from finetune_trainer.models.loading import load_model
from finetune_trainer.models.source import ADAPTER_CONFIG, ModelLocation, open_source
from finetune_trainer.runtime.devices import best_device
from finetune_trainer.runtime.errors import InvalidInput, first_line
from finetune_trainer.storage.model_download import download_model
from finetune_trainer.tasks import task_type
from finetune_trainer.tasks.generative import GenerativeTask
from finetune_trainer.tasks.task import AnyTask
from finetune_trainer.training.inference import Inference, with_answer
from finetune_trainer.training.unlabelled import UnlabelledFiles, example_of

__all__ = ["InputFile", "InvalidInput", "Predictor"]


@dataclass(frozen=True)
class InputFile:
    """A file, folder, glob or bucket URL, with the settings that `recipe.data` would have for it."""

    location: str
    columns: Mapping[str, int | str] = field(default_factory=dict)
    header: bool | None = None
    encoding: str | None = None


class Predictor:
    """Runs a model that a recipe exported, or that a script saved with `save_pretrained`."""

    def __init__(
        self,
        model_folder: Path,
        *,
        trust_remote_code: bool = False,
        device: str = "auto",
        max_new_tokens: int | None = None,
    ) -> None:
        has_config = any((model_folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG))
        is_plain = has_config and not (model_folder / SETTINGS_FILE).exists()
        self._settings = None if is_plain else read_settings(model_folder)
        if self._settings and (name := self._settings.get("task")) not in TASKS:
            raise InvalidInput(f"{model_folder} is for the task {name}, which needs a later release.")
        self._max_new_tokens = max_new_tokens
        with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:

            def download(url: str, name: str) -> Path:
                download_model(url, Path(scratch, name), with_subfolders=False)
                return Path(scratch, name)

            location = ModelLocation(str(model_folder), trust_remote_code=trust_remote_code).on_disk(download)
            self._source = open_source(location)
            loaded = load_model(self._source, task := self._task_for(()))
            if missing := loaded.untrained_weights if loaded.adapter else loaded.new_weights:
                raise InvalidInput(
                    f"{model_folder} lacks the weight {min(missing)}, so its answers would be chance. "
                    "A model of a class of your own needs that class to load it."
                )
            is_quantized = bool(self._source.export.get("quantization"))
            self._inference = Inference.of(loaded, task, _device_named(device), is_quantized=is_quantized)

    def stream(self, inputs: JsonObject, write: Callable[[str], object], top_k: int | None = None) -> bool:
        """Writes a generated answer piece by piece. Returns False, and does nothing, for a model of another task."""
        inference = self._inference_for(inputs, top_k)
        if not isinstance(task := inference.task, GenerativeTask):
            return False
        generator, written, text = inference.generator(task), "", ""
        if not (example := self._example_of(task, inputs)):
            raise InvalidInput("The prompt is empty.")
        if len(prompt := task.prompt_tokens([example])[0]) >= generator.positions:
            raise InvalidInput(f"The prompt has {len(prompt):,} tokens, and the model takes {generator.positions:,}.")

        def on_answer(tokens: list[int]) -> None:
            nonlocal written, text
            # A character can take several tokens.
            if not (text := task.text_of(tokens)).endswith("\ufffd"):
                write(text[len(written) :])
                written = text

        generator.stream(prompt, on_answer)
        write(text[len(written) :])
        return True

    def for_inputs(self, rows: Sequence[JsonObject], top_k: int | None = None) -> list[JsonObject]:
        """Each row has the same keys of `data.columns`, such as `text`, or `question` and `context`."""
        inference = self._inference_for(rows[0] if rows else (), top_k)
        return inference.answers([self._example_of(inference.task, row) for row in rows])

    @staticmethod
    def _example_of(task: AnyTask, inputs: JsonObject) -> object:
        try:
            return example_of(task, inputs)
        except BadValue as error:
            raise InvalidInput(f"The input cannot be used: {error}.") from None

    def for_file(self, file: InputFile, top_k: int | None = None) -> Iterator[JsonObject]:
        """Yields one answer for each row, in order. A row with no text gets the prediction None."""
        with self._opened(file, top_k) as (found, inference):
            yield from ({"id": json.loads(row.id)} | answer for row, answer in _answered(found, inference))

    def score_file(self, file: InputFile, target: Path, top_k: int | None = None) -> int:
        """Writes every row with its answer, and returns their number. The file appears only once it is complete."""
        write = outputs.writer_for(target)
        with (
            tempfile.TemporaryDirectory(prefix=".predict-", dir=target.parent) as scratch,
            self._opened(file, top_k) as (found, inference),
        ):
            if target.exists() and any(map(target.samefile, found.files)):
                raise InvalidInput(f"{target} is the input. Write the answers to another file.")
            names = found.added_columns(inference.task, has_top=bool(top_k))
            rows = (with_answer(row.record.fields, answer, names) for row, answer in _answered(found, inference))
            write(
                draft := Path(scratch, target.name),
                rows,
                outputs.Header(found.columns, [*names.values()], found.counts.types),
            )
            draft.replace(target)
        return found.counts.total

    @contextmanager
    def _opened(self, file: InputFile, top_k: int | None) -> Iterator[tuple[UnlabelledFiles, Inference]]:
        columns, location = self._task_for(file.columns).input_columns(), file.location
        roles = self._inference_for(file.columns, top_k).task.input_roles
        if unknown := sorted(file.columns.keys() - {*roles, ID.role}):
            raise InvalidInput(f"--column {unknown[0]}: this model reads {', '.join(roles)} and {ID.role}.")
        with remote.downloads() as scratch:
            is_remote = is_bucket_url(location)
            files = remote.fetch_from_bucket(location, "eval", scratch) if is_remote else find_files(location, "eval")
            wanted = ColumnSpec.by_options(columns, file.columns, file.header, file.encoding)
            found = UnlabelledFiles.checked(files, location, wanted)
            yield found, self._inference_for(found.counts.columns, top_k)

    def _inference_for(self, roles: Collection[str], top_k: int | None) -> Inference:
        task = self._task_for(roles).for_inputs(roles, top_k)
        if self._max_new_tokens:
            if not isinstance(task, GenerativeTask):
                raise InvalidInput(f"Only a model that generates text has new tokens, and this one is for {task.name}.")
            task = replace(task, max_new_tokens=self._max_new_tokens)
        return replace(self._inference, task=task)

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


def _answered(found: UnlabelledFiles, inference: Inference) -> Iterator[tuple[Values, JsonObject]]:
    for chunk in chunks(found.examples(inference.task), lambda pair: pair[0].record.size):
        yield from zip((row for row, _ in chunk), inference.answers([example for _, example in chunk]), strict=True)


def _device_named(name: str) -> torch.device:
    if name == "auto":
        return best_device()
    try:
        (torch.ones(1, device=(device := torch.device(name))) + 1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InvalidInput(f"The device {name} cannot be used: {first_line(str(error))[:200].rstrip('.')}.") from None
    return device
