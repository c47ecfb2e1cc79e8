"""`finetune check`: does a little of each part of a run, in a temporary folder, and projects its time and memory.

The steps, the evaluation, the checkpoint and the export are the run's own code, so what fails here would fail there.
"""

import contextlib
import itertools
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from finetune_api.check import REPORT_FILE, CheckReport, CheckRequest, ExpectedSeconds, ShownRow
from finetune_api.credentials import redacted
from finetune_api.recipe import Recipe
from finetune_api.status import Result
from finetune_trainer.checkpoints.manager import seconds_between_saves
from finetune_trainer.checkpoints.store import CheckpointStore
from finetune_trainer.data.arrow_dataset import Indices
from finetune_trainer.export.checks import check_before_training
from finetune_trainer.export.model import exported_names, send_shards, write_export
from finetune_trainer.export.output import RunOutput, refuse_own_model
from finetune_trainer.export.provenance import provenance_of
from finetune_trainer.export.report import FinishedRun
from finetune_trainer.models.loading import LoadedModel, empty_model
from finetune_trainer.models.memory import Hardware, Method, ModelSize, state_bytes
from finetune_trainer.models.source import ModelSource
from finetune_trainer.run_recipe import (
    RunConfig,
    agree_on_hardware,
    build_trainer,
    origin_of,
    record_of,
    run_fingerprint,
)
from finetune_trainer.runtime.channel import RunResult, WorkerChannel
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.runtime.memory import node_bytes, past_peak_bytes
from finetune_trainer.storage import open_storage
from finetune_trainer.storage.manifest import file_digest, files_in
from finetune_trainer.tasks.generative import GenerativeTask
from finetune_trainer.training.evaluation import Scores
from finetune_trainer.training.inputs import load_for, memory_plan, with_inputs
from finetune_trainer.training.origin import Origin
from finetune_trainer.training.precision import DTYPES
from finetune_trainer.training.preparation import PreparedData
from finetune_trainer.training.sampler import BatchSampler
from finetune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)

_TIMED_SECONDS, _TIMED_STEPS, _LONGEST_SECONDS = 6, 4, 60
_EVALUATED_SECONDS, _FIRST_EXAMPLES = 1.5, 8
_STEPS_SEARCHED = 2000
# A larger model that is meant for other hardware is not downloaded.
_MOST_PARAMETERS = 500_000_000
_SHOWN_CHARACTERS = 1000


@dataclass(frozen=True)
class Timings:
    """In seconds, as measured."""

    start: float
    """Up to the first step, with all that is slow only the first time."""
    per_token: float
    evaluation: float
    """Projected to all of the evaluation data."""
    per_example: float
    overlapped_save: float
    last_save: float
    export: float


