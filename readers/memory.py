"""How much of the host's memory there is to use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """Counts the page cache as free, and heeds the limit of a container or a job."""
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    with contextlib.suppress(OSError, IndexError):
        free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
    for limit in _limit_files():
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(limit.read_text()))
    return free


def _limit_files() -> Iterator[Path]:
    """Of this process's control group and those above it."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents) if controllers in ("", "memory") else ():
                yield _CGROUPS / controllers / folder / ("memory.limit_in_bytes" if controllers else "memory.max")
