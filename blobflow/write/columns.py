"""A user's records and batches as the columns that a writer stores, checked against its fields."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, counted, listed, named
from blobflow.proto.tensors import STRING, dtype_name, string_array
from blobflow.readers.formats.numpy.arrays import Column
from blobflow.readers.formats.objects.python_samples import PythonSampleFormat
from blobflow.readers.formats.objects.store import Objects
from blobflow.readers.formats.parsing.base import Fields
from blobflow.readers.formats.parsing.named import narrowed
from blobflow.runtime.devices import CPU, gpu_holding, move
from blobflow.runtime.ir.dims import shapes_conflict, show
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, LoDTensor, Ragged, TensorList
from blobflow.runtime.memory.blobs import snapshot
from blobflow.runtime.memory.coercion import as_array, blob_array, is_text

_SAMPLES = PythonSampleFormat(Objects(()))  # converts values by the same rules as streaming does
_INTEGERS = {np.dtype(kind): np.iinfo(kind) for kind in (np.int8, np.int16, np.int32, np.int64)}


def on_host(value: Any) -> Any:
    if isinstance(value, Ragged):
        return value.holding(as_array(on_host(value.data)))
    return move(snapshot(value), CPU) if not hasattr(value, "detach") and gpu_holding(value) else value


def describe_value(name: str, value: Any) -> tuple[Field, bool]:
    """Returns the Field that one record's value implies, and whether the value is text."""
    if isinstance(value, LoDTensor):
        column = column_of(name, value)
        return column.field, column.text
    value = on_host(value)
    field = _SAMPLES.described(name, value)
    untold = isinstance(value, list | tuple) and 0 in field.dims
    return replace(field, dtype=None) if untold else field, is_text(as_array(value))


def _of_one_record(value: Any) -> Any:
    value = on_host(value)
    return _sequences(value)[0] if isinstance(value, LoDTensor) and len(value) == 1 else value


def column_of(name: str, value: Any) -> Column:
    """Converts one value of a batch to a Column, whose Field shows which dimensions are ragged."""
    value = on_host(value)
    try:
        if isinstance(value, LoDTensor):
            field = Field(name, None, (None,) * len(value.lod) + value.data.shape[1:], lod_level=len(value.lod))
            value = _sequences(value)
        elif isinstance(value, TensorList):
            field = Field(name, None, (None,) * value.shapes.shape[1])
        else:
            column = Column.of(name, value)
            dense = isinstance(column.values, np.ndarray)
            return replace(column, values=blob_array(column.values)) if dense else column
        data = blob_array(value.data)
    except DataError as error:
        raise named(error, f'field "{name}"') from None
    return Column(replace(field, dtype=data.dtype), value.holding(data), is_text(value.data))


def _sequences(tensor: LoDTensor) -> TensorList:
    """Converts a LoD tensor to a tensor for each sequence. A sequence's subsequences must be equally long."""
    bounds, sizes = tensor.lod[0], [np.diff(tensor.lod[0])]
    for level in tensor.lod[1:]:
        parts, bounds = np.diff(bounds), level[bounds]
        sizes.append(np.diff(bounds) // np.maximum(parts, 1))
        if not np.array_equal(np.diff(level), sizes[-1].repeat(parts)):
            raise DataError("a sequence has parts of different lengths, which one tensor cannot hold")
    rows = [np.full(len(tensor), dim) for dim in tensor.data.shape[1:]]
    return TensorList(tensor.data.reshape(-1), np.stack([*sizes, *rows], axis=1))


def check_names(given: Collection[str], fields: Fields) -> None:
    names = [field.name for field in fields]
    if set(given) - set(names) or any(field.name not in given and field.default is None for field in fields):
        raise DataError(f"it has the fields {listed(given)}, but the database has {listed(names)}")


def record_value(values: Mapping[str, Any], field: Field, declared: Collection[str]) -> Array:
    """Returns a record's value for `field`, converted and checked, or the field's default.

    `declared` names the fields whose dtype the user has stated. Only those convert floats of another dtype.
    """
    with _fitting(field):
        given = field.name in values
        array = _SAMPLES.decode(_of_one_record(values[field.name]), field) if given else _SAMPLES.absent(field)
    assert array is not None
    if array.shape == (0,) and None in field.dims:  # an empty list fits any rank
        array = array.reshape([dim or 0 for dim in field.dims])
    if shapes_conflict(array.shape, field.dims):
        raise _misfit(array.shape, field)
    return _converted(array, field, declared)


def batch_column(column: Column | None, rows: int, field: Field, declared: Collection[str]) -> Array | TensorList:
    if column is None:
        default = record_value({}, field, declared)
        return np.broadcast_to(default, (rows, *default.shape))
    values = column.values
    if isinstance(values, np.ndarray):
        if shapes_conflict(values.shape[1:], field.dims):
            raise _misfit(values.shape[1:], field)
        return _converted(values, field, declared)
    if values.shapes.shape[1] != len(field.dims):
        raise _misfit(values[0].shape, field)
    sizes = np.array([-1 if dim is None else dim for dim in field.dims], np.int64)
    for row in np.flatnonzero(((values.shapes != sizes) & (sizes >= 0)).any(axis=1)).tolist():
        raise _misfit(values[row].shape, field, f" in row {row}")
    if (values.shapes < 0).any() or values.data.shape != (values.offsets[-1],):
        raise DataError(f'field "{field.name}" has {values.data.size} values, which its shapes do not add up to')
    return values.holding(_converted(values.data, field, declared))


def row_count(columns: Mapping[str, Column]) -> int:
    lengths = {name: len(column.values) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {counted(length, 'row')}" for name, length in lengths.items())
        raise DataError(f"its fields differ in length: {found}")
    return max(lengths.values(), default=0)


def _converted(array: Array, field: Field, declared: Collection[str]) -> Array:
    if array.dtype == field.dtype:
        return array
    if not array.size or field.dtype.kind == "f" and field.name in declared and array.dtype != STRING:
        with _fitting(field):
            return array.astype(field.dtype)
    if (array := narrowed(array, field)).dtype != field.dtype:
        raise DataError(
            f'field "{field.name}" has dtype {dtype_name(array.dtype)}, not {dtype_name(field.dtype)}',
            "a field has one dtype: the first record's, or the one in fields=",
        )
    return array


@contextlib.contextmanager
def _fitting(field: Field) -> Iterator[None]:
    try:
        with np.errstate(over="raise"):
            yield
    except FloatingPointError:
        raise DataError(f'field "{field.name}" holds a number that does not fit {field.dtype}') from None


def _misfit(shape: Sequence[int], field: Field, where: str = "") -> DataError:
    hint = "even a ragged field has one rank"
    if len(shape) == len(field.dims):
        dims = [dim if dim == size else -1 for dim, size in zip(field.dims, shape, strict=True)]
        hint = f'if its size varies, declare it ragged in fields=: {{"name": "{field.name}", "dims": {dims}}}'
    return DataError(f'field "{field.name}" has shape {show(tuple(shape))}{where}, not {show(field.dims)}', hint)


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
