"""The files in which sentence-transformers keeps a model's pooling, normalisation and prompts."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from finetune_api.base import JsonObject
from finetune_trainer.runtime.errors import InvalidInput

# By their older keys, which every release reads, and in the order in which several are joined.
POOLINGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_MODULES, _ENCODER, _PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_FOLDERS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_PLAIN: JsonObject = {"pooling": ["mean"], "normalize": False, "lowercase": False, "prompts": {}, "defaultPrompt": None}


def read_modules(read: Callable[[str], Any]) -> JsonObject:
    """A plain encoder gets mean pooling."""
    if (modules := read(_MODULES)) is None:
        return _PLAIN
    try:
        folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if list(folders) == ["Transformer"]:  # a cross-encoder, whose encoder alone is used
            return _PLAIN
        if len(modules) > len(folders) or list(folders) != list(_FOLDERS)[: len(folders)] or folders["Transformer"]:
            raise InvalidInput(
                f"The model has the modules {', '.join(folders)}. Only a Transformer with Pooling, and perhaps "
                "Normalize, can be trained. Choose another model."
            )
        pooling, encoder, general = (
            read(f"{folders['Pooling']}/config.json"),
            read(_ENCODER) or {},
            read(_PROMPTS) or {},
        )
        modes = pooling.get("pooling_mode") or [mode for mode, key in POOLINGS.items() if pooling.get(key)] or "mean"
        modes, prompts = [modes] if isinstance(modes, str) else modes, general.get("prompts") or {}
        if modes != [mode for mode in POOLINGS if mode in modes]:
            raise InvalidInput(
                f"The model has the pooling {', '.join(modes)}, which cannot be trained. Choose another."
            )
        if any(prompts.values()) and not pooling.get("include_prompt", True):
            raise InvalidInput(
                "The model leaves its prompts out of its pooling, which cannot be trained. Choose another."
            )
        return {
            "pooling": modes,
            "normalize": "Normalize" in folders,
            "lowercase": bool(encoder.get("do_lower_case")),
            "prompts": {name: text for name, text in prompts.items() if text},
            "defaultPrompt": name if prompts.get(name := general.get("default_prompt_name")) else None,
            "maxLength": encoder.get("max_seq_length") or (read("tokenizer_config.json") or {}).get("model_max_length"),
        }
    except (AttributeError, LookupError, TypeError):
        raise InvalidInput(
            f"The model's {_MODULES} or its pooling is not as sentence-transformers writes it."
        ) from None


def prompts_for(modules: JsonObject) -> dict[str, str]:
    """For a text on its own, for a query and for a document."""
    prompts = modules["prompts"]
    default = prompts.get(modules["defaultPrompt"], "")
    document = next((prompts[name] for name in ("document", "passage", "corpus") if name in prompts), "")
    if not (document or "query" in prompts):
        return dict.fromkeys(("default", "query", "document"), default)
    return {"default": default, "query": prompts.get("query", ""), "document": document}


def write_modules(modules: JsonObject, width: int, max_length: int, folder: Path) -> None:
    """Names the prompts that were trained with, so that `encode_query` and `encode_document` add the same."""
    kinds = list(_FOLDERS)[: 2 + modules["normalize"]]
    used = {name: text for name, text in prompts_for(modules).items() if text and name != "default"}
    files = {
        _MODULES: [
            {"idx": index, "name": str(index), "path": _FOLDERS[kind], "type": f"sentence_transformers.models.{kind}"}
            for index, kind in enumerate(kinds)
        ],
        _ENCODER: {"max_seq_length": max_length, "do_lower_case": modules["lowercase"]},
        _PROMPTS: {
            "prompts": modules["prompts"] | used,
            "default_prompt_name": modules["defaultPrompt"],
            "similarity_fn_name": "cosine",
        },
        f"{_FOLDERS['Pooling']}/config.json": {"word_embedding_dimension": width}
        | {key: mode in modules["pooling"] for mode, key in POOLINGS.items()},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
