"""Times our warm steps in turns with their multiplies alone, and profiles one.

python -m benchmarks.training.limit <JOB.json
"""

import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.training import multiplies
from finetune_api.recipe import Recipe
from finetune_trainer.models import source as models
from finetune_trainer.models.loading import load_model
from finetune_trainer.models.memory import MemoryPlan
from finetune_trainer.models.packing.model import batch_model
from finetune_trainer.models.placement import place
from finetune_trainer.runtime.distributed import World
from finetune_trainer.storage.cache import Cache
from finetune_trainer.storage.hub import Downloads
from finetune_trainer.training import preparation
from finetune_trainer.training.precision import DTYPES
from finetune_trainer.training.sampler import BatchSampler
from finetune_trainer.training.train_step import TrainStep

_WARM_UP_STEPS, _TIMED_STEPS = 2, 5
# By a word in the name of the operator, or of one that called it.
_PARTS = {
    "multiplies": ("_linear_pointwise", "::mm", "::bmm", "::addmm"),
    "optimizer and clipping": ("Optimizer.", "vector_norm", "::dot", "coalesce"),
    "GELU, softmax and norms": ("gelu", "softmax", "layer_norm"),
}


@dataclass(frozen=True)
class Limit:
    peak_operations_per_second: float
    peak_library: str
    operations_per_example: float
    step_over_multiplies: float
    shares_of_a_step: dict[str, float]


def _part_of(event: Any) -> str:
    named = (part for part, words in _PARTS.items() if any(word in event.name for word in words))
    return next(named, None) or (_part_of(event.cpu_parent) if event.cpu_parent else "the rest")


def measure(recipe: Recipe, folder: Path) -> Limit:
    settings, dtype = recipe.training, DTYPES[recipe.training.precision]
    source = models.open_source(models.ModelLocation(recipe.model))
    preparation.prepare(recipe, preparation.find_files(recipe, Downloads(Cache(None))), source, Cache(None), folder)
    data = preparation.PreparedData.open(folder, recipe.task, source.tokenizer)
    world = World(0, 1, torch.device("cpu"))
    placed = place(load_model(source, data.task), data.task, MemoryPlan(), world)
    model, lengths = placed.model, data.train_rows.numbers("length")
    sampler = BatchSampler(len(lengths), settings.global_batch_size, settings.seed, _WARM_UP_STEPS + _TIMED_STEPS + 1)
    train_step = TrainStep(
        placed, batch_model(model, data.task), data.task, data.train_rows, sampler, settings, settings.precision, world
    )

    def necessary(step: int) -> Counter[multiplies.Multiply]:
        classifies = recipe.task == "text-classification"
        return multiplies.necessary(model.config, lengths[sampler.rows_of(step)].tolist(), classifies=classifies)

    ratios = []
    for step in range(_WARM_UP_STEPS + _TIMED_STEPS):
        started = time.perf_counter()
        train_step.run(step, wants_stop=False)
        if step >= _WARM_UP_STEPS:
            ratios.append((time.perf_counter() - started) / multiplies.seconds_alone(necessary(step), dtype))
    with torch.profiler.profile() as profile:
        train_step.run(sampler.total_steps - 1, wants_stop=False)
    times: Counter[str] = Counter()
    for event in profile.events():
        times[_part_of(event)] += event.self_cpu_time_total
    epoch = sum(map(necessary, range(sampler.steps_per_epoch)), Counter[multiplies.Multiply]())
    return Limit(
        *multiplies.peak(dtype),
        sum(multiply.operations * count for multiply, count in epoch.items()) / len(lengths),
        statistics.median(ratios),
        {part: times[part] / times.total() for part in (*_PARTS, "the rest")},
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        written = json.load(sys.stdin)["spec"]["recipe"]
        print(json.dumps(asdict(measure(Recipe.model_validate(written), Path(scratch)))))
