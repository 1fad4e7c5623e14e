"""Buffers the single records that a writer is given, to serialize them as one batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.proto.tensors import STRING, string_array
from blobflow.readers.formats.parsing.base import Fields
from blobflow.runtime.ir.dims import shapes_conflict
from blobflow.runtime.ir.values import Array, TensorList

_INTEGERS = {np.dtype(kind): np.iinfo(kind) for kind in (np.int8, np.int16, np.int32, np.int64)}


class RecordBuffer:
    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        # For each field: its name, dtype and dims, and the range of Python integers that it stores unconverted.
        self._slots = [
            (f.name, f.dtype, f.dims, range(i.min, i.max + 1) if (i := _INTEGERS.get(f.dtype)) and not f.dims else ())
            for f in fields
        ]
        self._items: list[Any] = []  # flat: for each record and field, its bytes or list of strings, then its shape
        self.count = self.bytes = 0

    def add_unconverted(self, record: Any) -> bool:
        """The fast path for a dict whose values need no conversion. Returns False, and adds nothing, for any other."""
        if type(record) is not dict or len(record) != len(self._slots):
            return False
        items: list[Any] = []
        size = 0
        for name, dtype, dims, integers in self._slots:
            value: Any = record.get(name)
            kind, shape = type(value), ()
            if kind is np.ndarray and value.dtype == dtype and not dtype.hasobject:
                if (shape := value.shape) != dims and shapes_conflict(shape, dims):
                    return False
                value = value.tobytes()
            elif (kind is int or kind is dtype.type) and integers and int(value) in integers:
                value = int(value).to_bytes(dtype.itemsize, "little", signed=True)
            elif kind is dtype.type and not dims:
                value = value.tobytes()
            elif kind is bytes and dtype.hasobject and not dims:
                size, value = size + len(value), [value]
            else:
                return False
            size += len(value)
            items += value, shape
        self._items += items
        self.count += 1
        self.bytes += size
        return True

    def add(self, arrays: Sequence[Array]) -> None:
        """Adds a record whose arrays have already been checked against the fields."""
        values: list[Any] = [array.ravel().tolist() if array.dtype == STRING else array.tobytes() for array in arrays]
        self._items += [item for value, array in zip(values, arrays, strict=True) for item in (value, array.shape)]
        self.count += 1
        self.bytes += sum(len(value) if type(value) is bytes else sum(map(len, value)) for value in values)

    def take(self) -> list[Array | TensorList]:
        items, step = self._items, 2 * len(self._fields)
        self._items, self.count, self.bytes = [], 0, 0
        columns: list[Array | TensorList] = []
        for i, field in enumerate(self._fields):
            values, shapes = items[2 * i :: step], items[2 * i + 1 :: step]
            if field.dtype == STRING:
                data = string_array([string for strings in values for string in strings])
            else:
                data = np.frombuffer(b"".join(values), field.dtype)
            columns.append(
                TensorList(data, np.array(shapes)) if field.varies else data.reshape(len(values), *shapes[0])
            )
        return columns
