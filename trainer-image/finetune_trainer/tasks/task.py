"""What a task must say: examples to rows, rows to losses, outputs to predictions, and those to metrics."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Self, TypeVar

import pyarrow as pa
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_api.recipe import Recipe
from finetune_trainer.data.arrow_dataset import T
from finetune_trainer.data.examples import Examples
from finetune_trainer.data.reader import Reader

Guess = TypeVar("Guess")


@dataclass(frozen=True)
class Row:
    """One sequence of tokens. An example can have several."""

    example: int
    length: int
    input_ids: list[int]
    type_ids: list[int] | None
    targets: list[int]
    offsets: list[int] = field(default_factory=list)
    """For a task that points into its text: each token's first and last-plus-one character, in turn."""

    schema: ClassVar[pa.Schema] = pa.schema(
        {
            "example": pa.int64(),
            "length": pa.int64(),
            "input_ids": pa.list_(pa.int32()),
            "type_ids": pa.list_(pa.int8()),
            "targets": pa.list_(pa.int32()),
            "offsets": pa.list_(pa.int32()),
        }
    )


@dataclass(frozen=True)
class Encoded:
    rows: list[Row]
    notes: Mapping[str, int]
    """How many examples something befell. A key completes "12% ..."."""


@dataclass(frozen=True)
class Batch:
    rows: Sequence[Row]
    inputs: dict[str, torch.Tensor]  # each (rows, tokens), padded on the right
    targets: torch.Tensor  # (rows, targets)


@dataclass(frozen=True)
class Task(ABC, Generic[T, Guess]):
    """An example, `T`, is a dataclass with an `id`. A `Guess` is what is kept of the output for one row."""

    tokenizer: PreTrainedTokenizerBase
    max_length: int

    name: ClassVar[str]
    auto_model: ClassVar[Any]
    default_max_length: ClassVar[int]
    reader: ClassVar[Reader[Any]]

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

    @abstractmethod
    def settings(self) -> JsonObject:
        """Returns what `from_settings` needs, to be stored with the model."""

    @abstractmethod
    def identity(self, best_metric: str | None) -> JsonObject:
        """Returns the settings that must be the same for a checkpoint to be resumed. The keys never change."""

    @property
    @abstractmethod
    def input_roles(self) -> tuple[str, ...]:
        """The columns that inference needs."""

    def config_changes(self) -> JsonObject:
        return {}

    def adapt_head(self, model: PreTrainedModel, trained_as: PreTrainedConfig) -> str:
        """Fits a head that was trained before, and has the right shape, to this task. Says what the model now has."""
        return "its own head"

    @abstractmethod
    def example_from(self, inputs: Mapping[str, str]) -> T:
        """Makes an example with no label, for inference."""

    @abstractmethod
    def encode(self, examples: Sequence[T], first_index: int) -> Encoded: ...

    @abstractmethod
    def losses(self, output: Any, batch: Batch) -> torch.Tensor:
        """Returns each row's loss, which must not depend on the other rows or on padding."""

    @abstractmethod
    def guesses(self, output: Any, batch: Batch) -> list[Guess]: ...

    @abstractmethod
    def describe(self, example: T, guesses: Sequence[Guess]) -> JsonObject:
        """Decides from the guesses of an example's rows. Returns `prediction`, and details beside it."""

    @abstractmethod
    def metrics(self, examples: Iterable[T], predictions: Sequence[Any]) -> dict[str, float]: ...


AnyTask = Task[Any, Any]
