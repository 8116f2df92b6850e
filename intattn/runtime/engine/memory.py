"""How much memory there is. Linux grants more than it has, and kills the process that then uses it."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

# By the controllers that /proc/self/cgroup names, which are none in version 2: their folder, and the limit's file.
_CGROUP_LIMITS = {"": ("sys/fs/cgroup", "memory.max"), "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes")}


def memory_limit(root: Path = Path("/")) -> int:
    """In bytes: the machine's, or less if `ulimit`, the process's cgroup or a parent of that says so."""
    limits = [_physical_memory(), *_process_limits()]
    with suppress(OSError):
        limits += _cgroup_limits(root)
    return min(limits)


def _physical_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX: its own size, then the total
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _process_limits() -> list[int]:
    if sys.platform == "win32":
        return []
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return [limit for limit in limits if limit != resource.RLIM_INFINITY]


def _cgroup_limits(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_bytes().splitlines():
        _, controllers, group = os.fsdecode(line).split(":", 2)
        if controllers not in _CGROUP_LIMITS:
            continue
        mount, filename = _CGROUP_LIMITS[controllers]
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((root / mount / folder / filename).read_bytes())


def can_allocate(size: int) -> bool:
    """Whether the address space has room. The trial touches no memory."""
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        return False
    return True


def resident_bytes(pid: int | str = "self") -> int:
    """Raises OSError on any system but Linux."""
    return int(Path(f"/proc/{pid}/statm").read_bytes().split()[1]) * mmap.PAGESIZE


def is_nearly_full() -> bool:
    """Whether less than an eighth of the memory, and less than 512 MiB, is left to this process."""
    limit, resident = memory_limit(), 0
    with suppress(OSError):
        resident = resident_bytes()
    reserve = min(limit // 8, 512 << 20)
    return resident + reserve > limit or not can_allocate(reserve)
