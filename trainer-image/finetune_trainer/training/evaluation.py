"""Scores a model on the evaluation data. Each row counts once at any world size, and every rank gets the result."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from finetune_api.status import metric_title
from finetune_trainer.data.arrow_dataset import chunks
from finetune_trainer.data.columns import shown
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import Diverged, Stopped
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.tasks.batch import Batch
from finetune_trainer.training.micro_batches import MicroBatcher
from finetune_trainer.training.preparation import PreparedData
from finetune_trainer.training.sampler import partition_by_tokens

log = logging.getLogger(__name__)

_LOG_SECONDS = 30
# A model has diverged at this many times its first loss and that of chance.
_DIVERGED_FACTOR = 2
# A few rows clear most models, and many must confirm a suspicion.
_ROWS_FOR_DIVERGENCE = (32, 512)


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    predictions: list[Any]
    """One for each example, in order."""


@dataclass(frozen=True)
class Evaluator:
    """Splits the evaluation rows over the ranks, and gathers their losses and predictions."""

    batcher: MicroBatcher
    data: PreparedData
    world: World

    def evaluate(self, wants_stop: Callable[[], bool]) -> Scores:
        """All ranks must call this. If any of them wants to stop, all raise Stopped."""
        task, examples, rows = self.data.task, self.data.eval_examples, self.data.eval_rows
        log.info("Evaluating on %d examples", len(examples))
        parts = [part for of_rank in self.world.gather(list(self._score_own_rows(wants_stop))) for part in of_rank]
        by_row = {index: prediction for _, _, predictions in parts for index, prediction in predictions.items()}
        if len(by_row) < len(rows):
            raise Stopped

        loss = math.fsum(total for total, _, _ in parts) / (math.fsum(count for _, count, _ in parts) or 1)
        if not math.isfinite(loss):
            raise Diverged("The evaluation loss is not finite. Lower training.learningRate.")
        by_example: list[list[Any]] = [[] for _ in range(len(examples))]
        for index, example in enumerate(rows.values("example")):
            by_example[example].append(by_row[index])
        predictions = [task.decode(*pair)["prediction"] for pair in zip(examples, by_example, strict=True)]
        metrics = {"loss": loss} | task.metrics(examples, predictions)
        positive = task.positive_label and shown(task.positive_label)
        log.info("%s", ", ".join(f"{metric_title(name, positive)} {value:.4f}" for name, value in metrics.items()))
        return Scores({name: round(value, 6) for name, value in metrics.items()}, predictions)

    @property
    def has_rows(self) -> bool:
        return len(self.data.eval_rows) > 0

    def check_for_divergence(self, first_loss: float, scores: Scores | None) -> None:
        """All ranks must call this. Training rows decide, since overfitting alone can double the evaluation loss."""
        task, rows, world = self.data.task, self.data.train_rows, self.world
        for count in _ROWS_FOR_DIVERGENCE:
            chosen = np.random.default_rng(0).choice(len(rows), min(count, len(rows)), replace=False).tolist()
            sample = Batch(rows.take(chosen), world.device)
            chance = task.chance_loss(sample)
            limit = _DIVERGED_FACTOR * max(first_loss, chance)
            if scores and scores.metrics["loss"] <= limit:
                return
            own = partition_by_tokens(np.arange(len(sample)), np.array(sample.lengths), world.size)[world.rank]
            outputs = infer(self.batcher, sample[own]) if own else iter(())
            total = math.fsum(float(task.loss_sum(output, batch)) for batch, output in outputs)
            if (loss := math.fsum(world.gather(total)) / task.loss_count(sample)) <= limit:
                return
        raise Diverged(
            f"The training loss rose from {first_loss:.3g} to {loss:.3g}, where chance would give {chance:.3g}. "
            "Lower training.learningRate."
        )

    def _score_own_rows(self, wants_stop: Callable[[], bool]) -> Iterator[tuple[float, float, dict[int, Any]]]:
        """Yields each micro-batch's loss as a sum and a count, and its predictions by row."""
        task, rows, world = self.data.task, self.data.eval_rows, self.world
        own = partition_by_tokens(np.arange(len(rows)), rows.numbers("length"), world.size)[world.rank]
        done, logged = 0, time.monotonic()
        for chunk in chunks(own):
            for batch, output in infer(self.batcher, Batch(rows.take(chunk), world.device)):
                if wants_stop():
                    return
                predictions = dict(zip(own[done : done + len(batch)], task.predict(output, batch), strict=True))
                yield float(task.loss_sum(output, batch)), task.loss_count(batch), predictions
                done += len(batch)
            if time.monotonic() - logged > _LOG_SECONDS and done < len(own):
                logged = time.monotonic()
                log.info("Evaluated %d%% of the rows", 100 * done / len(own))


@torch.inference_mode()
def infer(batcher: MicroBatcher, batch: Batch) -> Iterator[tuple[Batch, Any]]:
    """Yields each micro-batch with the model's output. It runs in fp32, as the exported model will."""
    model = batcher.model.eval()
    while len(batch):
        heartbeat.beat()
        micro_batch = next(batcher.split(batch))
        try:
            output = model(micro_batch)
        except RuntimeError as error:
            if not batcher.is_out_of_gpu_memory(error):
                raise
            # Freeing the CUDA graphs of training may be enough, and leaves the micro-batches as large as they are.
            if not (model.release_memory() or batcher.shrink([micro_batch])):
                raise
            continue
        yield micro_batch, output
        batch = batch[len(micro_batch) :]
