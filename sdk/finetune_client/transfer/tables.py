"""Turns the pandas DataFrames and Hugging Face Datasets among a recipe's data into Parquet files."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from finetune_api.base import JsonObject
from finetune_api.job import JobSpec
from finetune_api.runs import common_folder
from finetune_client.display import TransferBar
from finetune_client.errors import Unusable
from finetune_client.transfer.agent import digest_of
from finetune_client.transfer.folders import explained
from finetune_trainer.client_api import Bucket

FOLDER = ".finetune-data"


def with_locations(document: Any, locate: Callable[[str, Any], str]) -> Any:
    """Replaces each table by what `locate` gives for its field and for it."""

    def located(field: str, value: Any) -> object:
        if isinstance(value, list):
            return [located(field.removesuffix("Files"), item) for item in value]
        if _is_instance(value, "datasets", "DatasetDict"):
            raise Unusable(f"data.{field} is a DatasetDict. Give one of its splits, such as dataset['train'].")
        if _is_instance(value, "datasets", "Dataset") and value.format["type"] == "custom":
            raise Unusable(f"data.{field} has a transform, which would not be applied. Use its `map` instead.")
        return locate(field, value) if is_table(value) else value

    match document:
        case {"spec": {"recipe": {"data": Mapping() as data} as recipe} as spec}:
            changed: JsonObject = {field: located(field, value) for field, value in data.items()}
            return {**document, "spec": {**spec, "recipe": {**recipe, "data": changed}}}
    return document


def is_table(value: object) -> bool:
    return _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "datasets", "Dataset")


def _is_instance(value: object, module: str, kind: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind, ()))


def folder_for(spec: JobSpec) -> str:
    """Beside the outputs, or else on the first volume that can be written. Without either, only a local job has one."""
    volumes = [volume.mount_path for volume in spec.volumes or [] if not volume.read_only]
    return f"{(common_folder(spec.output) if spec.output else next(iter(volumes), 'runs')).rstrip('/')}/{FOLDER}"


def put_in_bucket(file: Path, location: str) -> None:
    """With this process's credentials."""
    url, _, name = location.rpartition("/")
    with explained(), TransferBar(f"Uploading to {url}", file.stat().st_size):
        if not (bucket := Bucket.at(url)).has(name):
            bucket.upload(file, name)


def write(field: str, table: Any, path: Path) -> str:
    """Returns a name that only the same content has, so that no file of that name is ever replaced."""
    try:
        if _is_instance(table, "pandas", "DataFrame"):
            has_named_index = any(name and name not in table.columns for name in table.index.names)
            table.reset_index(drop=not has_named_index).rename(columns=str).to_parquet(path, index=False)
        else:
            table.to_parquet(path)
    except ImportError:
        raise Unusable(f"data.{field} is a DataFrame, which needs the package pyarrow. Install it.") from None
    except (ValueError, TypeError, NotImplementedError, OverflowError) as error:
        cause = " ".join("; ".join(map(str, reversed(error.args))).split())[:300]
        raise Unusable(
            f"data.{field} cannot be saved as Parquet: {cause}. Give each column one name and type."
        ) from None
    return f"{digest_of(path)[:20]}/{field}.parquet"
