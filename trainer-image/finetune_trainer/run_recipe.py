"""A recipe from start to end, as every rank runs it. Only rank 0 reads the data and touches the output."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.names import MODEL_FOLDER
from finetune_api.recipe import Recipe
from finetune_api.status import JobWarning, Progress, Result
from finetune_trainer.checkpoints.manager import CheckpointManager, differences, fingerprint_of
from finetune_trainer.checkpoints.store import CheckpointStore
from finetune_trainer.data import locations
from finetune_trainer.data.columns import shown
from finetune_trainer.data.fitness import warning
from finetune_trainer.export.model import HISTORY, PLOT, PREDICTIONS, Report, write_export
from finetune_trainer.export.output import RunOutput, check_output, prefixed
from finetune_trainer.models.loading import LoadedModel, load_model
from finetune_trainer.models.packing.model import batch_model
from finetune_trainer.models.source import ModelLocation, ModelSource, open_source
from finetune_trainer.runtime.channel import HandlesStop, RunResult, RunWarnings, StopRequested, WorkerChannel
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import FinalError, InvalidInput
from finetune_trainer.storage import open_storage, run_record
from finetune_trainer.storage.base import Storage
from finetune_trainer.storage.cache import Cache
from finetune_trainer.storage.hub import Downloads
from finetune_trainer.storage.lock import OutputLock, Writer
from finetune_trainer.storage.model_download import download_model
from finetune_trainer.storage.volume import inherit_privacy, restoring_umask
from finetune_trainer.training import preparation
from finetune_trainer.training.evaluation import Evaluator
from finetune_trainer.training.metrics_logger import MetricsLogger
from finetune_trainer.training.micro_batches import MicroBatcher
from finetune_trainer.training.origin import Origin
from finetune_trainer.training.preparation import PreparedData
from finetune_trainer.training.sampler import BatchSampler
from finetune_trainer.training.train_step import DTYPES, TrainStep, agree_on_precision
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
    with restoring_umask():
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
    store = CheckpointStore(folder) if folder else None
    origin = (
        _origin_of(config, folder, store, world, channel.folder)
        if folder and store and world.is_rank_zero
        else Origin()
    )
    data, loaded = _load(recipe, origin, folder, world, channel.folder / "prepared")
    sampler = BatchSampler.for_settings(len(data.train_rows), settings)
    counts = Result(train_examples=data.summary.train_examples, eval_examples=len(data.eval_examples))
    if (positive := data.task.positive_label) is not None and len(data.eval_rows):
        counts = counts.replace(positive_label=shown(positive))

    fingerprint: JsonObject = {}
    output = stored = None
    if folder and store and world.is_rank_zero:
        fingerprint = _fingerprint(recipe, data, loaded) | origin.fingerprint()
        output = RunOutput(folder, store, _record_of(config, data, fingerprint), overwrite=config.overwrite)
        writes = [PREDICTIONS] * bool(len(data.eval_rows)) + [HISTORY, PLOT] * bool(sampler.total_steps)
        stored = output.begin(writes, lambda model: counts.replace(metrics=_score_export(model, recipe, data, world)))
    warnings = (output and output.stored_warnings) or data.summary.warnings
    _warn(warnings, [], world, channel)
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
    model = batch_model(loaded.model.to(world.device), data.task, DTYPES[precision])
    train_step = TrainStep(loaded.model, model, data.task, data.train_rows, sampler, settings, precision, world)
    train_step.wrap_in_ddp()
    metrics = MetricsLogger(sampler, data.summary.train_examples, settings.log_every_steps, channel, world)
    checkpoints = CheckpointManager(store, fingerprint, train_step, settings, world, metrics.log_checkpoint)
    evaluator = Evaluator(MicroBatcher(model, world.device, settings.micro_batch_size), data, world)
    trainer = Trainer(train_step, evaluator, checkpoints, metrics, sampler, settings, world, channel)
    trainer.resume()
    channel.send(HandlesStop())
    step, scores = trainer.train()
    if (best := trainer.history.best_step(settings.best_metric)) not in (None, step):
        message = (
            f"Step {best} scored better, but its checkpoint is gone or damaged, so this is the model of step {step}."
        )
        warnings = _warn(
            [warning("BestModelLost", f"{message} Train again in another output.")], warnings, world, channel
        )
    if scores and (baseline := data.task.compare_with_baseline(data.eval_examples, scores.metrics)):
        warnings = _warn([baseline], warnings, world, channel)

    result = counts.replace(
        model=str(folder / MODEL_FOLDER) if folder else None,
        metrics=scores.metrics if scores else None,
        step=step,
        train_seconds=round(trainer.history.train_seconds, 2),
    )
    if output:
        with output.publishing(result, warnings) as draft:
            report = Report(recipe, data, sampler.steps_per_epoch, trainer.history, step, scores, warnings)
            write_export(draft, loaded.model, report)
    if world.is_rank_zero:
        channel.send(RunResult(result=result))


def _warn(
    new: Sequence[JobWarning], earlier: Sequence[JobWarning], world: World, channel: WorkerChannel
) -> list[JobWarning]:
    """Returns all of them, the new ones first, since a pod's report may have room for only some."""
    if world.is_rank_zero and new:
        for one in new:
            log.warning("%s: %s", one.reason, one.message)
        channel.send(RunWarnings(warnings=[*new, *earlier]))
    return [*new, *earlier]


