"""How much of the host's memory there is to use."""

import contextlib
import os
from pathlib import Path

from blobflow.runtime.system.cgroups import memory_left


def free_bytes() -> int:
    """Counts the page cache as free. In a container or a job, it is at most what is left of their limit."""
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    with contextlib.suppress(OSError, IndexError):
        free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
    return int(min(free, memory_left()))
