"""The training loop."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from finetune_api.recipe import Training
from finetune_trainer.data.store import Store
from finetune_trainer.errors import Diverged
from finetune_trainer.tasks.task import AnyTask, Row
from finetune_trainer.training.batches import Schedule, collate, micro_batches, share_out
from finetune_trainer.training.meter import Meter
from finetune_trainer.training.optimizer import build_optimizer, learning_rate
from finetune_trainer.training.world import World


def train(
    model: torch.nn.Module,
    task: AnyTask,
    rows: Store[Row],
    schedule: Schedule,
    settings: Training,
    world: World,
    meter: Meter,
) -> None:
    optimizer = build_optimizer(model, settings)
    lengths = rows.column("length")
    if world.size > 1:
        # Some encoders carry parameters that no task uses.
        model = DistributedDataParallel(model, find_unused_parameters=True)
    model.train()
    meter.start()
    for step in range(schedule.total_steps):
        torch.manual_seed(int(np.random.SeedSequence([settings.seed, step, world.rank]).generate_state(1)[0]))
        chosen = schedule.rows_of(step)
        mine = [rows[index] for index in share_out(chosen, lengths, world.size)[world.rank]]
        # DDP averages over the ranks, and the gradient must be the mean over the step's rows.
        weight = world.size / len(chosen)
        # A rank with no rows still has to take part in the sum.
        passes, weight = (mine, weight) if mine else ([rows[chosen[0]]], 0.0)
        loss = world.total(_backward(model, task, passes, weight, settings, world)) / world.size

        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm or math.inf)
        if not math.isfinite(loss + float(norm)):
            raise Diverged(f"The loss or its gradient is not finite at step {step + 1}. Lower training.learningRate.")
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, schedule.total_steps, settings)
        optimizer.step()
        optimizer.zero_grad()
        meter.finish_step(step + 1, len(chosen), loss)
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise Diverged(f"The weights are not finite after step {schedule.total_steps}. Lower training.learningRate.")


def _backward(
    model: torch.nn.Module, task: AnyTask, rows: Sequence[Row], weight: float, settings: Training, world: World
) -> torch.Tensor:
    """Accumulates the gradient of the rows' weighted losses, and returns their sum."""
    total = torch.zeros((), device=world.device)
    parts = list(micro_batches(rows, settings.micro_batch_size, world.device))
    for number, part in enumerate(parts, 1):
        with contextlib.ExitStack() as stack:
            if isinstance(model, DistributedDataParallel) and number < len(parts):
                stack.enter_context(model.no_sync())
            batch = collate(part, task.tokenizer.pad_token_id, world.device)
            loss = task.losses(model(**batch.inputs), batch).sum() * weight
            loss.backward()
        total += loss.detach()
    return total
