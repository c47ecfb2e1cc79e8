"""One optimizer step with DDP or FSDP2, gradient accumulation and mixed precision."""

import contextlib
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from finetune_api.recipe import Precision, Training
from finetune_api.status import JobWarning
from finetune_trainer.data.arrow_dataset import ArrowDataset, Indices
from finetune_trainer.data.validation import warning
from finetune_trainer.models.packing.padded import BatchModel
from finetune_trainer.models.placement import PlacedModel
from finetune_trainer.runtime.devices import autocast, seed_generators
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import Diverged, NeedsSmallerMicroBatches
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.tasks.batch import Batch, Row
from finetune_trainer.tasks.task import AnyTask, WholeBatchTask
from finetune_trainer.training.grad_cache import cached_losses
from finetune_trainer.training.micro_batches import MicroBatcher
from finetune_trainer.training.optimizer import learning_rate
from finetune_trainer.training.precision import DTYPES
from finetune_trainer.training.sampler import BatchSampler, partition_by_tokens
from finetune_trainer.training.trained_state import TrainedState

_LEAST_SCALE = 2**-10
_BUSY_ROWS, _BUSY_TOKENS = 16, 4096
_FP16_ADVICE = "The model may overflow in fp16: set training.precision to bf16 or fp32, or lower training.learningRate."


@dataclass(frozen=True)
class StepResult:
    rows: int
    tokens: int
    """Of all ranks, without padding. Every rank knows every row's length, so none has to be asked."""
    loss: float
    learning_rate: float
    is_stop_agreed: bool
    is_save_agreed: bool = False


@dataclass(frozen=True)
class _LocalBatch:
    """This rank's part of a step."""

    step: int
    global_batch: Batch
    own_rows: list[int]
    micro_batches: list[Batch]
    weights: list[float]
    """Of each one's loss. It is 0 for one that only lets this rank join the others' collectives."""
    row_numbers: Indices
    """Of its own rows, in the training set."""


