"""This machine's GPUs, and jobs that are changed to fit its devices."""

import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from finetune_api import FineTuneJob, FineTuneRuntime, names
from finetune_api.validation import parse
from finetune_client.job_input import JobFile, bundled_runtimes

_NVIDIA_GPU = "nvidia.com/gpu"
# In a process of its own, since CUDA would keep memory in this one.
_COUNT = "import torch; print(torch.cuda.device_count() * torch.cuda.is_available(), int(torch.mps.is_available()))"


def seems_to_have_gpu() -> bool:
    """Quick enough for every run, where importing torch is not."""
    return any(Path("/dev").glob("nvidia[0-9]*")) or (sys.platform, platform.machine()) == ("darwin", "arm64")


def usable_gpus() -> tuple[str, int]:
    """The resource's name, and how many of them torch can use."""
    answer = subprocess.run([sys.executable, "-P", "-c", _COUNT], capture_output=True, text=True, check=False).stdout
    cuda, apple = map(int, answer.split()[-2:] or (0, 0))
    return (names.APPLE_GPU, 1) if apple else (_NVIDIA_GPU, cuda)


def has_gpus(accelerator: str, count: int) -> bool:
    if not seems_to_have_gpu():
        return False
    own, own_count = usable_gpus()
    return own == accelerator and own_count >= count


def on_one_cpu(file: JobFile) -> JobFile:
    document = file.job.as_written()
    spec = document["spec"] | {"nodes": 1, "processesPerNode": 1}
    for container in spec.get("podTemplate", {}).get("spec", {}).get("containers", []):
        container.pop("resources", None)
    document["spec"] = {
        field: value for field, value in spec.items() if field not in ("resources", "runtime", "minNodes")
    }
    return replace(file, job=parse(FineTuneJob, document), runtimes=bundled_runtimes())


def with_gpus(file: JobFile, accelerator: str, count: int) -> JobFile:
    """No two nodes can share a GPU, so there may be fewer of them. The run's name stays as it is."""
    document = file.job.as_written()
    spec, nodes = document["spec"], min(file.job.spec.nodes, count)
    spec |= {"nodes": nodes, "processesPerNode": "auto"}
    if "minNodes" in spec:
        spec["minNodes"] = min(spec["minNodes"], nodes)
    spec.setdefault("resources", {}).setdefault("limits", {})[accelerator] = count // nodes
    named = file.named_runtime
    own = (named.spec.as_written() if named else {"image": "local"}) | {"accelerator": accelerator, "default": False}
    spec["runtime"] = "this-machine"
    header = {"apiVersion": names.API_VERSION, "kind": "FineTuneRuntime", "metadata": {"name": spec["runtime"]}}
    runtimes = [*file.runtimes, parse(FineTuneRuntime, header | {"spec": own})]
    return replace(file, job=parse(FineTuneJob, document), runtimes=runtimes)
