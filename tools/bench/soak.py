"""A long run of mixed work in one process, which shows whether memory, threads or descriptors pile up."""

import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from blobflow.tools.bench.harness import Figure, Settings, at_most, process_status, require_proc
from blobflow.tools.bench.soak_jobs import jobs

_AT_ONCE = 3  # jobs that run concurrently
_PARTS = 10  # equal intervals of the run, each reported on its own line
_SETTLED = 2  # the interval by which kernels are compiled, and pools and caches are full


class Usage(NamedTuple):
    megabytes: float
    python_blocks: float
    threads: float
    descriptors: float
    mappings: float


# The allowances are for pools, which add a buffer or a thread whenever they are busier than ever before.
_MEASURES = [
    ("resident memory, mapped files aside", "MB", 20),
    ("Python's live objects", "blocks", 5000),
    ("threads", "", 2),
    ("open descriptors", "", 0),
    ("mappings of files", "", 0),
]


def soak(settings: Settings) -> Iterator[Figure]:
    require_proc()
    work, records, rounds = jobs(settings.folder, settings.scale), 0, 0
    parts: list[Usage] = []
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        start = time.monotonic()
        for part in range(1, _PARTS + 1):
            samples: list[Usage] = []
            while not samples or time.monotonic() < start + 60 * settings.minutes * part / _PARTS:
                records, rounds = records + sum(pool.map(next, work)), rounds + 1
                samples.append(usage())
            # Take the minimum of each count, since the streams that a round dropped may still be shutting down.
            memory, *others = zip(*samples, strict=True)
            parts.append(now := Usage(statistics.median(memory), *map(min, others)))
            counts = f"{now.threads} threads, {now.descriptors} descriptors, {now.python_blocks:,} blocks"
            yield Figure("soak", f"minute {(time.monotonic() - start) / 60:.0f}: {counts}", now.megabytes, "MB")
    yield Figure("soak", f"records that came exactly once, in {rounds:,} rounds", records, "records")
    yield from verdicts(parts)


def verdicts(parts: Sequence[Usage]) -> Iterator[Figure]:
    for (what, unit, allowed), early, late in zip(_MEASURES, parts[_SETTLED], parts[-1], strict=True):
        yield at_most("soak", f"growth of {what}", late - early, unit, allowed)


def usage() -> Usage:
    return Usage(
        process_status("RssAnon") * 1024 / 1e6,
        sys.getallocatedblocks(),
        process_status("Threads"),
        len(os.listdir("/proc/self/fd")),
        sum(" /" in line for line in Path("/proc/self/maps").read_text().splitlines()),
    )
