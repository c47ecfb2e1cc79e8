"""Faster Linear, Dropout and RMSNorm layers for a CPU.

In fp32 torch multiplies with MKL, which is faster than oneDNN except on AMD's processors with AVX-512. Its dropout
draws random numbers one at a time, on one core.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# Each mask is a stretch of one long random sequence, from a random start. So it costs no memory either.
_SEQUENCE, _MOST_AT_ONCE = 2**23, 2**22
_RMS_NORMS = {f"{family}RMSNorm" for family in ("Llama", "Mistral", "Phi3", "Qwen2", "Qwen3")}


def limit_kernel_caches() -> None:
    """oneDNN would keep 1,024 kernels of about 1 MB, one for each shape. A pass needs fewer than 64 at a time.

    It reads these when it is first used.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


@functools.cache
def has_onednn(dtype: torch.dtype) -> bool:
    """It refuses a format that the processor lacks."""
    able = torch.cpu.get_capabilities()
    if not (torch.backends.mkldnn.is_available() and able.get("avx2")):
        return False
    if dtype == torch.bfloat16:
        return bool(able.get("avx512_bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


@functools.cache
def prefers_onednn(dtype: torch.dtype) -> bool:
    """By what the processor has and not by a trial, so that a resumed job rounds as before. Only x86 was measured."""
    able = torch.cpu.get_capabilities()
    mkl_leaves_avx512_unused = bool(able.get("avx512_f")) and "Intel" not in able["cpu_name"]
    return has_onednn(dtype) and (dtype != torch.float32 or mkl_leaves_avx512_unused)


def times_transposed(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return product


def _weight_gradient(gradient: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    if gradient.dtype != torch.float32:
        return gradient.T @ inputs
    # torch would transpose it on one core. Strips as wide as a cache line are faster, though they take two copies.
    strips = gradient.unflatten(1, (-1, math.gcd(gradient.shape[1], 16))).transpose(0, 1).contiguous()
    return times_transposed(strips.mT.contiguous().flatten(0, 1), inputs.T)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(inputs, weight)
        return times_transposed(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        inputs, weight = context.saved_tensors
        gradient = gradients[0].flatten(0, -2)
        return (
            times_transposed(gradient, weight.T).view_as(inputs) if context.needs_input_grad[0] else None,
            _weight_gradient(gradient, inputs.flatten(0, -2)) if context.needs_input_grad[1] else None,
            gradient.sum(0) if context.needs_input_grad[2] else None,
        )


_product: Callable[..., torch.Tensor] = _Product.apply


class Linear(torch.nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
        if not prefers_onednn(dtype):
            return super().forward(inputs)
        bias = None if self.bias is None else self.bias.to(dtype)
        return _product(inputs.to(dtype), self.weight.to(dtype), bias)


class _Normalised(torch.autograd.Function):
    """RMSNorm with fewer passes over the values than autograd would take, and one tensor fewer to keep."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        squares = torch.linalg.vector_norm(values, dim=-1, keepdim=True).square_()
        factor = squares.div_(values.shape[-1]).add_(epsilon).rsqrt_()
        context.save_for_backward(values, weight, factor)
        result: torch.Tensor = (values * factor).mul_(weight)
        return result

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        values, weight, factor = context.saved_tensors
        products = (gradients[0] * values).flatten(0, -2)
        along = (products @ weight).view_as(factor) * factor.square() / values.shape[-1]
        of_weight = factor.flatten() @ products if context.needs_input_grad[1] else None
        return (gradients[0] * weight).addcmul_(values, along, value=-1).mul_(factor), of_weight, None


_normalised: Callable[..., torch.Tensor] = _Normalised.apply


def _rms_norm(layer: Any, values: torch.Tensor) -> Any:
    if values.dtype == layer.weight.dtype == torch.float32:
        return _normalised(values, layer.weight, layer.variance_epsilon)
    return type(layer).forward(layer, values)


def use_cpu_layers(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__ in _RMS_NORMS and type(module).__module__.startswith("transformers.models."):
            module.forward = functools.partial(_rms_norm, module)
        elif type(module) is torch.nn.Dropout:
            module.__class__ = Dropout
        elif type(module) is torch.nn.Linear:
            module.__class__ = Linear


def dropout(values: torch.Tensor, rate: float) -> torch.Tensor:
    if not rate:
        return values
    if not values.is_cpu or rate == 1:
        return torch.nn.functional.dropout(values, rate)
    count = values.numel()
    if count > _MOST_AT_ONCE:
        return torch.cat([dropout(part, rate) for part in values.flatten().split(_MOST_AT_ONCE)]).view_as(values)
    start = int(torch.randint(_SEQUENCE - count, ()))
    return values * _factors(rate, values.dtype)[start : start + count].view(values.shape)


@functools.lru_cache(maxsize=8)
def _factors(rate: float, dtype: torch.dtype) -> torch.Tensor:
    is_kept = np.random.default_rng(0).random(_SEQUENCE, np.float32) >= rate
    return torch.from_numpy(is_kept).to(dtype).div_(1 - rate)


class Dropout(torch.nn.Dropout):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return dropout(values, self.p) if self.training else values
