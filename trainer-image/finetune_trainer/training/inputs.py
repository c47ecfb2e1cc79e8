"""Gives every rank the prepared data and the pretrained model. Only rank 0 reads the data."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from transformers import PreTrainedModel

from finetune_api.recipe import Recipe
from finetune_trainer.data import remote
from finetune_trainer.models.loading import LoadedModel, empty_model, load_model
from finetune_trainer.models.memory import Hardware, MemoryPlan, Method, ModelSize, plan_memory
from finetune_trainer.models.source import ModelLocation, ModelSource, open_source
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.base import Storage
from finetune_trainer.storage.cache import Cache
from finetune_trainer.storage.hub import Downloads
from finetune_trainer.storage.model_download import download_model
from finetune_trainer.storage.umask import inherit_privacy
from finetune_trainer.tasks import task_type
from finetune_trainer.tasks.task import WholeBatchTask
from finetune_trainer.training import preparation
from finetune_trainer.training.origin import Origin
from finetune_trainer.training.preparation import PreparedData

log = logging.getLogger(__name__)

T = TypeVar("T")


def load_inputs(
    recipe: Recipe,
    origin: Origin,
    output: Storage | None,
    world: World,
    folder: Path,
    *,
    is_kept: bool = False,
    hardware: Hardware | None = None,
) -> tuple[PreparedData, LoadedModel]:
    """Every rank loads the model. One that is too large for the `hardware` is refused before it is downloaded."""

    def load(source: ModelSource, data: PreparedData) -> tuple[PreparedData, LoadedModel]:
        return load_for(recipe, source, data, hardware)

    return with_inputs(recipe, origin, output, world, folder, load, is_kept=is_kept)


def load_for(
    recipe: Recipe, source: ModelSource, data: PreparedData, hardware: Hardware | None
) -> tuple[PreparedData, LoadedModel]:
    if hardware and (empty := empty_model(source, data.task)):
        memory_plan(recipe, data, empty, hardware)
    torch.manual_seed(recipe.training.seed)  # for the new head
    loaded = load_model(source, data.task, data.summary.head_rows, recipe.training.dropout)
    if recipe.training.only_evaluates and loaded.untrained_weights:
        raise InvalidInput(
            f"{recipe.model} has no trained head for {recipe.task} (it lacks {min(loaded.untrained_weights)}), "
            "so its scores would be chance. Train it first."
        )
    return replace(data, task=data.task.adapted_to(loaded.model, has_trained_head=not loaded.new_weights)), loaded


def with_inputs(
    recipe: Recipe,
    origin: Origin,
    output: Storage | None,
    world: World,
    folder: Path,
    use: Callable[[ModelSource, PreparedData], T],
    *,
    is_kept: bool = False,
) -> T:
    """Rank 0 prepares the data in `folder` and sends it to the other nodes. Then every rank calls `use`.

    Rank 0's `origin` gains the commits that it resolves. With `is_kept`, the folder has the run's own data already.
    """
    shared = Cache(Path(recipe.data.cache_dir) if recipe.data.cache_dir else None)
    downloads = Downloads(shared, origin.commits, origin.legacy)
    kind = task_type(recipe.task)
    location = ModelLocation(
        recipe.model,
        recipe.revision,
        recipe.trust_remote_code,
        files_for=kind.name if kind.reader.model_settings else None,
        wants_prefix_space=kind.wants_prefix_space and not recipe.training.only_evaluates,
        chat_template=recipe.chat_template,
    )
    folder.mkdir(exist_ok=True)
    location = location.on_disk(lambda url, name: _broadcast_model(url, world, folder.with_name(name)))

    def load(source: ModelSource) -> T:
        data = PreparedData.open(folder, recipe.task, source.tokenizer)
        _check_settings(recipe, data)
        if source.location.adapter and source.export.get("quantization") and not recipe.quantization:
            raise InvalidInput(
                f"The adapter {recipe.model} belongs on a base model in 4 bits. Set quantization: nf4 and lora: {{}}, "
                "or give the merged model."
            )
        return use(source, data)

    if not world.is_rank_zero:
        world.broadcast_files(folder)
        pinned: ModelLocation = world.broadcast_object(lambda: location)
        copy = location.copy or (pinned.copy if pinned.copy and pinned.copy.exists() else None)
        return load(open_source(replace(pinned, copy=copy, adapter=location.adapter)))

    source = open_source(location.resolved(downloads), legacy=origin.legacy) if is_kept else None
    if not (source and preparation.reuse(recipe, source, folder, legacy=origin.legacy)):
        with remote.downloads(folder.parent) as scratch:
            files = preparation.find_files(recipe, downloads, output, scratch)
            source = source or open_source(location.resolved(downloads), legacy=origin.legacy)
            inherit_privacy(
                path
                for use, given in recipe.data.locations.items()
                if any("://" not in at for at in given)
                for path in files[use]
            )
            preparation.prepare(recipe, files, source, shared, folder, legacy=origin.legacy)
    world.broadcast_files(folder)
    # The other ranks wait for its copy, so that the hub is asked only once.
    ready = load(source) if shared.root else None
    world.broadcast_object(lambda: source.location.keep_copy(downloads))
    return ready or load(source)


def memory_plan(recipe: Recipe, data: PreparedData, model: PreTrainedModel, hardware: Hardware) -> MemoryPlan:
    longest = max(int(rows.numbers("length").max(initial=0)) for rows in (data.train_rows, data.eval_rows))
    return plan_memory(ModelSize.of(model, data.task, recipe.lora), Method.of(recipe), hardware, longest, recipe.model)


def _check_settings(recipe: Recipe, data: PreparedData) -> None:
    """Those that must fit the data, but do not shape its rows."""
    metric = recipe.training.best_metric
    if metric and (need := data.summary.missing_metrics.get(metric)):
        raise InvalidInput(f"training.bestMetric is {metric}, which needs {need}.")
    is_alone = recipe.training.global_batch_size == 1 and len(data.train_rows) == 2 * data.train_count > 0
    if is_alone and isinstance(data.task, WholeBatchTask):
        raise InvalidInput(
            "A pair is compared with the others in its batch, so training.globalBatchSize must be over 1."
        )


def _broadcast_model(url: str, world: World, folder: Path) -> Path:
    """One download serves all nodes, so they cannot get different versions."""
    folder.mkdir(exist_ok=True)
    if world.is_rank_zero:
        log.info("Downloading %s", url)
        download_model(url, folder, with_subfolders=False)
    world.broadcast_files(folder)
    return folder
