"""Loads a pretrained model's weights, and gives it a head for the task.

The weights stay memory-mapped and in their stored dtype, so that they take no memory until `placement` needs them.
"""

import hashlib
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import cached_file

from finetune_api.base import JsonObject, is_bucket_url
from finetune_trainer.models.adapter_files import StoredAdapter, read_adapter
from finetune_trainer.models.source import ModelLocation, ModelSource
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.storage.manifest import json_digest
from finetune_trainer.tasks.generative import GenerativeTask
from finetune_trainer.tasks.task import AnyTask, output_layer

log = logging.getLogger(__name__)

_DROPOUT = re.compile("dropout|pdrop|layerdrop")
_HASHED_AT_ONCE = 2**22


@dataclass(frozen=True)
class LoadedModel:
    model: PreTrainedModel
    location: ModelLocation
    new_weights: frozenset[str]
    untrained_weights: frozenset[str]
    """The new weights, less those that were filled from the pretrained head."""
    head_digest: str
    """Of the pretrained head, as it was before the task adapted it."""
    adapter: StoredAdapter | None
    """The one that the job starts from. Only its head and its token embeddings are in `model` yet."""

    def fingerprint(self) -> JsonObject:
        """Take it before the model is placed, which rounds and replaces weights."""
        body = _digest(self.model, self.new_weights, of_encoder=True)
        return {"model": json_digest([body, self.adapter.digest]) if self.adapter else body, "head": self.head_digest}


def _digest(model: PreTrainedModel, new_weights: Collection[str], *, of_encoder: bool) -> str:
    """Identifies pretrained weights by their values in fp32, wherever they came from and whatever they are called."""

    def digest_of(weight: torch.Tensor) -> str:
        digest = hashlib.sha256()
        for part in weight.detach().flatten().split(_HASHED_AT_ONCE):
            heartbeat.beat()
            digest.update(part.float().numpy().data)
        return digest.hexdigest()

    body = {id(parameter) for parameter in model.base_model.parameters()}
    weights = [p for name, p in model.named_parameters() if (id(p) in body) == of_encoder and name not in new_weights]
    return json_digest(sorted(map(digest_of, weights)))


def config_for(source: ModelSource, task: AnyTask, dropout: float | None = None) -> PreTrainedConfig:
    config, changes = _copy_of(source.config), task.config_changes()
    if hasattr(config, "sentence_transformers"):  # a cross-encoder's activation is not for another task's head
        del config.sentence_transformers
    if dropout is not None:
        rates = [key for key, value in config.to_dict().items() if _DROPOUT.search(key) and type(value) in (int, float)]
        changes = dict.fromkeys(rates, float(dropout)) | changes
    # A language model needs none, and the embedding of a padding token, here the end token, would not be trained.
    if getattr(config, "pad_token_id", None) is None and not isinstance(task, GenerativeTask):
        changes["pad_token_id"] = source.tokenizer.pad_token_id
    config.update(changes)
    return config


def _copy_of(config: PreTrainedConfig) -> PreTrainedConfig:
    return type(config).from_dict(config.to_dict())


def empty_model(source: ModelSource, task: AnyTask) -> PreTrainedModel | None:
    """On the meta device, to be measured before any weights are downloaded. None if it needs its own code."""
    if source.location.trust_remote_code or type(source.config) not in task.auto_model._model_mapping:
        return None
    with torch.device("meta"):
        model: PreTrainedModel = source.location.explained(
            lambda: task.auto_model.from_config(config_for(source, task))
        )
    return model


def load_model(
    source: ModelSource, task: AnyTask, head_rows: Sequence[int | None] | None = None, dropout: float | None = None
) -> LoadedModel:
    """`head_rows` is as `Task.head_rows` gives it."""
    location = source.location
    adapter = read_adapter(location.adapter) if location.adapter else None
    model, missing, resized = _with_head(location, adapter, task, config_for(source, task, dropout))
    new = missing | resized
    _check_new_weights(location.name, model, new, has_own_head=isinstance(task, GenerativeTask))
    head_digest, head = _digest(model, new, of_encoder=False), "a new head" if new else "its own head"
    # A task that reads the hidden states has no head, and does not use the pooler.
    untrained = set() if model is model.base_model else new
    if head_rows is not None and not missing:
        kept = sum(row is not None for row in head_rows)
        trained = _with_head(location, adapter, task, source.config)[0] if resized and kept else model
        _rearrange_head(model, trained, head_rows)
        head = "its own head" + (f" for {kept} of the {len(head_rows)} classes" if kept < len(head_rows) else "")
        head, untrained = (head, set()) if kept else ("a new head, because its own is for other labels", new)
    if model is model.base_model:
        head = "no head"
    place = f" from {location.copy}" if location.copy and not is_bucket_url(location.name) else ""
    log.info("Loaded %s%s%s, with %s", location.name, place, " and the adapter" if adapter else "", head)
    return LoadedModel(model, location, frozenset(new), frozenset(untrained), head_digest, adapter)


