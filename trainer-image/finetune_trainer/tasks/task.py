"""The interface of a task: examples to rows, model outputs to a loss and to predictions, and those to metrics."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

import pyarrow as pa
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_api.recipe import Recipe
from finetune_trainer.data.arrow_dataset import T
from finetune_trainer.data.examples import Examples
from finetune_trainer.data.reader import Reader
from finetune_trainer.tasks.batch import Batch, Row

Prediction = TypeVar("Prediction")


class Head(enum.Enum):
    """What became of the pretrained model's head. Each value completes "Loaded the model, with ..."."""

    KEPT = "its own head"
    REORDERED = "its own head, put in the order of these labels"
    NEW = "a new head"
    REPLACED = "a new head, because its own is for other labels"


@dataclass(frozen=True)
class Encoded:
    rows: list[Row]
    warnings: Mapping[str, int]
    """The number of examples for each preprocessing warning. A key completes "12% ..."."""


@dataclass(frozen=True)
class Task(ABC, Generic[T, Prediction]):
    """All that the trainer knows about a task. `T` is its example, and a `Prediction` is the output for one row."""

    tokenizer: PreTrainedTokenizerBase
    max_length: int

    name: ClassVar[str]
    auto_model: ClassVar[Any]
    default_max_length: ClassVar[int]
    reader: ClassVar[Reader[Any]]
    target_type: ClassVar[pa.DataType] = pa.int32()

    @classmethod
    @abstractmethod
    def for_recipe(
        cls,
        recipe: Recipe,
        examples: Examples[T],
        tokenizer: PreTrainedTokenizerBase,
        config: PreTrainedConfig,
        max_length: int,
    ) -> Self: ...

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

    def config_changes(self) -> JsonObject:
        return {}

    def adapt_head(self, model: PreTrainedModel, trained_as: PreTrainedConfig) -> Head:
        """Fits a head that was trained before, and has the right shape, to this task."""
        return Head.KEPT

    @abstractmethod
    def example_from(self, inputs: Mapping[str, str]) -> T:
        """Makes an example with no label, for inference."""

    @abstractmethod
    def encode(self, examples: Sequence[T], first_index: int) -> Encoded: ...

    @abstractmethod
    def loss_sum(self, output: Any, batch: Batch) -> torch.Tensor:
        """A step's loss is the sum of this over all micro-batches of all ranks, over the global batch's `loss_count`.

        So the gradient does not depend on how the batch is split. Padding must not change the sum.
        """

    def loss_count(self, batch: Batch) -> float:
        """The number of terms in `loss_sum`: rows by default, or else labelled tokens or summed class weights."""
        return len(batch)

    def step_losses(
        self, forward: Callable[[Batch], Any], micro_batches: Sequence[Batch], global_batch: Batch
    ) -> Iterator[torch.Tensor]:
        """Yields each micro-batch's loss for its backward pass. Override it if a row's loss needs the other rows."""
        return (self.loss_sum(forward(batch), batch) for batch in micro_batches)

    @abstractmethod
    def predict(self, output: Any, batch: Batch) -> list[Prediction]: ...

    @abstractmethod
    def decode(self, example: T, predictions: Sequence[Prediction]) -> JsonObject:
        """Combines the predictions for an example's rows. Returns `prediction`, and details beside it."""

    @abstractmethod
    def metrics(self, examples: Iterable[T], predictions: Sequence[Any]) -> dict[str, float]:
        """Returns the metrics that the task's entry in the API lists."""


AnyTask = Task[Any, Any]
