"""Any Python object with `__len__` and `__getitem__`, such as a PyTorch Dataset."""

import contextlib
import numbers
import os
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.formats.numpy.arrays import bytes_of
from blobflow.readers.stores.store import Ids, RecordIndices, Store
from blobflow.runtime.memory.coercion import as_array, blob_array
from blobflow.runtime.threads.forks import new_lock

# Python's time, not the bytes, is what a record costs, so a small one counts as this large when transfers are sized.
_LEAST_RECORD_BYTES = 1 << 14
_SAMPLED = 64


class Objects(Store):
    """A store over a user's indexable object. Unless `concurrent`, one thread at a time calls its `__getitem__`."""

    is_live = True
    has_keys = False

    def __init__(self, source: Any, concurrent: bool = False) -> None:
        self.name, self._source = f"the {type(source).__name__}", source
        self.recount()
        classes = getattr(source, "classes", ())
        self.classes = list(classes) if isinstance(classes, list | tuple) else ()
        self.lock: Any = contextlib.nullcontext() if concurrent else new_lock()
        self.record_bytes = 0  # of the largest that was peeked at

    def recount(self) -> None:
        try:
            self._count = len(self._source)
        except Exception as error:
            raise DataError(f"{self.name} has no length: {_explained(error)}") from error

    def __len__(self) -> int:
        return self._count

    def ranges(self, ids: Ids) -> RecordIndices:
        return RecordIndices(ids, np.full(len(ids), max(self.record_bytes, _LEAST_RECORD_BYTES)))

    def record(self, i: int) -> Mapping[str, Any]:
        with self.lock:
            return flattened(self.fetch(i))

    def fetch(self, i: int) -> Any:
        """Returns sample `i` as the object gives it. The caller must hold `lock`."""
        try:
            return self._source[i]
        except Exception as error:
            raise DataError(f"__getitem__ raised {_explained(error)}") from error

    def value(self, i: int) -> bytes:
        parts = []
        with contextlib.suppress(DataError):
            for value in self.record(i).values():
                parts.append(bytes_of(blob_array(value)))
        return b"".join(parts)

    def fingerprint(self) -> str:
        """Hashes the contents of a plain sequence only, since any other object may augment its samples at random."""
        if type(self._source) in (list, tuple, range):
            return super().fingerprint()
        return self.digest([self.name.encode(), repr(self.classes).encode()])

    def structure(self) -> str:
        return self.digest(_selection_of(self._source))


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


def _explained(error: Exception) -> str:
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
