"""Find out how many processes this machine, or the container on it, has room for."""

import math
import os
from pathlib import Path

import psutil

from pytest_ckptguard.support.files import bytes_if_readable

_CGROUP = Path("/sys/fs/cgroup")  # a container sees its own limits here, in the files of version 2 or 1


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def free_memory() -> int:
    """Return the bytes that further processes can use."""
    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    return min([int(psutil.virtual_memory().available), *limit])


def default_jobs(bytes_for_each: int) -> int:
    """Return the number of cores, or less if the memory would not do for that many processes."""
    return max(1, min(usable_cores(), free_memory() // bytes_for_each))


def _numbers(*names: str) -> list[int]:
    """Read a limit. The list is empty where a file is absent or says that there is no limit."""
    words = [word for name in names for word in bytes_if_readable(_CGROUP / name).split() or [b""]]
    return list(map(int, words)) if all(word.isdigit() for word in words) else []
