"""A generator function or an IterableDataset: samples that come only in order, and whose number is unknown."""

import contextlib
import itertools
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import GeneratorType
from typing import Any, TypeAlias, TypeVar

import numpy as np

from blobflow.proto.errors import DataError, NetError
from blobflow.readers.formats.numpy.arrays import bytes_of
from blobflow.readers.formats.objects.store import Objects, explained, flattened
from blobflow.runtime.memory.coercion import as_array, blob_array
from blobflow.runtime.threads.forks import tell_of_forks
from blobflow.runtime.threads.pool import ThreadPool
from blobflow.runtime.threads.waiting import check_cancelled, wait_until

T = TypeVar("T")
Sample: TypeAlias = dict[str, Any]

_HEAD = 32  # the samples that show the fields, and identify the order
_IMMUTABLE = frozenset({int, float, bool, str, bytes})
_POSITIONS = [f"field{i}" for i in range(16)]


def is_iterable_source(source: object) -> bool:
    """Whether `source` can be gone through again and again, in one order, but cannot be indexed."""
    kind, torch_data = type(source), sys.modules.get("torch.utils.data")
    if torch_data and isinstance(source, torch_data.IterableDataset):
        return True
    if isinstance(source, Iterator | Mapping | Set | type) or hasattr(kind, "__len__") and hasattr(kind, "__getitem__"):
        return False
    return isinstance(source, Iterable) or callable(source)


class Drawn(Objects):
    """Samples that an iterable has given, by their number in its order. Its length is how many it has given."""

    def __init__(self, name: str, samples: Any, like: "Drawn | None" = None) -> None:
        super().__init__([], concurrent=True)
        self.name, self._source, self._like = name, samples, like
        if like:
            self.classes, self.record_bytes, self.record_seconds = like.classes, like.record_bytes, like.record_seconds
        self.set_count(len(samples))

    def set_count(self, count: int) -> None:
        self._count = count

    def recount(self) -> None:
        pass

    def record_size(self) -> int:
        return self._like.record_size() if self._like else super().record_size()

    def fingerprint(self) -> str:
        return ""

    def structure(self) -> str:
        return ""


@dataclass
class Iteration:
    """One pass over the user's iterable. Its first samples are read at once, and an error among them is kept."""

    rest: Generator[Sample, None, None]
    head: list[Sample] = field(default_factory=list)
    failure: DataError | None = None
    seconds: float = 0.0  # for each sample of the head

    def __post_init__(self) -> None:
        start = time.perf_counter()
        try:
            self.head += itertools.islice(self.rest, _HEAD)
        except DataError as error:
            self.failure = error
        self.seconds = (time.perf_counter() - start) / max(1, len(self.head))

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain(self.head, iter(partial(_fail, self.failure), None) if self.failure else self.rest)

    @cached_property
    def checksums(self) -> dict[str, int]:
        """For each field, a checksum of its values in the head."""
        sums: dict[str, int] = {}
        for name, data in self._head_bytes():
            sums[name] = zlib.crc32(data, sums.get(name, 0))
        return sums

    def mean_bytes(self) -> int:
        return 1 + sum(len(data) for _, data in self._head_bytes()) // max(1, len(self.head))

    def _head_bytes(self) -> Iterator[tuple[str, bytes]]:
        for name, value in (item for sample in self.head for item in sample.items()):
            with contextlib.suppress(DataError):
                yield name, bytes_of(blob_array(value))

    def begins_like(self, checksums: Mapping[str, int]) -> bool:
        """One equal field is enough, since the others may be augmented at random. A failure is reported instead."""
        return bool(not checksums or self.failure) or any(checksums.get(n) == own for n, own in self.checksums.items())