def check_recipe(config: RunConfig, request: CheckRequest, world: World, channel: WorkerChannel) -> None:
    recipe = config.recipe.with_learning_rate()
    config, wanted_precision = replace(config, recipe=recipe), recipe.training.precision
    if not request.is_for_this_machine:  # which may have to emulate the other's precision
        here = recipe.training.model_copy(update={"precision": "auto", "sharding": "none"})
        recipe = recipe.model_copy(update={"training": here})
    precision, hardware = agree_on_hardware(recipe, world)
    output = open_storage(request.output) if request.output and world.is_rank_zero else None
    stored = CheckpointStore(output) if output else None
    origin = Origin()
    if output and stored:
        _refuse_unwritable(Path(str(output)))
        refuse_own_model(output, recipe.model)
        stored.scan()
        origin = origin_of(config, output, stored, world, channel.folder)

    def load(source: ModelSource, data: PreparedData) -> tuple[PreparedData, LoadedModel | None, ModelSize | None]:
        empty = empty_model(source, data.task)
        size = ModelSize.of(empty, data.task, recipe.lora) if empty else None
        if not request.is_for_this_machine and (size is None or size.parameters > _MOST_PARAMETERS):
            return data, None, size
        return *load_for(recipe, source, data, hardware), size

    data, loaded, size = with_inputs(recipe, origin, output, world, channel.folder / "prepared", load)
    report = _about_data(recipe, data)
    if size:
        dtype = DTYPES.get(wanted_precision, torch.bfloat16 if request.uses_accelerator else hardware.dtype)
        target = Hardware("", 0, request.processes, hardware.dtype if request.is_for_this_machine else dtype)
        report = _with_sizes(report, size, Method.of(config.recipe), target)
    if loaded:
        plan = memory_plan(recipe, data, loaded.model, hardware)
        check_before_training(recipe, loaded.model)
        fingerprint = run_fingerprint(recipe, data, loaded) if world.is_rank_zero else {}
        record = record_of(config, data, fingerprint | origin.fingerprint())
        own = RunOutput(output, stored, record, overwrite=config.overwrite) if output and stored else None
        if own and own.is_finished(exported_names(recipe, data)):
            report.notes.append(f"{output} holds this run's model already, so the job would train nothing.")
        store = CheckpointStore(open_storage(request.folder))
        if world.is_rank_zero:
            record.write(store.output)
        world.barrier()
        dry_run = replace(config, recipe=recipe)
        trainer, found = build_trainer(dry_run, data, loaded, plan, precision, store, fingerprint, world, channel)
        timings = _DryRun(dry_run, request, trainer, fingerprint.get("model", "")).run()
        report = report.replace(steps_taken=trainer.history.step, warnings=[*report.warnings, *found])
        if request.is_for_this_machine:
            seconds = _expected_seconds(timings, recipe, data, report.total_tokens or 0)
            report = _with_peaks(report, world).replace(expected_seconds=seconds, hardware=f"{world}, in {precision}")
    if world.is_rank_zero:
        Path(request.folder, REPORT_FILE).write_text(report.model_dump_json(), encoding="utf-8")
        channel.send(RunResult(result=Result()))
    world.barrier()


def _refuse_unwritable(output: Path) -> None:
    """If not even its top folder exists, the output is taken to be on a cluster's volume, and passes."""
    existing = next(path for path in (output, *output.parents) if os.path.lexists(path))
    if existing != existing.parent and not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InvalidInput(
            f"The output {output} cannot be written, since {existing} is no folder that you can write to."
        )


def _about_data(recipe: Recipe, data: PreparedData) -> CheckReport:
    sampler, task = data.sampler(recipe.training), data.task
    row = (data.train_rows if len(data.train_rows) else data.eval_rows)[0]
    text, target = task.shown_row(row) or str(task.tokenizer.decode(row.input_ids)), task.shown_target(row)
    return CheckReport(
        train_examples=data.summary.train_examples,
        eval_examples=len(data.eval_examples),
        total_steps=sampler.total_steps,
        total_tokens=round(_total_tokens(sampler, data.train_rows.numbers("length"))),
        row=ShownRow(tokens=row.length, text=_shortened(text), target=target and _shortened(target)),
        warnings=data.summary.warnings,
    )


def _total_tokens(sampler: BatchSampler, lengths: Indices) -> float:
    return int(lengths.sum()) * sampler.total_steps / sampler.steps_per_epoch


def _shortened(text: str) -> str:
    text, half = redacted(text), _SHOWN_CHARACTERS // 2
    return f"{text[:half]} \u2026 {text[-half:]}" if text[_SHOWN_CHARACTERS:] else text


def _with_sizes(report: CheckReport, size: ModelSize, method: Method, hardware: Hardware) -> CheckReport:
    whole, split = (round(state_bytes(size, method, hardware, is_sharded=choice)) for choice in (False, True))
    may_shard = hardware.ranks > 1 and method.sharding != "none" and not method.is_quantized and split < whole
    return report.replace(
        parameters=size.parameters, state_bytes=whole, sharded_state_bytes=split if may_shard else None
    )


