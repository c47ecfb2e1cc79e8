"""Runs recipes: in this process, or through the `finetune` command."""

import json
import subprocess
import sys
from uuid import uuid4

import torch

from finetune_api.recipe import Recipe
from finetune_api.validation import parse
from finetune_trainer.mailbox import Mailbox
from finetune_trainer.run_recipe import run_recipe
from finetune_trainer.training.world import World
from jobs import write_lines

FINETUNE = [sys.executable, "-m", "finetune_client"]


def recipe_for(folder, model, rows, task="text-classification", data=None, **training):
    train = str(write_lines(folder / "train.jsonl", rows))
    return {"task": task, "model": model, "data": {"train": train} | (data or {}), "training": training}


def run_here(folder, recipe, output="out"):
    mailbox = Mailbox(folder / uuid4().hex)
    mailbox.folder.mkdir()
    run_recipe(parse(Recipe, recipe), output and str(folder / output), World(0, 1, torch.device("cpu")), mailbox)
    return mailbox.result()


def predictions(output):
    return [json.loads(line) for line in (output / "predictions.jsonl").read_text().splitlines()]


def finetune(*arguments, **options):
    return subprocess.run([*FINETUNE, *map(str, arguments)], capture_output=True, text=True, check=False, **options)
