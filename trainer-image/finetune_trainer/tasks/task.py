"""The interface of a task: examples to rows, model outputs to a loss and to predictions, and those to metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

import pyarrow as pa
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_api.status import JobWarning
from finetune_trainer.data.arrow_dataset import ArrowDataset, T
from finetune_trainer.data.fitness import Facts, Truncation
from finetune_trainer.data.reader import Reader
from finetune_trainer.tasks.batch import Batch, Row

Prediction = TypeVar("Prediction")

BASELINE_ADVICE = "Train for more steps, try another training.learningRate, or check the labels."
_CHARACTERS_FOR_A_TOKEN = 8
# Cutting a text changes the tokens of its last word, of which there are fewer than this.
_TOKENS_AT_A_CUT = 128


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
    default_max_length: ClassVar[int]
    reader: ClassVar[Reader[Any]]
    target_type: ClassVar[pa.DataType] = pa.int32()

    @classmethod
    @abstractmethod
    def for_data(cls, facts: Facts, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Self:
        """The facts have passed `fitness.check`."""

    @classmethod
    def head_rows(cls, facts: Facts) -> Sequence[int | None] | None:
        """For each output, the row of the pretrained head to start from. None keeps any such head as it is."""
        return None

    def fitted_to(self, train_rows: ArrowDataset[Row]) -> Self:
        """Fills in the settings that depend on the tokenised training data."""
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

    def config_changes(self) -> JsonObject:
        return {}

    @property
    def positive_label(self) -> str | None:
        """The class that a binary F1 is about."""
        return None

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

    @abstractmethod
    def chance_loss(self, batch: Batch) -> float:
        """The mean loss of a model that finds all answers equally likely."""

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

    @abstractmethod
    def compare_with_baseline(self, examples: Iterable[T], metrics: Mapping[str, float]) -> JobWarning | None:
        """Warns if the model is no better than one that ignores its input."""


AnyTask = Task[Any, Any]


def clipped(text: str, tokenizer: PreTrainedTokenizerBase, max_length: int) -> str:
    """Drops what truncation would drop anyway, since tokenising takes hundreds of bytes for each character."""
    enough = max_length + _TOKENS_AT_A_CUT
    size = enough * _CHARACTERS_FOR_A_TOKEN
    while 3 * size < len(text):
        part = text[-size:] if tokenizer.truncation_side == "left" else text[:size]
        if len(tokenizer(part, add_special_tokens=False, truncation=True, max_length=enough)["input_ids"]) == enough:
            return part
        size *= 4
    return text