def _with_peaks(report: CheckReport, world: World) -> CheckReport:
    """The ranks of a node follow each other, and are taken to have their peaks at the same time."""
    world.barrier()
    on_gpu = torch.cuda.max_memory_reserved(world.device) if world.device.type == "cuda" else 0
    own = world.rank - world.local_rank, past_peak_bytes() + (0 if world.local_rank else node_bytes()), on_gpu
    nodes, on_hosts, on_gpus = zip(*world.gather(own), strict=True)
    return report.replace(
        peak_memory_bytes=int(np.bincount(nodes, on_hosts).max()), peak_gpu_memory_bytes=max(on_gpus) or None
    )


def _expected_seconds(timings: Timings, recipe: Recipe, data: PreparedData, tokens: int) -> ExpectedSeconds:
    training, sampler = timings.per_token * tokens, data.sampler(recipe.training)
    evaluations = _evaluations(recipe, sampler) + (isinstance(data.task, GenerativeTask) and sampler.total_steps > 0)
    parts = {
        "start": timings.start,
        "training": training,
        "evaluation": evaluations * timings.evaluation + len(data.rows_to_score or ()) * timings.per_example,
        "saving": _saves(recipe, sampler, training) * timings.overlapped_save + timings.last_save + timings.export,
    }
    return ExpectedSeconds(total=round(sum(parts.values()), 1), **{name: round(s, 1) for name, s in parts.items()})


def _evaluations(recipe: Recipe, sampler: BatchSampler) -> int:
    return max(1, math.ceil(sampler.total_steps / (recipe.training.eval_every_steps or sampler.steps_per_epoch)))


def _saves(recipe: Recipe, sampler: BatchSampler, training_seconds: float) -> int:
    """Those before the last step, which are written while training goes on."""
    every, steps = recipe.training.save_every_steps, max(1, sampler.total_steps)
    regular = (steps - 1) // every if every else int(training_seconds / seconds_between_saves(0))
    return max(regular, _evaluations(recipe, sampler) - 1 if recipe.training.best_metric else 0)


def _heaviest_step(sampler: BatchSampler, lengths: Indices) -> int:
    """Of the first steps, the one with the most tokens, and so most likely the one that needs the most memory."""
    return max(range(min(sampler.total_steps, _STEPS_SEARCHED)), key=lambda step: lengths[sampler.rows_of(step)].sum())


