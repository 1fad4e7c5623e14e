"""Links jobs into a launch list: an array of kernels' addresses and arguments, which one native call walks.

Linking happens once. Where sizes are symbolic, binding a new shape only evaluates the words that depend on them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.runtime.ir.symbolic import ceil_div, hint_of, is_symbolic, larger
from blobflow.runtime.native.tasks import LOCAL_SLOT, Job, Loop, Task, kernel_address, leaves, words_of
from blobflow.runtime.native.thread_pool import (
    ARENA_SLOT,
    ENTRY_WORDS,
    FIRST_SLOT,
    HEADER_WORDS,
    STATE_BYTES,
    loop_address,
    thread_pool,
)
from blobflow.runtime.native.views import Buffer, View

_LINE = 64
_GAP = 5 * _LINE  # between buffers, or those of a power of two would compete for the same sets of the cache


class LaunchList(NamedTuple):
    words: list[int]
    arena_bytes: int
    work: int
    entries: list[tuple[int, Sequence[Any]]]  # the word at which each entry ends, and the operators that it computes


def link(jobs: Sequence[Job | Loop], inputs: Sequence[View], others: Sequence[Buffer], reuses: bool) -> LaunchList:
    """The launch takes an array for each of `inputs`, which it checks, and then one for each of `others`.

    With `reuses`, intermediate values whose lives do not overlap share memory.
    """
    pool = thread_pool()
    tasks = [[job.plan(job.views) for job in (x.jobs if isinstance(x, Loop) else [x])] for x in jobs]
    buffers = [[{v.buffer: None for v in leaves(task.arguments) if type(v) is View} for task in each] for each in tasks]
    places = {b: (slot, 0) for slot, b in enumerate([*(view.buffer for view in inputs), *others], FIRST_SLOT)}
    shared = [[b for used in each for b in used if not (b.is_local or b in places)] for each in buffers]
    offsets, shared_bytes = _place(shared if reuses else [[buffer for used in shared for buffer in used]])
    places |= {buffer: (ARENA_SLOT, STATE_BYTES + offset) for buffer, offset in offsets.items()}
    offsets, local_bytes = _place([[b for b in used if b.is_local] for each in buffers for used in each])
    places |= {buffer: (LOCAL_SLOT, offset) for buffer, offset in offsets.items()}

    words = [0] * HEADER_WORDS
    for view in inputs:
        words += id(np.dtype(view.dtype.name)), len(view.shape), *view.shape
    first, entries, works = len(words), [], []
    for job, each in zip(jobs, tasks, strict=True):
        bands = [inner.band for inner in job.jobs] if isinstance(job, Loop) else [None]
        inner = [word for pair in zip(each, bands, strict=True) for word in _entry(*pair, places.__getitem__)]
        repeats = job.count if isinstance(job, Loop) and not any(bands) else 1
        works.append(repeats * sum(task.work for task in each))
        if isinstance(job, Loop):
            work = works[-1] if job.is_parallel else -works[-1]
            words += loop_address(job.is_parallel), job.count, work, 8 * (ENTRY_WORDS + len(inner)), 0, 0, job.heads
        words += inner
        entries.append((len(words), job.sources))
    local_start, total = STATE_BYTES + shared_bytes, sum(works)
    words[:HEADER_WORDS] = pool.address, total, local_start, local_bytes, len(inputs), 8 * first, 8 * len(words)
    return LaunchList(words, local_start + pool.threads * local_bytes, total, entries)


def _entry(task: Task, band: Sequence[int] | None, place: Callable[[Buffer], tuple[int, int]]) -> list[int]:
    words = words_of(task.arguments, place)
    return [
        kernel_address(task),
        task.items,
        task.work,
        8 * (ENTRY_WORDS + len(words)),
        *(band or (0, 0, task.items)),
        *words,
    ]


def _place(uses: Sequence[Iterable[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Gives offsets to the buffers that each step uses, and returns them with the bytes that they need in all.

    Buffers whose lives do not overlap take turns in a slot that is as large as the largest, so the plan holds for any
    values of the sizes. A buffer takes the free slot that fits best, and of equals the one most likely to be in cache.
    """
    last_use = {buffer: position for position, used in enumerate(uses) for buffer in used}
    slot_of: dict[Buffer, int] = {}
    sizes: list[dict[int, None]] = []  # of each slot's buffers
    hints: list[int] = []
    free: list[int] = []
    for position, used in enumerate(uses):
        for buffer in used:
            if buffer not in slot_of:
                size = hint_of(buffer.size)
                if not free:
                    free.append(len(sizes))
                    sizes.append({})
                    hints.append(0)
                slot = slot_of[buffer] = min(
                    reversed(free[-16:]), key=lambda s: (hints[s] < size, abs(hints[s] - size))
                )
                free.remove(slot)
                sizes[slot][buffer.size], hints[slot] = None, max(hints[slot], size)
        free += [slot_of[buffer] for buffer in dict.fromkeys(used) if last_use[buffer] == position]
    starts = [0]
    for held in sizes:
        largest = max((size for size in held if not is_symbolic(size)), default=0)
        for size in filter(is_symbolic, held):
            largest = larger(largest, size)
        starts.append(starts[-1] + ceil_div(largest, _LINE) * _LINE + _GAP)
    return {buffer: starts[slot] for buffer, slot in slot_of.items()}, starts[-1]
