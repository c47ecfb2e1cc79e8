"""Gradient caching (Gao and others, 2021), for a loss that compares all rows of the global batch.

Each rank computes its rows' vectors, all ranks get all of them, and the loss gives the gradient of each vector. Each
micro-batch then runs again, to pass that gradient on to the weights. So memory depends on the micro-batch alone.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from finetune_trainer.runtime.devices import seed_generators
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.tasks.batch import Batch, to_device
from finetune_trainer.tasks.task import WholeBatchTask


def cached_losses(
    task: WholeBatchTask[Any, Any],
    forward: Callable[[Batch], Any],
    micro_batches: Sequence[Batch],
    own_rows: Sequence[int],
    global_batch: Batch,
    world: World,
) -> Iterator[torch.Tensor]:
    """Yields a loss for each micro-batch. Over all ranks, their values and gradients sum to those of the whole loss.

    Micro-batches past `own_rows` add nothing. They only let this rank take as many passes as it must.
    """
    seeds = torch.randint(2**31, (len(micro_batches),)).tolist()

    def vectors_of(number: int) -> torch.Tensor:
        """Always with gradients enabled, which decides the kernels on a GPU, and with them the dropout masks."""
        heartbeat.beat()
        seed_generators(seeds[number], world.device)
        return task.vectors(forward(micro_batches[number]), micro_batches[number])

    later = [vectors_of(number).detach() for number in range(1, len(micro_batches))]
    first = vectors_of(0)  # it keeps its activations, so a batch that fits one micro-batch runs only once
    spare = sum(map(len, micro_batches)) - len(own_rows)
    places = to_device(torch.tensor([*own_rows, *[0] * spare]), world.device)
    vectors = first.new_zeros(len(global_batch), first.shape[1])
    if own_rows:
        vectors.index_copy_(0, places[: len(own_rows)], torch.cat([first.detach(), *later])[: len(own_rows)])
    loss = task.whole_loss_sum(world.all_reduce(vectors).requires_grad_(), global_batch)
    (gradients,) = torch.autograd.grad(loss, vectors)
    for number, gradient in enumerate(gradients.index_select(0, places).split(list(map(len, micro_batches)))):
        product = ((vectors_of(number) if number else first) * gradient).sum()
        yield product - product.detach() + loss.detach() * len(gradient) / len(global_batch)
