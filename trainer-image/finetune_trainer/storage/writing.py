"""Fills a new folder, and leaves nothing of it behind if that fails."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from finetune_trainer.runtime.errors import StorageFailed

Tensors = Mapping[str, torch.Tensor]


@contextlib.contextmanager
def writing(content: str, folder: Path, *, is_scratch: bool = False) -> Iterator[None]:
    try:
        folder.mkdir(parents=True)
        yield
        _make_readable(folder)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError | SafetensorError):
            cause = getattr(error, "strerror", None) or str(error).rpartition(": ")[2]
            advice = "If the volume is full, enlarge it or lower training.keepCheckpoints."
            if is_scratch:
                advice = "It passes through that folder on its way to the bucket, so the node needs room for it."
            raise StorageFailed(
                f"UID {os.geteuid()} cannot write {content} to {folder.parent}: {cause}. {advice}"
            ) from None
        raise


def save_tensors(tensors: Tensors, path: Path) -> None:
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path)


def _make_readable(folder: Path) -> None:
    """safetensors writes for its owner alone, and a model is mostly read by another user."""
    for path in folder.rglob("*.safetensors"):
        with contextlib.suppress(PermissionError):  # some mounts have no modes
            path.chmod(folder.stat().st_mode & 0o666)
