"""The interface of a task: examples to rows, model outputs to a loss and to predictions, and those to metrics."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy.typing as npt
import pyarrow as pa
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_trainer.data.arrow_dataset import ArrowDataset, T
from finetune_trainer.data.columns import Column
from finetune_trainer.data.reader import Reader
from finetune_trainer.data.truncation import Truncation
from finetune_trainer.data.validation import Facts
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.analysis import Analysis, Baseline
from finetune_trainer.tasks.batch import Batch, Row

Prediction = TypeVar("Prediction")


@dataclass(frozen=True)
class Encoded:
    rows: list[Row]
    truncations: Mapping[Truncation, int]
    """The number of examples that lost something, by what they lost."""


@dataclass(frozen=True)
class Task(ABC, Generic[T, Prediction]):
    """All that the trainer knows about a task. `T` is its example, and a `Prediction` is the output for one row."""

    tokenizer: PreTrainedTokenizerBase
    max_length: int

    name: ClassVar[str]
    auto_model: ClassVar[Any]
    peft_task: ClassVar[str]
    """The `task_type` of its adapters."""
    default_max_length: ClassVar[int]
    reader: ClassVar[Reader[Any]]
    target_type: ClassVar[pa.DataType] = pa.int32()
    card: ClassVar[Mapping[str, str]]
    """The front matter of its model card. The hub's `pipeline_tag` need not be the task's name."""
    has_score: ClassVar[bool] = True
    wants_prefix_space: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def for_data(cls, facts: Facts, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Self:
        """The facts have passed `validation.check`."""

    @classmethod
    def head_rows(cls, facts: Facts) -> Sequence[int | None] | None:
        """For each output, the row of the pretrained head to start from. None keeps any such head as it is."""
        return None

    def fitted_to(self, train_rows: ArrowDataset[Row]) -> Self:
        """Fills in the settings that depend on the tokenised training data."""
        return self

    @classmethod
    def missing_metrics(cls, facts: Facts) -> Mapping[str, str]:
        """Those of the task's metrics that this data cannot give, each with what it needs."""
        return {}

    def adapted_to(self, model: PreTrainedModel, *, has_trained_head: bool) -> Self:
        """May change the head of the model before training."""
        return self

    @classmethod
    @abstractmethod
    def from_settings(cls, settings: JsonObject, tokenizer: PreTrainedTokenizerBase) -> Self: ...

    @classmethod
    def from_config(
        cls, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_length: int, columns: Collection[str]
    ) -> Self | None:
        """For a model that a script saved, and inputs with these columns. None if the model is for another task."""
        return None

    @abstractmethod
    def settings(self) -> JsonObject:
        """Returns what `from_settings` needs, to be stored with the model."""

    def fingerprint(self, best_metric: str | None) -> JsonObject:
        """Returns the settings that must be the same for a checkpoint to be resumed. The keys never change."""
        return {}

    @property
    @abstractmethod
    def input_roles(self) -> tuple[str, ...]:
        """The columns that inference needs."""

    def input_columns(self) -> list[Column]:
        """For a file to predict on. The other columns only help to find its header."""
        roles = self.input_roles
        return [replace(column, required=column.role in roles, certain_names=()) for column in self.reader.columns]

    def for_inputs(self, roles: Collection[str], top_k: int | None = None) -> Self:
        """The task for inference on inputs with these columns."""
        if top_k:
            raise InvalidInput(f"Only a model with classes has a top k, and this one is for {self.name}.")
        return self

    @abstractmethod
    def inputs_of(self, example: T) -> JsonObject:
        """What the model reads of an example, by role."""

    def config_changes(self) -> JsonObject:
        return {}

    @property
    def positive_label(self) -> str | None:
        """The class that a binary F1 is about."""
        return None

    @abstractmethod
    def example_from(self, inputs: JsonObject) -> T:
        """Makes an example with no label, for inference."""

    def probe_example(self, repeats: int) -> T:
        """A dummy input, to try a model on. Its length grows with `repeats`."""
        return self.example_from(dict.fromkeys(self.input_roles, " ".join(["the a"] * repeats)))

    @abstractmethod
    def encode(self, examples: Sequence[T], first_index: int) -> Encoded: ...

    def shown_row(self, row: Row) -> str | None:
        """For the log, where it is not plain what a row trains."""
        return None

    def shown_target(self, row: Row) -> str | None:
        """What the row teaches, in the data's own terms."""
        return None

    @abstractmethod
    def loss_sum(self, output: Any, batch: Batch) -> torch.Tensor:
        """A step's loss is the sum of this over all micro-batches of all ranks, over the global batch's `loss_count`.

        So the gradient does not depend on how the batch is split. Padding must not change the sum.
        """

    def loss_count(self, batch: Batch) -> float:
        """The number of terms in `loss_sum`: rows by default, or else labelled tokens or summed class weights."""
        return len(batch)

    @abstractmethod
    def chance_loss(self, batch: Batch) -> float:
        """The mean loss of a model that finds all answers equally likely."""

    @abstractmethod
    def predict(self, output: Any, batch: Batch) -> list[Prediction]: ...

    @abstractmethod
    def decode(self, example: T, predictions: Sequence[Prediction]) -> JsonObject:
        """Combines the predictions for an example's rows. Returns `prediction`, and details beside it."""

    @abstractmethod
    def outcomes(self, examples: Iterable[T], predictions: Sequence[Sequence[Prediction]]) -> list[JsonObject]:
        """For each example of an evaluation: `prediction`, the truth as `label`, any `score`, and details."""

    @abstractmethod
    def metrics(self, outcomes: Sequence[JsonObject]) -> dict[str, float]:
        """Returns the metrics that the task's entry in the API lists."""

    @abstractmethod
    def analyse(self, outcomes: Sequence[JsonObject]) -> Analysis: ...

    @abstractmethod
    def baseline(self, examples: ArrowDataset[T]) -> Baseline: ...

    @abstractmethod
    def unbeaten_metric(self, baseline: Baseline, metrics: Mapping[str, float], count: int) -> str | None:
        """If the model is no better than the baseline on these `count` examples, the metric that shows it."""

    def prepare_export(self, model: PreTrainedModel) -> None:
        """May change the head after training, for `as_exported`."""

    def save(self, model: PreTrainedModel, folder: Path) -> None:
        """Writes the model but not its tokenizer."""
        model.save_pretrained(folder)

    def as_exported(self) -> Self:
        """The task that goes with the saved weights."""
        return self

    def usage(self, options: str) -> str:
        """Python for the model card, which loads the export from `folder`. `options` are further arguments."""
        return (
            f'from transformers import pipeline\n\nmodel = pipeline("{self.card["pipeline_tag"]}", folder{options})\n'
        )

    @abstractmethod
    def compare_with_export(
        self, folder: Path, examples: Sequence[T], predictions: Sequence[Sequence[Prediction]], **options: Any
    ) -> Iterator[tuple[npt.ArrayLike, npt.ArrayLike]]:
        """Loads the export as its users would. Yields numbers of about the size of 1: ours, and the export's."""


