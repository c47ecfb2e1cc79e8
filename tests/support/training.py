"""Runs recipes: in this process, or through the `finetune` command."""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from uuid import uuid4

import pytest
import torch

from finetune_api.recipe import Recipe
from finetune_api.validation import parse
from finetune_trainer.data.examples import load_examples
from finetune_trainer.run_recipe import RunConfig, run_recipe
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import Stopped
from finetune_trainer.storage.cache import Cache
from finetune_trainer.storage.lock import Writer
from finetune_trainer.tasks import TASKS
from finetune_trainer.training.preparation import find_files
from jobs import write_lines

FINETUNE = [sys.executable, "-m", "finetune_client"]


def recipe_for(folder, model, rows, task="text-classification", data=None, **training):
    train = str(write_lines(folder / "train.jsonl", rows))
    return {"task": task, "model": model, "data": {"train": train} | (data or {}), "training": training}


def run_here(folder, recipe, output="out", channel_type=WorkerChannel):
    channel = channel_type(folder / uuid4().hex)
    channel.folder.mkdir()
    order = RunConfig(parse(Recipe, recipe), output and folder / output, Writer(job="job", uid=uuid4().hex, attempt=1))
    run_recipe(order, World(0, 1, torch.device("cpu")), channel)
    return channel.result()


def examples_of(location, task="text-classification", **data):
    recipe = parse(Recipe, {"task": task, "model": "none", "data": {"train": str(location), **data}})
    with tempfile.TemporaryDirectory() as scratch:
        return load_examples(recipe.data, find_files(recipe, Cache(None)), TASKS[task].reader, 0, Path(scratch))


def run_until_checkpoint(folder, recipe, step):
    """Asks the job to stop, as a launcher would, once it has saved the step."""

    class Stopping(WorkerChannel):
        def post_progress(self, progress):
            if progress.checkpoint_step == step:
                self.request_stop()

    with pytest.raises(Stopped):
        run_here(folder, recipe, channel_type=Stopping)


def checkpoints(output):
    return {int(path.name.split("-")[1]): path for path in sorted(output.glob("checkpoints/step-*"))}


def weights_digest(output):
    return hashlib.sha256((output / "model/model.safetensors").read_bytes()).hexdigest()


def history(output):
    return [json.loads(line) for line in (output / "history.jsonl").read_text().splitlines()]


def predictions(output):
    return [json.loads(line) for line in (output / "predictions.jsonl").read_text().splitlines()]


def finetune(*arguments, **options):
    return subprocess.run([*FINETUNE, *map(str, arguments)], capture_output=True, text=True, check=False, **options)
