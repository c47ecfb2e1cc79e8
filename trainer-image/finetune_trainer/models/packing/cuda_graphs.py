"""Trains a packed model's encoder through CUDA graphs, on a half-precision copy of its weights.

Launching an encoder's kernels from Python takes longer than a fast GPU needs to run them. A graph launches them all at
once, but only for fixed shapes. So the packed sequence is filled up to one of a few sizes, and each size gets a graph.
The embeddings, the head and the loss stay outside, so tasks, DDP and the optimizer see an ordinary module.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from finetune_trainer.models.packing.layout import FlashLayout, Layout
from finetune_trainer.tasks.batch import to_device

# The flash kernel works on blocks of this many tokens.
_BLOCK = 128
_LEAST_SEQUENCES = 16

Arguments = dict[int | str, Any]
"""Of the encoder's `forward`, by position or by name."""


@dataclass(frozen=True)
class Shape:
    tokens: int
    sequences: int
    longest: int


def fill_up(lengths: Sequence[int]) -> tuple[Shape, list[int]]:
    """Adds filler sequences of at most a sixteenth more tokens, and empty ones. Returns all the lengths."""
    total, longest = sum(lengths), _power_of_two(max(_BLOCK, *lengths))
    whole, rest = divmod(-total % max(_BLOCK, _power_of_two(total) // 32), longest)
    filled = [*lengths, *[longest] * whole, rest]
    sequences = _power_of_two(max(_LEAST_SEQUENCES, len(filled)))
    return Shape(sum(filled), sequences, longest), filled + [0] * (sequences - len(filled))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class GraphPool:
    """Captures graphs that share their memory, so each must have finished with it before another runs."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.empty_cache()  # the allocator cannot do so during a capture
        self._handle = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, *works: Callable[[], None]) -> list[Callable[[], None]]:
        """Returns a function to replay each. `torch.cuda.graph` would synchronise and empty the cache every time."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                if not self._graphs:  # cuBLAS cannot set itself up during a capture
                    with torch.random.fork_rng([self._stream.device]):
                        for work in works:
                            work()
                    torch.cuda.empty_cache()
                return list(map(self._capture, works))
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, work: Callable[[], None]) -> Callable[[], None]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        graph.capture_begin(self._handle, capture_error_mode="thread_local")  # NCCL's watchdog thread calls CUDA too
        try:
            work()
        finally:
            graph.capture_end()
        return graph.replay

    def close(self) -> None:
        """Left to the garbage collector, a graph could be destroyed during another's capture."""
        torch.cuda.synchronize()
        for graph in self._graphs:
            graph.reset()


@dataclass(frozen=True)
class _Pass:
    """The forward and the backward graph for one shape, and the tensors that they read and write."""

    forward: Callable[[], None]
    backward: Callable[[], None]
    cu_seqlens: torch.Tensor
    inputs: dict[int | str, torch.Tensor]
    output: torch.Tensor
    output_gradient: torch.Tensor
    input_gradient: torch.Tensor


class GraphedEncoder:
    """Takes the place of an encoder's `forward`. Outside autocast, or with no gradients, it calls the original."""

    def __init__(self, encoder: Any, width: int, dtype: torch.dtype) -> None:
        self._encoder, self._eager, self._width, self._dtype = encoder, encoder.forward, width, dtype
        self._weights: list[torch.Tensor] = list(encoder.parameters())
        self._device = self._weights[0].device
        halves = {id(weight): torch.nn.Parameter(weight.detach().to(dtype)) for weight in self._weights}
        self._half = copy.deepcopy(encoder, halves)
        self._gradients = torch.empty(sum(map(torch.numel, self._weights)), dtype=dtype, device=self._device)
        self._pool: GraphPool | None = None
        self._passes: dict[tuple[Shape, bool], _Pass] = {}
        self._buffers: dict[int | str, torch.Tensor] = {}
        self._capacity = self._forward_passes = 0
        self._output_type: Any = None

    def __call__(self, *positional: Any, layout: Layout, **named: Any) -> Any:
        if not (torch.is_grad_enabled() and torch.is_autocast_enabled(self._device.type)):
            return self._eager(*positional, layout=layout, **named)
        named.pop("attention_mask", None)  # only a head reads it
        arguments: Arguments = dict([*enumerate(positional), *named.items()])
        (shape, lengths), tokens = fill_up(layout.lengths), sum(layout.lengths)
        ends = to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), self._device)
        chosen = self._pass_for(shape, ends, arguments)
        chosen.cu_seqlens.copy_(ends)
        for key, buffer in chosen.inputs.items():  # the filler keeps earlier values, which get no gradient
            buffer[:, :tokens].copy_(arguments[key].detach())
        chosen.forward()
        self._forward_passes += 1
        backward = functools.partial(self._backward, chosen, self._forward_passes)
        hidden = [arguments[key] for key, buffer in chosen.inputs.items() if buffer.is_floating_point()]
        output = _attach(chosen.output[:, :tokens], backward, *self._weights, *hidden)
        return self._output_type(last_hidden_state=output)

    def _backward(self, chosen: _Pass, number: int, gradient: torch.Tensor) -> list[torch.Tensor]:
        """Returns new tensors, since autograd keeps them as the weights' gradients."""
        if number != self._forward_passes:
            raise RuntimeError("A later forward pass has overwritten the activations that this backward pass needs.")
        tokens = gradient.shape[1]
        chosen.output_gradient[:, :tokens].copy_(gradient)
        chosen.output_gradient[:, tokens:].zero_()
        chosen.backward()
        return [*self._by_weight(self._gradients.float()), chosen.input_gradient[:, :tokens].float()]

    def _by_weight(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return list(torch._utils._unflatten_dense_tensors(flat, self._weights))

    def release_memory(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool, self._passes, self._buffers, self._capacity = None, {}, {}, 0

    def _pass_for(self, shape: Shape, cu_seqlens: torch.Tensor, arguments: Arguments) -> _Pass:
        key = shape, self._encoder.training
        if key not in self._passes:
            # Smaller graphs fit into the blocks of a larger one, but a larger one would need its own beside theirs.
            if self._pool is None or shape.tokens > self._capacity:
                self.release_memory()
                self._pool, self._capacity = GraphPool(self._device), shape.tokens
            with torch.autocast(self._device.type, enabled=False):
                self._passes[key] = self._capture(self._pool, shape, cu_seqlens, arguments)
        return self._passes[key]

    def _buffer(self, key: int | str, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """(1, tokens, width) for vectors and (1, tokens) for indices. All shapes share its memory."""
        if key not in self._buffers:
            size = (1, self._capacity, self._width) if dtype.is_floating_point else (1, self._capacity)
            self._buffers[key] = torch.zeros(size, dtype=dtype, device=self._device)
        return self._buffers[key][:, : shape.tokens]

    def _capture(self, pool: GraphPool, shape: Shape, cu_seqlens: torch.Tensor, arguments: Arguments) -> _Pass:
        inputs = {
            key: self._buffer(key, shape, self._dtype if value.is_floating_point() else value.dtype)
            for key, value in arguments.items()
            if isinstance(value, torch.Tensor)
        }
        output, output_gradient, input_gradient = (
            self._buffer(name, shape, self._dtype) for name in ("output", "output gradient", "input gradient")
        )
        halves = list(self._half.train(self._encoder.training).parameters())
        recorded: list[torch.Tensor] = []  # the output, and the vectors that went in

        def forward() -> None:
            with torch.no_grad():
                torch._foreach_copy_(halves, self._weights)
            leaves = {key: buffer.detach().requires_grad_(buffer.is_floating_point()) for key, buffer in inputs.items()}
            given = arguments | leaves
            result = self._half(
                *(value for key, value in given.items() if isinstance(key, int)),
                **{key: value for key, value in given.items() if isinstance(key, str)},
                layout=FlashLayout(cu_seqlens, shape.longest),
            )
            output.copy_(result.last_hidden_state.detach())
            recorded[:] = result.last_hidden_state, *(leaf for leaf in leaves.values() if leaf.requires_grad)
            self._output_type = type(result)

        def backward() -> None:
            result, *hidden = recorded
            recorded.clear()
            gradients = torch.autograd.grad(result, [*halves, *hidden], output_gradient)
            torch._foreach_copy_(self._by_weight(self._gradients), gradients[: len(halves)])
            if hidden:
                input_gradient.copy_(gradients[-1])

        replay_forward, replay_backward = pool.capture(forward, backward)
        return _Pass(replay_forward, replay_backward, cu_seqlens, inputs, output, output_gradient, input_gradient)


class _Attach(torch.autograd.Function):
    """Makes a forward graph's output depend on the weights and the input, by way of the backward graph."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor, backward: Any, *sources: torch.Tensor) -> torch.Tensor:
        context.replay, context.count = backward, len(sources)
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return None, None, *context.replay(gradients[0])[: context.count]


_attach: Callable[..., torch.Tensor] = _Attach.apply
