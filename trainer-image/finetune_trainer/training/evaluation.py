"""Scores a model on the evaluation data. Each row counts once at any world size, and every rank gets the result."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from finetune_api.base import JsonObject
from finetune_api.status import metric_title
from finetune_trainer.data.arrow_dataset import ArrowDataset, chunks
from finetune_trainer.data.columns import shown
from finetune_trainer.models.generation import Generator
from finetune_trainer.models.packing.padded import results_of
from finetune_trainer.models.placement import PlacedModel
from finetune_trainer.runtime.devices import autocast
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import Diverged, NeedsSmallerMicroBatches, Stopped
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.tasks.batch import Batch, Row
from finetune_trainer.tasks.generative import GenerativeTask, TokenLosses
from finetune_trainer.tasks.task import WholeBatchTask
from finetune_trainer.training.micro_batches import MicroBatcher
from finetune_trainer.training.preparation import PreparedData, example_bounds
from finetune_trainer.training.sampler import partition_by_tokens, rows_within

log = logging.getLogger(__name__)

_LOG_SECONDS = 30
# A model has diverged at this many times its first loss and that of chance.
_DIVERGED_FACTOR = 2
# A few rows clear most models, and many must confirm a suspicion.
_ROWS_FOR_DIVERGENCE = (32, 512)
_EXAMPLES_COMPARED = 32


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    outcomes: list[JsonObject]
    """One for each example, in order."""


@dataclass(frozen=True)
class Evaluator:
    """Splits the evaluation rows over the ranks, and gathers their losses and predictions."""

    placed: PlacedModel
    batcher: MicroBatcher
    data: PreparedData
    world: World

    def evaluate(self, wants_stop: Callable[[], bool]) -> Scores:
        """All ranks must call this. If any of them wants to stop, all raise Stopped."""
        task, examples, rows = self.data.task, self.data.eval_examples, self.data.eval_rows
        log.info("Evaluating on %d examples", len(examples))
        loss, predictions = self._run(rows, wants_stop)
        if not math.isfinite(loss):
            raise Diverged("The evaluation loss is not finite. Lower training.learningRate.")
        if isinstance(task, GenerativeTask) and task.max_new_tokens:
            answers = self._generate(rows, Generator(self.placed, task.max_new_tokens), wants_stop)
            predictions = [replace(score, answer=answers.get(row)) for row, score in enumerate(predictions)]
        outcomes = task.outcomes(examples, by_example(rows.values("example"), predictions, len(examples)))
        metrics = {"loss": loss} | task.metrics(outcomes)
        positive = task.positive_label and shown(task.positive_label)
        log.info("%s", ", ".join(f"{metric_title(name, positive)} {value:.4f}" for name, value in metrics.items()))
        return Scores({name: rounded(value) for name, value in metrics.items()}, outcomes)

    @property
    def has_rows(self) -> bool:
        return len(self.data.eval_rows) > 0

    def check_for_divergence(self, first_loss: float, scores: Scores | None) -> None:
        """All ranks must call this. Training rows decide, since overfitting alone can double the evaluation loss."""
        rows, bounds = self.data.train_rows, self.data.train_bounds
        for count in _ROWS_FOR_DIVERGENCE:
            drawn = np.random.default_rng(0).choice(
                self.data.train_count, min(count, self.data.train_count), replace=False
            )
            sample = rows.select(rows_within(bounds, drawn))
            chance = self.data.task.chance_loss(Batch(sample.take(range(len(sample))), self.world.device))
            limit = _DIVERGED_FACTOR * max(first_loss, chance)
            if scores and scores.metrics["loss"] <= limit:
                return
            if (loss := self._run(sample, lambda: False, predicts=False)[0]) <= limit:
                return
        raise Diverged(
            f"The training loss rose from {first_loss:.3g} to {loss:.3g}, where chance would give {chance:.3g}. "
            "Lower training.learningRate."
        )

    def _generate(
        self, rows: ArrowDataset[Row], generator: Generator, wants_stop: Callable[[], bool]
    ) -> dict[int, list[int] | None]:
        """By row. The prompts are the rows' own tokens, so they are the same in every attempt."""
        asked = [index for index, offsets in enumerate(rows.values("offsets")) if offsets]
        own, answers = asked[self.world.rank :: self.world.size], dict[int, list[int] | None]()
        log.info("Generating %d answers of at most %d tokens", len(asked), generator.max_new_tokens)
        if lacking := len(self.data.eval_examples) - len(asked):
            log.warning("%d examples count as wrong, since their last answer was cut off or they are left out", lacking)
        with self.placed.in_lockstep():
            for chunk in chunks(own):
                prompts = [row.input_ids[: row.offsets[0]] for row in rows.select(np.array(chunk))]
                answers |= zip(chunk, generator.answers(prompts, wants_stop), strict=True)
        parts, stops = zip(*self.world.gather((answers, wants_stop())), strict=True)
        if any(stops):
            raise Stopped
        return {row: answer for part in parts for row, answer in part.items()}

    def _run(
        self, rows: ArrowDataset[Row], wants_stop: Callable[[], bool], *, predicts: bool = True
    ) -> tuple[float, list[Any]]:
        """Returns the mean loss, and each row's prediction."""
        with self.placed.in_lockstep():
            own = list(self._score_own_rows(rows, wants_stop, predicts=predicts))
        parts = [part for of_rank in self.world.gather(own) for part in of_rank]
        by_row = {index: prediction for _, _, predictions in parts for index, prediction in predictions.items()}
        if len(by_row) < len(rows):
            raise Stopped
        predictions, sums = [by_row[index] for index in range(len(rows))], [part[:2] for part in parts]
        if isinstance(task := self.data.task, WholeBatchTask):
            sums = list(_whole_batch_losses(task, rows, predictions))
        return math.fsum(total for total, _ in sums) / (math.fsum(count for _, count in sums) or 1), predictions

    def _score_own_rows(
        self, rows: ArrowDataset[Row], wants_stop: Callable[[], bool], *, predicts: bool
    ) -> Iterator[tuple[float, float, dict[int, Any]]]:
        """Yields each micro-batch's loss as a sum and a count, and its predictions by row."""
        task, world = self.data.task, self.world
        is_whole = isinstance(task, WholeBatchTask)
        own = partition_by_tokens(np.arange(len(rows)), rows.numbers("length"), world.size)[world.rank]
        done, logged = 0, time.monotonic()
        for chunk in chunks(own):
            for batch, output in infer(self.batcher, Batch(rows.take(chunk), world.device)):
                if wants_stop():
                    return
                found = task.predict(output, batch) if predicts or is_whole else [None] * len(batch)
                loss = (0.0, 0.0) if is_whole else (float(task.loss_sum(output, batch)), task.loss_count(batch))
                yield *loss, dict(zip(own[done : done + len(batch)], found, strict=True))
                done += len(batch)
            if time.monotonic() - logged > _LOG_SECONDS and done < len(own):
                logged = time.monotonic()
                log.info("Evaluated %d%% of the rows", 100 * done / len(own))


