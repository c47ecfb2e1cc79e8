"""Loads a pretrained model and its tokenizer, from the hub, a folder or a bucket."""

import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.hub import cached_file

from finetune_api.base import JsonObject, is_bucket_url
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage import hub
from finetune_trainer.storage.cache import Cache
from finetune_trainer.storage.manifest import json_digest
from finetune_trainer.tasks.task import AnyTask, Head

log = logging.getLogger(__name__)

T = TypeVar("T")
_KIND = "models"
# Their positions start after the padding index.
_POSITIONS_FROM_2 = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")


@dataclass(frozen=True)
class ModelLocation:
    """A model's name on the hub, its folder or its bucket URL."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    copy: Path | None = None
    """Where this node has the files of a model from a bucket, or a cache those of one from the hub."""

    def fetch(self, loader: Callable[..., T], **options: Any) -> T:
        options |= {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        described = f"{self.name} at revision {self.revision}" if self.revision else self.name
        return hub.fetch("model", described, lambda: loader(str(self.copy or self.name), **options))

    def find_copy(self, cache: Cache) -> Path | None:
        return None if Path(self.name).exists() else cache.get(_KIND, [self.name, self.revision])

    def keep_copy(self, cache: Cache) -> Path | None:
        """Call this once the model is loaded, when the hub's client has fetched all that it needs."""
        if self.copy or cache.root is None or Path(self.name).exists():
            return self.copy
        snapshot = Path(
            str(cached_file(self.name, "config.json", revision=self.revision, local_files_only=True))
        ).parent
        files = {str(path.relative_to(snapshot)): path for path in snapshot.rglob("*") if path.is_file()}
        return cache.put(_KIND, [self.name, self.revision], files)


@dataclass(frozen=True)
class LoadedModel:
    model: PreTrainedModel
    new_weights: frozenset[str]
    head_digest: str
    """Of the pretrained head, as it was before the task adapted it."""

    def fingerprint(self) -> JsonObject:
        return {"model": _digest(self.model, self.new_weights, of_encoder=True), "head": self.head_digest}


def _digest(model: PreTrainedModel, new_weights: Collection[str], *, of_encoder: bool) -> str:
    """Identifies pretrained weights by their values, wherever they came from and whatever they are called."""
    body = {id(parameter) for parameter in model.base_model.parameters()}
    weights = [p for name, p in model.named_parameters() if (id(p) in body) == of_encoder and name not in new_weights]
    return json_digest(sorted(hashlib.sha256(p.detach().cpu().contiguous().numpy().data).hexdigest() for p in weights))


@dataclass(frozen=True)
class ModelSource:
    """A model's config and tokenizer, which are enough to prepare the data. `load` adds the weights."""

    location: ModelLocation
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase

    def fit_length(self, wanted: int | None, default: int) -> int:
        limit = self.tokenizer.model_max_length
        if positions := getattr(self.config, "max_position_embeddings", None):
            limit = positions - (2 if self.config.model_type in _POSITIONS_FROM_2 else 0)
        if wanted and wanted > limit:
            raise InvalidInput(
                f"training.maxLength is {wanted}, but {self.location.name} takes at most {limit} tokens."
            )
        return wanted or min(default, int(limit))

    def load(self, task: AnyTask, dropout: float | None = None, *, only_evaluates: bool = False) -> LoadedModel:
        config = type(self.config).from_dict(self.config.to_dict())
        changes = task.config_changes()
        if dropout is not None:
            rates = [key for key, value in config.to_dict().items() if "dropout" in key and value is not None]
            changes = dict.fromkeys(rates, float(dropout)) | changes
        if getattr(config, "pad_token_id", None) is None:
            changes["pad_token_id"] = self.tokenizer.pad_token_id
        config.update(changes)
        loaded: tuple[PreTrainedModel, JsonObject] = self.location.fetch(
            task.auto_model.from_pretrained,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        model, report = loaded
        new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        _check_new_weights(self.location.name, model, new)
        # transformers leaves the weights memory-mapped, so a later write to the file would change or unmap them.
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            tensor.data = tensor.data.clone()
        result = LoadedModel(model, frozenset(new), _digest(model, new, of_encoder=False))
        head = Head.NEW if new else task.adapt_head(model, self.config)
        place = f" from {self.location.copy}" if self.location.copy and not is_bucket_url(self.location.name) else ""
        log.info("Loaded %s%s, with %s", self.location.name, place, head.value)
        if only_evaluates and head in (Head.NEW, Head.REPLACED):
            log.warning("Nothing trains that head, so the scores are those of chance")
        return result


def open_source(location: ModelLocation) -> ModelSource:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = location.name
    _check_folder(name, location.copy or Path(name))
    config, tokenizer = location.fetch(AutoConfig.from_pretrained), location.fetch(AutoTokenizer.from_pretrained)
    # Without its files, transformers builds a tokenizer to which every word is unknown.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InvalidInput(f"The model {name} has no tokenizer files, such as tokenizer.json or vocab.txt.")
    if tokenizer.pad_token_id is None or not tokenizer.is_fast:
        raise InvalidInput(
            f"The model {name} ({config.model_type}) is not an encoder of the BERT family: "
            "its tokenizer has no padding token or no character offsets."
        )
    if len(tokenizer) > (embeddings := getattr(config, "vocab_size", len(tokenizer))):
        raise InvalidInput(
            f"The model {name} has {len(tokenizer)} tokens in its tokenizer, but {embeddings} embeddings."
        )
    return ModelSource(location, config, tokenizer)


def _check_folder(name: str, folder: Path) -> None:
    looks_like_path = name.startswith(("/", ".", "~")) or name.count("/") > 1
    try:
        if (looks_like_path or folder.exists()) and not (folder / "config.json").is_file():
            problem = "is not a folder with a config.json" if folder.exists() else "does not exist"
            raise InvalidInput(f"The model {name} {problem}.")
    except PermissionError:
        raise InvalidInput(f"The model {name} cannot be reached by UID {os.geteuid()}.") from None


def _check_new_weights(name: str, model: PreTrainedModel, new: set[str]) -> None:
    """Only the head may start from nothing. transformers would fill in any missing weight in silence."""
    body = sorted(key for key in new if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key)
    if body:
        raise InvalidInput(f"The model {name} lacks {len(body)} weights that its config.json needs: {body[0]}, ...")
