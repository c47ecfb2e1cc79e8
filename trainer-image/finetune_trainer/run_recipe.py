"""A recipe from start to end, as every rank runs it. Only rank 0 reads the data and touches the output."""

import collections
import contextlib
import functools
import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from finetune_api.base import JsonObject
from finetune_api.credentials import redacted_json
from finetune_api.names import ADAPTER_FOLDER, MODEL_FOLDER
from finetune_api.recipe import Precision, Recipe
from finetune_api.status import JobWarning, Progress, Result
from finetune_trainer.checkpoints.fingerprint import differences, fingerprint_of
from finetune_trainer.checkpoints.manager import CheckpointManager
from finetune_trainer.checkpoints.store import CheckpointStore
from finetune_trainer.data.columns import shown
from finetune_trainer.data.validation import warning
from finetune_trainer.export.checks import check_before_training
from finetune_trainer.export.model import SCORED, exported_names, send_shards, write_export
from finetune_trainer.export.output import RunOutput, check_output, prefixed
from finetune_trainer.export.provenance import provenance_of
from finetune_trainer.export.report import FinishedRun
from finetune_trainer.models.loading import LoadedModel, load_model
from finetune_trainer.models.memory import Hardware, MemoryPlan
from finetune_trainer.models.packing.model import batch_model
from finetune_trainer.models.placement import place
from finetune_trainer.models.source import ModelLocation, open_source
from finetune_trainer.runtime.channel import HandlesStop, RunResult, RunWarnings, StopRequested, WorkerChannel
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import ExplainedError, FinalError, InvalidInput
from finetune_trainer.runtime.memory import device_memory
from finetune_trainer.storage import open_storage, run_record
from finetune_trainer.storage.base import Storage
from finetune_trainer.storage.lock import OutputLock, Writer
from finetune_trainer.storage.umask import restoring_umask
from finetune_trainer.tasks.analysis import Baseline
from finetune_trainer.training import preparation
from finetune_trainer.training.evaluation import Evaluator
from finetune_trainer.training.history import History
from finetune_trainer.training.inference import Inference, scored_lines
from finetune_trainer.training.inputs import load_inputs, memory_plan
from finetune_trainer.training.kept_data import KeptData
from finetune_trainer.training.metrics_logger import MetricsLogger
from finetune_trainer.training.micro_batches import MicroBatcher
from finetune_trainer.training.origin import Origin
from finetune_trainer.training.precision import DTYPES, agree_on_precision
from finetune_trainer.training.preparation import PreparedData
from finetune_trainer.training.sampler import BatchSampler
from finetune_trainer.training.train_step import TrainStep, about_batch_size
from finetune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunConfig:
    """What the job asks of this attempt."""

    recipe: Recipe
    output: Path | str | None
    """A folder, or a bucket URL."""
    writer: Writer
    run_id: str | None = None
    overwrite: bool = False
    run: str | None = None
    micro_batch_limit: int | None = None
    unfinished_outputs: Sequence[str] = ()
    provenance: JsonObject = field(default_factory=dict)

    @property
    def identity(self) -> JsonObject:
        """The same in all attempts of the run, and in no other job."""
        return {"uid": self.writer.uid, "run_id": self.run_id, "run": self.run}

    def wrote(self, record: run_record.RunRecord) -> bool:
        return all(getattr(record, name) == value for name, value in self.identity.items())


def run_recipe(config: RunConfig, world: World, channel: WorkerChannel) -> None:
    config = replace(config, recipe=config.recipe.with_learning_rate())
    folder = open_storage(config.output) if config.output else None
    if config.recipe.data.predict and not folder:
        raise InvalidInput(f"data.predict needs spec.output, where {SCORED} is written.")
    with restoring_umask():
        if folder and world.is_rank_zero:
            with _locked(folder, config, channel) as (fenced, kept):
                is_finished = world.broadcast_object(lambda: _report_own_result(config, fenced, kept, channel))
                if not is_finished:
                    _run(config, fenced, kept, world, channel)
        else:
            is_finished = bool(folder) and world.broadcast_object(lambda: False)  # receives rank 0's answer
            if not is_finished:
                _run(config, folder, None, world, channel)
    world.barrier()


