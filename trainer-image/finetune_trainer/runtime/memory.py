"""How much memory a rank has: on its GPU, or on its host within the container's limit."""

import contextlib
import os
import re
import resource
import sys
from pathlib import Path

import psutil
import torch

_CGROUPS = Path("/sys/fs/cgroup")
# The limit, the counters and the counter of what cannot be reclaimed, for cgroup v2 and v1.
_FILES = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"))


def host_memory(cgroups: Path = _CGROUPS) -> tuple[int, int]:
    """The whole and the free bytes. Cached files count as free."""
    host = psutil.virtual_memory()
    for limit_file, counters, name in _FILES:
        with contextlib.suppress(OSError, ValueError):  # with no limit, the file says "max"
            limit = int((cgroups / limit_file).read_text())
            used = re.search(rf"(?m)^{name} (\d+)", (cgroups / counters).read_text())
            return min(limit, host.total), min(limit - int(used[1] if used else 0), host.available)
    return host.total, host.available


def past_peak_bytes() -> int:
    """By how much this process was once larger than it is now."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(0, peak - int(psutil.Process().memory_info().rss))


def node_bytes() -> int:
    """Of the launcher and all below it, as a rank sees them. Pages that the processes share count once."""
    launcher, total = psutil.Process().parent().parent(), 0
    for process in (launcher, *launcher.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss if sys.platform == "linux" else process.memory_info().rss
    return total


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return host_memory()[0] // local_ranks()
