"""Measures the host memory that is available for prefetching and caching."""

import contextlib
import os
from pathlib import Path

from blobflow.runtime.system.cgroups import memory_left


def free_bytes() -> int:
    """The available bytes, counting the page cache as free, and capped by what is left of a cgroup's limit."""
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    with contextlib.suppress(OSError, IndexError):
        free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
    return int(min(free, memory_left()))
