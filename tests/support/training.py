"""Runs recipes: in this process, or through the `finetune` command."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock
from uuid import uuid4

import pytest
import torch

from finetune_api.recipe import Recipe
from finetune_api.validation import parse
from finetune_trainer.checkpoints.manager import CheckpointManager
from finetune_trainer.data import validation
from finetune_trainer.data.examples import load_examples
from finetune_trainer.run_recipe import RunConfig, run_recipe
from finetune_trainer.runtime.channel import RunResult, RunWarnings, StopRequested, WorkerChannel
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import Stopped
from finetune_trainer.storage.cache import Cache
from finetune_trainer.storage.hub import Downloads
from finetune_trainer.storage.lock import Writer
from finetune_trainer.tasks import task_type
from finetune_trainer.training.preparation import find_files
from jobs import read_lines, write_lines

FINETUNE = [sys.executable, "-m", "finetune_client"]


def recipe_for(folder, model, rows, task="text-classification", data=None, **training):
    train = str(write_lines(folder / "train.jsonl", rows))
    return {"task": task, "model": model, "data": {"train": train} | (data or {}), "training": training}


def new_channel(folder):
    channel = WorkerChannel(folder / uuid4().hex)
    channel.folder.mkdir()
    return channel


def run_here(folder, recipe, output="out", channel=None, device="cpu", uid=None, **options):
    """`output` is a bucket URL, or a path within `folder`."""
    channel = channel or new_channel(folder)
    place = output if not output or "://" in str(output) else folder / output
    writer = Writer(job="job", uid=uid or uuid4().hex, attempt=1)
    run_recipe(RunConfig(parse(Recipe, recipe), place, writer, **options), World(0, 1, torch.device(device)), channel)
    return channel.read(RunResult).result


def watching(channel, on_progress):
    """The same channel, which also calls `on_progress(channel, progress)` for each update."""

    class Watched(WorkerChannel):
        def send_progress(self, progress, tokens_per_second=None):
            channel.send_progress(progress, tokens_per_second)
            on_progress(self, progress)

    return Watched(channel.folder)


def examples_of(location, task="text-classification", training=None, check=True, **data):
    """Reads the data, and applies the rules that hold for every task."""
    data |= {"train": str(location)} if location else {}
    written = {"task": task, "model": "none", "data": data, "training": training or {}}
    recipe, reader = parse(Recipe, written), task_type(task).reader
    with tempfile.TemporaryDirectory() as scratch:
        files = find_files(recipe, Downloads(Cache(None)))
        examples = load_examples(recipe, files, reader, Path(scratch))
    if check:
        validation.check(examples.facts, lambda _: ())
    return examples


def problems_of(location, task, training=None, **data):
    """Applies the task's own rules too, and returns the warnings."""
    facts = examples_of(location, task, training, check=False, **data).facts
    return validation.check(facts, task_type(task).reader.rules)


def warnings_of(folder, recipe, output="out"):
    """Runs the recipe, and returns its warnings by reason."""
    run_here(folder, recipe, output, channel := new_channel(folder))
    sent = channel.read(RunWarnings)
    return {warning.reason: warning.message for warning in sent.warnings} if sent else {}


def run_until_checkpoint(folder, recipe, step, output="out", channel=None, **options):
    """Asks the job to stop, as a launcher would, once it has begun to save the step."""

    channel, save = channel or new_channel(folder), CheckpointManager.save

    def save_and_stop(manager, saved, *arguments, **how):
        save(manager, saved, *arguments, **how)
        if saved == step:
            channel.send(StopRequested())

    with pytest.raises(Stopped), mock.patch.object(CheckpointManager, "save", save_and_stop):
        run_here(folder, recipe, output, channel, **options)


def changed(recipe, **training):
    return recipe | {"training": recipe["training"] | training}


def checkpoints(output):
    return {int(path.name.split("-")[1]): path for path in sorted(output.glob("checkpoints/step-*"))}


def weights_digest(output):
    return hashlib.sha256((output / "model/model.safetensors").read_bytes()).hexdigest()


def history(output):
    return read_lines(output / "history.jsonl")


def predictions(output):
    return read_lines(output / "predictions.jsonl")


def answers_in(lines):
    return [{"id": line["id"], "prediction": line["prediction"]} for line in lines]


def finetune(*arguments, **options):
    return subprocess.run([*FINETUNE, *map(str, arguments)], capture_output=True, text=True, check=False, **options)