def _fingerprint(recipe: Recipe, data: PreparedData, loaded: LoadedModel) -> JsonObject:
    steps = BatchSampler.for_settings(len(data.train_rows), recipe.training).total_steps
    return fingerprint_of(recipe.training, loaded.fingerprint() | data.fingerprint(recipe.training), steps)


def _origin_of(config: RunConfig, folder: Storage, store: CheckpointStore, world: World, scratch: Path) -> Origin:
    """That of the checkpoints, if this job is to go on with them. Runs on rank 0 alone."""
    store.scan()
    if not store.fingerprints:
        return Origin()
    stored, record = store.fingerprints[max(store.fingerprints)], run_record.read_record(folder)
    origin = Origin.of(stored)
    if record and record.result and not differences(stored, record.settings):
        is_same_run = (record.uid, record.run_id) == (config.writer.uid, config.run_id) and not config.overwrite
        origin = origin if is_same_run else Origin(origin.legacy)
    if not config.overwrite or origin == Origin():
        return origin
    # Checkpoints of other settings are about to be removed, and the new run must inherit nothing from them.
    with tempfile.TemporaryDirectory(dir=scratch) as trial, contextlib.suppress(InvalidInput):
        data, loaded = _load(config.recipe, origin, folder, World(0, 1, world.device), Path(trial, "prepared"))
        if not differences(stored, _fingerprint(config.recipe, data, loaded)):
            return origin
    return Origin()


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
    loaded = load_model(open_source(ModelLocation(str(folder), trust_remote_code=recipe.trust_remote_code)), data.task)
    model, alone = batch_model(loaded.model.to(world.device), data.task), World(0, 1, world.device)
    batcher = MicroBatcher(model, world.device, recipe.training.micro_batch_size)
    return Evaluator(batcher, data, alone).evaluate(lambda: False).metrics


def _load(
    recipe: Recipe, origin: Origin, output: Storage | None, world: World, folder: Path
) -> tuple[PreparedData, LoadedModel]:
    """Rank 0 prepares the data in `folder` and sends it to the other nodes. Every rank loads the model.

    Rank 0's `origin` gains the commits that it resolves.
    """
    shared = Cache(Path(recipe.data.cache_dir) if recipe.data.cache_dir else None)
    downloads = Downloads(shared, origin.commits, origin.legacy)
    location = ModelLocation(recipe.model, recipe.revision, recipe.trust_remote_code)
    folder.mkdir(exist_ok=True)
    if is_bucket_url(recipe.model):
        location = replace(location, copy=_broadcast_model(recipe.model, world, folder.with_name("pretrained")))

    def load(source: ModelSource) -> tuple[PreparedData, LoadedModel]:
        data = PreparedData.open(folder, recipe.task, source.tokenizer)
        torch.manual_seed(recipe.training.seed)  # for the new head
        loaded = load_model(source, data.task, data.summary.head_rows, recipe.training.dropout)
        if recipe.training.only_evaluates and loaded.untrained_weights:
            raise InvalidInput(
                f"{recipe.model} has no trained head for {recipe.task} (it lacks {min(loaded.untrained_weights)}), "
                "so its scores would be chance. Train it first."
            )
        return data, loaded

    if not world.is_rank_zero:
        world.broadcast_files(folder)
        pinned: ModelLocation = world.broadcast_object(lambda: location)
        copy = location.copy or (pinned.copy if pinned.copy and pinned.copy.exists() else None)
        return load(open_source(replace(pinned, copy=copy)))

    with locations.downloads(folder.parent) as scratch:
        files = preparation.find_files(recipe, downloads, output, scratch)
        source = open_source(location.resolved(downloads), legacy=origin.legacy)
        given = recipe.data.train, recipe.data.eval
        inherit_privacy(
            path
            for paths, place in zip(files.values(), given, strict=False)
            if "://" not in str(place)
            for path in paths
        )
        mounted = output.local_path if output else None
        cache = Cache(mounted / _CACHE_IN_OUTPUT) if mounted and not shared.root else shared
        preparation.prepare(recipe, files, source, cache, folder, legacy=origin.legacy)
    world.broadcast_files(folder)
    ready = (
        load(source) if shared.root else None
    )  # the other ranks wait for its copy, so that the hub is asked only once
    world.broadcast_object(lambda: source.location.keep_copy(downloads))
    return ready or load(source)


def _broadcast_model(url: str, world: World, folder: Path) -> Path:
    """One download serves all nodes, so they cannot get different versions."""
    folder.mkdir(exist_ok=True)
    if world.is_rank_zero:
        log.info("Downloading %s", url)
        download_model(url, folder, with_subfolders=False)
    world.broadcast_files(folder)
    return folder
