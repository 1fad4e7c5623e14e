"""Where one loop's batches come from: a pool of processes, a gather from tensors, or a stream of images."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol, cast

import numpy as np
from torch.utils.data import IterableDataset, default_collate

from blobflow.proto.errors import DataError, Error
from blobflow.readers.processes.pool import HANG_SECONDS, ProcessPool, WorkerFailed, WorkerTask, name_row
from blobflow.readers.processes.seeding import globals_preserved, seed_globals
from blobflow.readers.processes.worker import WHOLE_REQUEST
from blobflow.runtime.transforms.per_sample import raise_named
from blobflow.runtime.transforms.sample_context import BadRecord
from blobflow.torch import native
from blobflow.torch.fetching import IndexedFetcher, IterableFetcher, start_worker
from blobflow.torch.sampling import EpochOrder

END = object()  # in place of a batch past the last
_SPAN_RECORDS = 1 << 18  # enough to hide the time that opening a stream takes
_passes = itertools.count()


class BatchSource(Protocol):
    def get(self, number: int) -> Any:
        """Returns a batch, or END. Numbers never decrease, and one is asked for again after an error or Ctrl-C."""

    def close(self) -> None:
        """Ends the processes and threads that only this loop uses."""


def source_for(loader: Any, order: EpochOrder, seed: int) -> BatchSource:
    """Chooses how to read an epoch. It looks at the data set anew each time, since the user may have changed it."""
    if isinstance(loader.dataset, IterableDataset):
        return _Iterated(loader, seed)
    python = _Indexed(loader, order, seed)
    if loader.batch_sampler is None:
        return python
    if loader.collate_fn is default_collate and (gather := native.gatherer(loader.dataset)):
        return _Gathered(gather, order, python)
    if images := native.Images.of(loader.dataset):
        like = None if loader.collate_fn is default_collate else native.sample_image(loader.dataset)
        if like is not None or loader.collate_fn is default_collate:
            return _Streamed(loader, images, order, seed, like)
    return python


def _pool_for(loader: Any, seed: int, job: Any, default_timeout: float | None) -> ProcessPool:
    """Returns a pool whose only job is `job()`. With `persistent_workers` it is the loader's, and is made once."""
    if loader._pool:
        return loader._pool  # type: ignore[no-any-return]
    info = SimpleNamespace(num_workers=loader.num_workers, seed=seed, dataset=loader.dataset, loop=loader._epoch)
    start = partial(start_worker, info, loader.worker_init_fn)
    pool = ProcessPool(loader.num_workers, loader.timeout or default_timeout, start, loader.multiprocessing_context)
    pool.add(job())
    loader._pool = pool if loader.persistent_workers else None
    return pool


class _Pooled:
    """The part that both kinds of data set share: a pool, which starts when it is first needed."""

    def __init__(self, loader: Any, seed: int) -> None:
        self._loader, self._seed, self._name = loader, seed, f"the {type(loader.dataset).__name__}"
        self._ahead = loader.num_workers * (loader.prefetch_factor or 0)
        self._pool: ProcessPool | None = None

    def close(self) -> None:
        if self._pool and not self._loader.persistent_workers:
            self._pool.close()
        self._pool = None


def _result(task: WorkerTask) -> Any:
    try:
        return task.result()
    except BadRecord as bad:
        error, name = bad.error, task.name_of(bad.row)
    raise_named(error, name)


class _Indexed(_Pooled):
    """Batches of a map-style data set, dealt out to the workers in turn."""

    def __init__(self, loader: Any, order: EpochOrder, seed: int, reads_ahead: bool = True) -> None:
        super().__init__(loader, seed)
        self._order, self._ahead = order, self._ahead * reads_ahead
        self._tasks: dict[int, WorkerTask] = {}

    def get(self, number: int) -> Any:
        self._tasks.pop(number - 1, None)
        for later in range(number, number + self._ahead + 1):
            if later not in self._tasks and not self._submit(later):
                break
        if number not in self._tasks:
            return END
        try:
            return _result(self._tasks[number])
        except WorkerFailed:  # its other batches are lost too
            self._tasks.clear()
            raise

    def _submit(self, number: int) -> bool:
        if (drawn := self._order.get(number)) is None:
            return False
        loader, is_batched = self._loader, self._loader.batch_sampler is not None
        if self._pool is None:
            job = partial(IndexedFetcher, loader.dataset, loader.collate_fn, is_batched)
            self._pool = _pool_for(loader, self._seed, job, HANG_SECONDS)
        name_of = partial(name_row, self._name, drawn.keys if is_batched else [drawn.keys])
        worker = number % max(1, loader.num_workers)
        self._tasks[number] = self._pool.submit(0, (drawn.keys, self._seed, number), name_of, worker)
        return True


