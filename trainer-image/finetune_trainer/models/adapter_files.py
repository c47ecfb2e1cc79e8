"""Reads and writes a LoRA adapter in peft's format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from finetune_api.base import JsonObject
from finetune_trainer.data.files import refuse_lfs_pointer
from finetune_trainer.models.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from finetune_trainer.runtime.errors import InvalidInput, first_line
from finetune_trainer.storage.manifest import file_digest, json_digest

_PREFIX, _NAME = "base_model.model.", ".default"
_TOKENS = ".token_adapter.trainable_tokens_delta"
# Kinds of LoRA whose update is more than a product of two matrices, or that change the base model.
_VARIANTS = ("use_dora", "lora_bias", "target_parameters", "layer_replication", "alora_invocation_tokens")


@dataclass(frozen=True)
class StoredAdapter:
    folder: Path
    config: JsonObject
    weights: Mapping[str, torch.Tensor]
    """By the names of `stored_name`."""
    digest: str

    @torch.no_grad()
    def fill(self, model: torch.nn.Module) -> tuple[set[str], set[str]]:
        """Copies its head and its token embeddings. Returns the weights that it filled, and those of another shape."""
        parameters, filled, mismatched = dict(model.named_parameters(remove_duplicate=False)), set[str](), set[str]()
        # peft may also store the whole embedding, and the trained tokens replace some of its rows.
        for name in sorted(self.weights, key=lambda name: name.endswith(_TOKENS)):
            own = name.replace(_TOKENS, ".weight").replace(".token_adapter.base_layer.", ".")
            if (parameter := parameters.get(own)) is None:
                continue
            if name.endswith(_TOKENS):
                parameter.data = parameter.data.float()
                parameter[self._tokens_of(name.removesuffix(_TOKENS))] = self.weights[name].float()
            elif self.weights[name].shape == parameter.shape:
                parameter.data = self.weights[name].to(torch.float32, copy=True)
                filled.add(own)
            else:
                mismatched.add(own)
        return filled, mismatched

    def _tokens_of(self, layer: str) -> list[int]:
        given = self.config["trainable_token_indices"]
        if isinstance(given, dict):  # a tied layer is not listed
            return list(next((own for name, own in given.items() if layer.endswith(name)), next(iter(given.values()))))
        return list(given)

    @torch.no_grad()
    def fill_adapters(self, model: torch.nn.Module) -> None:
        """For a model into which its layers have been injected."""
        parameters = {stored_name(name): p for name, p in model.named_parameters() if ".lora_" in name}
        stored = {name: values for name, values in self.weights.items() if ".lora_" in name}
        for name in sorted(parameters.keys() | stored.keys()):
            if name not in stored or name not in parameters or stored[name].shape != parameters[name].shape:
                raise InvalidInput(f"The adapter {self.folder} does not fit its base model or this task, at {name}.")
            parameters[name].copy_(stored[name])


def stored_name(name: str) -> str:
    """peft stores a parameter without the name of its adapter."""
    return name.replace(f"{_NAME}.", ".").removesuffix(_NAME)


def read_adapter(folder: Path) -> StoredAdapter:
    try:
        refuse_lfs_pointer(folder / ADAPTER_WEIGHTS)
        config, weights = json.loads((folder / ADAPTER_CONFIG).read_bytes()), load_file(folder / ADAPTER_WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise InvalidInput(f"The {ADAPTER_WEIGHTS} of {folder} cannot be read: {first_line(str(error))}.") from None
    variant = next(filter(config.get, _VARIANTS), None) or ("bias" if config.get("bias", "none") != "none" else None)
    if config.get("init_lora_weights", True) not in (True, False, "gaussian"):
        variant = "init_lora_weights"
    if config.get("peft_type") != "LORA" or variant:
        raise InvalidInput(
            f"The adapter {folder} is not plain LoRA: it sets {variant or 'another peft_type'}. "
            "Merge it with peft, and give the merged model."
        )
    shaping = [config.get(key) for key in ("r", "lora_alpha", "use_rslora", "alpha_pattern")]
    digest = json_digest([file_digest(folder / ADAPTER_WEIGHTS), shaping])
    return StoredAdapter(folder, config, {name.removeprefix(_PREFIX): x.clone() for name, x in weights.items()}, digest)


def write_adapter(folder: Path, config: JsonObject, weights: Mapping[str, torch.Tensor]) -> None:
    """`weights` are by their names in the model."""
    folder.mkdir()
    stored = {_PREFIX + stored_name(name): values.cpu().contiguous() for name, values in weights.items()}
    save_file(stored, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted) + "\n")