class IterableSource:
    """Runs the user's iterable, always on one thread, since what it opens may belong to a thread, as SQLite's does.

    With `in_caller` that is the calling thread. The pass that showed the fields is the first to be read, so that a
    generator that drains a queue or a pipe loses nothing.
    """

    def __init__(self, source: Any, in_caller: bool) -> None:
        if getattr(source, "batch_sampler", None) is not None:  # each of its batches would pass for one record
            raise NetError(f"cannot stream a {type(source).__name__}, which gives batches", "give its dataset")
        self._source = source
        is_function = not isinstance(source, Iterable)
        function = getattr(source, "func", source)  # a partial has no name of its own
        self.name = (
            f"the generator {getattr(function, '__name__', '')}".strip()
            if is_function
            else f"the {type(source).__name__}"
        )
        self._start: Callable[[], Any] = source if is_function else lambda: source
        self._thread = None if in_caller else ThreadPool(1, "blobflow-generator")
        self._open: list[Iteration] = []  # the latest pass, which only the thread touches
        self._last: Callable[[], object] = lambda: None  # a weak reference to that pass's generator
        self._inherited: list[object] = []
        self.close = weakref.finalize(self, _close, self._thread, self._open)
        self.close.atexit = False
        tell_of_forks(self)
        first = self.call(self._restart)
        if not first.head:
            raise first.failure or DataError(f"{self.name} gives no records")
        self.head = Drawn(self.name, first.head)
        self.head.classes = list(classes) if isinstance(classes := getattr(source, "classes", ()), list | tuple) else ()
        self.record_seconds, self.mean_bytes = first.seconds, first.mean_bytes()
        self._repeats_itself = False
        self._is_fresh = not hasattr(source, "set_epoch")  # or the user may yet change its order

    def call(self, work: Callable[[], T]) -> T:
        if self._thread is None:
            return work()
        wait_until((task := self._thread.submit(work)).wait)
        return task.result()

    def iteration(self, is_shared: bool) -> Iteration:
        """Begins a pass, and ends the one before. Call it through `call`.

        If shards share the records, each must meet the same ones, so the first such pass is begun twice to compare.
        """
        is_fresh, self._is_fresh = self._is_fresh, False
        iteration = self._open[0] if is_fresh else self._restart()
        if is_shared and not self._repeats_itself:
            earlier, iteration = iteration.checksums, self._restart()
            if not iteration.begins_like(earlier):
                raise DataError(f"{self.name} gives other records each time, so shards cannot share them", _SEED_IT)
            self._repeats_itself = True
        return iteration

    def _restart(self) -> Iteration:
        _end(self._open)
        try:
            iterator = iter(self._start())
        except Exception as error:
            raise DataError(f"cannot start {self.name}: {explained(error)}", _HOW) from error
        if iterator is self._last():
            raise DataError(f"{self.name} gives the same iterator again, which has been used up", _HOW)
        self._last = weakref.ref(iterator) if type(iterator) is GeneratorType else lambda: None
        self._open.append(Iteration(_samples(iterator, self.name)))
        return self._open[0]

    def after_fork(self) -> None:
        self._inherited += self._open  # closing it would run the generator's cleanup, which is the parent's to run
        self._open.clear()
        self._is_fresh = False


_HOW = "give a function without arguments that yields the records anew at each call"
_SEED_IT = "seed what it draws, or leave that to shuffle=True. If each rank makes its own records, give shard=None"
_IN_CALLER = "with prefetch=0 it runs on your own thread"


def _samples(iterator: Iterator[Any], name: str) -> Generator[Sample, None, None]:
    """Yields copies of the samples, since an iterable may fill the same buffer again."""
    count = 0
    try:
        for sample in iterator:
            yield _copy_if_flat(sample) or {key: _copy(value) for key, value in flattened(sample).items()}
            count += 1
            check_cancelled()
    except Exception as error:
        hint = _IN_CALLER if "thread" in str(error) else ""
        raise DataError(f"{name} at record {count}: it raised {explained(error)}", hint) from error
    finally:
        if type(iterator) is GeneratorType:  # a traceback could keep it, and its open files, alive
            iterator.close()


def _copy_if_flat(sample: Any) -> Sample | None:
    """The fast path for a dict or a short tuple of the usual values."""
    if type(sample) is dict:
        copy = sample.copy()
    elif type(sample) is tuple and len(sample) <= len(_POSITIONS):
        copy = dict(zip(_POSITIONS, sample, strict=False))
    else:
        return None
    for key, value in copy.items():
        kind = type(value)
        if type(key) is not str:
            return None
        if kind is np.ndarray or kind is list:
            copy[key] = value.copy()
        elif kind not in _IMMUTABLE:
            if not (hasattr(kind, "detach") or issubclass(kind, np.generic)):
                return None
            copy[key] = _copy(value)
    return copy


def _copy(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_):
        return value
    if hasattr(value, "detach"):  # a PyTorch tensor, which would otherwise keep its graph or its GPU memory
        try:
            return as_array(value).copy()
        except DataError:  # the parser names the field, if it is read
            return value
    return value.copy() if hasattr(value, "copy") else value


def _fail(error: DataError) -> Sample:
    raise error


def _end(iterations: list[Iteration]) -> None:
    while iterations:
        iterations.pop().rest.close()


def _close(thread: ThreadPool | None, iterations: list[Iteration]) -> None:
    """Ends the open pass on its own thread, and then the thread."""
    if thread is None:
        iterations.clear()
    else:
        thread.submit(partial(_end, iterations))
        thread.submit(thread.close)
