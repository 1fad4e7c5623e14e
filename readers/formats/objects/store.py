"""Any Python object with `__len__` and `__getitem__`, such as a PyTorch Dataset."""

import contextlib
import numbers
import os
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, NetError
from blobflow.readers.formats.numpy.arrays import bytes_of
from blobflow.readers.processes.pool import WorkerFailed, opening_pool
from blobflow.readers.processes.worker import JobContext
from blobflow.readers.stores.store import Ids, RecordIndices, Store
from blobflow.runtime.memory.coercion import as_array, blob_array
from blobflow.runtime.threads.forks import new_lock
from blobflow.runtime.transforms.sample_context import BadRecord

# Python's time, not the bytes, is what a record costs, so a small one counts as this large when transfers are sized.
_LEAST_RECORD_BYTES = 1 << 14
_LEAST_HELD_BYTES = 1 << 12  # the same for samples that are in memory already
_SAMPLED = 64
_PLAIN_SEQUENCES = (list, tuple, range)


class Objects(Store):
    """A store over a user's indexable object. Unless `concurrent`, one thread at a time calls its `__getitem__`.

    If the stream has a pool of processes, only those call it.
    """

    is_live = True
    has_keys = False

    def __init__(self, source: Any, concurrent: bool = False) -> None:
        self.name, self._source = f"the {type(source).__name__}", source
        self.recount()
        classes = getattr(source, "classes", ())
        self.classes = list(classes) if isinstance(classes, list | tuple) else ()
        self.lock: Any = contextlib.nullcontext() if concurrent else new_lock()
        self.record_bytes = 0  # of the largest that was peeked at
        self.fetches_batches = _fetches_batches(source)
        self._peek_seconds: list[float] = []
        self._is_plain = type(source) in _PLAIN_SEQUENCES
        self.pool = None if self._is_plain else opening_pool.get()
        if self.pool:
            self.is_seeded, self._peek_job = True, self.pool.add(self._peek)

    def recount(self) -> None:
        try:
            self._count = len(self._source)
        except Exception as error:
            raise DataError(f"{self.name} has no length: {explained(error)}") from error

    def __len__(self) -> int:
        return self._count

    def ranges(self, ids: Ids) -> RecordIndices:
        least = _LEAST_HELD_BYTES if self._is_plain else _LEAST_RECORD_BYTES
        return RecordIndices(ids, np.full(len(ids), max(self.record_bytes, least)))

    def record(self, i: int) -> Mapping[str, Any]:
        start = time.perf_counter()
        sample = self._peek(i, None) if self.pool is None else self._peek_in_pool(i)
        if len(self._peek_seconds) < _SAMPLED:
            self._peek_seconds.append(time.perf_counter() - start)
            self.record_seconds = float(np.median(self._peek_seconds))
        return sample

    def _peek(self, i: int, context: JobContext | None) -> Mapping[str, Any]:
        if context:
            context.begin(0, seed=i)
        with self.lock:
            return flattened(self.fetch(i))

    def _peek_in_pool(self, i: int) -> Mapping[str, Any]:
        assert self.pool
        try:
            return self.pool.submit(self._peek_job, i, lambda row: self.source(i)).result()  # type: ignore[no-any-return]
        except BadRecord as bad:
            raise DataError(bad.reason) from bad.error.__cause__
        except WorkerFailed as failure:  # the record is not known to be bad, so this must not pass for a DataError
            raise NetError(failure.message) from None

    def fetch_batch(self, ids: list[int]) -> list[Any] | None:
        """Returns the samples that `__getitems__` gives, or None if it fails or gives something else.

        The caller then fetches them one by one, which finds the record at fault.
        """
        try:
            samples = self._source.__getitems__(ids)
        except Exception:
            return None
        return samples if type(samples) is list and len(samples) == len(ids) else None

    def held(self, ids: list[int]) -> list[Any]:
        """Returns these samples if fetching runs no code of the user's, so that none can change another. Else []."""
        with contextlib.suppress(LookupError):  # `fetch` names the record
            if self._is_plain:
                return list(map(self._source.__getitem__, ids))
        return []

    def fetch(self, i: int) -> Any:
        """Returns sample `i` as the object gives it. The caller must hold `lock`."""
        try:
            return self._source[i]
        except Exception as error:
            raise DataError(f"__getitem__ raised {explained(error)}") from error

    def value(self, i: int) -> bytes:
        parts = []
        with contextlib.suppress(DataError):
            for value in self.record(i).values():
                parts.append(bytes_of(blob_array(value)))
        return b"".join(parts)

    def fingerprint(self) -> str:
        """Hashes the contents of a plain sequence only, since any other object may augment its samples at random."""
        if self._is_plain:
            return super().fingerprint()
        return self.digest([self.name.encode(), repr(self.classes).encode()])

    def structure(self) -> str:
        return self.digest(_selection_of(self._source))


