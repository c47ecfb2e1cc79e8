"""One optimizer step with DDP, gradient accumulation and mixed precision, and the state that steps change."""

import contextlib
import logging
import math
import sys
import warnings
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from finetune_api.recipe import Precision, Training
from finetune_trainer.checkpoints.store import Tensors
from finetune_trainer.data.arrow_dataset import ArrowDataset
from finetune_trainer.models.packing.padded import BatchModel
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import Diverged
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.tasks.batch import Batch, Row
from finetune_trainer.tasks.task import AnyTask
from finetune_trainer.training.optimizer import build_optimizer, learning_rate
from finetune_trainer.training.sampler import BatchSampler, micro_batches, partition_by_tokens

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SCALE, _GOOD_STEPS = "loss_scaler/scale", "loss_scaler/good_steps"
_LEAST_SCALE = 2**-10
_FP16_ADVICE = "The model may overflow in fp16: set training.precision to bf16 or fp32, or lower training.learningRate."


@dataclass(frozen=True)
class StepResult:
    rows: int
    tokens: int
    """Of all ranks, without padding. Every rank knows every row's length, so none has to be asked."""
    loss: float
    learning_rate: float
    is_stop_agreed: bool


class TrainStep:
    """Holds the model and its optimizer. `run` takes a step, and the other methods serve checkpoints."""

    def __init__(
        self,
        model: torch.nn.Module,
        batch_model: BatchModel,
        task: AnyTask,
        rows: ArrowDataset[Row],
        sampler: BatchSampler,
        settings: Training,
        precision: Precision,
        world: World,
    ) -> None:
        """`batch_model` shares the weights of `model`, whose names for them are the ones that a checkpoint uses."""
        self.model, self.precision = model, precision
        self._forward: torch.nn.Module = batch_model
        self._is_packed = batch_model.is_packed
        self._task, self._rows, self._sampler, self._settings, self._world = task, rows, sampler, settings, world
        self._lengths = rows.numbers("length")
        batch_model.expect_tokens_per_step(settings.global_batch_size * int(self._lengths.sum()) / max(1, len(rows)))
        self._optimizer = build_optimizer(model, settings, world.device)
        self._scaler = torch.amp.GradScaler(world.device.type, enabled=precision == "fp16")

    def wrap_in_ddp(self) -> None:
        """A collective, which all ranks must call before the first step."""
        if self._world.size == 1:
            return
        with self._world.waiting(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # its successor does not do the same
            # Some encoders have parameters that no task uses. That flag also keeps DDP from rebuilding its buckets
            # after the first step, which would change the order of the sums, and so the bits, at each resume.
            self._forward = DistributedDataParallel(
                self._forward, find_unused_parameters=True, gradient_as_bucket_view=True, broadcast_buffers=False
            )

    def run(self, step: int, *, wants_stop: bool) -> StepResult:
        """Steps count from 0."""
        sys.audit("finetune_trainer.step", step)  # where tests inject faults
        world, settings = self._world, self._settings
        torch.manual_seed(int(np.random.SeedSequence([settings.seed, step, world.rank]).generate_state(1)[0]))
        chosen = self._sampler.rows_of(step)
        batch = Batch(self._rows.take(chosen.tolist()), world.device)
        own = partition_by_tokens(np.arange(len(chosen)), self._lengths[chosen], world.size)[world.rank]
        # DDP averages over the ranks, so the weight undoes that. A rank with no rows must still join the all-reduce.
        weight = world.size / (self._task.loss_count(batch) or 1) if own else 0.0
        own_loss = self._backward(batch[own or [0]], batch, weight)
        with world.waiting():  # a GPU's collectives block only where a value is read
            loss, stops = world.all_reduce(torch.stack([own_loss / world.size, own_loss.new_tensor(wants_stop)]))

        self._scaler.unscale_(self._optimizer)
        norm = self._optimizer.clip(settings.max_grad_norm or math.inf)
        # In fp16 a gradient may overflow. The scaler then skips the step, and scales the next one less.
        may_overflow = self._scaler.is_enabled() and self._scaler.get_scale() > _LEAST_SCALE
        if not (math.isfinite(loss) and (may_overflow or norm.isfinite())):
            advice = _FP16_ADVICE if self.precision == "fp16" else "Lower training.learningRate."
            raise Diverged(f"The loss or its gradient is not finite at step {step + 1}. {advice}")
        rate = learning_rate(step, self._sampler.total_steps, settings)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return StepResult(len(chosen), int(self._lengths[chosen].sum()), loss, rate, stops > 0)

    def _backward(self, own: Batch, global_batch: Batch, weight: float) -> torch.Tensor:
        """Accumulates the gradient of this rank's weighted loss over its micro-batches, and returns that loss."""
        device, dtype = self._world.device, DTYPES[self.precision]

        def forward(batch: Batch) -> object:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                return self._forward(batch)

        self._forward.train()
        parts = list(micro_batches(own, self._settings.micro_batch_size, is_packed=self._is_packed))
        losses, total = self._task.step_losses(forward, parts, global_batch), torch.zeros((), device=device)
        for number in range(1, len(parts) + 1):
            with contextlib.ExitStack() as stack:
                if isinstance(self._forward, DistributedDataParallel) and number < len(parts):
                    stack.enter_context(self._forward.no_sync())
                loss = next(losses) * weight
                heartbeat.beat()
                if number == len(parts):
                    stack.enter_context(self._world.waiting())  # DDP's all-reduce is within this backward pass
                self._scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def has_finite_weights(self) -> bool:
        return all(parameter.isfinite().all() for parameter in self.model.parameters())

    def weights(self) -> Tensors:
        """Tied weights appear once."""
        state = self.model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(state.items())}
        return {name: tensor.detach() for name, tensor in state.items() if first_names[id(tensor)] == name}

    def optimizer_state(self) -> Tensors:
        states = ((name, self._optimizer.state.get(parameter, {})) for name, parameter in self.model.named_parameters())
        tensors = {f"{name}/{part}": value for name, state in states for part, value in state.items()}
        if scaler := self._scaler.state_dict():
            tensors |= {_SCALE: torch.tensor(scaler["scale"]), _GOOD_STEPS: torch.tensor(scaler["_growth_tracker"])}
        return tensors

    def restore_weights(self, weights: Tensors) -> None:
        for name, tensor in self.weights().items():
            tensor.copy_(weights[name])

    def restore_optimizer(self, tensors: Tensors) -> None:
        parameters = dict(self.model.named_parameters())
        for key, value in tensors.items():
            name, _, part = key.rpartition("/")
            if name in parameters:
                self._optimizer.state[parameters[name]][part] = value.to(self._world.device, copy=True)
        if _SCALE in tensors and (scaler := self._scaler.state_dict()):
            saved = {"scale": float(tensors[_SCALE]), "_growth_tracker": int(tensors[_GOOD_STEPS])}
            self._scaler.load_state_dict(scaler | saved)


def agree_on_precision(wanted: Precision, world: World) -> Precision:
    """Nodes can differ, and their gradients must be scaled alike."""
    return choose_precision(wanted, set.intersection(*world.gather(native_precisions(world.device))))


def choose_precision(wanted: Precision, native: Collection[Precision]) -> Precision:
    if wanted == "auto":
        return "bf16" if "bf16" in native else "fp16" if "fp16" in native else "fp32"
    if wanted not in native:
        log.warning("This hardware has no native %s, so it will be slower than fp32", wanted)
    return wanted


def native_precisions(device: torch.device) -> set[Precision]:
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability(device)
        return {"fp32", "fp16", "bf16"} if generation >= 8 else {"fp32", "fp16"} if generation == 7 else {"fp32"}
    able = torch.cpu.get_capabilities()
    return {"fp32", "bf16"} if able.get("avx512_bf16") or able.get("amx_bf16") else {"fp32"}
