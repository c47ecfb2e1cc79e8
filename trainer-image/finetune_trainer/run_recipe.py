"""A recipe from start to end, as every rank runs it."""

import logging
from pathlib import Path

import torch

from finetune_api.recipe import Recipe
from finetune_api.status import Result
from finetune_trainer import models, output
from finetune_trainer.data.examples import load_examples
from finetune_trainer.data.rows import encode_rows
from finetune_trainer.mailbox import Mailbox
from finetune_trainer.tasks import TASKS
from finetune_trainer.training.batches import Schedule
from finetune_trainer.training.evaluation import evaluate
from finetune_trainer.training.loop import train
from finetune_trainer.training.meter import Meter
from finetune_trainer.training.world import World

log = logging.getLogger(__name__)


def run_recipe(recipe: Recipe, destination: str | None, world: World, mailbox: Mailbox) -> None:
    settings = recipe.training
    folder = Path(destination).absolute() if destination else None
    if folder and world.is_first:
        output.check_usable(folder, recipe.model)
    scratch = mailbox.folder / f"rank-{world.rank}"
    scratch.mkdir()

    task_type = TASKS[recipe.task]
    examples = load_examples(recipe.data, task_type.reader, settings.seed, scratch)
    source = models.open_source(recipe.model, recipe.revision)
    max_length = source.fit_length(settings.max_length, task_type.default_max_length)
    task = task_type.for_recipe(recipe, examples, source.tokenizer, max_length)
    train_rows = encode_rows(task, examples.train, scratch / "train-rows.arrow", "training")
    eval_rows = encode_rows(task, examples.eval, scratch / "eval-rows.arrow", "evaluation")

    torch.manual_seed(settings.seed)  # for the new head
    model = source.load(task, settings.dropout).to(world.device)
    schedule = Schedule.for_settings(len(train_rows), settings)
    meter = Meter(
        schedule, len(examples.train), settings.log_every_steps, mailbox.post_progress if world.is_first else None
    )
    log.info("Training for %d steps on %s", schedule.total_steps, world)
    train(model, task, train_rows, schedule, settings, world, meter)
    train_seconds = meter.seconds

    scores = evaluate(model, task, examples.eval, eval_rows, settings.micro_batch_size, world)
    if world.is_first:
        if folder:
            output.export(folder, model, task, examples.eval, scores)
        mailbox.post_result(
            Result(
                model=str(folder / output.MODEL_FOLDER) if folder else None,
                metrics=scores.metrics if scores else None,
                train_examples=len(examples.train),
                eval_examples=len(examples.eval),
                train_seconds=round(train_seconds, 2),
            )
        )
    world.barrier()
