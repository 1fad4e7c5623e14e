"""Arrays that read their rows when they are sliced, such as HDF5's and Zarr's, and HDF5 files. It needs no pyarrow."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.numpy.arrays import Column, by_field, bytes_of, common_length
from blobflow.readers.formats.tables.cells import Cells, Decoded
from blobflow.readers.formats.tables.scratch import drop_pages
from blobflow.readers.formats.tables.table import FILE_SUFFIX, Damaged, Leaf, Table, digest_of_file
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.io.mapping import ArrayFile
from blobflow.readers.stores.store import Store, picked, reading
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import TensorList
from blobflow.runtime.memory.coercion import as_array, blob_array, blob_dtype, is_text
from blobflow.runtime.threads.forks import new_lock

_GROUP_BYTES, _MOST_GROUP_BYTES = 1 << 19, 1 << 30
_SAMPLED_ROWS = 64
_MOST_OPEN_FILES = 8


def is_lazy(value: Any) -> bool:
    """Whether a value is like a NumPy array, but does not have its elements in memory."""
    kind = type(value)
    is_array = all(hasattr(kind, name) for name in ("__array__", "__getitem__"))
    is_loaded = any(hasattr(kind, name) for name in ("__array_interface__", "__dlpack__", "iloc"))
    return (
        is_array and not is_loaded and isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape")
    )


def flattened(group: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays in a mapping, and as "a/b" those in the HDF5 groups within it."""
    found: dict[str, Any] = {}
    for key in group:
        value = group[key]
        if hasattr(value, "visititems"):
            found |= {f"{key}/{name}": item for name, item in _datasets(value).items()}
        else:
            found[key] = value
    return found


def _datasets(group: Any) -> dict[str, Any]:
    """The arrays at any depth of an HDF5 group, by their paths. Links to other files are not followed."""
    found: dict[str, Any] = {}
    group.visititems(lambda name, item: found.update({name: item} if is_lazy(item) else {}))
    return found


