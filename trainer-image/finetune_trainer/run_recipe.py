"""A recipe from start to end, as every rank runs it. The first rank alone touches the data and the output."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from finetune_api.base import is_bucket_url
from finetune_api.names import MODEL_FOLDER
from finetune_api.recipe import Recipe
from finetune_api.status import Result
from finetune_trainer.checkpoints.fingerprint import fingerprint
from finetune_trainer.checkpoints.manager import Keeper
from finetune_trainer.checkpoints.store import Shelf
from finetune_trainer.data import bucket_data
from finetune_trainer.export import export
from finetune_trainer.export.report import Report
from finetune_trainer.models import loading as models
from finetune_trainer.models.packing.choice import maybe_pack
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import FinalError
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.storage.cache import Cache
from finetune_trainer.storage.lock import OutputLock, Writer
from finetune_trainer.storage.transfer import download_model
from finetune_trainer.training import preparation
from finetune_trainer.training.evaluation import evaluate
from finetune_trainer.training.metrics_logger import MetricsLogger
from finetune_trainer.training.precision import agree_on_precision
from finetune_trainer.training.preparation import Prepared
from finetune_trainer.training.sampler import BatchSampler
from finetune_trainer.training.train_step import TrainStep
from finetune_trainer.training.trainer import Loop

log = logging.getLogger(__name__)

# Without a cacheDir, the tokenised data waits here for a restart, until the job ends.
_CACHE_IN_OUTPUT = ".cache-of-this-run"


@dataclass(frozen=True)
class RunConfig:
    recipe: Recipe
    output: Path | str | None
    """A folder, or a bucket URL."""
    writer: Writer


def run_recipe(order: RunConfig, world: World, channel: WorkerChannel) -> None:
    if order.output and world.is_rank_zero:
        output = Bucket.at(str(order.output)) if is_bucket_url(str(order.output)) else Path(order.output).absolute()
        export.check_usable(output, order.recipe.model)
        claim = OutputLock(output, order.writer)
        tidying = _tidying(output) if isinstance(output, Path) else contextlib.nullcontext()
        with claim.held(channel.is_stop_requested), tidying:
            _run(order.recipe, claim, world, channel)
    else:
        _run(order.recipe, None, world, channel)
    world.barrier()


@contextlib.contextmanager
def _tidying(output: Path) -> Iterator[None]:
    export.remove_drafts(output)
    try:
        yield
    except FinalError:
        shutil.rmtree(output / _CACHE_IN_OUTPUT, ignore_errors=True)
        raise
    shutil.rmtree(output / _CACHE_IN_OUTPUT, ignore_errors=True)


def _run(recipe: Recipe, claim: OutputLock | None, world: World, channel: WorkerChannel) -> None:
    settings, in_transit = recipe.training, channel.folder / "in-transit"
    data, loaded = _set_up(recipe, claim, world, channel.folder / "prepared")
    schedule = BatchSampler.for_settings(len(data.train_rows), settings)
    shelf = (
        Shelf(claim, fingerprint(recipe, data, loaded.digest(), schedule.total_steps), in_transit) if claim else None
    )
    precision = agree_on_precision(settings.precision, world)
    model = loaded.model.to(world.device)
    fastest = maybe_pack(model)
    learner = TrainStep(model, fastest, data.task, data.train_rows, schedule, settings, precision, world)
    meter = MetricsLogger(
        schedule, data.summary.train_examples, settings.log_every_steps, channel if world.is_rank_zero else None
    )
    keeper = Keeper(shelf, learner, settings, meter, world)
    history, wants_stop = keeper.history, channel.is_stop_requested
    score = functools.partial(
        evaluate, fastest, data.task, data.eval_examples, data.eval_rows, settings.micro_batch_size, world, wants_stop
    )

    if history.step < schedule.total_steps:
        log.info("Training for %d steps in %s, on %s", schedule.total_steps, precision, world)
    channel.post_training()
    meter.start(history)
    loop = Loop(learner, history, schedule, settings, keeper, meter, score if len(data.eval_rows) else None, wants_stop)
    step, scores = loop.run()
    meter.finish()

    if claim:
        export.export(claim, model, Report(recipe, data, schedule, precision, history, step, scores), in_transit)
    if world.is_rank_zero:
        result = Result(
            model=str(claim.folder / MODEL_FOLDER) if claim else None,
            metrics=scores.metrics if scores else None,
            step=step,
            train_examples=data.summary.train_examples,
            eval_examples=len(data.eval_examples),
            train_seconds=round(history.train_seconds, 2),
        )
        channel.post_result(result)


def _set_up(recipe: Recipe, claim: OutputLock | None, world: World, folder: Path) -> tuple[Prepared, models.Loaded]:
    downloads = Cache(Path(recipe.data.cache_dir) if recipe.data.cache_dir else None)
    origin = models.Origin(recipe.model, recipe.revision, recipe.trust_remote_code)
    folder.mkdir(exist_ok=True)
    if is_bucket_url(recipe.model):
        origin = replace(origin, copy=_share_model(recipe.model, world, folder.with_name("pretrained")))

    def load(source: models.Source) -> tuple[Prepared, models.Loaded]:
        data = Prepared.open(folder, recipe.task, source.tokenizer)
        torch.manual_seed(recipe.training.seed)  # for the new head
        return data, source.load(data.task, recipe.training.dropout, only_evaluates=recipe.training.only_evaluates)

    if not world.is_rank_zero:
        world.broadcast_files(folder)
        copy: Path | None = world.broadcast_object(lambda: None) if downloads.root else None
        return load(models.open_source(replace(origin, copy=copy) if copy and copy.exists() else origin))

    output = claim.folder if claim else None
    with bucket_data.downloads(folder.parent) as scratch:
        files = preparation.find_files(recipe, downloads, output, scratch)
        source = models.open_source(replace(origin, copy=origin.copy or origin.find_copy(downloads)))
        cache = Cache(output / _CACHE_IN_OUTPUT) if isinstance(output, Path) and not downloads.root else downloads
        preparation.prepare(recipe, files, source, cache, folder)
    world.broadcast_files(folder)
    ready = load(source)
    if downloads.root:  # the others wait for this copy, so that the hub is asked once
        world.broadcast_object(lambda: source.origin.keep_copy(downloads))
    return ready


def _share_model(url: str, world: World, folder: Path) -> Path:
    """One download serves all nodes, which so cannot get different versions."""
    folder.mkdir(exist_ok=True)
    if world.is_rank_zero:
        log.info("Downloading %s", url)
        download_model(url, folder, with_subfolders=False)
    world.broadcast_files(folder)
    return folder