@dataclass(frozen=True)
class WholeBatchTask(Task[T, Prediction]):
    """A task whose loss compares the rows of a batch with each other. A batch has all rows of each of its examples.

    A row's prediction is its vector, as a NumPy array.
    """

    @abstractmethod
    def vectors(self, output: Any, batch: Batch) -> torch.Tensor:
        """(rows, width): all that the loss needs of the model."""

    @abstractmethod
    def whole_loss_sum(self, vectors: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Takes the place of `loss_sum`, for the global batch."""

    def loss_sum(self, output: Any, batch: Batch) -> torch.Tensor:
        return self.whole_loss_sum(self.vectors(output, batch), batch)


AnyTask = Task[Any, Any]


def has_head(config: PreTrainedConfig, *suffixes: str) -> bool:
    """Whether one of the config's architectures ends in such a suffix, as `BertForQuestionAnswering` does."""
    return any(name.endswith(suffixes) for name in config.architectures or [])


def output_layer(model: PreTrainedModel) -> torch.nn.Linear:
    """The head's last layer, which has a row for each output. XLM-R lists its head before its encoder."""
    body = set() if model.base_model is model else set(model.base_model.modules())
    head = [module for module in model.modules() if isinstance(module, torch.nn.Linear) and module not in body]
    return [layer for layer in head if layer.out_features == model.config.num_labels][-1]
