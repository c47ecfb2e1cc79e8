"""Loads an export again as its users would, and compares it with the trained model. Also writes it as ONNX."""

import contextlib
import importlib.util
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from transformers import PreTrainedModel

from finetune_api.recipe import Recipe
from finetune_trainer.models.packing.padded import is_per_token, results_of
from finetune_trainer.runtime.errors import BadExport, InvalidInput, first_line, is_out_of_memory
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.tasks.batch import Batch
from finetune_trainer.tasks.task import AnyTask
from finetune_trainer.training.inference import Inference

log = logging.getLogger(__name__)

ONNX_FILE = "onnx/model.onnx"
_TOLERANCE = 1e-3
_ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
_LARGEST_PROTOBUF = 2**31 - 2**27
_CPU = torch.device("cpu")


def check_before_training(recipe: Recipe, model: PreTrainedModel) -> None:
    if recipe.export.onnx and (missing := [name for name in _ONNX_PACKAGES if not importlib.util.find_spec(name)]):
        raise InvalidInput(f"export.onnx needs the package {missing[0]}. Install finetune-operator[onnx].")
    if recipe.export.onnx and model.config.is_encoder_decoder:
        raise InvalidInput(f"export.onnx is for encoders, and {recipe.model} has a decoder too.")


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (BadExport, OSError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise BadExport(f"{what}: {type(error).__name__}: {first_line(str(error))}.") from error


def check_export(folder: Path, trained: Inference, examples: Sequence[Any], options: dict[str, Any]) -> None:
    predictions = trained.predictions(examples)
    with _explained("The exported model cannot be loaded again"), torch.inference_mode():
        _compare(trained.task.compare_with_export(folder, examples, predictions, **options), "The exported model")
    log.info("Loaded again with %s, the model gives the same answers", trained.task.card["library_name"])


def _compare(pairs: Iterable[tuple[npt.ArrayLike, npt.ArrayLike]], what: str) -> None:
    for ours, theirs in pairs:
        heartbeat.beat()
        if np.shape(ours) != np.shape(theirs) or not np.allclose(theirs, ours, _TOLERANCE, _TOLERANCE):
            found, expected = (np.ravel(values)[:3].tolist() for values in (theirs, ours))
            raise BadExport(f"{what} gives other answers than the trained one: {found} in place of {expected}.")


class _Results(torch.nn.Module):
    """The model with plain tensors as its inputs and outputs."""

    def __init__(self, model: PreTrainedModel, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self._names = model, names

    def forward(self, inputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return results_of(self.model(**dict(zip(self._names, inputs, strict=True))))


def write_onnx(folder: Path, task: AnyTask, examples: Sequence[Any], options: dict[str, Any]) -> None:
    """From the saved model. It is traced on one batch, and checked on others with more rows and tokens, and fewer."""
    import onnxruntime

    probes = [task.example_from(dict.fromkeys(task.input_roles, " ".join(["the a"] * count))) for count in (1, 3)]
    rows, path = task.encode([*probes, *examples], 0).rows, folder / ONNX_FILE
    traced = Batch.of([rows[0], next(row for row in rows if row.example == 1)], task.target_type, _CPU)
    with _explained("The model cannot be written as ONNX, so leave out export.onnx"), torch.no_grad():
        model = task.auto_model.from_pretrained(folder, **options)
        pad_id = model.config.pad_token_id or 0
        inputs = traced.padded_inputs(pad_id)
        plain = _Results(model, list(inputs)).eval()
        path.parent.mkdir()
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        torch.onnx.export(
            plain,
            (list(inputs.values()),),
            path,
            input_names=list(inputs),
            output_names=list(plain(list(inputs.values()))),
            dynamic_shapes=([{0: "batch_size", 1: "sequence_length"}] * len(inputs),),
            external_data=4 * model.num_parameters() > _LARGEST_PROTOBUF,
            verbose=False,
        )
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        for batch in (Batch.of(own, task.target_type, _CPU) for own in (rows[:8], rows[-1:])):
            inputs = batch.padded_inputs(pad_id)
            found = session.run(None, {name: values.numpy() for name, values in inputs.items()})
            for (name, ours), theirs in zip(plain(list(inputs.values())).items(), found, strict=True):
                places, size = (
                    batch.is_token.numpy() if is_per_token(name, ours) else ...,
                    max(1, float(ours.abs().max())),
                )
                _compare([(ours.numpy()[places] / size, theirs[places] / size)], "The ONNX model")
    log.info("In onnxruntime, %s gives the same answers", ONNX_FILE)
