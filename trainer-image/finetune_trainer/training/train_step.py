"""A model with its optimizer: takes one step, and hands over or takes back all that steps have changed."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from finetune_api.recipe import Precision, Training
from finetune_trainer.data.arrow_dataset import Store
from finetune_trainer.models.packing.model import PackedModel
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import Diverged
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.storage.writing import Tensors
from finetune_trainer.tasks.task import AnyTask, Row
from finetune_trainer.training.optimizer import build_optimizer, learning_rate
from finetune_trainer.training.precision import DTYPES
from finetune_trainer.training.sampler import BatchSampler, collate, micro_batches, partition_by_tokens

_SCALE, _GOOD_STEPS = "loss_scaler/scale", "loss_scaler/good_steps"
_LEAST_SCALE = 2**-10


@dataclass(frozen=True)
class Step:
    rows: int
    tokens: int
    """Of all ranks, without padding. Every rank knows every row's length, so none has to be asked."""
    loss: float
    learning_rate: float
    is_stop_agreed: bool


class TrainStep:
    def __init__(
        self,
        model: torch.nn.Module,
        fastest_form: torch.nn.Module,
        task: AnyTask,
        rows: Store[Row],
        schedule: BatchSampler,
        settings: Training,
        precision: Precision,
        world: World,
    ) -> None:
        """The passes go through `fastest_form`, which has the weights of `model`, but not under their names."""
        self.model = model
        self._are_packed = isinstance(fastest_form, PackedModel)
        self._task, self._rows, self._schedule, self._settings, self._world = task, rows, schedule, settings, world
        self._lengths = rows.numbers("length")
        if isinstance(fastest_form, PackedModel):
            fastest_form.expect_tokens_per_step(
                settings.global_batch_size * int(self._lengths.sum()) / max(1, len(rows))
            )
        self._dtype = DTYPES[precision]
        self._optimizer = build_optimizer(model, settings, world.device)
        self._scaler = torch.amp.GradScaler(world.device.type, enabled=precision == "fp16")
        # Some encoders carry parameters that no task uses. The flag also keeps DDP from regrouping the gradients
        # after its first step, which would change the order of their sums, and so the bits, at each resume.
        with world.waiting(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # its successor does not do the same
            self._shared = (
                DistributedDataParallel(
                    fastest_form, find_unused_parameters=True, gradient_as_bucket_view=True, broadcast_buffers=False
                )
                if world.size > 1
                else fastest_form
            )

    def take_step(self, step: int, *, wants_stop: bool) -> Step:
        """Steps count from 0."""
        world, settings = self._world, self._settings
        torch.manual_seed(int(np.random.SeedSequence([settings.seed, step, world.rank]).generate_state(1)[0]))
        chosen = self._schedule.rows_of(step)
        mine = [self._rows[index] for index in partition_by_tokens(chosen, self._lengths, world.size)[world.rank]]
        # DDP averages over the ranks, and the gradient must be the mean over the step's rows.
        # A rank with no rows still has to take part in the sum.
        rows, weight = (mine, world.size / len(chosen)) if mine else ([self._rows[chosen[0]]], 0.0)
        own_loss = self._backward(rows, weight)
        with world.waiting():  # a GPU's collectives block only where a value is read
            loss, stops = world.all_reduce(torch.stack([own_loss / world.size, own_loss.new_tensor(wants_stop)]))

        self._scaler.unscale_(self._optimizer)
        norm = self._optimizer.clip(settings.max_grad_norm or math.inf)
        # In fp16 a gradient may overflow. The scaler then skips the step, and scales the next one less.
        may_overflow = self._scaler.is_enabled() and self._scaler.get_scale() > _LEAST_SCALE
        if not (math.isfinite(loss) and (may_overflow or norm.isfinite())):
            raise Diverged(f"The loss or its gradient is not finite at step {step + 1}. Lower training.learningRate.")
        rate = learning_rate(step, self._schedule.total_steps, settings)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return Step(len(chosen), int(self._lengths[chosen].sum()), loss, rate, stops > 0)

    def _backward(self, rows: Sequence[Row], weight: float) -> torch.Tensor:
        """Accumulates the gradient of the rows' weighted losses, and returns their sum."""
        device = self._world.device
        total = torch.zeros((), device=device)
        parts = list(micro_batches(rows, self._settings.micro_batch_size, device, are_packed=self._are_packed))
        self._shared.train()
        for number, part in enumerate(parts, 1):
            with contextlib.ExitStack() as stack:
                if isinstance(self._shared, DistributedDataParallel) and number < len(parts):
                    stack.enter_context(self._shared.no_sync())
                batch = collate(part, self._task.tokenizer.pad_token_id, device)
                with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
                    output = self._shared(**batch.inputs)
                loss = self._task.losses(output, batch).sum() * weight
                heartbeat.beat()
                if number == len(parts):
                    stack.enter_context(self._world.waiting())  # DDP sums within this backward pass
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