class TrainStep:
    """Takes optimizer steps, which change its `state`."""

    def __init__(
        self,
        placed: PlacedModel,
        batch_model: BatchModel,
        task: AnyTask,
        rows: ArrowDataset[Row],
        sampler: BatchSampler,
        settings: Training,
        precision: Precision,
        world: World,
    ) -> None:
        """`batch_model` shares the weights of `placed`, whose names for them are the ones that a checkpoint uses."""
        self.precision, self._is_sharded = precision, placed.plan.is_sharded
        self._forward: torch.nn.Module = batch_model.train()
        self.batcher = MicroBatcher(batch_model, world.device, settings.micro_batch_size, placed.plan)
        self._prefetched: _LocalBatch | None = None
        self._is_reducing = False
        self._task, self._rows, self._sampler, self._settings, self._world = task, rows, sampler, settings, world
        self._lengths = rows.numbers("length")
        batch_model.expect_tokens_per_step(sampler.batch_size * int(self._lengths.sum()) / max(1, sampler.row_count))
        self.state = TrainedState(placed, settings, world, scales_loss=precision == "fp16")

    def wrap_in_ddp(self) -> None:
        """A collective, which all ranks must call before the first step."""
        if self._world.size == 1 or self._is_sharded or not self._sampler.total_steps:
            return
        with self._world.waiting(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # its successor does not do the same
            # Some encoders have parameters that no task uses. That flag also keeps DDP from rebuilding its buckets
            # after the first step, which would change the order of the sums, and so the bits, at each resume.
            self._forward = wrapped = DistributedDataParallel(
                self._forward, find_unused_parameters=True, gradient_as_bucket_view=True, broadcast_buffers=False
            )

        def note_reduction(*_: object) -> None:
            """After a forward pass outside `no_sync`, DDP all-reduces in the next backward pass, even a retry's."""
            self._is_reducing = torch.is_grad_enabled() and wrapped.require_backward_grad_sync

        wrapped.module.register_forward_hook(note_reduction)

    def run(self, step: int, *, wants_stop: bool, wants_save: bool = False) -> StepResult:
        """Steps count from 0. On a GPU the host queues all of a step before it waits, once, for the loss."""
        sys.audit("finetune_trainer.step", step)  # where tests inject faults
        world, settings, scaler = self._world, self._settings, self.state.scaler
        local = self._prefetched if self._prefetched and self._prefetched.step == step else self._local_batch(step)
        sys.audit("finetune_trainer.rows", step, local.row_numbers)  # where tests count the examples
        own_loss = self._backward_within_memory(local)
        wishes = (torch.full_like(own_loss, wish) for wish in (wants_stop, wants_save))
        sums = world.all_reduce(torch.stack([own_loss / world.size, *wishes]))
        norm = self.state.clip(settings.max_grad_norm or math.inf)
        read = _read_later(torch.stack([*sums, norm, scaler.scale(torch.ones_like(norm))]))
        self.state.step(rate := learning_rate(step, self._sampler.total_steps, settings))
        self._prefetched = self._local_batch(step + 1)

        with world.waiting():  # a GPU's collectives block only where a value is read
            loss, stops, saves, gradient_norm, scale = read()
        # In fp16 a gradient may overflow. The optimizer then skips the step, and the scaler scales the next one less.
        may_overflow = scaler.is_enabled() and scale > _LEAST_SCALE
        if not (math.isfinite(loss) and (may_overflow or math.isfinite(gradient_norm))):
            advice = _FP16_ADVICE if self.precision == "fp16" else "Lower training.learningRate."
            raise Diverged(f"The loss or its gradient is not finite at step {step + 1}. {advice}")
        rows, tokens = len(self._sampler.draw(step)), sum(local.global_batch.lengths)
        return StepResult(rows, tokens, loss, rate, stops > 0, saves > 0)

    def _local_batch(self, step: int) -> _LocalBatch:
        world, chosen = self._world, self._sampler.rows_of(step)
        batch = Batch(self._rows.take(chosen.tolist()), world.device)
        by_rank = partition_by_tokens(np.arange(len(chosen)), self._lengths[chosen], world.size)

        def split(rows: list[int]) -> list[Batch]:
            return list(self.batcher.split(batch[rows])) if rows else []

        # A rank with no rows must still join the all-reduce, and a sharded one every pass of every other rank.
        parts, least = split(by_rank[world.rank]), max(map(len, map(split, by_rank))) if self._is_sharded else 1
        # Gradients are averaged over the ranks, so the weight undoes that.
        weights = [world.size / (self._task.loss_count(batch) or 1)] * len(parts) + [0.0] * (least - len(parts))
        parts += [batch[[int(self._lengths[chosen].argmin())]]] * (least - len(parts))
        parts[0].inputs()  # starts their copy to the device
        return _LocalBatch(step, batch, by_rank[world.rank], parts, weights, chosen[by_rank[world.rank]])

    def _backward_within_memory(self, local: _LocalBatch) -> torch.Tensor:
        """Starts again with smaller micro-batches, unless this step may have begun a collective."""
        while True:
            try:
                with _tf32(self._world.device):
                    return self._backward(local)
            except RuntimeError as error:
                if not (self.batcher.is_out_of_gpu_memory(error) and self.batcher.shrink(local.micro_batches)):
                    raise
                is_whole = isinstance(self._task, WholeBatchTask) and self._world.size > 1
                if self._is_reducing or self._is_sharded or is_whole:
                    raise NeedsSmallerMicroBatches(self.batcher.limit) from None
            self.state.zero_grad()
            local = self._local_batch(local.step)

    def _backward(self, local: _LocalBatch) -> torch.Tensor:
        """Accumulates the gradient of this rank's weighted loss over its micro-batches, and returns that loss."""
        device, parts = self._world.device, local.micro_batches

        def forward(batch: Batch) -> object:
            gathering = self._world.waiting() if self._is_sharded else contextlib.nullcontext()
            with gathering, autocast(device, DTYPES[self.precision]):
                return self._forward(batch)

        seed = int(np.random.SeedSequence([self._settings.seed, local.step, self._world.rank]).generate_state(1)[0])
        seed_generators(seed, device)
        if not (self.batcher.model.training and self.state.model.training):
            self._forward.train()
            self.state.model.train()
        total = torch.zeros((), device=device)
        if isinstance(task := self._task, WholeBatchTask):
            losses = cached_losses(task, forward, parts, local.own_rows, local.global_batch, self._world)
        else:
            losses = (task.loss_sum(forward(part), part) for part in parts)
        for number, weight in enumerate(local.weights, 1):
            with contextlib.ExitStack() as stack:
                if isinstance(self._forward, DistributedDataParallel) and number < len(parts):
                    stack.enter_context(self._forward.no_sync())
                loss = next(losses) * weight
                heartbeat.beat()
                if number == len(parts) or self._is_sharded:
                    stack.enter_context(self._world.waiting())  # the gradients are summed within this backward pass
                self.state.scaler.scale(loss).backward()
            total += loss.detach()
        self._is_reducing = False
        return total


def _read_later(values: torch.Tensor) -> Callable[[], list[float]]:
    """Starts the copy to the host. The function that it returns waits for that, but not for later kernels."""
    if not values.is_cuda:
        return values.tolist
    copied, done = values.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def read() -> list[float]:
        done.synchronize()
        return copied.tolist()

    return read


@contextlib.contextmanager
def _tf32(device: torch.device) -> Iterator[None]:
    """For training alone. Evaluation stays in full fp32, so that its scores are those of the exported model."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else before)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def about_batch_size(batch_size: int, mean_tokens: float, world: World) -> JobWarning | None:
    """With so little work, a GPU spends its step on launching kernels and summing gradients."""
    rows = batch_size / world.size
    if world.device.type != "cuda" or world.size == 1 or rows >= _BUSY_ROWS or rows * mean_tokens >= _BUSY_TOKENS:
        return None
    wanted = world.size * min(2 * _BUSY_ROWS, math.ceil(_BUSY_TOKENS / mean_tokens))
    message = f"Each of the {world.size} GPUs gets only {rows:.3g} rows in a step, so fewer would be about as fast."
    return warning("SmallBatch", f"{message} Use fewer, or raise training.globalBatchSize to about {wanted}.")
