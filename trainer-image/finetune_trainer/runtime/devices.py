"""Opens a rank's device, and says what to do about a GPU that does not work."""

import contextlib
import logging
import os
import re
from pathlib import Path

import torch

from finetune_api.names import APPLE_GPU, GRACE_SECONDS_VARIABLE
from finetune_trainer.runtime.errors import DeviceFailed, ExplainedError, InvalidInput, first_line

log = logging.getLogger(__name__)

_OLD_DRIVER = re.compile("driver on your system is too old|driver version is insufficient|Error 80[34]")
_CUDA_12 = "spec.runtime: torch-cuda12, whose image is finetune-trainer-cuda12"
_CUDA_13 = "spec.runtime: torch-cuda, whose image is finetune-trainer-cuda"
_LEAST_DRIVER = {12: 525, 13: 580}
_NEWEST_FOR_CUDA_12 = 9


def best_device() -> torch.device:
    """For work on this machine that no job has placed."""
    device = torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        _try_kernel(device)
    except RuntimeError as error:
        log.warning("Using the CPU, because torch cannot use this machine's GPU: %s", first_line(str(error)))
        return torch.device("cpu")
    return device


def seed_generators(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` would record a stack for each absent kind of device."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def _try_kernel(device: torch.device) -> None:
    """torch counts a GPU that it cannot use."""
    (torch.ones(1, device=device) + 1).item()


def open_device(accelerator: str | None) -> torch.device:
    if accelerator is None or accelerator == APPLE_GPU:
        return torch.device("mps" if accelerator else "cpu")
    needed, found = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if found < needed:
        # A pod was given its GPUs, so one of them has failed, and the next attempt may get others.
        is_in_pod = GRACE_SECONDS_VARIABLE not in os.environ
        kind = DeviceFailed if is_in_pod and torch.backends.cuda.is_built() else InvalidInput
        raise kind(
            f"The job needs {needed} of {accelerator} on each node, but torch {torch.__version__} finds {found}."
        )
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    try:
        torch.cuda.set_device(device)
        _try_kernel(device)
    except RuntimeError as error:
        generation = None
        with contextlib.suppress(RuntimeError):
            generation, _ = torch.cuda.get_device_capability(device)
        raise diagnose(str(error), torch.version.cuda, _driver_version(), generation) from None
    return device


def diagnose(error: str, cuda: str | None, driver: str | None, generation: int | None) -> ExplainedError:
    """A driver or a card that does not fit the image is final. Any other fault may be this one GPU's."""
    major = int((cuda or "0").partition(".")[0])
    this = f"this image has CUDA {cuda}"
    # A driver that is new enough gives the same errors on a node where it is only half upgraded.
    is_new_enough = driver and major in _LEAST_DRIVER and int(driver.partition(".")[0]) >= _LEAST_DRIVER[major]
    if _OLD_DRIVER.search(error) and not is_new_enough:
        least = f", which needs {_LEAST_DRIVER[major]} or later" if major in _LEAST_DRIVER else ""
        advice = f"Upgrade the driver, or set {_CUDA_12}." if major > min(_LEAST_DRIVER) else "Upgrade the driver."
        return InvalidInput(
            f"The node has the NVIDIA driver {driver or 'of an unknown version'}, and {this}{least}. {advice}"
        )
    if "no kernel image is available" in error:
        other = _CUDA_13 if generation and generation > _NEWEST_FOR_CUDA_12 else _CUDA_12
        return InvalidInput(
            f"The GPU has compute capability {generation}, and {this}, with no kernels for it. Set {other}."
        )
    return DeviceFailed(f"its GPU cannot run a kernel, with the driver {driver}: {first_line(error)}")


def _driver_version() -> str | None:
    with contextlib.suppress(OSError):
        if found := re.search(r"\s([0-9]{3}\.[0-9.]+)\s", Path("/proc/driver/nvidia/version").read_text()):
            return found[1]
    return None
