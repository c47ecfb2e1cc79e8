"""Loads a pretrained model's weights, and gives it a head for the task."""

import hashlib
import itertools
import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from finetune_api.base import JsonObject, is_bucket_url
from finetune_trainer.models.source import ModelSource
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.manifest import json_digest
from finetune_trainer.tasks.task import AnyTask, output_layer

log = logging.getLogger(__name__)

_DROPOUT = re.compile("dropout|pdrop|layerdrop")


@dataclass(frozen=True)
class LoadedModel:
    model: PreTrainedModel
    new_weights: frozenset[str]
    untrained_weights: frozenset[str]
    """The new weights, less those that were filled from the pretrained head."""
    head_digest: str
    """Of the pretrained head, as it was before the task adapted it."""

    def fingerprint(self) -> JsonObject:
        return {"model": _digest(self.model, self.new_weights, of_encoder=True), "head": self.head_digest}


def _digest(model: PreTrainedModel, new_weights: Collection[str], *, of_encoder: bool) -> str:
    """Identifies pretrained weights by their values, wherever they came from and whatever they are called."""
    body = {id(parameter) for parameter in model.base_model.parameters()}
    weights = [p for name, p in model.named_parameters() if (id(p) in body) == of_encoder and name not in new_weights]
    return json_digest(sorted(hashlib.sha256(p.detach().cpu().contiguous().numpy().data).hexdigest() for p in weights))


def load_model(
    source: ModelSource, task: AnyTask, head_rows: Sequence[int | None] | None = None, dropout: float | None = None
) -> LoadedModel:
    """`head_rows` is as `Task.head_rows` gives it."""
    location, config = source.location, type(source.config).from_dict(source.config.to_dict())
    changes = task.config_changes()
    if hasattr(config, "sentence_transformers"):  # a cross-encoder's activation is not for another task's head
        del config.sentence_transformers
    if dropout is not None:
        rates = [key for key, value in config.to_dict().items() if _DROPOUT.search(key) and type(value) in (int, float)]
        changes = dict.fromkeys(rates, float(dropout)) | changes
    if getattr(config, "pad_token_id", None) is None:
        changes["pad_token_id"] = source.tokenizer.pad_token_id
    config.update(changes)
    model, missing, resized = _from_pretrained(source, task, config)
    new = missing | resized
    _check_new_weights(location.name, model, new)
    # transformers leaves the weights memory-mapped, so a later write to the file would change or unmap them.
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.clone()
    head_digest, head = _digest(model, new, of_encoder=False), "a new head" if new else "its own head"
    # A task that reads the hidden states has no head, and does not use the pooler.
    untrained = set() if model is model.base_model else new
    if head_rows is not None and not missing:
        kept = sum(row is not None for row in head_rows)
        _rearrange_head(
            model, _from_pretrained(source, task, source.config)[0] if resized and kept else model, head_rows
        )
        head = "its own head" + f" for {kept} of the {len(head_rows)} classes" * (kept < len(head_rows))
        head, untrained = (head, set()) if kept else ("a new head, because its own is for other labels", new)
    if model is model.base_model:
        head = "no head"
    place = f" from {location.copy}" if location.copy and not is_bucket_url(location.name) else ""
    log.info("Loaded %s%s, with %s", location.name, place, head)
    return LoadedModel(model, frozenset(new), frozenset(untrained), head_digest)


def _from_pretrained(
    source: ModelSource, task: AnyTask, config: PreTrainedConfig
) -> tuple[PreTrainedModel, set[str], set[str]]:
    """Also returns the weights that the files lack, and those that they have in another shape."""
    if type(config) not in task.auto_model._model_mapping and task.auto_model.__name__ not in getattr(
        config, "auto_map", {}
    ):
        raise InvalidInput(
            f"transformers has no {task.auto_model.__name__} for {source.location.name}, whose architecture is "
            f"{config.model_type}. Choose another model."
        )
    loaded: tuple[PreTrainedModel, JsonObject] = source.location.fetch(
        task.auto_model.from_pretrained,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        use_kernels=False,  # on a GPU it would fetch code from the hub, which may need a compiler
    )
    model, report = loaded
    return model, set(report["missing_keys"]), {key for key, *_ in report["mismatched_keys"]}


@torch.no_grad()
def _rearrange_head(model: PreTrainedModel, trained: PreTrainedModel, rows: Sequence[int | None]) -> None:
    """Each class that the trained head knows keeps its row of the last layer, and the others start afresh."""
    ours, theirs = output_layer(model), output_layer(trained)
    before = [parameter.clone() for parameter in theirs.parameters()]
    if model is trained and None in rows:
        ours.reset_parameters()
    for parameter, values in zip(ours.parameters(), before, strict=True):
        for index, row in enumerate(rows):
            if row is not None:
                parameter[index] = values[row]


def _check_new_weights(name: str, model: PreTrainedModel, new: set[str]) -> None:
    """Only the head may start from nothing. transformers would fill in any missing weight in silence."""
    prefix = "" if model is model.base_model else f"{model.base_model_prefix}."
    body = sorted(key for key in new if key.startswith(prefix) and "pooler" not in key)
    if body:
        raise InvalidInput(f"The model {name} lacks {len(body)} weights that its config.json needs: {body[0]}, ...")
