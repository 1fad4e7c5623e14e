"""Keeps intermediate values in cache, by running consecutive jobs one sample or one attention head at a time.

Such jobs become a parallel Loop. Each iteration stays on one thread, and what only the loop reads shrinks to one
iteration's part, in that thread's own memory. So attention never holds the scores of all heads, whatever form its mask
and softmax take, and a depthwise convolution finds its input where the pointwise one left it. No result changes.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress
from operator import not_

from blobflow.runtime.ir.symbolic import ceil_div, hint_of, is_symbolic
from blobflow.runtime.native.scheduling.bands import CACHED_BYTES, banded
from blobflow.runtime.native.tasks import Job, Loop
from blobflow.runtime.native.views import Buffer, View

# Weights are read again for each part only if they are at most this many times its size: those in cache, and others.
_CACHED_RATIO, _SHARED_RATIO = 32, 4
_LEAST_PART_BYTES = 1 << 14  # of a job; a smaller part is not worth a call
_LEAST_ROWS, _FEW_ROWS = 8, 32  # for each thread, of a GEMM that starts a run
_EVEN_SHARE = 0.95
_MOST_PART_BYTES = 1 << 27  # an iteration cannot be interrupted


def tile(jobs: Sequence[Job | Loop], kept: Collection[Buffer], threads: int) -> list[Job | Loop]:
    """Returns the jobs with some runs of them as Loops. The buffers in `kept` are read after the launch."""
    users = Counter(view.buffer for job in jobs for view in views_of(job))
    result: list[Job | Loop] = []
    position = 0
    while position < len(jobs):
        job = jobs[position]
        run = _started(job, threads) if isinstance(job, Job) else None
        position += 1
        if run is None:
            result.append(job)
            continue
        while result and run.take(result[-1], first=True):
            result.pop()
        while position < len(jobs):
            following = jobs[position + 1 : position + 2]
            if run.may_follow(jobs[position]) and any(map(run.take, following)):
                result.append(jobs[position])  # such as the projection of attention's values
                position += 2
            elif run.take(jobs[position]):
                position += 1
            else:
                break
        result.append(run.loop(users, kept) if len(run.jobs) > 1 else job)
    return banded(result, users, kept, threads)


def _started(job: Job, threads: int) -> "_Run | None":
    """Returns a run that starts with this job, if it has parts that are worth running apart."""
    is_short = job.banding and not job.banding.window and hint_of(job.banding.lines) <= _FEW_ROWS * threads
    if job.samples != 1:
        run = _Run(job.samples, threads, job.heads if _goes_by_heads(job, threads) else 1)
    elif is_short and job.banding and threads > 1 and hint_of(job.banding.lines) >= _LEAST_ROWS * threads:
        # Each layer of a small net takes less time than cores need to exchange its results, so each keeps its rows.
        run = _Run(threads, threads, of_rows=True)
    else:
        return None
    return run if run.take(job) else None


def _goes_by_heads(job: Job, threads: int) -> bool:
    """Whether a job's samples have heads that are worth a call, and are too large for the cache or too few."""
    if job.samples == 1 or job.heads == 1:
        return False
    size = hint_of(job.views[-1].size) * job.views[-1].dtype.itemsize // hint_of(job.samples)
    is_uneven = is_symbolic(job.samples) or _busy_share(job.samples, threads) < _EVEN_SHARE
    return size >= _LEAST_PART_BYTES * hint_of(job.heads) and (size > CACHED_BYTES or is_uneven)


def _busy_share(parts: int, threads: int) -> float:
    """The share of the time that the threads work, if each takes whole parts."""
    return float(hint_of(parts) / (ceil_div(hint_of(parts), threads) * threads))


def _least_share(job: Job) -> float:
    """The `_busy_share` from which a job gains by running in parts. Attention, with no weights, gains the most."""
    if None not in (job.axes or ()):
        return 0.7
    return _EVEN_SHARE if job.samples == 1 and job.banding else 0.8  # a GEMM over mere rows is fast anyway


def views_of(job: Job | Loop) -> Sequence[View]:
    return job.views if isinstance(job, Job) else [view for inner in job.jobs for view in inner.views]


def _bytes(view: View) -> int:
    """About how much memory the view touches."""
    span = 1 + sum((size - 1) * abs(stride) for size, stride in zip(*(map(hint_of, x) for x in view[2:4]), strict=True))
    return min(span, hint_of(view.size)) * view.dtype.itemsize


