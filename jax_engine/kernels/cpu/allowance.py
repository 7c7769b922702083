"""How many cores and how much memory this process may use, which in a container is limited by cgroups."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors. For cgroup v2, `controller` is empty."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        path = Path(name.lstrip("/"))
        if controller in controllers.split(","):
            # Controllers that share a tree are mounted under all their names, and are often linked under each.
            yield from (
                _CGROUP_ROOT / tree / group for tree in {controller, controllers} for group in (path, *path.parents)
            )


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yields the numbers in these files for each cgroup that sets a limit. One with no limit holds "max" or -1."""
    for folder in _cgroups(controller):
        with suppress(OSError, ValueError):
            numbers = [int(word) for file in files for word in (folder / file).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def _inherited_limits() -> Iterator[int]:
    """A container cannot see the cgroups above it, but cgroup v1 reports the least of their memory limits."""
    for folder in _cgroups("memory"):
        with suppress(OSError):
            statistics = (folder / "memory.stat").read_text()
            yield from map(int, re.findall(r"^hierarchical_memory_limit (\d+)$", statistics, re.MULTILINE))


def usable_cores() -> int:
    """A CPU quota is rounded down, since threads that overrun it are all paused until its period ends."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(max(quota // period, 1) for quota, period in quotas)])


def usable_memory() -> int:
    """Past memory.high a process is not killed, but it is throttled almost to a standstill."""
    limits = [*_limits("", "memory.max"), *_limits("", "memory.high"), *_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits), *_inherited_limits()])
