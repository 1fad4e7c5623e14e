"""The limits that Linux's control groups (v1 and v2) put on this process, as in a container or a Slurm job.

A group is bound by its own limit and by that of every group above it, so the tightest one counts.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")  # of the file system
_UNLIMITED = OSError, ValueError  # the file is absent, or says "max"

# For each version: the file with the limit, that with the use, and the lines of memory.stat that can be reclaimed.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    ("memory.high", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


@functools.cache
def cpu_quota() -> float:
    """How many cores' worth of time the process may use, or infinity. It is read once."""
    cores = math.inf
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(*_UNLIMITED):
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                if quota > 0 and period > 0:
                    cores = min(cores, quota / period)
    return cores


def memory_left() -> float:
    """The bytes that can be taken before a limit is reached, or infinity. The page cache counts as free."""
    left = math.inf
    for group in _groups("memory"):
        for limit, usage, reclaimable in _MEMORY_FILES:
            with contextlib.suppress(*_UNLIMITED):
                left = min(left, int((group / limit).read_text()) - _in_use(group / usage, reclaimable))
    return max(0, left)


def _in_use(usage: Path, reclaimable: tuple[str, ...]) -> int:
    """0 where the group does not say, which leaves its whole limit."""
    try:
        counts = dict(map(str.split, usage.with_name("memory.stat").read_text().splitlines()))
        return max(0, int(usage.read_text()) - sum(int(counts.get(name, 0)) for name in reclaimable))
    except (OSError, ValueError):
        return 0


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of those above it, as far as they are mounted."""
    for line in _lines("proc/self/cgroup"):
        _, controllers, name = line.split(":", 2)  # v2 lists no controllers
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(name)
        for top, point in list(_mounts(controller if controllers else None)) or [("/", f"sys/fs/cgroup/{controllers}")]:
            # A container may have only its own part of the tree, which then starts at the mount point.
            inner = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
            yield from (_ROOT / point.lstrip("/") / folder for folder in (inner, *inner.parents))


def _mounts(controller: str | None) -> Iterator[tuple[str, str]]:
    """The topmost group and the mount point of each mount of a v1 controller, or with None of v2."""
    for fields in map(str.split, _lines("proc/self/mountinfo")):
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            yield fields[3], fields[4]


def _lines(file: str) -> list[str]:
    try:
        return [os.fsdecode(line) for line in (_ROOT / file).read_bytes().splitlines()]
    except OSError:  # not Linux
        return []


def free_bytes() -> int:
    """The available bytes, counting the page cache as free, and capped by what is left of a cgroup's limit."""
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    with contextlib.suppress(OSError, IndexError):
        free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
    return int(min(free, memory_left()))
