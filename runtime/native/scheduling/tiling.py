"""Keeps intermediate values in cache, by running consecutive jobs one sample or one attention head at a time.

Such jobs become a parallel Loop. Each iteration stays on one thread, and what only the loop reads shrinks to one
iteration's part, in that thread's own memory. So attention never holds the scores of all heads, whatever form its mask
and softmax take, and a depthwise convolution finds its input where the pointwise one left it. No result changes.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from blobflow.runtime.ir.symbolic import ceil_div, hint_of, is_symbolic
from blobflow.runtime.native.scheduling.bands import CACHED_BYTES, banded
from blobflow.runtime.native.tasks import Job, Loop
from blobflow.runtime.native.views import Buffer, View

# Weights are read again for each part only if they are at most this many times its size: those in cache, and others.
_CACHED_RATIO, _SHARED_RATIO = 32, 4
_LEAST_PART_BYTES = 1 << 14  # of a job; a smaller part is not worth a call
_LEAST_ROWS, _FEW_ROWS = 8, 32  # for each thread, of a GEMM that starts a run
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
    if job.samples != 1:
        run = _Run(job.samples) if _keeps_busy(job, threads) else None
    elif job.banding and not job.banding.window and hint_of(job.banding.lines) <= _FEW_ROWS * threads:
        # Each layer of a small net takes less time than cores need to exchange its results, so each keeps its rows.
        run = (
            _Run(threads, of_rows=True) if threads > 1 and hint_of(job.banding.lines) >= _LEAST_ROWS * threads else None
        )
    else:
        run = None
    return run if run and run.take(job) else None


def _keeps_busy(job: Job, threads: int) -> bool:
    """Whether whole parts leave the threads idle too little to matter. Attention, with no weights, gains the most."""
    count = hint_of(job.samples)
    least_share = 0.8 if None in (job.axes or ()) else 0.7
    return bool(count >= least_share * ceil_div(count, threads) * threads)


def views_of(job: Job | Loop) -> Sequence[View]:
    return job.views if isinstance(job, Job) else [view for inner in job.jobs for view in inner.views]


def _bytes(view: View) -> int:
    """About how much memory the view touches."""
    span = 1 + sum((size - 1) * abs(stride) for size, stride in zip(*(map(hint_of, x) for x in view[2:4]), strict=True))
    return min(span, hint_of(view.size)) * view.dtype.itemsize


def _stays_in_part(view: View, period: int) -> bool:
    """Whether the view advances by `period` elements, and never reaches into another iteration's."""
    if view.advance != period or any(stride < 0 for stride in view.strides):
        return False
    return (
        view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)) < period
    )


class _Run:
    """Consecutive jobs, each cut into `count` parts, of which none reads what another part writes."""

    def __init__(self, count: int, of_rows: bool = False) -> None:
        self.count, self._of_rows = count, of_rows
        self.jobs: list[Job] = []
        self._views: dict[Buffer, list[View]] = {}
        self._written: set[Buffer] = set()

    def take(self, job: Job | Loop, first: bool = False) -> bool:
        if not isinstance(job, Job) or job.axes is None:
            return False
        pairs = list(zip(job.views, job.axes, strict=True))
        sizes = [view.shape[axis] for view, axis in pairs if axis is not None]
        if not self._of_rows and any(is_symbolic(size % self.count) for size in sizes):
            return False  # they would divide only by chance, and other sizes would have to be compiled again
        if any(hint_of(size) % hint_of(self.count) for size in sizes) or any(size % self.count != 0 for size in sizes):
            return False
        views = [view if axis is None else view.part(axis, self.count) for view, axis in pairs]
        own, shared = (sum(_bytes(v) for v in views if (hint_of(v.advance) == 0) == is_it) for is_it in (False, True))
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
        return Loop(self.jobs, self.count, True, [source for job in self.jobs for source in job.sources])
