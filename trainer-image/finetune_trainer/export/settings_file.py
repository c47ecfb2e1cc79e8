"""`finetune.json`, which tells `finetune predict` how a model was trained, and marks a folder as an export."""

import json
from pathlib import Path

from finetune_api.base import JsonObject
from finetune_api.names import MODEL_FOLDER, SETTINGS_FILE
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.task import AnyTask

FORMAT_VERSION = 1


def write_settings(model_folder: Path, task: AnyTask) -> None:
    files = sorted([SETTINGS_FILE, *(path.name for path in model_folder.iterdir())])
    settings = {"formatVersion": FORMAT_VERSION, "files": files, "task": task.name, "maxLength": task.max_length}
    (model_folder / SETTINGS_FILE).write_text(json.dumps(settings | task.settings(), indent=2) + "\n")


def read_settings(model_folder: Path) -> JsonObject:
    path = model_folder / SETTINGS_FILE
    try:
        settings: JsonObject = json.loads(path.read_bytes())
        version = settings["formatVersion"]
    except (FileNotFoundError, NotADirectoryError):
        inner = model_folder / MODEL_FOLDER
        hint = f" Did you mean {inner}?" if (inner / SETTINGS_FILE).is_file() else ""
        raise InvalidInput(f"{model_folder} is not a model that a job exported.{hint}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{path} cannot be read: {error}") from None
    if version != FORMAT_VERSION:
        raise InvalidInput(f"{path} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade it.")
    return settings