@contextlib.contextmanager
def _locked(folder: Storage, config: RunConfig, channel: WorkerChannel) -> Iterator[tuple[Storage, KeptData]]:
    """The kept data goes once the run has ended for good. A job that is refused leaves another run's alone."""
    check_output(folder, config.recipe.model)
    lock = OutputLock(folder, config.writer)
    with lock.held(lambda: channel.has(StopRequested)):
        folder.remove_drafts()
        kept = KeptData(lock.folder, config.identity)
        try:
            yield lock.folder, kept
        except FinalError:
            if kept.origin:
                with contextlib.suppress(ExplainedError):  # which would hide the cause
                    kept.remove()
            raise
        if kept.origin:
            kept.remove()


def _report_own_result(config: RunConfig, folder: Storage, kept: KeptData, channel: WorkerChannel) -> bool:
    """For a job that has gone back to a run that it finished. Neither the data nor the base model is needed."""
    if not ((record := run_record.read_record(folder)) and record.result and config.wrote(record)):
        return False
    store = CheckpointStore(folder)
    output = RunOutput(folder, store, record, overwrite=False)
    if result := output.own_result():
        kept.restore(channel.folder / "prepared")  # so that it is removed, if the last attempt died before that
        store.scan()
        sampler = BatchSampler.for_settings(record.settings["rows"], config.recipe.training)
        _warn(output.stored_warnings or [], [], channel)
        _report_stored(result, config.recipe, store, sampler, channel)
    return result is not None


def _report_stored(
    result: Result, recipe: Recipe, store: CheckpointStore, sampler: BatchSampler, channel: WorkerChannel
) -> None:
    log.info("This run has already finished in %s. Nothing is trained, and the model is not changed", result.model)
    # Early stopping can end a run sooner, and then only the last checkpoint says when.
    step = (recipe.training.early_stopping_patience and store.latest_step) or sampler.total_steps
    channel.send_progress(Progress(step=step, total_steps=sampler.total_steps, epoch=step / sampler.steps_per_epoch))
    channel.send(RunResult(result=result, is_stored=True))


def _run(
    config: RunConfig, folder: Storage | None, kept: KeptData | None, world: World, channel: WorkerChannel
) -> None:
    """Only rank 0 has `kept`."""
    recipe, settings, prepared = config.recipe, config.recipe.training, channel.folder / "prepared"
    store, origin = CheckpointStore(folder) if folder else None, Origin()
    precision, hardware = agree_on_hardware(recipe, world)
    if folder and store and kept:
        store.scan()
        kept.restore(prepared)
        origin = kept.origin or origin_of(config, folder, store, world, channel.folder)
    is_kept = bool(kept and kept.origin)
    data, loaded = load_inputs(recipe, origin, folder, world, prepared, is_kept=is_kept, hardware=hardware)
    plan = memory_plan(recipe, data, loaded.model, hardware)
    check_before_training(recipe, loaded.model)
    warn = functools.partial(_warn, channel=channel if world.is_rank_zero else None)
    counts = _example_counts(data)

    fingerprint: JsonObject = {}
    output = stored = None
    if folder and store and kept:
        fingerprint = run_fingerprint(recipe, data, loaded) | origin.fingerprint()
        output = RunOutput(folder, store, record_of(config, data, fingerprint), overwrite=config.overwrite)
        stored = output.begin(
            exported_names(recipe, data),
            lambda model: counts.replace(metrics=_score_export(model, recipe, data, world)),
        )
        if not stored:
            kept.save(prepared, origin)
            _take_over(config.unfinished_outputs, store, fingerprint)
    warnings = warn((output and output.stored_warnings) or data.summary.warnings, [])
    if stored and store:
        _report_stored(stored, recipe, store, data.sampler(settings), channel)
    if world.broadcast_object(lambda: stored is not None):
        return

    trainer, found = build_trainer(config, data, loaded, plan, precision, store, fingerprint, world, channel)
    warnings = warn(found, warnings)
    trainer.resume()
    channel.send(HandlesStop())
    step, scores = trainer.train()
    warnings = warn(list(_about_best_step(trainer.history.best_step(settings.best_metric), step)), warnings)
    baseline = data.task.baseline(data.eval_examples) if scores and world.is_rank_zero else None
    if scores and baseline:
        warnings = warn(list(_about_scores(data, baseline, trainer.history, scores.metrics)), warnings)

    result = counts.replace(
        model=str(folder / (MODEL_FOLDER if recipe.export.merge else ADAPTER_FOLDER)) if folder else None,
        metrics=scores.metrics if scores else None,
        step=step,
        train_seconds=round(trainer.history.train_seconds, 2),
    )
    if output:
        job = {"name": config.writer.job, "run": config.run, "runId": config.run_id} | config.provenance
        made_by = provenance_of(job, recipe, data.summary, origin, fingerprint["model"])
        steps_per_epoch = trainer.sampler.steps_per_epoch
        run = FinishedRun(recipe, data, steps_per_epoch, trainer.history, step, scores, baseline, warnings, made_by)
        _export(trainer, run, result, output)
    elif folder:
        _join_export(trainer, recipe)
    if world.is_rank_zero:
        channel.send(RunResult(result=result))


