"""How many cores this process may keep busy."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any


def cores() -> int:
    """Return the least of the CPU affinity, the container's quota and the Ray task's CPUs."""
    affinity = hasattr(os, "sched_getaffinity")
    usable = len(os.sched_getaffinity(0)) if affinity else os.cpu_count() or 1
    return max(1, math.ceil(min(usable, cgroup_quota(), _ray_reservation())))


def _ray_reservation() -> float:
    """Return the CPUs of the Ray task or actor that this code runs in, if it runs in one."""
    # Ray's public interface tells a driver from a worker only by an assertion in this call.
    with contextlib.suppress(KeyError, AttributeError, AssertionError):
        if (ray := sys.modules["ray"]).is_initialized():
            assigned = ray.get_runtime_context().get_assigned_resources()
            if assigned or __debug__:  # under `python -O`, a driver gets an empty answer
                return assigned.get("CPU", 0)
    return math.inf


@functools.cache
def cgroup_quota(proc: Path = Path("/proc/self")) -> float:
    """Return the tightest CPU quota, in cores, of this process's control groups and their parents.

    The standard library does not know the quota, and Ray reads only the topmost group's.
    """
    try:
        groups, mounts = (
            os.fsdecode((proc / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo")
        )
    except OSError:  # not Linux
        return math.inf
    # A line of `cgroup` is id:controllers:path, with no controllers in version 2.
    fields = (line.split(":", 2) for line in groups)
    paths = {name: PurePosixPath(path) for _, names, path in fields for name in names.split(",")}
    quotas = [math.inf]
    for mount in mounts:  # id parent device root point ... - type source options
        root, point = mount.split()[3:5]
        kind, *_, options = mount.partition(" - ")[2].split()
        if kind == "cgroup2":
            path, files = paths.get(""), ["cpu.max"]
        elif kind == "cgroup" and "cpu" in options.split(","):
            path, files = paths.get("cpu"), ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        inner = path.relative_to(root) if path and path.is_relative_to(root) else PurePosixPath()
        for group in (inner, *inner.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
                text = " ".join(Path(point, group, name).read_text() for name in files)
                quota, period = map(int, text.split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def in_parallel(
    function: Callable[[Any], Any], items: Sequence[Any], threads: int = 0
) -> list[Any]:
    """Return the function's value for each item, on up to `threads` threads or one per core."""
    if len(items) < 2 or (threads := min(threads or cores(), len(items))) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
