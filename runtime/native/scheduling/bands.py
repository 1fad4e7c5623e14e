"""Keeps a large image in cache around a depthwise convolution or a pool, by computing it a band of lines at a time.

A Loop runs the sliding windows with the GEMM before them, the GEMM after them, or both. What passes between these
shrinks to one band, in the thread's own memory. The GEMM before computes the lines that two bands share twice. Kernels
keep the coordinates of the whole image: a band's view moves backwards as fast as the band moves on.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from blobflow.runtime.ir.symbolic import ceil_div, hint_of
from blobflow.runtime.native.tasks import Job, Loop
from blobflow.runtime.native.views import Buffer, View

CACHED_BYTES = 1 << 19  # what is expected to stay in a core's L2 cache
_SPILL_WORK = 20  # multiply-adds that take as long as writing a number past that cache and reading it back


def banded(
    jobs: Sequence[Job | Loop], users: Counter[Buffer], kept: Collection[Buffer], threads: int
) -> list[Job | Loop]:
    """Returns the jobs with some as Loops over bands.

    `users` counts each buffer's views. The buffers in `kept` are read after the launch.
    """
    result, position = list(jobs), 0

    def feeds(first: int) -> bool:
        return 0 <= first < len(result) - 1 and _feeds(result[first], result[first + 1], users, kept)

    while position < len(result):
        job = result[position]
        if isinstance(job, Job) and job.banding and job.banding.window:
            for before, after in ((feeds(position - 1), feeds(position)), (False, feeds(position))):
                run = slice(position - before, position + after + 1)
                if (before or after) and (loop := _loop(result[run], int(before), threads)):
                    result[run], position = [loop], run.start
                    break
        position += 1
    return result


def _is_whole(view: View) -> bool:
    return view.is_contiguous and view.size * view.dtype.itemsize == view.buffer.size


def _feeds(first: Job | Loop, second: Job | Loop, users: Counter[Buffer], kept: Collection[Buffer]) -> bool:
    """Whether one is a GEMM and the other has windows, and the second's first input is all that the first writes."""
    if not (isinstance(first, Job) and isinstance(second, Job) and first.banding and second.banding):
        return False
    written, read = first.views[-1], second.views[0]
    if bool(first.banding.window) == bool(second.banding.window) or len(first.views) != first.reads + 1:
        return False
    if written.buffer is not read.buffer or users[read.buffer] != 2 or read.buffer in kept:
        return False
    image, gemm = (read, first.banding) if second.banding.window else (written, second.banding)
    return _is_whole(written) and _is_whole(read) and gemm.lines * image.shape[-1] == image.size


def _loop(jobs: Sequence[Any], middle: int, threads: int) -> Loop | None:
    """Returns a Loop over bands of the output of `jobs[middle]`, which has the windows, if that pays."""
    sliding: Any = jobs[middle]
    x, y = sliding.views[0], sliding.views[-1]
    lines, (stride, padding, span) = sliding.banding.lines, sliding.banding.window
    x_line, y_line = (math.prod(image.shape[2:]) * image.dtype.itemsize for image in (x, y))
    line_bytes = hint_of(stride * x_line * middle + y_line * (middle + 1 < len(jobs)))
    if line_bytes * hint_of(lines) <= threads * CACHED_BYTES // 2 or hint_of(lines) < 4 * threads:
        return None
    count = ceil_div(ceil_div(line_bytes * hint_of(lines), CACHED_BYTES), threads) * threads
    height = ceil_div(hint_of(lines), count)
    if middle and jobs[0].banding.depth * max(span - stride, 0) > _SPILL_WORK * stride * height:
        return None
    # Each job's band in lines: where the first starts, the step to the next, and the count.
    outer, inner = (-padding, stride * height, stride * (height - 1) + span), (0, height, height)
    looped = [replace(job, plan=job.banding.plan, views=list(job.views), band=inner) for job in jobs]
    if middle:
        looped[0].band = tuple(n * x.shape[2] for n in outer)
        _share_band(looped[0], looped[1], outer, x_line)
    if middle + 1 < len(jobs):
        looped[-1].band = tuple(n * y.shape[2] for n in inner)
        _share_band(looped[-2], looped[-1], inner, y_line)
    return Loop(looped, ceil_div(lines, height), True, [source for job in jobs for source in job.sources])


def _share_band(writer: Any, reader: Any, band: Sequence[int], line_bytes: int) -> None:
    """Replaces the buffer between two jobs by one that holds a band."""
    (start, step, count), line = band, line_bytes // reader.views[0].dtype.itemsize
    buffer = Buffer(count * line_bytes, is_local=True)
    for views, i in ((writer.views, -1), (reader.views, 0)):
        views[i] = views[i]._replace(buffer=buffer, offset=-start * line, advance=-step * line)