def _export(trainer: Trainer, run: FinishedRun, result: Result, output: RunOutput) -> None:
    """Runs on rank 0. It scores `data.predict` first, since the export changes the model."""
    inference = trainer.inference()
    with output.publishing(result, run.warnings) as (draft, scratch):
        if run.recipe.data.predict:
            with (draft / SCORED).open("w", encoding="utf-8") as file:
                file.writelines(scored_lines(inference, run.data, trainer.world, trainer.wants_stop))
        write_export(draft, scratch, inference, run, trainer.world)


def _join_export(trainer: Trainer, recipe: Recipe) -> None:
    """The other ranks' part of `_export`."""
    inference, data = trainer.inference(), trainer.evaluator.data
    if recipe.data.predict:
        collections.deque(scored_lines(inference, data, trainer.world, trainer.wants_stop), maxlen=0)
    send_shards(inference, data, recipe, trainer.world)


def _example_counts(data: PreparedData) -> Result:
    """The part of the result that is known before training."""
    counts = Result(train_examples=data.summary.train_examples, eval_examples=len(data.eval_examples))
    if (positive := data.task.positive_label) is not None and len(data.eval_rows):
        return counts.replace(positive_label=shown(positive))
    return counts


def agree_on_hardware(recipe: Recipe, world: World) -> tuple[Precision, Hardware]:
    precision = agree_on_precision(recipe.training.precision, world)
    memory = min(world.gather(device_memory(world.device)))
    return precision, Hardware(world.device.type, memory, world.size, DTYPES[precision])


def build_trainer(
    config: RunConfig,
    data: PreparedData,
    loaded: LoadedModel,
    plan: MemoryPlan,
    precision: Precision,
    store: CheckpointStore | None,
    fingerprint: JsonObject,
    world: World,
    channel: WorkerChannel,
) -> tuple[Trainer, list[JobWarning]]:
    """Places the model on its devices. All ranks must call this."""
    recipe, settings, warnings = config.recipe, config.recipe.training, []
    sampler = data.sampler(settings)
    placed = place(
        loaded, data.task, plan, world, recipe.lora, is_quantized=bool(recipe.quantization), seed=settings.seed
    )
    with placed.in_lockstep():
        model = batch_model(placed.model, data.task, DTYPES[precision])
    train_step = TrainStep(placed, model, data.task, data.train_rows, sampler, settings, precision, world)
    if config.micro_batch_limit:
        train_step.batcher.lower_limit(config.micro_batch_limit)
    lengths = data.train_rows.numbers("length")
    if len(lengths) and (
        too_small := about_batch_size(settings.global_batch_size, int(lengths.sum()) / data.train_count, world)
    ):
        warnings.append(too_small)
    if placed.adapter and placed.adapter.trainable_token_indices:
        message = (
            f"{recipe.model} has not learnt the tokens of the chat template, so the adapter also has their embeddings. "
            "vLLM ignores those in an adapter, and the model would never stop. Serve the merged model there."
        )
        warnings.append(warning("AdapterHasEmbeddings", message))
    train_step.wrap_in_ddp()
    metrics = MetricsLogger(sampler, data.summary.train_examples, settings.log_every_steps, channel, world)
    checkpoints = CheckpointManager(store, fingerprint, train_step.state, settings, world, metrics.log_checkpoint)
    evaluator = Evaluator(placed, MicroBatcher(model, world.device, settings.micro_batch_size, plan), data, world)
    if config.micro_batch_limit and plan.is_sharded:  # whose evaluation cannot shrink its own
        evaluator.batcher.lower_limit(config.micro_batch_limit)
    return Trainer(train_step, evaluator, checkpoints, metrics, sampler, settings, world, channel), warnings


def _about_best_step(best: int | None, exported: int) -> Iterator[JobWarning]:
    if best not in (None, exported):
        yield warning(
            "BestModelLost",
            f"Step {best} scored better, but its checkpoint is gone or damaged, "
            f"so this is the model of step {exported}. Train again in another output.",
        )