def _fetches_batches(source: Any) -> bool:
    """Whether the object has a `__getitems__` that is worth calling, and that no subclass's `__getitem__` outdates."""
    for kind in type(source).__mro__:
        if "__getitems__" in vars(kind):
            is_subset = kind.__name__ == "Subset" and kind.__module__.startswith("torch.")
            return _fetches_batches(source.dataset) if is_subset else callable(source.__getitems__)
        if "__getitem__" in vars(kind):
            break
    return False


def _selection_of(source: Any) -> Iterator[bytes]:
    """Yields bytes that identify which records a PyTorch data set holds, without loading any."""
    kinds = {kind.__name__ for kind in type(source).__mro__ if kind.__module__.startswith(("torch.", "torchvision."))}
    yield type(source).__name__.encode()
    if "Subset" in kinds:
        yield np.asarray(as_array(source.indices), np.int64).tobytes()
        yield from _selection_of(source.dataset)
    elif kinds & {"ConcatDataset", "StackDataset"}:
        for part in source.datasets.values() if isinstance(source.datasets, Mapping) else source.datasets:
            yield b"%d" % len(part)
            yield from _selection_of(part)
    elif "TensorDataset" in kinds:
        for tensor in source.tensors:
            yield from (repr(row.reshape(-1)[:_SAMPLED].tolist()).encode() for row in _spread(tensor))
    elif "DatasetFolder" in kinds:
        yield from (repr((os.path.basename(path), label)).encode() for path, label, *_ in _spread(source.samples))


def _spread(items: Any) -> Any:
    return items[:: max(1, len(items) // _SAMPLED)]


def explained(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    return f"{type(error).__name__}: {error}" + "".join(f" ({f.filename}, line {f.lineno})" for f in frames[-1:])


def _parts(value: Any, outermost: bool) -> Mapping[Any, Any] | None:
    """Returns a dict's or tuple's members, or None for a leaf. A list or inner tuple of scalars is a leaf."""
    kind = type(value)
    if kind is np.ndarray or kind is int:
        return None
    if kind is dict or kind is not tuple and isinstance(value, Mapping):
        return value  # type: ignore[no-any-return]
    if not isinstance(value, tuple | list):
        return None
    if kind is not tuple and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if outermost and (isinstance(value, tuple) or not _is_one_array(value)):
        return {f"field{i}": item for i, item in enumerate(value)}
    return None


def _is_one_array(items: list[Any]) -> bool:
    return any(all(isinstance(item, kind) for item in items) for kind in (numbers.Number, str, bytes))


def flattened(sample: Any) -> dict[str, Any]:
    """A sample's values by name. What is nested gets a dotted name."""
    return dict(_flattened(sample, ""))


def _flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    parts = _parts(value, not name)
    if parts is None:
        yield name or "field0", value
        return
    for key, part in parts.items():
        yield from _flattened(part, f"{name}.{key}" if name else str(key))
