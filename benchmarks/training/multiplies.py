"""The matrix multiplies that a training step cannot do without, and how long they take alone."""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from finetune_trainer.packed import linear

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
    if multiply.heads == 1 and linear.has_onednn(dtype):
        ready = left.contiguous()  # which a real step has to pay for
        ways["oneDNN"] = lambda: linear.times_transposed(ready, right.mT)
    return ways


def _seconds(way: Callable[[], object]) -> float:
    started = time.perf_counter()
    way()
    return time.perf_counter() - started


def _typical(kind: Kind, *, of_attention: bool = False) -> Multiply:
    return Multiply(kind, 256, 64, 256, heads=12) if of_attention else Multiply(kind, 2048, 768, 3072)


@functools.cache
def _fastest(multiply: Multiply, dtype: torch.dtype) -> tuple[float, str]:
    timed = []
    for library, way in _ways(multiply, dtype).items():
        timed.append((min(_seconds(way) for _ in range(6)), library))
        time.sleep(_SPINNING_SECONDS)
    return min(timed)


def peak(dtype: torch.dtype) -> tuple[float, str]:
    """Operations a second, of a large multiply at its best, and the library that reached them."""
    seconds, library = min(_fastest(_typical(kind), dtype) for kind in KINDS)
    return _typical("output").operations / seconds, library


def seconds_alone(counts: Counter[Multiply], dtype: torch.dtype) -> float:
    """Each counts at its best of three, with its kernel built and its operands in the cache, as in no real step."""

    def library_for(multiply: Multiply) -> str:
        return _fastest(_typical(multiply.kind, of_attention=multiply.heads > 1), dtype)[1]

    total = 0.0
    for library, its in itertools.groupby(sorted(counts, key=library_for), library_for):
        for multiply in its:
            way = _ways(multiply, dtype)[library]
            total += counts[multiply] * min(_seconds(way) for _ in range(3))
        time.sleep(_SPINNING_SECONDS)
    return total
