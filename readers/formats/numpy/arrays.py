"""Arrays whose rows are the records: a dict of them, .npy files and .npz files."""

import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from blobflow.proto.errors import DataError, counted, named
from blobflow.proto.file_types import ZIP
from blobflow.proto.tensors import STRING, string_array
from blobflow.readers.formats.numpy.npy import array_in
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.io.mapping import check_unpacked_size, unpacked
from blobflow.readers.io.watch import Watch
from blobflow.readers.stores.store import ColumnStore, picked, reading
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, TensorList
from blobflow.runtime.memory.coercion import as_array, blob_array, blob_dtype, in_one_dtype, is_text

_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip's member: the lengths of its name and its extra field
_VERIFIED_BYTES = 1 << 22  # read at a time
_STRING_BYTES = 64  # a guess, which only sizes the transfers


@dataclass(frozen=True)
class Column:
    """One field of every record. Dense `values` may be of any dtype and strides; ragged ones are plain."""

    field: Field
    values: Array | TensorList
    text: bool

    @classmethod
    def of(cls, name: str, given: Any) -> Self:
        """Makes a column from a user's value. An array is used in place, and a list of strings or arrays is copied."""
        if isinstance(given, TensorList):
            given = list(given)
        if isinstance(given, str | bytes | bytearray | memoryview | Mapping) or not np.iterable(given):
            raise DataError(f"it is a single {type(given).__name__}, and needs a row for each record")
        if not isinstance(given, list | tuple):
            given = as_array(given)
        if isinstance(given, list | tuple) or given.dtype == STRING and given.ndim == 1:
            values, text = _from_rows(given)
        else:
            values, text = blob_array(given) if given.dtype == STRING else given, is_text(given)
        if isinstance(values, TensorList):
            dims = tuple(int(sizes[0]) if (sizes == sizes[0]).all() else None for sizes in values.shapes.T)
        else:
            dims = values.shape[1:]
        return cls(Field(name, blob_dtype(values.dtype), dims), values, text)

    @property
    def row_bytes(self) -> int:
        values = self.values.data if isinstance(self.values, TensorList) else self.values
        return values.size * (_STRING_BYTES if values.dtype == STRING else values.itemsize) // max(len(self.values), 1)


def _from_rows(rows: Any) -> tuple[Array | TensorList, bool]:
    kinds = set(map(type, rows))
    if kinds <= {bytes, str}:
        return blob_array(string_array(rows)), kinds == {str}
    if kinds <= {bool, int, float}:
        return blob_array(list(rows)), False
    arrays = []
    for i, row in enumerate(rows):
        try:
            arrays.append(blob_array(row))
        except DataError as error:
            raise named(error, f"at record {i}") from None
    first = next((i for i, array in enumerate(arrays) if array.size), 0)  # an empty list is of no type
    like = arrays[first]
    for i, array in enumerate(arrays):
        if not array.size:
            arrays[i] = np.empty(array.shape if array.ndim == like.ndim else (0, *like.shape[1:]), like.dtype)
        if arrays[i].ndim != like.ndim or (arrays[i].dtype == STRING) != (like.dtype == STRING):
            raise DataError(f"record {i} is {array.dtype} {array.shape}, and record {first} {like.dtype} {like.shape}")
    text, alike = is_text(as_array(rows[first])), in_one_dtype(arrays)
    return np.stack(alike) if len({array.shape for array in alike}) == 1 else TensorList.of(alike), text


def common_length(name: str, lengths: Mapping[str, int]) -> int:
    """Returns the number of rows that all of a data set's arrays have, or raises DataError."""
    if not lengths:
        raise DataError(f"{name} holds no arrays")
    if len(set(lengths.values())) > 1:
        raise DataError(
            f"the arrays of {name} differ in length: "
            + ", ".join(f"{key} has {counted(length, 'row')}" for key, length in lengths.items()),
            "each needs a row for every record; pick those that belong together with fields=",
        )
    return int(next(iter(lengths.values())))