def _about_scores(
    data: PreparedData, baseline: Baseline, history: History, metrics: dict[str, float]
) -> Iterator[JobWarning]:
    if history.base and metrics["loss"] >= (before := history.base.metrics["loss"]):
        yield warning(
            "NoBetterThanBase",
            f"The evaluation loss is {metrics['loss']:.3f}, and that of the base model was {before:.3f}. "
            "Train for fewer steps, lower training.learningRate, or set training.bestMetric: loss.",
        )
    if name := data.task.unbeaten_metric(baseline, metrics, len(data.eval_examples)):
        yield warning(
            "NoBetterThanBaseline",
            f"The {name} is {metrics[name]:.3f}, and {baseline.description} would give {baseline.metrics[name]:.3f}. "
            "Train for more steps, try another training.learningRate, or check the labels.",
        )


def _take_over(outputs: Sequence[str], store: CheckpointStore, fingerprint: JsonObject) -> None:
    """From the latest unfinished run that had the same data, unless this run has checkpoints of its own."""
    for location in outputs:
        if not store.fingerprints:
            earlier = CheckpointStore(open_storage(location))
            store.take_over(earlier, lambda stored: not differences(stored, fingerprint))


def _warn(new: Sequence[JobWarning], earlier: Sequence[JobWarning], channel: WorkerChannel | None) -> list[JobWarning]:
    """Returns all of them, the new ones first, since a pod's report may have room for only some."""
    if channel and new:
        for one in new:
            log.warning("%s: %s", one.reason, one.message)
        channel.send(RunWarnings(warnings=[*new, *earlier]))
    return [*new, *earlier]


def run_fingerprint(recipe: Recipe, data: PreparedData, loaded: LoadedModel) -> JsonObject:
    steps = data.sampler(recipe.training).total_steps
    method = {"lora": recipe.lora and recipe.lora.model_dump(exclude_none=True), "quantization": recipe.quantization}
    return fingerprint_of(recipe.training, loaded.fingerprint() | data.fingerprint(recipe.training) | method, steps)


def origin_of(config: RunConfig, folder: Storage, store: CheckpointStore, world: World, scratch: Path) -> Origin:
    """That of the checkpoints, if this job is to resume from them. Runs on rank 0 alone."""
    if not store.fingerprints:
        return Origin()
    stored, record = store.fingerprints[max(store.fingerprints)], run_record.read_record(folder)
    origin = Origin.of(stored)
    if record and record.result and not differences(stored, record.settings):
        origin = origin if config.wrote(record) and not config.overwrite else Origin(origin.legacy)
    if not config.overwrite or origin == Origin():
        return origin
    # Checkpoints of other settings are about to be removed, and the new run must inherit nothing from them.
    with tempfile.TemporaryDirectory(dir=scratch) as dry_run, contextlib.suppress(InvalidInput):
        data, loaded = load_inputs(config.recipe, origin, folder, World(0, 1, world.device), Path(dry_run, "prepared"))
        if not differences(stored, run_fingerprint(config.recipe, data, loaded)):
            return origin
    return Origin()


def record_of(config: RunConfig, data: PreparedData, fingerprint: JsonObject) -> run_record.RunRecord:
    """Its settings are those that a checkpoint must match, and those that only shape the export."""
    training = config.recipe.training
    selection = {"evalEverySteps": training.eval_every_steps, "earlyStoppingPatience": training.early_stopping_patience}
    exported = data.summary.task_settings | {"onnx": config.recipe.export.onnx, "merge": config.recipe.export.merge}
    groups = {"export": exported, "training": selection if training.best_metric else {}}
    fields = [name for name in data.task.reader.example.schema.names if name != "place"]  # a file may move
    evaluated = preparation.digest_of(data.eval_examples, fields)
    return run_record.RunRecord(
        format_version=run_record.FORMAT_VERSION,
        job=config.writer.job,
        **config.identity,
        spec={"recipe": redacted_json(config.recipe.as_written())},
        settings=fingerprint
        | {"evalExamples": evaluated, "predictRows": data.summary.predict_digest}
        | prefixed(groups),
    )


def _score_export(folder: Path, recipe: Recipe, data: PreparedData, world: World) -> dict[str, float] | None:
    """Runs on rank 0 alone."""
    if not len(data.eval_rows):
        return None
    source = open_source(ModelLocation(str(folder), trust_remote_code=recipe.trust_remote_code))
    data = replace(data, task=data.task.as_exported())
    loaded = load_model(source, data.task)
    inference = Inference.of(loaded, data.task, world.device, recipe.training.micro_batch_size)
    evaluator = Evaluator(inference.placed, inference.batcher, data, World(0, 1, world.device))
    return evaluator.evaluate(lambda: False).metrics
