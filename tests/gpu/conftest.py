"""`make test-gpu`. CI has no GPU, so it leaves this folder out. Nothing here needs the network."""

import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _gpu():
    assert torch.cuda.is_available(), f"torch {torch.__version__} finds no GPU"
    torch.set_num_threads(1)
    yield
    gc.collect()  # or one test's graphs could be destroyed during another's capture


@pytest.fixture(params=["fp16", "bf16"])
def half(request):
    if request.param == "bf16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    return request.param