@dataclass
class _DryRun:
    """Every rank runs this, and rank 0's clock decides when a part has been timed for long enough."""

    config: RunConfig
    request: CheckRequest
    trainer: Trainer
    weights_digest: str

    def run(self) -> Timings:
        trainer, recipe, data = self.trainer, self.config.recipe, self.trainer.evaluator.data
        start = time.time() - self.request.start_time
        per_token = overlapped = last_save = 0.0
        if trainer.sampler.total_steps:
            log.info("Taking a few of the %d steps", trainer.sampler.total_steps)
            lengths = data.train_rows.numbers("length")
            first_seconds, first_tokens = self._step(_heaviest_step(trainer.sampler, lengths))
            per_token = self._time_steps()
            start += max(0, first_seconds - per_token * first_tokens)
            tokens = _total_tokens(trainer.sampler, lengths)
            if _saves(recipe, trainer.sampler, self._agreed(per_token * tokens)):
                overlapped = self._time_overlapped_save(per_token)
        with _quiet():
            sample, scores, warm_up, evaluation = self._time_evaluation()
            if trainer.sampler.total_steps:
                began = time.monotonic()
                trainer.checkpoints.save(trainer.history.step, b"{}", None)
                trainer.world.barrier()
                last_save = time.monotonic() - began
        log.info("Trying the export")
        with _quiet():
            export = self._time_export(sample, scores)
        per_example = evaluation / len(data.eval_examples) if scores else per_token * self._mean_length() / 3
        return Timings(start + warm_up, per_token, evaluation, per_example, overlapped, last_save, export)

    def _mean_length(self) -> float:
        rows = self.trainer.evaluator.data.train_rows
        return int(rows.numbers("length").sum()) / max(1, len(rows))

    def _agreed(self, value: float) -> float:
        return self.trainer.world.broadcast_object(lambda: value)

    def _step(self, step: int) -> tuple[float, int]:
        trainer, began = self.trainer, time.monotonic()
        taken = trainer.train_step.run(step, wants_stop=False)
        trainer.history.add_step(taken.loss, taken.learning_rate, 0, trainer.sampler.total_steps)
        return time.monotonic() - began, taken.tokens

    def _time_steps(self) -> float:
        """The first third is dropped, in which memory is first touched and kernels are chosen."""
        timed: list[tuple[float, int]] = []
        for step in range(self.trainer.sampler.total_steps if self.request.is_for_this_machine else 1):
            timed.append(self._step(step))
            spent = self._agreed(sum(seconds for seconds, _ in timed))
            if spent > (_TIMED_SECONDS if len(timed) >= _TIMED_STEPS else _LONGEST_SECONDS):
                break
        return _ratio(timed[len(timed) // 3 :])

    def _time_overlapped_save(self, per_token: float) -> float:
        """It holds a copy of the state beside a step's activations, which is often the peak."""
        trainer, began = self.trainer, time.monotonic()
        with _quiet():
            trainer.checkpoints.save(trainer.history.step, b"{}", None, may_overlap=True)
            _, tokens = self._step(0)
            trainer.checkpoints.wait()
        return max(0, time.monotonic() - began - per_token * tokens)

    def _time_evaluation(self) -> tuple[PreparedData, Scores | None, float, float]:
        """Scores ever more examples. Returns the last sample, and the seconds of warm-up and of all examples."""
        evaluator, data = self.trainer.evaluator, self.trainer.evaluator.data
        if not evaluator.has_rows:
            return data, None, 0, 0
        owners, lengths = data.eval_rows.numbers("example"), data.eval_rows.numbers("length")
        generates = isinstance(data.task, GenerativeTask) and data.task.max_new_tokens
        shares: list[tuple[float, float]] = []
        least = int(owners[0]) + _FIRST_EXAMPLES
        for count in itertools.chain([least], (least * 4**power for power in itertools.count())):
            rows = int(np.searchsorted(owners, count))
            examples = data.eval_examples.select(slice(count))
            sample = replace(data, eval_rows=data.eval_rows.select(slice(rows)), eval_examples=examples)
            began = time.monotonic()
            scores = replace(evaluator, data=sample).evaluate(lambda: False)
            share = len(examples) / len(data.eval_examples) if generates else lengths[:rows].sum() / lengths.sum()
            shares.append((seconds := self._agreed(time.monotonic() - began), float(share)))
            is_enough = shares[1:] and (share == 1 or seconds > _EVALUATED_SECONDS)
            if is_enough or seconds > _LONGEST_SECONDS / 2 or not self.request.is_for_this_machine:
                break
        # The first sample is scored twice, so the difference is the warm-up.
        warm_up = max(0, shares[0][0] - shares[1][0]) if len(shares) > 1 else 0
        return sample, scores, warm_up, _ratio(shares[-1:])

    def _time_export(self, sample: PreparedData, scores: Scores | None) -> float:
        trainer, recipe, began = self.trainer, self.config.recipe, time.monotonic()
        inference = trainer.inference()
        if trainer.world.is_rank_zero:
            draft, scratch = Path(self.request.folder, "draft"), Path(self.request.folder, "scratch")
            for folder in (draft, scratch):
                folder.mkdir()
            job, history = {"name": self.config.writer.job}, trainer.history
            made_by = provenance_of(job, recipe, sample.summary, Origin(), self.weights_digest)
            baseline = sample.task.baseline(sample.eval_examples) if scores else None
            steps = trainer.sampler.steps_per_epoch
            run = FinishedRun(recipe, sample, steps, history, history.step, scores, baseline, [], made_by)
            write_export(draft, scratch, inference, run, trainer.world)
            for name in files_in(draft):  # as for the run's record
                file_digest(draft / name)
        else:
            send_shards(inference, sample, recipe, trainer.world)
        return time.monotonic() - began


def _ratio(pairs: Sequence[tuple[float, float]]) -> float:
    return sum(above for above, _ in pairs) / sum(below for _, below in pairs)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The scores and the checkpoints of a few steps would pass for the job's."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
