"""The jobs that make a batch in Python, in a worker process or in the caller."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, _utils

from blobflow.proto.errors import Error
from blobflow.readers.processes.seeding import global_states, record_seeds, seed_globals, set_global_states
from blobflow.readers.processes.worker import WHOLE_REQUEST, JobContext
from blobflow.runtime.transforms.sample_context import RngKey
from blobflow.torch.arrow_rows import ArrowRows


def start_worker(info: SimpleNamespace, init: Callable[[int], None] | None, number: int, context: JobContext) -> None:
    """Sets a worker up as PyTorch does. `info` is what `get_worker_info` returns, with the first worker's seed."""
    mine: Any = SimpleNamespace(**vars(info) | {"id": number, "seed": info.seed + number})
    _utils.worker._worker_info = mine
    # In a worker, PyTorch's own function would stack into /dev/shm, which is often small.
    if _utils.collate.default_collate_fn_map.get(torch.Tensor) is _utils.collate.collate_tensor_fn:
        _utils.collate.default_collate_fn_map[torch.Tensor] = partial(_stack, context)
    _seed_pass(mine.seed)
    if init:
        init(number)


def _seed_pass(seed: int) -> None:
    seed_globals(record_seeds(RngKey(seed, 0, np.zeros(1, np.int64)))[0])
    torch.default_generator.manual_seed(seed)  # `torch.initial_seed()` is the worker's seed, as in PyTorch


def _stack(context: JobContext, batch: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
    """Stacks tensors, straight into shared memory if `context` allows it."""
    first = batch[0]
    is_plain = all(type(x) is torch.Tensor and x.dtype == first.dtype and not x.requires_grad for x in batch)
    if not (is_plain and context.may_share and first.is_cpu and first.layout == torch.strided and first.numel()):
        return torch.stack(batch)
    memory = context.allocate((len(batch) * first.nbytes,), np.dtype(np.uint8))
    return torch.stack(batch, out=torch.from_numpy(memory).view(first.dtype).view(len(batch), *first.shape))


def _collate(collate_fn: Callable[[Any], Any], samples: Any, context: JobContext) -> Any:
    """A collate function of the user's may keep what it stacks, so only PyTorch's stacks into shared memory."""
    context.may_share = collate_fn is _utils.collate.default_collate
    try:
        return collate_fn(samples)
    finally:
        context.may_share = False


def _fetches_batches(dataset: Any) -> bool:
    if type(dataset) is Subset:  # it has `__getitems__` whether or not its data set has
        return _fetches_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


class IndexedFetcher:
    """Makes a batch of a map-style data set. A request is the keys and the RngKey's seed and epoch."""

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], is_batched: bool) -> None:
        self._dataset, self._collate_fn, self._is_batched = dataset, collate_fn, is_batched
        self._rows = ArrowRows.of(dataset) if is_batched else None

    def __call__(self, request: tuple[Any, int, int], context: JobContext) -> Any:
        keys, seed, number = request
        keys = keys if self._is_batched else [keys]
        collate_seed, *seeds = record_seeds(RngKey(seed, number, np.arange(len(keys) + 1)))
        context.begin(WHOLE_REQUEST)
        if self._rows:
            samples = self._rows.samples(keys)
        elif self._is_batched and _fetches_batches(self._dataset):
            samples = self._together(keys, seeds, context)
        else:
            samples = self._each(keys, seeds, context)
        context.begin(WHOLE_REQUEST, collate_seed)
        return _collate(self._collate_fn, samples if self._is_batched else samples[0], context)

    def _each(self, keys: Any, seeds: list[int], context: JobContext) -> list[Any]:
        samples, dataset = [], self._dataset
        for row, key in enumerate(keys):
            context.begin(row, seeds[row])
            samples.append(dataset[key])
        return samples

    def _together(self, keys: Any, seeds: list[int], context: JobContext) -> Any:
        context.begin(WHOLE_REQUEST, seeds[0] if seeds else 0)
        try:
            return self._dataset.__getitems__(keys)
        except Exception:
            for row, key in enumerate(keys):  # to find the record at fault
                context.begin(row, seeds[row])
                self._dataset.__getitems__([key])
            context.begin(WHOLE_REQUEST)
            raise


class IterableFetcher:
    """Makes the next batch of an IterableDataset, as a list of one, or an empty list at its end.

    A request is a number that identifies the pass, the first worker's seed, and whether the workers are persistent.
    `batch_size` is None for no batching.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], batch_size: int | None, drop_last: bool) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self._batch_size, self._drop_last = batch_size, drop_last
        self._pass: int | None = None
        self._samples: Iterator[Any] = iter(())
        self._states: tuple[Any, ...] | None = None  # of the global generators, where they are the caller's too

    def __call__(self, request: tuple[int, int, bool], context: JobContext) -> list[Any]:
        if self._pass is not None and request[0] < self._pass:
            raise Error("this loop was ended by a newer one, which has taken over the persistent workers")
        if request[0] != self._pass:
            self._begin(*request, context)
        elif self._states:
            set_global_states(self._states)
        samples = []
        context.begin(0)
        for sample in itertools.islice(self._samples, self._batch_size or 1):
            samples.append(sample)
            context.begin(len(samples))
        if len(samples) < (self._batch_size or 1):
            self._samples = iter(())
            if self._drop_last or not samples:
                return []
        context.begin(WHOLE_REQUEST)
        batch = _collate(self._collate_fn, samples if self._batch_size else samples[0], context)
        self._states = None if context.channel else global_states()
        return [batch]

    def _begin(self, number: int, seed: int, is_persistent: bool, context: JobContext) -> None:
        """Seeds a pass, except in a worker for this pass alone, where `worker_init_fn` has the last word."""
        info: Any = _utils.worker.get_worker_info() if context.channel else None
        if info is None:
            _seed_pass(seed)
        elif is_persistent:
            info.seed = seed + info.id
            _seed_pass(info.seed)
        self._pass, self._samples = number, iter(self._dataset)
