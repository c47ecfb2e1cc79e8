"""Loads a pretrained model and its tokenizer, from the hub or a folder."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import transformers
from huggingface_hub import constants as hub_settings
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_trainer.errors import InvalidInput
from finetune_trainer.faults import is_out_of_memory
from finetune_trainer.tasks.task import AnyTask

log = logging.getLogger(__name__)

T = TypeVar("T")
HUB_RETRY_SECONDS = (2, 8)
# Their positions start after the padding index.
_POSITIONS_FROM_2 = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")


class HubUnavailable(Exception):
    pass


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase

    def fit_length(self, wanted: int | None, default: int) -> int:
        limit = self.tokenizer.model_max_length
        if positions := getattr(self.config, "max_position_embeddings", None):
            limit = positions - (2 if self.config.model_type in _POSITIONS_FROM_2 else 0)
        if wanted and wanted > limit:
            raise InvalidInput(f"training.maxLength is {wanted}, but {self.name} takes at most {limit} tokens.")
        return wanted or min(default, int(limit))

    def load(self, task: AnyTask, dropout: float | None = None) -> PreTrainedModel:
        config = type(self.config).from_dict(self.config.to_dict())
        changes = task.config_changes()
        if dropout is not None:
            rates = [key for key, value in config.to_dict().items() if "dropout" in key and value is not None]
            changes = dict.fromkeys(rates, float(dropout)) | changes
        config.update(changes)
        loaded: tuple[PreTrainedModel, JsonObject] = _fetch(
            self.name,
            self.revision,
            lambda: task.auto_model.from_pretrained(
                self.name,
                config=config,
                revision=self.revision,
                trust_remote_code=False,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            ),
        )
        model, report = loaded
        new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        _check_new_weights(self.name, model, new)
        head = "a new head" if new else task.adapt_head(model, self.config)
        log.info("Loaded %s, with %s", self.name, head)
        return model


def open_source(name: str, revision: str | None = None) -> Source:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _check_folder(name)
    options: JsonObject = {"revision": revision, "trust_remote_code": False}
    config = _fetch(name, revision, lambda: AutoConfig.from_pretrained(name, **options))
    tokenizer = _fetch(name, revision, lambda: AutoTokenizer.from_pretrained(name, **options))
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
    return Source(name, revision, config, tokenizer)


def _check_folder(name: str) -> None:
    folder = Path(name)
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


def _fetch(name: str, revision: str | None, load: Callable[[], T]) -> T:
    described = f"{name} at revision {revision}" if revision else name
    delays = iter(HUB_RETRY_SECONDS)
    while True:
        try:
            return load()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            trouble = _hub_trouble(described, error)
            if (delay := next(delays, None)) is None:
                raise HubUnavailable(f"could not fetch {described}: {trouble}") from None
            log.warning("Could not fetch %s: %s. Trying again in %d s.", described, trouble, delay)
            time.sleep(delay)


def _hub_trouble(model: str, error: Exception) -> str:
    """Describes an error that may pass, and raises InvalidInput for one that will not."""
    causes = list(_causes(error))
    statuses = (getattr(getattr(cause, "response", None), "status_code", None) for cause in causes)
    status = next(filter(None, statuses), None)
    if status in (401, 403, 404):
        raise InvalidInput(
            f"The model {model} is neither a folder nor open to this job on the hub (HTTP {status}). "
            "Check the name. A private or gated model needs HF_TOKEN in spec.env."
        ) from None
    if status:
        return f"the hub answered HTTP {status}"
    missed_cache = any(isinstance(cause, LocalEntryNotFoundError) for cause in causes)
    if missed_cache and hub_settings.HF_HUB_OFFLINE:
        raise InvalidInput(f"The model {model} is not in the cache, and HF_HUB_OFFLINE is set.") from None
    if missed_cache or any(type(cause).__module__.startswith("httpx") for cause in causes):
        return "the hub cannot be reached"
    first_line = str(error).strip().partition("\n")[0]
    raise InvalidInput(f"The model {model} cannot be loaded: {first_line}") from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
