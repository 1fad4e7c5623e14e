"""A user's Python function, applied to each record."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError, DTypeError
from blobflow.proto.tensors import DATA_TYPES, STRING, dtype_name, string_array
from blobflow.runtime.arguments import arg
from blobflow.runtime.blobs import snapshot
from blobflow.runtime.operator import Port
from blobflow.runtime.per_sample import PerSample, as_batch
from blobflow.runtime.registry import register
from blobflow.runtime.spec import UNKNOWN, Field, Kind, Spec
from blobflow.runtime.values import Array, Handle, Ragged, TensorList, Value
from blobflow.runtime.work import BadSample, Work

Function: TypeAlias = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]

_PART_ROWS = 16


class RecordFunction(Handle):
    """A function in a blob, where only Python code can put it: a net holds none. `fields` describe its results."""

    def __init__(self, function: Function, fields: Sequence[Field]) -> None:
        super().__init__()
        self.function, self.fields = function, tuple(fields)

    @property
    def spec(self) -> Spec:
        return Spec(kind=Kind.UNKNOWN, fields=self.fields, source=self)


def samples_of(names: Sequence[str], columns: Sequence[Value]) -> list[dict[str, Any]]:
    """A dict for each row. The arrays in it are copies, so the function may change them."""
    copies = [c.holding(c.data.copy()) if isinstance(c, Ragged) else c.copy() for c in columns]
    return [dict(zip(names, row, strict=True)) for row in zip(*copies, strict=True)]


def describe(results: Sequence[Any]) -> list[Field]:
    """The fields of some of a function's results. Raises BadSample."""
    first = _checked(results[0], 0, None)
    fields = []
    for name in first:
        arrays = [_array(result[name], name, 0) for result in results if isinstance(result, Mapping) and name in result]
        telling = [array for array in arrays if array.size] or arrays  # an empty list is of any type
        alike = [array for array in arrays if array.ndim == telling[0].ndim]
        dims = tuple(
            sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(a.shape for a in alike), strict=True)
        )
        dtype = np.result_type(*(a.dtype for a in telling if (a.dtype == STRING) == (telling[0].dtype == STRING)))
        fields.append(Field(name, dtype, dims))
    return fields


def _checked(result: Any, row: int, names: Any) -> Mapping[str, Any]:
    if not isinstance(result, Mapping) or not result or not all(isinstance(name, str) and name for name in result):
        given = f"a dict with the keys {list(result)}" if isinstance(result, Mapping) else type(result).__name__
        raise BadSample(row, DataError(f"map must return a dict of named fields, not {given}", "return the sample"))
    if names is not None and result.keys() != names:
        raise BadSample(row, DataError(f"map returned the fields {list(result)}, but at first {list(names)}"))
    return result


def _array(value: Any, name: str, row: int) -> Array:
    try:
        plain = type(value) is np.ndarray and value.dtype in DATA_TYPES and value.dtype != STRING
        held = value if plain else snapshot(value)
        if not isinstance(held, np.ndarray | bytes):
            raise DataError(f"it must be numbers or strings on the host, not {type(value).__name__}")
    except DataError as error:
        raise BadSample(row, DataError(f'field "{name}" from map: {error.message}', error.hint)) from None
    return string_array([held]).reshape(()) if isinstance(held, bytes) else held


def _column(field: Field, values: list[Any]) -> Value:
    """Dense where the samples have one shape, unless they are known to differ elsewhere."""
    if not (field.varies or field.dtype == STRING):
        try:
            column = np.array(values)
            if column.dtype == field.dtype and column.ndim == len(field.dims) + 1:
                return column
        except (ValueError, TypeError, RuntimeError):
            pass  # the slow way finds the row and the cause
    samples = [_as_field(field, _array(value, field.name, row), row) for row, value in enumerate(values)]
    if not samples:
        empty = np.empty((0, *(dim or 0 for dim in field.dims)), field.dtype)
        return TensorList(empty.reshape(0), np.empty((0, len(field.dims)), np.int64)) if field.varies else empty
    return TensorList.of(samples) if field.varies or len({s.shape for s in samples}) > 1 else np.stack(samples)


def _as_field(field: Field, array: Array, row: int) -> Array:
    if array.ndim == len(field.dims) and array.dtype == field.dtype:
        return array
    if array.ndim == len(field.dims) and (not array.size or STRING not in (array.dtype, field.dtype)):
        converted = array.astype(field.dtype)
        if field.dtype.kind == "f" or (converted == array).all():
            return converted
    raise BadSample(
        row,
        DataError(
            f'field "{field.name}" from map is {dtype_name(array.dtype)} of rank {array.ndim}, '
            f"but at first it was {dtype_name(field.dtype)} of rank {len(field.dims)}"
        ),
    )


@register
class Map(PerSample):
    """Calls `function(sample, rng)` on a dict of each record's inputs. `bf.stream` writes it for its `map=`."""

    inputs = (
        Port("function", kinds=(), host=True, anywhere=True),
        Port("fields", variadic=True, host=True, by_value=False, ragged=True),
    )
    outputs = (Port("results", variadic=True),)
    pure = False
    mixed = slow = True
    batched: bool = arg(default=True, doc="With 0 the inputs are one record.")

    def is_batch(self, *inputs: Spec) -> bool:
        return self.batched

    def as_batches(self, x: Value, *more: Value) -> tuple[Value, ...]:
        return x, *map(as_batch, more)

    def var_type(self, function: Spec, *fields: Spec) -> list[Spec]:
        if function.kind is not Kind.UNKNOWN or function.fields and len(function.fields) != len(self.site.outputs):
            raise DTypeError("function must be the blob that bf.stream has made for this operator")
        return [Spec(dtype=f.dtype) for f in function.fields] if function.fields else [UNKNOWN] * len(self.site.outputs)

    def infer(self, function: Spec, x: Spec, *more: Spec) -> list[Spec]:
        """Only running can tell that every record gives one shape."""
        if not (function.fields and self.batched):
            return self.var_type(function)
        return [f.batched(None if x.lod_level else x.shape[0]) if f.varies else Spec() for f in function.fields]

    def apply(self, work: Work, held: RecordFunction, *columns: Value) -> tuple[Value, ...]:
        results: list[Any] = samples_of(self.site.inputs[1:], columns)
        names, function = dict.fromkeys(field.name for field in held.fields).keys(), held.function
        states = work.draws.bits(self.salt(), 4)

        def job(rows: range) -> None:
            # Making a generator takes longer than most functions do, so one is set anew for each record.
            bits = np.random.SFC64(0)
            rng, state = np.random.Generator(bits), bits.state
            for row in rows:
                state["state"]["state"] = states[row]
                bits.state = state
                try:
                    result = results[row] = function(results[row], rng)
                except Exception as error:
                    raise BadSample(row, error) from None
                if type(result) is not dict or result.keys() != names:
                    _checked(result, row, names)

        work.each(
            job, [range(len(results))[first : first + _PART_ROWS] for first in range(0, len(results), _PART_ROWS)]
        )
        made = [_column(field, [result[field.name] for result in results]) for field in held.fields]
        return tuple(work.on(self.site.device, column) for column in made)
