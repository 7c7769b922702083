"""How much of the machine this process may use. In a container, its control groups allow less than there is."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """The groups' folders, from the process's own up to the root. Version 2 has one tree, for the controller ""."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        if controller in controllers.split(","):
            # Controllers that share a tree are mounted under all their names, and are often linked under each.
            yield from (_GROUPS / tree / group for tree in {controller, controllers} for group in (own, *own.parents))


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each group that sets them. A group with no limit holds "max" or -1."""
    for folder in _groups(controller):
        with suppress(OSError, ValueError):
            numbers = [int(word) for file in files for word in (folder / file).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def _inherited_limits() -> Iterator[int]:
    """A container cannot see the groups above its own, but version 1 reports the least of their memory limits."""
    for folder in _groups("memory"):
        with suppress(OSError):
            statistics = (folder / "memory.stat").read_text()
            yield from map(int, re.findall(r"^hierarchical_memory_limit (\d+)$", statistics, re.MULTILINE))


def usable_cores() -> int:
    """A quota is rounded down, since threads that overrun it all stand still until its period ends."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(max(quota // period, 1) for quota, period in quotas)])


def usable_memory() -> int:
    """Past memory.high a process is not killed, but it is throttled almost to a standstill."""
    limits = [*_limits("", "memory.max"), *_limits("", "memory.high"), *_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits), *_inherited_limits()])