def _whole_batch_losses(
    task: WholeBatchTask[Any, Any], rows: ArrowDataset[Row], vectors: list[Any]
) -> Iterator[tuple[float, float]]:
    """In batches of neighbouring examples, whatever the ranks and the micro-batches were."""
    for start, end in itertools.pairwise([*example_bounds(rows)[:-1:_EXAMPLES_COMPARED].tolist(), len(rows)]):
        heartbeat.beat()
        batch = Batch(rows.take(range(start, end)), torch.device("cpu"))
        yield float(task.whole_loss_sum(torch.from_numpy(np.stack(vectors[start:end])), batch)), task.loss_count(batch)


def by_example(owners: Iterable[int], predictions: Iterable[Any], count: int) -> list[list[Any]]:
    """`owners` has each row's example."""
    grouped: list[list[Any]] = [[] for _ in range(count)]
    for example, prediction in zip(owners, predictions, strict=True):
        grouped[example].append(prediction)
    return grouped


def rounded(value: float) -> float:
    """To six decimals, or six digits if that is more, as for the squared error of small numbers."""
    return round(value, 6) if abs(value) >= 0.1 else float(f"{value:.6g}")


@torch.no_grad()
def infer(batcher: MicroBatcher, batch: Batch) -> Iterator[tuple[Batch, Any]]:
    """Yields each micro-batch with the model's output. It runs in fp32, unless frozen weights are in less."""
    model, dtype = batcher.model.eval(), batcher.plan.frozen_dtype
    while len(batch):
        heartbeat.beat()
        micro_batch = next(batcher.split(batch))
        try:
            with autocast(batcher.device, dtype):
                output = model(micro_batch)
        except RuntimeError as error:
            if not batcher.is_out_of_gpu_memory(error):
                raise
            # Freeing the CUDA graphs of training may be enough, and leaves the micro-batches as large as they are.
            if not (model.release_memory() or batcher.shrink([micro_batch])):
                raise
            if batcher.plan.is_sharded:  # the other ranks are in the middle of this pass
                raise NeedsSmallerMicroBatches(batcher.limit) from None
            continue
        if dtype != torch.float32 and not isinstance(output, TokenLosses):
            output = type(output)(**{name: values.float() for name, values in results_of(output).items()})
        yield micro_batch, output
        batch = batch[len(micro_batch) :]
