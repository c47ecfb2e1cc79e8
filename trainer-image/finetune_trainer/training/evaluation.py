"""Scores a model. Each row counts once at any world size, and every rank gets the result."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from finetune_trainer.data.arrow_dataset import Store, chunks
from finetune_trainer.models.packing.model import PackedModel
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import Diverged, Stopped
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.tasks.task import AnyTask, Row
from finetune_trainer.training.sampler import collate, micro_batches, partition_by_tokens

log = logging.getLogger(__name__)

_LOG_SECONDS = 30


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    predictions: list[Any]
    """One for each example, in order."""


def evaluate(
    model: torch.nn.Module,
    task: AnyTask,
    examples: Store[Any],
    rows: Store[Row],
    most_rows: int | None,
    world: World,
    wants_stop: Callable[[], bool],
) -> Scores:
    log.info("Evaluating on %d examples", len(examples))
    mine = partition_by_tokens(np.arange(len(rows)), rows.numbers("length"), world.size)[world.rank]
    scored: dict[int, tuple[float, Any]] = {}
    logged = time.monotonic()
    for chunk in chunks(mine):
        results = score_rows(model, task, [rows[index] for index in chunk], most_rows, world.device)
        scored.update(zip(chunk, itertools.takewhile(lambda _: not wants_stop(), results), strict=False))
        if wants_stop():
            break
        if time.monotonic() - logged > _LOG_SECONDS and len(scored) < len(mine):
            logged = time.monotonic()
            log.info("Evaluated %d%% of the rows", 100 * len(scored) / len(mine))
    for theirs in world.gather(scored):
        scored |= theirs
    if len(scored) < len(rows):
        raise Stopped

    loss = math.fsum(row_loss for row_loss, _ in scored.values()) / len(rows)
    if not math.isfinite(loss):
        raise Diverged("The evaluation loss is not finite. Lower training.learningRate.")
    guesses: list[list[Any]] = [[] for _ in range(len(examples))]
    for index, example in enumerate(rows.values("example")):
        guesses[example].append(scored[index][1])
    predictions = [task.describe(*pair)["prediction"] for pair in zip(examples, guesses, strict=True)]
    metrics = {"loss": loss} | task.metrics(examples, predictions)
    log.info(", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
    return Scores({name: round(value, 6) for name, value in metrics.items()}, predictions)


@torch.inference_mode()
def score_rows(
    model: torch.nn.Module, task: AnyTask, rows: Sequence[Row], most_rows: int | None, device: torch.device
) -> Iterator[tuple[float, Any]]:
    """Yields each row's loss and guess. It computes in fp32, so the scores are those of the exported model."""
    model.eval()
    for part in micro_batches(rows, most_rows, device, are_packed=isinstance(model, PackedModel)):
        batch = collate(part, task.tokenizer.pad_token_id, device)
        heartbeat.beat()
        output = model(**batch.inputs)
        yield from zip(task.losses(output, batch).tolist(), task.guesses(output, batch), strict=True)