class LazyArrays(Table):
    """Arrays of which some are lazy, each with a row for every record. One thread at a time slices them."""

    def __init__(self, name: str, arrays: Mapping[str, Any], wanted: Sequence[str], file: ByteSource) -> None:
        self.name, self.file, self._lock = name, file, new_lock()
        members = {
            (f"{key}.{member}" if key and member else key or member or "field0"): (key, member)
            for key, array in arrays.items()
            for member in (array.dtype.names if is_lazy(array) and array.dtype.names else [""])
        }
        self._arrays: dict[str, Any] = {}
        leaves: dict[str, Leaf] = {}
        self._bytes: dict[str, int] = {}
        stems = [name if name in members else name.removesuffix(FILE_SUFFIX) for name in wanted]
        for field in picked(name, members, stems):
            key, member = members[field]
            with reading(f'field "{field}" of {name}'):
                leaves[field] = leaf = self._added(field, key, member, arrays[key])
            if leaf.is_text and not leaf.field.dims:
                derived = Field(field + FILE_SUFFIX, STRING, ())
                leaves.setdefault(derived.name, Leaf(derived, leaf.path, is_listed=False, role="file"))
        lengths = {key: array.shape[0] if is_lazy(array) else len(array) for key, array in self._arrays.items()}
        self.leaves, count = leaves, common_length(name, lengths)
        self.groups = np.append(np.arange(0, count, self._group_rows()), count)

    def _added(self, name: str, key: str, member: str, array: Any) -> Leaf:
        if not is_lazy(array):
            column = Column.of(name, array)
            self._arrays[key], self._bytes[name] = column.values, column.row_bytes
            return Leaf(column.field, (key, ""), column.text)
        if not array.shape:
            raise DataError("it is a single value, and needs a row for each record", "pick the others with fields=")
        self._arrays[key] = array
        dtype = array.dtype[member] if member else array.dtype
        dims, inner = (*array.shape[1:], *dtype.shape), (dtype.base.metadata or {}).get("vlen")
        if isinstance(inner, np.dtype):  # HDF5's arrays of variable length
            field = Field(name, blob_dtype(inner), (*dims, None))
        else:
            field = Field(name, blob_dtype(dtype.base), dims)
        leaf = Leaf(field, (key, member), inner is str or dtype.base.kind in "UT")
        self._bytes[name] = leaf.least_bytes
        if (field.varies or field.dtype == STRING) and array.shape[0]:
            sample = self._rows(array, leaf, 0, _SAMPLED_ROWS)
            cells = _cells_of(sample, leaf)
            self._bytes[name] += (0 if cells.values is None else cells.values.nbytes) // cells.rows
            leaf = Leaf(field, leaf.path, leaf.is_text or is_text(sample))
        return leaf

    def _group_rows(self) -> int:
        """A row group is whole chunks of the widest array, so that each of those is unpacked once."""
        row_bytes = max(1, sum(self._bytes.values()))
        widest = self._arrays[self.leaves[max(self._bytes, key=self._bytes.__getitem__)].path[0]]
        chunk = (getattr(widest, "chunks", None) or (1,))[0]
        chunk = max(1, min(max(chunk) if isinstance(chunk, tuple) else chunk, _MOST_GROUP_BYTES // row_bytes))
        return int(chunk * max(1, _GROUP_BYTES // (chunk * row_bytes)))

    def row_bytes(self, leaves: Sequence[Leaf]) -> int:
        return sum(self._bytes.get(leaf.field.name, leaf.least_bytes) for leaf in leaves)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Mapping[str, Any]]:
        with self._lock:
            yield self._arrays

    def _rows(self, array: Any, leaf: Leaf, start: int, stop: int) -> Any:
        if isinstance(array, TensorList):
            return array.part(start, min(stop, len(array)))
        try:
            rows = as_array(array[start:stop])
        except DataError as error:
            raise Damaged(f'field "{leaf.field.name}": {error.message}') from None
        except (OSError, ValueError, RuntimeError) as error:
            raise Damaged(f'field "{leaf.field.name}" cannot be read: {error}') from None
        return by_field(rows)[leaf.path[1]] if leaf.path[1] else rows

    def _sliced(self, leaves: Sequence[Leaf | None], start: int, stop: int) -> list[Any]:
        with self.opened() as arrays:
            return [leaf and self._rows(arrays[leaf.path[0]], leaf, start, stop) for leaf in leaves]

    def read(self, group: int, fields: Sequence[Field], rows: int) -> Iterator[Decoded]:
        leaves = [self.leaves.get(field.name) for field in fields]
        start, stop = self.groups[group : group + 2].tolist()
        columns = self._sliced(leaves, start, stop)
        for first in range(0, stop - start, rows):
            last = min(first + rows, stop - start)
            parts = [
                c if c is None else c.part(first, last) if isinstance(c, TensorList) else c[first:last] for c in columns
            ]
            pairs = zip(parts, leaves, strict=True)
            yield Decoded([_cells_of(part, leaf) if leaf else Cells.missing(last - first) for part, leaf in pairs])

    def value(self, i: int) -> bytes:
        parts = (
            part.data if isinstance(part, TensorList) else part for part in self._sliced(self.leaves_for(()), i, i + 1)
        )
        rows = (part[0] if part.shape == (1,) and isinstance(part[0], np.ndarray) else part for part in parts)
        return b"".join(bytes_of(blob_array(row) if row.dtype == STRING else row) for row in rows)

    def fingerprint(self) -> str:
        """It is that of the same arrays in memory."""
        return super().fingerprint() if self.known_by_type or self.watch else self._by_records

    @cached_property
    def _by_records(self) -> str:
        return self.digest(Store.sample_digest(self, number, i) for number, i in enumerate(self.sample().tolist()))


def _cells_of(rows: Any, leaf: Leaf) -> Cells:
    if leaf.field.varies and not isinstance(rows, TensorList):
        if rows.ndim != 1:
            raise Damaged(f'field "{leaf.field.name}" has several arrays of variable length in a row')
        rows = TensorList.of(rows.tolist())
    if isinstance(rows, TensorList):
        cells, flat = Cells(len(rows), shape=list(rows.shapes.T), offsets=rows.offsets), rows.data
    else:
        cells, flat = Cells(len(rows), shape=list(rows.shape[1:])), rows.reshape(-1)
    if leaf.field.dtype == STRING:
        strings = blob_array(flat)
        if len(strings) and strings.dtype != STRING:
            raise Damaged(f'field "{leaf.field.name}" holds objects that are not strings')
        cells.set_strings(strings.tolist())
    else:
        cells.values = flat
    return replace(Cells.missing(cells.rows), paths=cells) if leaf.role == "file" else cells


class _OpenArrays(dict[str, Any]):
    """An open HDF5 file's arrays, each of which is looked up once. The file is closed when this is dropped."""

    def __init__(self, root: Any) -> None:
        self.root = root
        weakref.finalize(self, root.close)

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self.root[name])


_kept_open = weakref.WeakKeyDictionary[Table, _OpenArrays]()  # the latest to be opened


class Hdf5File(LazyArrays):
    def __init__(self, file: ByteSource, wanted: Sequence[str], h5py: Any) -> None:
        self.name, self._h5py = file.name, h5py
        with file.open() as (_, self.watch):  # mapped, so that a shard needs no descriptor and outlasts its path
            self._data = self.watch.data
        with self.opened() as found:
            arrays = {name: item for name, item in _datasets(found.root).items() if item.shape or name in wanted}
            super().__init__(file.name, arrays, wanted, file)
            for name in (name for name, item in self._arrays.items() if item.is_virtual or item.external):
                raise DataError(
                    f'"{name}" of {file.name} keeps its data in other files',
                    "open it with h5py, and give bf.stream that",
                )
        self._arrays, self.digest_of_rows = {}, digest_of_file(self._data)

    @contextlib.contextmanager
    def opened(self) -> Iterator[_OpenArrays]:
        """Opening takes longer than reading a row group, so a few files stay open. Each holds some megabytes."""
        try:
            if (arrays := _kept_open.get(self)) is None:
                arrays = _kept_open[self] = _OpenArrays(self._h5py.File(ArrayFile(self._data), "r"))
                for earlier in _kept_open.keyrefs()[:-_MOST_OPEN_FILES]:
                    if (table := earlier()) is not None:
                        _kept_open.pop(table, None)
            yield arrays
        except (OSError, KeyError, RuntimeError, OverflowError) as error:
            self.check_unchanged()
            raise DataError(f"cannot read {self.name}: it is damaged or cut short: {error}") from None
        finally:
            drop_pages(self._data)
