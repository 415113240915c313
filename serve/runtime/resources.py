"""The memory and the processors that this process may really use, container limits included."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for limit, usage, cache in (
        ("memory.max", "memory.current", "inactive_file"),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ):
        for folder in _cgroups("memory"):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(statistics.get(cache, 0))
                available = min(available, int((folder / limit).read_text()) - used)
    return max(available, 0)


def usable_cpus() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
        for folder in _cgroups("cpu"):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:  # rounded down: a throttled thread stalls the whole team
                    count = min(count, max(math.floor(quota / period), 1))
    return count


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in version 1 or 2."""
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (CGROUPS / (controllers and controller) / folder for folder in (group, *group.parents))