def head_parameters(model: PreTrainedModel, task: AnyTask, new: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Those that LoRA trains in full: all beside the base model, and its pooler if that is new."""
    if not (isinstance(task, GenerativeTask) or model is model.base_model):
        body = {id(parameter) for parameter in model.base_model.parameters()}
        yield from ((name, p) for name, p in model.named_parameters() if id(p) not in body or name in new)


def _with_head(
    location: ModelLocation, adapter: StoredAdapter | None, task: AnyTask, config: PreTrainedConfig
) -> tuple[PreTrainedModel, set[str], set[str]]:
    """Also returns the weights that the files lack, and those that they have in another shape."""
    has_own_code = task.auto_model.__name__ in (getattr(config, "auto_map", None) or {})
    if type(config) not in task.auto_model._model_mapping and not has_own_code:
        raise InvalidInput(
            f"transformers has no {task.auto_model.__name__} for {location.name}, whose architecture is "
            f"{config.model_type}. Choose another model."
        )
    if config.is_encoder_decoder and isinstance(task, GenerativeTask):
        raise InvalidInput(f"{location.name} has an encoder, and {task.name} is for decoders such as Llama or Qwen.")
    model, report = from_pretrained(location, task, config)
    missing, resized = set(report["missing_keys"]), {key for key, *_ in report["mismatched_keys"]}
    for _, parameter in head_parameters(model, task, missing):
        parameter.data = parameter.data.to(torch.float32, copy=True)
    if adapter:
        filled, mismatched = adapter.fill(model)
        missing, resized = missing - filled - mismatched, (resized - filled) | mismatched
    return model, missing, resized


def from_pretrained(
    location: ModelLocation, task: AnyTask, config: PreTrainedConfig, **options: Any
) -> tuple[PreTrainedModel, JsonObject]:
    """Also returns transformers' report. A config can be wrong about the dtype, so the files decide."""
    config = _copy_of(config)
    config.dtype = None
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):  # SDPA would ignore it
        options["attn_implementation"] = "eager"
    loaded: tuple[PreTrainedModel, JsonObject] = location.fetch(
        task.auto_model.from_pretrained,
        config=config,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        use_kernels=False,  # on a GPU it would fetch code from the hub, which may need a compiler
        **{"dtype": "auto"} | options,
    )
    _compute_buffers_in_fp32(loaded[0])
    if "dtype" not in options and any(parameter.itemsize < 4 for parameter in loaded[0].parameters()):
        _keep_stored_fp32(loaded[0], location.fetch(_folder_of))
    return loaded


def _folder_of(name: str, revision: str | None, **_: object) -> Path:
    return Path(str(cached_file(name, "config.json", revision=revision, local_files_only=True))).parent


def _keep_stored_fp32(model: PreTrainedModel, folder: Path) -> None:
    """transformers gives all weights the dtype of the first, and so rounds a head or a norm that is stored in fp32."""
    parameters, prefix = dict(model.named_parameters()), f"{model.base_model_prefix}."
    for path in (*folder.glob("model.safetensors"), *folder.glob("model-*-of-*.safetensors")):
        with safe_open(path, "pt") as file:
            for key in (key for key in file.keys() if file.get_slice(key).get_dtype() == "F32"):  # noqa: SIM118
                for name in {key, prefix + key, key.removeprefix(prefix)} & parameters.keys():
                    if list(parameters[name].shape) == file.get_slice(key).get_shape():
                        parameters[name].data = file.get_tensor(key)


def _on_meta(_: object, __: object, parameter: torch.nn.Parameter) -> Any:
    return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _compute_buffers_in_fp32(model: PreTrainedModel) -> None:
    """Those that are not stored, such as Gemma's embedding scale, were rounded to the dtype of the weights."""
    stored = model.state_dict().keys()
    if rounded := [n for n, b in model.named_buffers() if n not in stored and b.is_floating_point() and b.itemsize < 4]:
        config = _copy_of(model.config)
        config.dtype = torch.float32
        with torch.nn.modules.module.register_module_parameter_registration_hook(_on_meta):
            exact = type(model)._from_config(config, dtype=torch.float32)
        for name in rounded:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, exact.get_buffer(name).to(model.get_buffer(name).device))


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


def _check_new_weights(name: str, model: PreTrainedModel, new: set[str], *, has_own_head: bool) -> None:
    """Only the head may start from nothing. transformers would fill in any missing weight in silence."""
    prefix = "" if has_own_head or model is model.base_model else f"{model.base_model_prefix}."
    body = sorted(key for key in new if key.startswith(prefix) and "pooler" not in key)
    if body:
        raise InvalidInput(f"The model {name} lacks {len(body)} weights that its config.json needs: {body[0]}, ...")
