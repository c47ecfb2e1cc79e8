"""Loads an export again as its users would, and compares it with the trained model. Also writes it as ONNX."""

import contextlib
import importlib.util
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from transformers import AutoConfig, BitsAndBytesConfig, PreTrainedModel

from finetune_api.recipe import Recipe
from finetune_trainer.models.loading import from_pretrained
from finetune_trainer.models.packing.padded import is_per_token, results_of
from finetune_trainer.models.packing.token_loss import token_losses
from finetune_trainer.models.placement import PlacedModel, keep_4_bit_layout, streamed
from finetune_trainer.models.source import ModelLocation
from finetune_trainer.runtime.devices import autocast
from finetune_trainer.runtime.errors import BadExport, InvalidInput, first_line, is_out_of_memory
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.tasks.batch import Batch
from finetune_trainer.tasks.generative import GenerativeTask, TokenLosses, labelled_positions
from finetune_trainer.tasks.task import AnyTask
from finetune_trainer.training.evaluation import infer
from finetune_trainer.training.inference import Inference
from finetune_trainer.training.preparation import PreparedData

log = logging.getLogger(__name__)

ONNX_FILE = "onnx/model.onnx"
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1
_CHECKED_ROWS = 4
_EXPORT = "The exported model"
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


@dataclass(frozen=True)
class Expected:
    """What the trained model gives for a few examples."""

    examples: Sequence[Any]
    predictions: Sequence[Sequence[Any]] | None
    """None where only the model's outputs can be compared, since half precision may change a prediction."""
    rows: Sequence[Batch]
    outputs: Sequence[torch.Tensor]
    """For each of the rows: its logits or hidden states, or for a language model each token's loss."""
    tolerance: float


def finish_training(trained: Inference, data: PreparedData) -> Expected:
    """Gives the head its exported form. If the model is sharded, all ranks must call this."""
    task, placed = trained.task, trained.placed
    examples, is_exact = list(map(task.example_from, data.summary.sample)), placed.plan.frozen_dtype == torch.float32
    predictions: Sequence[Sequence[Any]] | None = None
    if isinstance(task, GenerativeTask):
        predictions = []
    elif is_exact:
        with placed.in_lockstep():
            predictions = trained.predictions(examples)
    task.prepare_export(placed.model)
    rows: list[Batch] = []
    if placed.adapter or isinstance(task, GenerativeTask):
        stored = data.eval_rows if len(data.eval_rows) else data.train_rows
        shortest = stored.numbers("length").argsort(kind="stable")[:_CHECKED_ROWS].tolist()
        rows = [Batch(stored.take([row]), trained.batcher.device) for row in shortest]
    with placed.in_lockstep():
        outputs = [_flattened(output) for row in rows for _, output in infer(trained.batcher, row)]
    return Expected(examples, predictions, rows, outputs, _TOLERANCE if is_exact else _HALF_TOLERANCE)


def _flattened(output: Any) -> torch.Tensor:
    parts = [output.each] if isinstance(output, TokenLosses) else results_of(output).values()
    return torch.cat([part.flatten() for part in parts]).float().cpu()


def check_export(folder: Path, task: AnyTask, expected: Expected, trust_remote_code: bool) -> None:
    with _explained("The exported model cannot be loaded again"), torch.no_grad():
        if expected.predictions is not None:
            options = {"trust_remote_code": trust_remote_code}
            _compare(task.compare_with_export(folder, expected.examples, expected.predictions, **options), _EXPORT)
        if expected.rows:
            location = ModelLocation(str(folder), trust_remote_code=trust_remote_code)
            model, _ = from_pretrained(location, task, location.fetch(AutoConfig.from_pretrained))
            with streamed(model, expected.rows[0].device):
                _compare_outputs(model, task, expected, _EXPORT)
    log.info("Loaded again with %s, the model gives the same answers", task.card["library_name"])


def check_adapter(folder: Path, placed: PlacedModel, task: AnyTask, expected: Expected) -> None:
    """If the trained model is quantized, this empties it, to make room for another."""
    from peft import PeftModel

    device, dtype, options = expected.rows[0].device, placed.plan.frozen_dtype, dict[str, Any]()
    if placed.unquantized is not None:
        for parameter in placed.model.parameters():
            parameter.data = parameter.data.new_empty(0)
        quantization = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=list(placed.unquantized),
        )
        options = {"quantization_config": quantization, "dtype": dtype, "device_map": {"": device}}
    with _explained("The adapter cannot be loaded again"), torch.no_grad(), contextlib.ExitStack() as stack:
        model, _ = from_pretrained(placed.base, task, placed.model.config, **options)
        for name in placed.head:  # or peft would round the stored head to the dtype of the base model
            model.get_parameter(name).data = model.get_parameter(name).data.float()
        keep_4_bit_layout(model)
        PeftModel.from_pretrained(model, folder, torch_device="cpu")
        stack.enter_context(autocast(device, dtype) if options else streamed(model, device))
        _compare_outputs(model, task, expected, "The adapter")
    log.info("Loaded again with peft, the adapter gives the same answers")


def _compare_outputs(model: PreTrainedModel, task: AnyTask, expected: Expected, what: str) -> None:
    """Through the model's own `forward`, one row at a time."""
    for row, ours in zip(expected.rows, expected.outputs, strict=True):
        inputs = {name: values[None] for name, values in row.inputs().items()}
        if isinstance(task, GenerativeTask):
            places, tokens = torch.from_numpy(labelled_positions(row)[0]).to(row.device), inputs["input_ids"][0]
            logits = model.eval()(tokens[None, :-1], use_cache=False).logits[0]
            theirs = _flattened(token_losses(logits[places - 1], tokens[places]))
        else:
            theirs = _flattened(model.eval()(**inputs))
        size = max(1, float(ours.square().mean().sqrt()))
        if ours.shape != theirs.shape or not (theirs - ours).square().mean().sqrt() <= expected.tolerance * size:
            raise _differing(what, ours, theirs)


def _differing(what: str, ours: npt.ArrayLike, theirs: npt.ArrayLike) -> BadExport:
    found, expected = (np.ravel(values)[:3].tolist() for values in (theirs, ours))
    return BadExport(f"{what} gives other answers than the trained one: {found} in place of {expected}.")


def _compare(pairs: Iterable[tuple[npt.ArrayLike, npt.ArrayLike]], what: str) -> None:
    for ours, theirs in pairs:
        heartbeat.beat()
        if np.shape(ours) != np.shape(theirs) or not np.allclose(theirs, ours, _TOLERANCE, _TOLERANCE):
            raise _differing(what, ours, theirs)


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

    probes = [task.probe_example(repeats) for repeats in (1, 3)]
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
                places = batch.is_token.numpy() if is_per_token(name, ours) else ...
                size = max(1, float(ours.abs().max()))
                _compare([(ours.numpy()[places] / size, theirs[places] / size)], "The ONNX model")
    log.info("In onnxruntime, %s gives the same answers", ONNX_FILE)
