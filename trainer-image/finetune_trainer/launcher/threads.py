"""Finds how many threads a rank should use. Left alone, torch counts the cores of the host."""

import os
from pathlib import Path


def cpu_limit(cgroups: Path = Path("/sys/fs/cgroup")) -> float | None:
    """Reads the container's limit, from cgroup v2 or v1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((cgroups / file).read_text() for file in files).split()
        except OSError:
            continue
        return None if quota in ("max", "-1") else int(quota) / int(period)
    return None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_per_process(limit: float | None, cores: int, processes: int) -> int:
    """Rounds down, because a thread that is throttled holds up all the others."""
    return max(1, int(min(limit or cores, cores)) // processes)
