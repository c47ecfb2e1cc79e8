"""A stand-in for one GPU, so that the CUDA path runs on a CPU build of torch. It must be imported before torch.

A tensor says that it is on cuda:0, and keeps its values on the CPU. The stand-in refuses what a GPU would: tensors of
two devices in one operation, arguments that the flash kernel does not take, and a wait for the device while a graph is
captured. A graph's replay repeats the recorded operations on the same memory, and runs no Python of the model.
It shows nothing about real kernels, streams, memory, NCCL or speed.
"""

import contextlib
import ctypes
import importlib.util
import itertools
import subprocess
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock


def _load_device_guard():
    root = Path(importlib.util.find_spec("torch").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", Path(__file__).with_suffix(".cpp")]
        command += [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu", "-o", f"{folder}/guard.so"]
        subprocess.run(command, check=True)
        ctypes.CDLL(f"{folder}/guard.so")


_load_device_guard()

import torch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from finetune_trainer.models.packing.attention import has_flash_kernel  # noqa: E402

GPU = torch.device("cuda", 0)
_MOVES = ("_to_copy", "to", "copy_")
_TAKE_INDICES_FROM_THE_CPU = ("index", "index_put", "index_put_", "_index_put_impl_")
_READ_A_VALUE = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select")

syncs = []
"""Where the host has waited for the device."""
launches = []
"""The names of the operations and graphs that the host has launched."""
_recording = None


def _sync(cause):
    assert _recording is None, f"{cause} waits for the device while a graph is captured"
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    ours = next((code.co_name for code in callers if "finetune_trainer" in code.co_filename), None)
    syncs.append(f"{cause} in {ours}" if ours else cause)


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=GPU, **layout)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    def __repr__(self):
        return f"GpuTensor({tuple(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo):
        return memo.setdefault(id(self), self.detach().clone())

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.on_host.untyped_storage()

    def data_ptr(self):
        return self.on_host.data_ptr()


def _on_host(value):
    if isinstance(value, GpuTensor):
        return value.on_host
    return torch.device("cpu") if isinstance(value, torch.device) else value


# An operation's arguments and results nest only as lists and tuples. torch's pytree would take a third of the time.
def _leaves(value):
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, list | tuple) else [value]


def _mapped(change, value):
    return type(value)([_mapped(change, part) for part in value]) if type(value) in (list, tuple) else change(value)


def _dispatch(operation, args, kwargs):
    name, leaves = operation.overloadpacket.__name__, _leaves((*args, *kwargs.values()))
    given = {id(leaf.on_host): leaf for leaf in leaves if isinstance(leaf, GpuTensor)}
    target = next((leaf.type for leaf in leaves if isinstance(leaf, torch.device)), "cuda" if given else "cpu")
    if not given and target != "cuda":
        return operation(*args, **kwargs)
    if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        with _Mode():  # in inference mode, torch leaves such an operation whole
            return operation.decompose(*args, **kwargs)
    _check(name, args, kwargs, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)], target)
    kernel, args = _KERNELS.get(operation, operation), _mapped(_on_host, args)
    kwargs = {key: _mapped(_on_host, value) for key, value in kwargs.items()}
    result = _compute(kernel, args, kwargs)
    if not operation.is_view:
        (launches.append(name) if _recording is None else _recording.append((kernel, args, kwargs, result)))

    def wrapped(value):
        if operation._schema.is_mutable or not isinstance(value, torch.Tensor):
            return given.get(id(value), value)
        with torch.inference_mode(value.is_inference()):
            return GpuTensor(value) if target == "cuda" else value

    return _mapped(wrapped, result)


def _compute(kernel, args, kwargs):
    with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        return kernel(*args, **kwargs)


def _check(name, args, kwargs, tensors, target):
    on_host = [tensor for tensor in tensors if not isinstance(tensor, GpuTensor)]
    if name in _MOVES and (on_host or target == "cpu"):
        is_queued = kwargs.get("non_blocking") or (name == "copy_" and True in args[2:])
        if not (is_queued and all(hasattr(tensor, "is_page_locked") for tensor in on_host)):
            _sync("a copy")
    elif name in _TAKE_INDICES_FROM_THE_CPU:
        if any(tensor.ndim for tensor in on_host) or any(tensor.dtype == torch.bool for tensor in tensors[1:]):
            _sync("an index")
    elif len(on_host) < len(tensors) and any(tensor.ndim for tensor in on_host):
        raise RuntimeError(f"{name} got tensors on two devices, cuda:0 and cpu")
    elif name in _READ_A_VALUE:
        _sync(name)


def _attention(query, key, value, ends, key_ends, is_causal, scale, window):
    """In fp32, and with no dropout. With more keys than queries, the queries are the last keys."""
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    parts = []
    for rows, seen in zip(
        *(itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (ends, key_ends)), strict=True
    ):
        distances = torch.arange(rows.start - rows.stop, 0)[:, None] - torch.arange(seen.start - seen.stop, 0)
        is_hidden = (distances.abs() > (window or len(key))) | ((distances < 0) & is_causal)
        scores = torch.einsum("qhs,khs->hqk", query[rows], key[seen]) * scale
        weights = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
        parts.append(torch.einsum("hqk,khs->qhs", weights, value[seen]))
    return torch.cat(parts)