class Arrays(ColumnStore):
    def __init__(
        self, name: str, arrays: Mapping[str, Any], watch: Watch | None = None, npz: ByteSource | None = None
    ) -> None:
        self.name, self.watch, self.is_live, self._npz = name, watch, watch is None, npz
        self.columns: dict[str, Column] = {}
        for key, given in arrays.items():
            with reading(f'field "{key}" of {name}'):
                self.columns[key] = Column.of(key, given)
        self._count = common_length(name, {key: len(column.values) for key, column in self.columns.items()})
        self.record_bytes = sum(column.row_bytes for column in self.columns.values())

    def __len__(self) -> int:
        return self._count

    def record(self, i: int) -> Mapping[str, Array]:
        return {
            key: column.values[i] if isinstance(column.values, TensorList) else column.values[i, ...]
            for key, column in self.columns.items()
        }

    def value(self, i: int) -> bytes:
        value = b"".join(map(bytes_of, self.record(i).values()))
        self.check_unchanged()
        return value

    def rows(self) -> Array:
        """Returns the address, stride and row size of each column with contiguous rows, for prefetching its pages."""
        arrays = [column.values for column in self.columns.values() if isinstance(column.values, np.ndarray)]
        rows = [(a.ctypes.data, a.strides[0], a[:1].nbytes) for a in arrays if a[:1].flags.c_contiguous]
        return np.array(rows, np.int64).reshape(-1, 3)

    def checksum_failures(self) -> Iterator[str]:
        """Verifies the CRCs of a .npz file, which reading its arrays in place does not."""
        if not self._npz:
            return
        with zipfile.ZipFile(self._npz.local_path()) as archive:
            for name in self.columns:
                try:
                    with archive.open(f"{name}.npy") as member:
                        while member.read(_VERIFIED_BYTES):
                            pass
                except (zipfile.BadZipFile, EOFError, zlib.error):
                    yield f'the array "{name}" is damaged: its checksum does not match'

    def mappings(self) -> list[Array]:
        """Returns the opened columns, not the whole file, which may hold other arrays."""
        arrays = [column.values for column in self.columns.values() if isinstance(column.values, np.ndarray)]
        return [array for array in arrays if array.flags.forc]


def bytes_of(array: Array) -> bytes:
    return b"\0".join(array.flat) if array.dtype == STRING else array.tobytes()


def by_field(array: Array) -> dict[str, Array]:
    """Splits a structured array into its fields. Any other array is the one field `field0`."""
    return {key: array[key] for key in array.dtype.names} if array.dtype.names else {"field0": array}


def open_npy(file: ByteSource, limit: int | None, wanted: Sequence[str]) -> Arrays:
    with file.open() as (_, watch), reading(file.name):
        arrays = by_field(array_in(watch.data))
    return Arrays(file.name, {key: arrays[key] for key in picked(file.name, arrays, wanted)}, watch)


def _check_single_archive(archive: zipfile.ZipFile, data: Array, name: str) -> None:
    """Refuses a file of several concatenated archives, of which zipfile would read only the last."""
    if min((member.header_offset for member in archive.infolist()), default=0) and ZIP.starts(data[:4].tobytes()):
        raise DataError(
            f"cannot read {name}: it holds several archives, as from several calls of np.savez on one open file",
            "save each to a file of its own, and give a glob",
        )


def open_npz(file: ByteSource, limit: int | None, wanted: Sequence[str]) -> Arrays:
    """Opens the `wanted` arrays of a .npz file: in place if they are uncompressed, or else by decompressing them."""
    with file.open() as (whole, watch):
        name, data, arrays = file.name, watch.data, {}
        try:
            with zipfile.ZipFile(whole) as archive:
                _check_single_archive(archive, data, name)
                members = {
                    m.filename.removesuffix(".npy"): m for m in archive.infolist() if m.filename.endswith(".npy")
                }
                members = {key: members[key] for key in picked(name, members, wanted)}
                check_unpacked_size(name, len(data), sum(member.file_size for member in members.values()))
                for key, member in members.items():
                    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # unpacked in one piece
                        raise DataError(f"cannot read {name}: it is not compressed as NumPy does it", "save it again")
                    with archive.open(member) as stream:
                        if member.compress_type == zipfile.ZIP_STORED:
                            lengths = _LOCAL_HEADER.unpack_from(data.data, member.header_offset)
                            start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
                            contents = data[start : start + member.file_size]
                        else:
                            contents = unpacked(stream, name, len(data))[0]
                            watch.rely_on(contents)
                    with reading(f'field "{key}" of {name}'):
                        arrays[key] = array_in(contents)
        except (zipfile.BadZipFile, NotImplementedError, RuntimeError, ValueError, struct.error) as error:
            state = "damaged or cut short" if b"PK".startswith(data[:2].tobytes()) else "not a .npz file"
            raise DataError(f"cannot read {name}: it is {state}: {error}") from None
        return Arrays(name, arrays, watch, file)