def _stays_in_part(view: View, period: int) -> bool:
    """Whether the view advances by `period` elements, and never reaches into another iteration's."""
    if view.advance != period or view.jump != 0 or any(stride < 0 for stride in view.strides):
        return False
    return (
        view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)) < period
    )


class _Run:
    """Consecutive jobs, each cut into `samples` times `heads` parts, of which none reads what another part writes."""

    def __init__(self, samples: int, threads: int, heads: int = 1, of_rows: bool = False) -> None:
        self.count, self._samples, self._heads = samples * heads, samples, heads
        self._threads, self._of_rows = threads, of_rows
        # A symbolic count may turn out to be any number, such as 3 on two threads.
        self._busy_share = min(_busy_share(self.count, threads), 0.9 if is_symbolic(self.count) else 1)
        self.jobs: list[Job] = []
        self._views: dict[Buffer, list[View]] = {}
        self._written: set[Buffer] = set()

    def take(self, job: Job | Loop, first: bool = False) -> bool:
        if not isinstance(job, Job) or job.axes is None or self._busy_share < _least_share(job):
            return False
        if (views := self._parts(job)) is None or self._heads == 1 and _goes_by_heads(job, self._threads):
            return False
        is_shared = [hint_of(view.advance) == hint_of(view.jump) == 0 for view in views]
        own, shared = (sum(map(_bytes, compress(views, kind))) for kind in (map(not_, is_shared), is_shared))
        if self._of_rows:
            pays = shared <= 2 * CACHED_BYTES and own <= CACHED_BYTES // 4
        else:
            pays = shared <= (_CACHED_RATIO if shared <= CACHED_BYTES else _SHARED_RATIO) * own
            pays &= own <= _MOST_PART_BYTES and (own >= _LEAST_PART_BYTES or bool(self.jobs))
        if not pays:
            return False
        written = self._written | {view.buffer for view in views[job.reads :]}
        for buffer in written.intersection(view.buffer for view in views):
            all_views = [*self._views.get(buffer, ()), *(view for view in views if view.buffer is buffer)]
            if len(all_views) > 1 and not all(_stays_in_part(view, all_views[0].advance) for view in all_views):
                return False
        for view in views:
            self._views.setdefault(view.buffer, []).append(view)
        self._written = written
        self.jobs.insert(0 if first else len(self.jobs), replace(job, views=views))
        return True

    def _parts(self, job: Job) -> list[View] | None:
        """Returns the job's views for one iteration, or None if it does not fall into this run's parts."""
        pairs = list(zip(job.views, job.axes or (), strict=True))
        sizes = [view.shape[axis] for view, axis in pairs if axis is not None]
        if self._divides(self.count, sizes):
            return [view if axis is None else view.part(axis, self.count) for view, axis in pairs]
        if self._heads == 1 or not (self._divides(self._samples, sizes) and self._divides(self._heads, [job.heads])):
            return None
        return [view if axis is None else view.part_of_part(axis, self._samples, self._heads) for view, axis in pairs]

    def _divides(self, count: int, sizes: Sequence[int]) -> bool:
        if not self._of_rows and any(is_symbolic(size % count) for size in sizes):
            return False  # they would divide only by chance, and other sizes would have to be compiled again
        return not any(hint_of(size) % hint_of(count) for size in sizes) and all(size % count == 0 for size in sizes)

    def may_follow(self, job: Job | Loop) -> bool:
        """Whether the job has no samples of its own, and may as well run before these."""
        if not isinstance(job, Job) or job.samples != 1 or any(view.buffer in self._written for view in job.views):
            return False
        return not any(view.buffer in self._views for view in job.views[job.reads :])

    def loop(self, users: Counter[Buffer], kept: Collection[Buffer]) -> Loop:
        local = {
            buffer: Buffer(views[0].advance * views[0].dtype.itemsize, is_local=True)
            for buffer, views in self._views.items()
            if buffer in self._written and buffer not in kept and 1 < len(views) == users[buffer]
        }
        for job in self.jobs:
            job.views = [v._replace(buffer=local[v.buffer], advance=0) if v.buffer in local else v for v in job.views]
        return Loop(self.jobs, self.count, True, [source for job in self.jobs for source in job.sources], self._heads)