def _flash_forward(query, key, value, ends, key_ends, longest, most_keys, _, is_causal, __, *, scale, **window):
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16), "it takes half precision alone"
    assert (query.shape[-1] % 8, query.stride(-1), query.shape[1] % key.shape[1], len(ends)) == (0, 1, 0, len(key_ends))
    for own, vectors, most in ((ends, query, longest), (key_ends, key, most_keys)):
        assert (own.dtype, int(own[0]), int(own[-1])) == (torch.int32, 0, len(vectors)), "a token is in no sequence"
        assert 0 <= int(own.diff().min()) <= int(own.diff().max()) <= most
    vectors = (part.float() for part in (query, key, value))
    attended = _attention(*vectors, ends, key_ends, is_causal, scale, window.get("window_size_left"))
    return attended.to(query.dtype), *(torch.zeros(0) for _ in range(4))


def _flash_backward(gradient, query, key, value, _, __, ends, key_ends, *others, scale, **window):
    def backward():
        vectors = [part.detach().float().requires_grad_() for part in (query, key, value)]
        attended = _attention(*vectors, ends, key_ends, others[3], scale, window.get("window_size_left"))
        return tuple(part.to(query.dtype) for part in torch.autograd.grad(attended, vectors, gradient.float()))

    with ThreadPoolExecutor(1) as pool:  # within a kernel, this thread has autograd switched off
        return pool.submit(backward).result()


def _layer_norm(values, shape, *others):
    """On a GPU the mean and the inverse deviation stay in fp32. In fp16 the latter overflows for a row of zeros."""
    output, *statistics = torch.native_layer_norm(values.float(), shape, *map(_in_fp32, others))
    return output.to(values.dtype), *statistics


def _layer_norm_backward(*arguments):
    gradients = torch.ops.aten.native_layer_norm_backward(*map(_in_fp32, arguments))
    return tuple(gradient if gradient is None else gradient.to(arguments[0].dtype) for gradient in gradients)


def _in_fp32(value):
    return value.float() if isinstance(value, torch.Tensor) else value


_KERNELS = {
    torch.ops.aten.native_layer_norm.default: _layer_norm,
    torch.ops.aten.native_layer_norm_backward.default: _layer_norm_backward,
    torch.ops.aten._flash_attention_forward.default: _flash_forward,
    torch.ops.aten._flash_attention_backward.default: _flash_backward,
}


class _Graph:
    def capture_begin(self, *_, **__):
        global _recording
        self._operations = _recording = []

    def capture_end(self):
        global _recording
        _recording = None

    def replay(self):
        launches.append("a graph")
        for kernel, args, kwargs, recorded in self._operations:
            with torch.no_grad():
                for place, value in zip(*map(_leaves, (recorded, _compute(kernel, args, kwargs))), strict=True):
                    if isinstance(place, torch.Tensor) and place.data_ptr() != value.data_ptr():
                        _compute(torch.Tensor.copy_, (place, value), {})

    def reset(self):
        del self._operations


class _Mode(TorchDispatchMode):
    """For the operations that make a tensor on the device from none."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def _page_locked(tensor):
    tensor.is_page_locked = True
    return tensor


def _tensor(values, *, device=None, make=torch.tensor, **options):
    is_for_gpu = device is not None and torch.device(device).type == "cuda"
    return make(values, device="cpu", **options).to(device) if is_for_gpu else make(values, device=device, **options)


@contextlib.contextmanager
def installed(generation=9):
    has_flash_kernel.cache_clear()
    stream = SimpleNamespace(device=GPU, wait_stream=lambda _: None)
    cuda = {
        **dict.fromkeys(
            ("_lazy_init", "empty_cache", "graph_pool_handle", "manual_seed", "manual_seed_all"), lambda *_: None
        ),
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: _recording is not None,
        "current_device": lambda: 0,
        "get_device_capability": lambda *_, **__: (generation, 0),
        "get_device_properties": lambda *_: SimpleNamespace(total_memory=16 * 2**30),
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "synchronize": lambda *_: _sync("synchronize"),
        "Event": lambda: SimpleNamespace(record=lambda: None, synchronize=lambda: _sync("an event")),
        **dict.fromkeys(("Stream", "current_stream"), lambda *_: stream),
        "stream": contextlib.nullcontext,
        "CUDAGraph": _Graph,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch.backends.cuda, "is_flash_attention_available", return_value=True),
        mock.patch.object(torch.Tensor, "pin_memory", _page_locked),
        mock.patch.object(torch, "tensor", _tensor),
        mock.patch.object(torch.__future__, "_overwrite_module_params_on_conversion", True),
        torch.autograd.set_multithreading_enabled(False),
        _Mode(),
    ):
        yield