class _Iterated(_Pooled):
    """Batches of an IterableDataset: one from each worker in turn, until all have ended.

    The only way to a position is to iterate from the start, which this does again after an error or Ctrl-C.
    """

    def __init__(self, loader: Any, seed: int) -> None:
        super().__init__(loader, seed)
        self._batches: Iterator[WorkerTask] | None = None
        self._count, self._latest = 0, END

    def get(self, number: int) -> Any:
        if self._batches is None:
            self.close()
            self._batches, self._count = self._finished_tasks(), 0
        batches, self._batches = self._batches, None
        while self._count <= number:
            self._latest = next(batches, END)
            self._count += 1
        self._batches = batches
        return END if self._latest is END else _result(self._latest)[0]  # type: ignore[arg-type]

    def _finished_tasks(self) -> Iterator[WorkerTask]:
        """Yields the tasks that gave a batch or raised."""
        loader = self._loader
        job = partial(IterableFetcher, loader.dataset, loader.collate_fn, loader.batch_size, loader.drop_last)
        self._pool = pool = _pool_for(loader, self._seed, job, None)  # it may rightly wait for its data
        request, workers = (next(_passes), self._seed, loader.persistent_workers), max(1, loader.num_workers)
        counts = [itertools.count() for _ in range(workers)]

        def submit(worker: int) -> tuple[int, WorkerTask]:
            name_of = partial(_name_sample, self._name, worker, next(counts[worker]), loader.batch_size or 1)
            return worker, pool.submit(0, request, name_of, worker)

        pending = deque(submit(turn % workers) for turn in range(max(workers, self._ahead)))
        while pending:
            worker, task = pending.popleft()
            try:
                if not task.result():
                    continue
            except BadRecord:
                pass
            pending.append(submit(worker))
            yield task


def _name_sample(source: str, worker: int, batch: int, batch_size: int, row: int) -> str:
    place = f"batch {batch}" if row == WHOLE_REQUEST else f"record {batch * batch_size + row}"
    return f"{source} at {place} of worker {worker}"


class _Gathered:
    """Batches that one gather makes, which takes less time than a worker would to be asked."""

    def __init__(self, gather: Any, order: EpochOrder, python: _Indexed) -> None:
        self._gather, self._order, self._python = gather, order, python
        self.close = python.close

    def get(self, number: int) -> Any:
        if (drawn := self._order.get(number)) is None:
            return END
        batch = None if drawn.ids is None else self._gather(drawn.ids)
        return self._python.get(number) if batch is None else batch


class _Streamed:
    """Batches of images that a stream decodes and transforms. A collate function runs in the caller.

    A stream is given its records in advance, so each reads only a span of a long or endless epoch. The data set's own
    code makes what a stream cannot, such as batches of uneven sizes, or an image in a format that blobflow lacks.
    """

    def __init__(self, loader: Any, images: native.Images, order: EpochOrder, seed: int, like: Any) -> None:
        self._loader, self._images, self._order, self._seed, self._like = loader, images, order, seed, like
        self._python = _Indexed(loader, order, seed)
        self._span_batches = max(1, _SPAN_RECORDS // max(1, np.size(order.leading.ids if order.leading else 0)))
        self._span, self._opened = -1, cast(native.ImageBatches | None, None)
        self._batches: Iterator[Any] | None = None
        self._next = 0
        self._enter(order.first // self._span_batches)

    def _enter(self, span: int) -> None:
        loader, start = self._loader, span * self._span_batches
        self._close_stream()
        device = loader._device if loader.collate_fn is default_collate else None
        keywords = {"processes": loader.num_workers, "timeout": loader.timeout or None} if loader.num_workers else {}
        if batches := self._order.span(start, start + self._span_batches):
            with contextlib.suppress(Error):
                self._opened = self._images.open(batches, device, seed=self._seed + span, **keywords)
        self._span = span

    def get(self, number: int) -> Any:
        if self._order.get(number) is None:
            return END
        span, place = divmod(number, self._span_batches)
        if span != self._span:
            self._enter(span)
        if self._opened is None:
            return self._python.get(number)
        batches, self._batches = self._batches, None
        if batches is None or number != self._next:
            batches = self._opened.starting_at(place)
        try:
            views, labels = next(batches)
        except DataError as error:
            return self._by_python(number, error)
        self._batches, self._next = batches, number + 1
        if self._loader.collate_fn is default_collate and native.is_stacked(views):
            return [views, labels]
        with globals_preserved():
            seed_globals(hash((self._seed, number)) % (1 << 64))
            return self._loader.collate_fn(native.unbatched(views, labels, views if self._like is None else self._like))

    def _by_python(self, number: int, error: DataError) -> Any:
        """Makes a batch that the stream has refused. If that fails too, raises the error that names the file."""
        if not isinstance(error, WorkerFailed):
            python = _Indexed(self._loader, self._order, self._seed, reads_ahead=False)
            with contextlib.closing(python), contextlib.suppress(Exception):
                return python.get(number)
        raise error

    def _close_stream(self) -> None:
        opened, self._opened, self._batches, self._span = self._opened, None, None, -1
        if opened:
            opened.stream.close()

    def close(self) -> None:
        self._close_stream()
        self._python.close()
