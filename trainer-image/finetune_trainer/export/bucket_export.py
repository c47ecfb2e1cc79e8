"""Puts an export in a bucket, where nothing can be renamed."""

from collections.abc import Sequence
from pathlib import Path

from finetune_api.base import is_bucket_url
from finetune_api.names import MODEL_FOLDER, SETTINGS_FILE
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage import completeness as wholeness
from finetune_trainer.storage.bucket import Bucket

# Tells the mark of an export from that of a script's folder, which is not ours to replace.
_MARK = b"export"


def check_usable(output: Bucket, source_model: str, beside: Sequence[str]) -> None:
    model = output / MODEL_FOLDER
    if is_bucket_url(source_model) and Bucket.at(source_model).is_within(model):
        raise InvalidInput(f"The export would replace {model}, which the job starts from. Choose another output.")
    present = model.list()
    if wholeness.UNFINISHED in present and model.read(wholeness.UNFINISHED) == _MARK:
        foreign = []
    elif SETTINGS_FILE in present:
        known = wholeness.exported_files(model.read(SETTINGS_FILE) or b"")
        foreign = [model / name for name in present if name.partition("/")[0] not in known]
    else:
        foreign = [*(model / name for name in present), *(output / name for name in beside if output.has(name))]
    if foreign:
        raise InvalidInput(f"{foreign[0]} exists, and no job exported it. Move it, or choose another output.")
    output.check_writable()


def upload(draft: Path, output: Bucket, beside: Sequence[str]) -> None:
    """All of the old model goes before any of the new one comes, so that no reader gets a mix of the two."""
    model, folder = output / MODEL_FOLDER, draft / MODEL_FOLDER
    model.write(wholeness.UNFINISHED, _MARK)
    for name in beside:
        output.delete(name)
    for name in wholeness.in_order_of_removal(model.list().keys() - {wholeness.UNFINISHED}):
        model.delete(name)
    files = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    for name in wholeness.in_order_of_writing(files):
        model.upload(folder / name, name)
    model.delete(wholeness.UNFINISHED)
    for name in beside:
        if (draft / name).exists():
            output.upload(draft / name, name)
