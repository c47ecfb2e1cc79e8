"""A recipe from start to end, as every rank runs it. Only rank 0 reads the data and touches the output."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.names import MODEL_FOLDER
from finetune_api.recipe import Recipe
from finetune_api.status import Progress, Result
from finetune_trainer.checkpoints.manager import CheckpointManager, fingerprint_of
from finetune_trainer.checkpoints.store import CheckpointStore
from finetune_trainer.data import locations
from finetune_trainer.export.model import HISTORY, PLOT, PREDICTIONS, Report, write_export
from finetune_trainer.export.output import RunOutput, check_output, prefixed
from finetune_trainer.models.loading import LoadedModel, ModelLocation, ModelSource, open_source
from finetune_trainer.models.packing.model import maybe_pack
from finetune_trainer.runtime.channel import HandlesStop, RunResult, StopRequested, WorkerChannel
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import FinalError
from finetune_trainer.storage import open_storage, run_record
from finetune_trainer.storage.base import Storage
from finetune_trainer.storage.cache import Cache
from finetune_trainer.storage.lock import OutputLock, Writer
from finetune_trainer.storage.model_download import download_model
from finetune_trainer.training import preparation
from finetune_trainer.training.evaluation import Evaluator
from finetune_trainer.training.metrics_logger import MetricsLogger
from finetune_trainer.training.preparation import PreparedData
from finetune_trainer.training.sampler import BatchSampler
from finetune_trainer.training.train_step import TrainStep, agree_on_precision
from finetune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)

# Without a cacheDir, the tokenised data is kept here for a restart, until the job ends.
_CACHE_IN_OUTPUT = ".cache-of-this-run"


@dataclass(frozen=True)
class RunConfig:
    """What the job asks of this attempt."""

    recipe: Recipe
    output: Path | str | None
    """A folder, or a bucket URL."""
    writer: Writer
    run_id: str | None = None
    overwrite: bool = False


def run_recipe(config: RunConfig, world: World, channel: WorkerChannel) -> None:
    folder = open_storage(config.output) if config.output else None
    if folder and world.is_rank_zero:
        with _locked(folder, config, channel) as fenced:
            _run(config, fenced, world, channel)
    else:
        _run(config, folder, world, channel)
    world.barrier()


@contextlib.contextmanager
def _locked(folder: Storage, config: RunConfig, channel: WorkerChannel) -> Iterator[Storage]:
    def remove_cache() -> None:
        if folder.local_path:
            shutil.rmtree(folder.local_path / _CACHE_IN_OUTPUT, ignore_errors=True)

    check_output(folder, config.recipe.model)
    lock = OutputLock(folder, config.writer)
    with lock.held(lambda: channel.has(StopRequested)):
        folder.remove_drafts()
        try:
            yield lock.folder
        except FinalError:
            remove_cache()
            raise
        remove_cache()


def _run(config: RunConfig, folder: Storage | None, world: World, channel: WorkerChannel) -> None:
    recipe, settings = config.recipe, config.recipe.training
    data, loaded = _load(recipe, folder, world, channel.folder / "prepared")
    sampler = BatchSampler.for_settings(len(data.train_rows), settings)
    counts = Result(train_examples=data.summary.train_examples, eval_examples=len(data.eval_examples))

    store = CheckpointStore(folder) if folder else None
    fingerprint: JsonObject = {}
    output = stored = None
    if folder and store and world.is_rank_zero:
        fingerprint = fingerprint_of(settings, loaded.fingerprint() | data.fingerprint(settings), sampler.total_steps)
        output = RunOutput(folder, store, _record_of(config, data, fingerprint), overwrite=config.overwrite)
        writes = [PREDICTIONS] * bool(len(data.eval_rows)) + [HISTORY, PLOT] * bool(sampler.total_steps)
        stored = output.begin(writes, lambda model: counts.replace(metrics=_score_export(model, recipe, data, world)))
    if stored:
        # Early stopping can end a run sooner, and then only the last checkpoint says when.
        step = (store and settings.early_stopping_patience and store.latest_step) or sampler.total_steps
        channel.send_progress(
            Progress(step=step, total_steps=sampler.total_steps, epoch=step / sampler.steps_per_epoch)
        )
        channel.send(RunResult(result=stored, is_stored=True))
    if world.broadcast_object(lambda: stored is not None):
        return

    precision = agree_on_precision(settings.precision, world)
    model = maybe_pack(loaded.model.to(world.device))
    train_step = TrainStep(loaded.model, model, data.task, data.train_rows, sampler, settings, precision, world)
    train_step.wrap_in_ddp()
    metrics = MetricsLogger(sampler, data.summary.train_examples, settings.log_every_steps, channel, world)
    checkpoints = CheckpointManager(store, fingerprint, train_step, settings, world, metrics.log_checkpoint)
    evaluator = Evaluator(model, data, settings.micro_batch_size, world) if len(data.eval_rows) else None
    trainer = Trainer(train_step, evaluator, checkpoints, metrics, sampler, settings, world, channel)
    trainer.resume()
    channel.send(HandlesStop())
    step, scores = trainer.train()

    result = counts.replace(
        model=str(folder / MODEL_FOLDER) if folder else None,
        metrics=scores.metrics if scores else None,
        step=step,
        train_seconds=round(trainer.history.train_seconds, 2),
    )
    if output:
        with output.publishing(result) as draft:
            report = Report(recipe, data, sampler.steps_per_epoch, trainer.history, step, scores)
            write_export(draft, loaded.model, report)
    if world.is_rank_zero:
        channel.send(RunResult(result=result))


def _record_of(config: RunConfig, data: PreparedData, fingerprint: JsonObject) -> run_record.RunRecord:
    """Its settings are those that a checkpoint must match, and those that only shape the export."""
    training = config.recipe.training
    selection = {"evalEverySteps": training.eval_every_steps, "earlyStoppingPatience": training.early_stopping_patience}
    groups = {"export": data.summary.task_settings, "training": selection if training.best_metric else {}}
    evaluated = preparation.digest_of(data.eval_examples, data.task.reader.example.schema.names)
    return run_record.RunRecord(
        format_version=run_record.FORMAT_VERSION,
        job=config.writer.job,
        uid=config.writer.uid,
        run_id=config.run_id,
        settings=fingerprint | {"evalExamples": evaluated} | prefixed(groups),
    )


def _score_export(folder: Path, recipe: Recipe, data: PreparedData, world: World) -> dict[str, float] | None:
    """Runs on rank 0 alone."""
    if not len(data.eval_rows):
        return None
    loaded = open_source(ModelLocation(str(folder), trust_remote_code=recipe.trust_remote_code)).load(data.task)
    model, alone = maybe_pack(loaded.model.to(world.device)), World(0, 1, world.device)
    return Evaluator(model, data, recipe.training.micro_batch_size, alone).evaluate(lambda: False).metrics


def _load(recipe: Recipe, output: Storage | None, world: World, folder: Path) -> tuple[PreparedData, LoadedModel]:
    """Rank 0 prepares the data in `folder` and sends it to the other nodes. Every rank loads the model."""
    downloads = Cache(Path(recipe.data.cache_dir) if recipe.data.cache_dir else None)
    location = ModelLocation(recipe.model, recipe.revision, recipe.trust_remote_code)
    folder.mkdir(exist_ok=True)
    if is_bucket_url(recipe.model):
        location = replace(location, copy=_broadcast_model(recipe.model, world, folder.with_name("pretrained")))

    def load(source: ModelSource) -> tuple[PreparedData, LoadedModel]:
        data = PreparedData.open(folder, recipe.task, source.tokenizer)
        torch.manual_seed(recipe.training.seed)  # for the new head
        return data, source.load(data.task, recipe.training.dropout, only_evaluates=recipe.training.only_evaluates)

    if not world.is_rank_zero:
        world.broadcast_files(folder)
        copy: Path | None = world.broadcast_object(lambda: None) if downloads.root else None
        return load(open_source(replace(location, copy=copy) if copy and copy.exists() else location))

    with locations.downloads(folder.parent) as scratch:
        files = preparation.find_files(recipe, downloads, output, scratch)
        source = open_source(replace(location, copy=location.copy or location.find_copy(downloads)))
        mounted = output.local_path if output else None
        cache = Cache(mounted / _CACHE_IN_OUTPUT) if mounted and not downloads.root else downloads
        preparation.prepare(recipe, files, source, cache, folder)
    world.broadcast_files(folder)
    ready = load(source)
    if downloads.root:  # the other ranks wait for this copy, so that the hub is asked only once
        world.broadcast_object(lambda: source.location.keep_copy(downloads))
    return ready


def _broadcast_model(url: str, world: World, folder: Path) -> Path:
    """One download serves all nodes, so they cannot get different versions."""
    folder.mkdir(exist_ok=True)
    if world.is_rank_zero:
        log.info("Downloading %s", url)
        download_model(url, folder, with_subfolders=False)
    world.broadcast_files(folder)
    return folder
