"""The matrix multiplies that a training step cannot do without, and how long they take alone."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from finetune_trainer.models.packing import cpu_layers

Kind = Literal["output", "input gradient", "weight gradient"]
KINDS: tuple[Kind, ...] = ("output", "input gradient", "weight gradient")
_SPINNING_SECONDS = 0.2  # a library's threads wait for more work, on the cores that the next one needs


@dataclass(frozen=True)
class Multiply:
    """One of the three for a layer that takes `rows` vectors from `inputs` to `outputs` numbers."""

    kind: Kind
    rows: int
    inputs: int
    outputs: int
    heads: int = 1

    @property
    def operations(self) -> int:
        return 2 * self.heads * self.rows * self.inputs * self.outputs


def necessary(config: Any, lengths: Sequence[int], *, classifies: bool) -> Counter[Multiply]:
    """No padding, and of a classifier's last layer only what its first tokens need, less their attention."""
    width, heads = config.hidden_size, config.num_attention_heads
    inner = getattr(config, "intermediate_size", None) or config.hidden_dim
    whole_layers, size = config.num_hidden_layers - classifies, width // heads
    counts: Counter[Multiply] = Counter()
    for kind in KINDS:
        for inputs, outputs in [(width, width)] * 4 + [(width, inner), (inner, width)]:
            counts[Multiply(kind, sum(lengths), inputs, outputs)] += whole_layers
            counts[Multiply(kind, len(lengths), inputs, outputs)] += classifies
        for length, rows in Counter(lengths).items():
            counts[Multiply(kind, length, size, length, heads * rows)] += whole_layers
            counts[Multiply(kind, length, length, size, heads * rows)] += whole_layers
    return +counts


def _ways(multiply: Multiply, dtype: torch.dtype) -> dict[str, Callable[[], object]]:
    rows, inputs, outputs = multiply.rows, multiply.inputs, multiply.outputs
    shapes = (rows, inputs), (outputs, inputs), (rows, outputs)
    x, weight, gradient = (torch.rand(multiply.heads, *shape, dtype=dtype).squeeze(0) for shape in shapes)
    pairs = {"output": (x, weight.mT), "input gradient": (gradient, weight), "weight gradient": (gradient.mT, x)}
    left, right = pairs[multiply.kind]
    ways: dict[str, Callable[[], object]] = {"torch": lambda: left @ right}
    if dtype == torch.float32:
        ways["numpy"] = lambda: left.numpy() @ right.numpy()
    if multiply.heads == 1 and cpu_layers.has_onednn(dtype):
        ready = left.contiguous()  # which a real step has to pay for
        ways["oneDNN"] = lambda: cpu_layers.times_transposed(ready, right.mT)
    return ways


def _seconds(way: Callable[[], object]) -> float:
    started = time.perf_counter()
    way()
    return time.perf_counter() - started


def _fastest(multiplies: Collection[Multiply], dtype: torch.dtype, tries: int) -> dict[Multiply, tuple[float, str]]:
    """The best time of each, with its kernel built and its operands in the cache, and the library that took it."""
    ways = {multiply: _ways(multiply, dtype) for multiply in multiplies}
    timed: dict[Multiply, list[tuple[float, str]]] = {multiply: [] for multiply in multiplies}
    for library in sorted({library for its in ways.values() for library in its}):
        for multiply, its in ways.items():
            if library in its:
                timed[multiply] += [(_seconds(its[library]), library) for _ in range(tries)]
        time.sleep(_SPINNING_SECONDS)
    return {multiply: min(times) for multiply, times in timed.items()}


def peak(dtype: torch.dtype) -> tuple[float, str]:
    """Operations a second of a large multiply, and the library that reached them."""
    large = [Multiply(kind, 2048, 768, 3072) for kind in KINDS]
    seconds, library = min(_fastest(large, dtype, tries=6).values())
    return large[0].operations / seconds, library


def seconds_alone(counts: Counter[Multiply], dtype: torch.dtype) -> float:
    return sum(counts[multiply] * seconds for multiply, (seconds, _) in _fastest(counts, dtype, tries=2).items())
