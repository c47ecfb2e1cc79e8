"""Trains a packed model's encoder through CUDA graphs, on a half-precision copy of its weights.

Launching an encoder's kernels from Python takes longer than a fast GPU needs to run them. A graph launches them all at
once, but only for fixed shapes. So the packed sequence is filled up to one of a few sizes, and each size gets a graph.
The embeddings, the head and the loss stay outside, so tasks, DDP and the optimizer see an ordinary module.
The backward pass has a graph for each segment of layers, so that DDP's all-reduce overlaps the next graph.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from finetune_trainer.models.packing.layout import FlashLayout, Layout
from finetune_trainer.tasks.batch import to_device

# The flash kernel works on blocks of this many tokens.
_BLOCK = 128
_LEAST_SEQUENCES = 16
_MOST_SEGMENTS = 4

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
    """The forward graph and each segment's backward graph for one shape, and the tensors that they read and write."""

    forward: Callable[[], None]
    backwards: list[Callable[[], None]]
    cu_seqlens: torch.Tensor
    inputs: dict[int | str, torch.Tensor]
    output: torch.Tensor
    output_gradient: torch.Tensor
    input_gradients: list[torch.Tensor]
    """Of the vectors that go in. There are none if the encoder holds the embeddings too."""


class GraphedEncoder:
    """Takes the place of an encoder's `forward`. Outside autocast, or with no gradients, it calls the original."""

    def __init__(self, encoder: Any, layers: str | None, width: int, dtype: torch.dtype) -> None:
        self._encoder, self._eager, self._width, self._dtype = encoder, encoder.forward, width, dtype
        self._weights: list[torch.Tensor] = list(encoder.parameters())
        self._device = self._weights[0].device
        halves = {id(weight): torch.nn.Parameter(weight.detach().to(dtype)) for weight in self._weights}
        self._half = copy.deepcopy(encoder, halves)
        self._segments, last_layers = _segments_of(self._half, getattr(self._half, layers) if layers else [])
        self._gradients = [
            torch.empty(sum(map(torch.numel, self._weights[segment])), dtype=dtype, device=self._device)
            for segment in self._segments
        ]
        # While a graph is captured: what goes into each segment, and what comes out.
        self._entries: list[list[torch.Tensor]] = []
        self._exits: list[torch.Tensor] = []
        for layer in last_layers:
            layer.register_forward_hook(self._end_segment)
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
        linked = [arguments[key] for key, buffer in chosen.inputs.items() if buffer.is_floating_point()]
        # Each segment is an autograd node. All but the last return an empty tensor, which only orders the nodes.
        for index, segment in enumerate(self._segments):
            backward = functools.partial(self._backward, chosen, self._forward_passes, index, tokens)
            output = chosen.output[:, : tokens if index == len(self._segments) - 1 else 0]
            linked = [_attach(output, backward, *self._weights[segment], *linked)]
        return self._output_type(last_hidden_state=linked[0])

    def _backward(
        self, chosen: _Pass, number: int, index: int, tokens: int, gradient: torch.Tensor
    ) -> list[torch.Tensor]:
        """Returns new tensors, since autograd keeps them as the weights' gradients."""
        if number != self._forward_passes:
            raise RuntimeError("A later forward pass has overwritten the activations that this backward pass needs.")
        if index == len(self._segments) - 1:
            chosen.output_gradient[:, :tokens].copy_(gradient)
            chosen.output_gradient[:, tokens:].zero_()
        chosen.backwards[index]()
        linked = [gradient[:, :0]] if index else [buffer[:, :tokens].float() for buffer in chosen.input_gradients]
        return [*self._by_weight(self._gradients[index].float(), index), *linked]

    def _by_weight(self, flat: torch.Tensor, index: int) -> list[torch.Tensor]:
        return list(torch._utils._unflatten_dense_tensors(flat, self._weights[self._segments[index]]))

    def _end_segment(self, _layer: torch.nn.Module, _inputs: object, hidden: torch.Tensor) -> torch.Tensor:
        self._exits.append(hidden)
        self._entries.append([hidden.detach().requires_grad_()])
        return self._entries[-1][0]

    def release_memory(self) -> bool:
        if pool := self._pool:
            pool.close()
        self._pool, self._passes, self._buffers, self._capacity = None, {}, {}, 0
        self._entries, self._exits = [], []
        return pool is not None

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

    def _buffer(self, key: int | str, shape: Shape, widths: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """(1, tokens, width) for vectors and (1, tokens) for indices. All shapes share its memory."""
        if key not in self._buffers:
            self._buffers[key] = torch.zeros(1, self._capacity, *widths, dtype=dtype, device=self._device)
        return self._buffers[key][:, : shape.tokens]

    def _capture(self, pool: GraphPool, shape: Shape, cu_seqlens: torch.Tensor, arguments: Arguments) -> _Pass:
        inputs = {
            key: self._buffer(key, shape, value.shape[2:], self._dtype if value.is_floating_point() else value.dtype)
            for key, value in arguments.items()
            if isinstance(value, torch.Tensor)
        }
        input_gradients = [
            self._buffer(f"gradient of {key}", shape, buffer.shape[2:], self._dtype)
            for key, buffer in inputs.items()
            if buffer.is_floating_point()
        ]
        output, output_gradient = (
            self._buffer(name, shape, [self._width], self._dtype) for name in ("output", "gradient of the output")
        )
        halves = list(self._half.train(self._encoder.training).parameters())
        passed_back: list[torch.Tensor] = []

        def forward() -> None:
            with torch.no_grad():
                torch._foreach_copy_(halves, self._weights)
            leaves = {key: buffer.detach().requires_grad_(buffer.is_floating_point()) for key, buffer in inputs.items()}
            self._entries, self._exits = [[leaf for leaf in leaves.values() if leaf.requires_grad]], []
            given = arguments | leaves
            result = self._half(
                *(value for key, value in given.items() if isinstance(key, int)),
                **{key: value for key, value in given.items() if isinstance(key, str)},
                layout=FlashLayout(cu_seqlens, shape.longest),
            )
            output.copy_(result.last_hidden_state.detach())
            self._exits.append(result.last_hidden_state)
            passed_back[:] = [output_gradient]
            self._output_type = type(result)

        def backward(index: int) -> None:
            weights = halves[self._segments[index]]
            gradients = torch.autograd.grad(self._exits.pop(), [*weights, *self._entries.pop()], passed_back.pop())
            torch._foreach_copy_(self._by_weight(self._gradients[index], index), gradients[: len(weights)])
            if index:
                passed_back.append(gradients[-1])
            elif input_gradients:
                torch._foreach_copy_(input_gradients, gradients[len(weights) :])

        backwards = [functools.partial(backward, index) for index in reversed(range(len(self._segments)))]
        replay_forward, *replays = pool.capture(forward, *backwards)
        return _Pass(replay_forward, replays[::-1], cu_seqlens, inputs, output, output_gradient, input_gradients)


def _segments_of(encoder: torch.nn.Module, listed: Iterable[Any]) -> tuple[list[slice], list[torch.nn.Module]]:
    """Returns each segment's slice of the parameters, and the last layer of every segment but the last."""
    layers = list(listed)
    size = -(-len(layers) // _MOST_SEGMENTS) or 1
    places = {id(weight): place for place, weight in enumerate(encoder.parameters())}
    starts = [places[id(next(layer.parameters()))] for layer in layers[size::size]]
    return [slice(*ends) for ends in itertools.pairwise([0, *starts, len(places)])], layers[size - 1 : -1 : size]


class _Attach(torch.autograd.Function):
    """Makes a forward graph's output depend on the weights and the input, by way of a backward graph."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor, backward: Any, *sources: torch.Tensor) -> torch.Tensor:
        context.replay = backward
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return None, None, *context.replay(gradients[0])


_attach: Callable[..., torch.Tensor] = _Attach.apply
