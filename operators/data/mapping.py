"""A user's Python function, applied to each record."""

import contextlib
import copy
import ctypes
import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError, DTypeError
from blobflow.proto.tensors import STRING, dtype_name
from blobflow.readers.batch import no_rows
from blobflow.readers.formats.objects.python_samples import shaped_if_empty
from blobflow.readers.processes.pool import name_row, opening_pool, results_by_row
from blobflow.readers.processes.seeding import record_seeds
from blobflow.readers.processes.worker import JobContext
from blobflow.runtime.devices import CPU, gpu_holding
from blobflow.runtime.ir.spec import UNKNOWN, DType, Field, Kind, Spec
from blobflow.runtime.ir.values import Array, Checked, Handle, Ragged, TensorList
from blobflow.runtime.memory.coercion import as_array, blob_array, exact_cast
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Port
from blobflow.runtime.op.cost import uncounted
from blobflow.runtime.op.registry import register
from blobflow.runtime.threads.waiting import check_cancelled
from blobflow.runtime.transforms.per_sample import PerSample, as_batch
from blobflow.runtime.transforms.sample_context import BadRecord, SampleContext

Function: TypeAlias = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]
Columns: TypeAlias = Sequence[Checked]

_PART_ROWS, _PART_BYTES = 64, 1 << 19  # the most that a thread processes at a time
_QUICK_SECONDS = 10e-6  # per record; below this, threads lose more to GIL contention than they gain


class RecordFunction(Handle):
    """A blob that holds a Python function, since a serialized net cannot. `fields` describe its results."""

    def __init__(self, function: Function, fields: Sequence[Field]) -> None:
        super().__init__()
        self.function, self.fields = function, tuple(fields)
        self._names, self._threads = dict.fromkeys(field.name for field in fields).keys(), threading.local()
        self.is_quick = False  # whether the latest calls took less than _QUICK_SECONDS each
        self.pool = opening_pool.get()  # if the stream has one, only its processes call the function
        self.job = self.pool.add(self._columns_in_worker) if self.pool else 0

    @property
    def spec(self) -> Spec:
        return Spec(kind=Kind.UNKNOWN, fields=self.fields, source=self)

    def _columns_in_worker(self, request: tuple[Any, ...], context: JobContext) -> list[Checked]:
        names, columns, states, seeds = request
        samples = samples_of(names, columns)
        dense = _dense_columns(self.fields, len(samples), context.allocate)
        return self.columns(samples, states, dense, lambda row: context.begin(row, seeds[row]))

    def columns(
        self, samples: list[dict[str, Any]], states: Array, dense: Columns, begin: Callable[[int], None] | None = None
    ) -> list[Checked]:
        """Calls the function on each sample, with an RNG set to the sample's row of `states`. Raises BadRecord.

        Returns for each field its column of `dense`, now filled, or where that is None an array for each result.
        """
        if not hasattr(self._threads, "rng"):
            self._threads.rng = _ReusedRng()
        function, names, is_quick, start = self.function, self._names, self.is_quick, time.thread_time()
        rng, memory = self._threads.rng.generator, self._threads.rng.memory
        slots = list(map(_Slot.of, self.fields, dense))
        for row, sample, state in zip(itertools.count(), samples, _ReusedRng.packed(states)):
            if not is_quick:
                check_cancelled()
            if begin:
                begin(row)
            memory[:] = state
            try:
                result = function(sample, rng)
            except Exception as error:
                raise BadRecord(row, error) from None
            if type(result) is not dict or result.keys() != names:
                _checked(result, row, names)
            for name, out, dtype, dims, scalar, others in slots:
                kind = type(value := result[name])
                if kind is scalar or (kind is np.ndarray and value.shape == dims and value.dtype == dtype):
                    out[row] = value
                else:
                    others[row] = detached(value)
        self.is_quick = time.thread_time() - start < _QUICK_SECONDS * len(samples)
        return list(map(_completed, self.fields, slots))


class _ReusedRng:
    """A generator that a thread sets anew for each record, since making one takes longer than most functions do.

    Even its `state` property takes as long as a small function, so the state is assigned to `memory[:]` as bytes.
    """

    def __init__(self) -> None:
        self.generator = np.random.Generator(bits := np.random.SFC64(0))
        (expected,) = self.packed(bits.state["state"]["state"][None])
        memory = memoryview((ctypes.c_char * len(expected)).from_address(bits.ctypes.state_address)).cast("B")
        self.memory = memory if memory == expected else self  # another NumPy may lay its state out otherwise

    @staticmethod
    def packed(states: Array) -> list[bytes]:
        """Returns each row's four words as bytes, and then zeros, which say that no half of a word is left over."""
        words = np.zeros((len(states), 5), np.uint64)
        words[:, :4] = states
        return words.view("V40").reshape(-1).tolist()  # type: ignore[no-any-return]

    def __setitem__(self, everything: slice, packed: bytes) -> None:
        bits = self.generator.bit_generator
        bits.state = {**bits.state, "state": {"state": np.frombuffer(packed, np.uint64, 4)}, "has_uint32": 0}


class _Slot(NamedTuple):
    """Where a field's results go: straight into `out` if they have its type, and else by row into `others`."""

    name: str
    out: Any
    dtype: DType
    dims: tuple[int | None, ...] | None
    scalar: type | None
    others: dict[int, Any]

    @classmethod
    def of(cls, field: Field, out: Array | None) -> Self:
        dims = None if out is None else field.dims
        return cls(field.name, out, field.dtype, dims, field.dtype.type if dims == () else None, {})


def detached(value: Any) -> Any:
    """Copies a result, since the function may reuse the same array, list or tensor for the next record."""
    if type(value) is np.ndarray or type(value) is list:
        return value.copy()
    return value.clone() if hasattr(value, "clone") else value


def samples_of(names: Sequence[str], columns: Sequence[Checked], rows: slice = slice(None)) -> list[dict[str, Any]]:
    """A dict for each row. The arrays in it are copies, so the function may change them."""
    copies = [
        [copy.deepcopy(column[row]) for row in range(len(column))[rows]]
        if isinstance(column, Ragged)
        else column[rows].copy()
        for column in columns
    ]
    return list(map(dict, map(zip, itertools.repeat(names), zip(*copies, strict=True))))


def describe(results: Sequence[Any]) -> list[Field]:
    """Infers the fields from a sample of a function's results. Raises BadRecord."""
    first = _checked(results[0], 0, None)
    fields = []
    for name in first:
        arrays = [_array(result[name], name, 0) for result in results if isinstance(result, Mapping) and name in result]
        telling = [array for array in arrays if array.size] or arrays  # an empty list is of any type
        rank = max(array.ndim for array in arrays) if telling is arrays else telling[0].ndim
        shapes = [array.shape for array in arrays if array.ndim == rank]
        if rank > 1 and any(array.shape == (0,) for array in arrays):  # such as an image without boxes
            shapes.append((0, *shapes[0][1:]))
        dims = tuple(sizes[0] or None if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
        dtype = np.result_type(*(a.dtype for a in telling if (a.dtype == STRING) == (telling[0].dtype == STRING)))
        fields.append(Field(name, dtype, dims))
    return fields


def _checked(result: Any, row: int, names: Any) -> Mapping[str, Any]:
    if not isinstance(result, Mapping) or not result or not all(isinstance(name, str) and name for name in result):
        given = f"a dict with the keys {list(result)}" if isinstance(result, Mapping) else type(result).__name__
        raise BadRecord(row, DataError(f"map must return a dict of named fields, not {given}", "return the sample"))
    if names is not None and result.keys() != names:
        raise BadRecord(row, DataError(f"map returned the fields {list(result)}, but at first {list(names)}"))
    return result


def _array(value: Any, name: str, row: int) -> Array:
    try:
        if isinstance(value, Ragged) or gpu_holding(value):
            raise DataError(f"it must be numbers or strings on the host, not {type(value).__name__}")
        return blob_array(value)
    except DataError as error:
        raise BadRecord(row, DataError(f'field "{name}" from map: {error.message}', error.hint)) from None


def _dense_columns(fields: Sequence[Field], rows: int, empty: Callable[[Any, Any], Array]) -> list[Array | None]:
    """Allocates a column for each field of numbers that has one shape, and gives None for any other."""
    return [None if f.varies or f.dtype == STRING else empty((rows, *f.dims), f.dtype) for f in fields]


def _completed(field: Field, slot: _Slot) -> Array | list[Array]:
    """Converts the results that did not have the field's type. Without a column, it returns an array for each."""
    out, values = slot.out, list(slot.others.values())
    if out is None:
        return [_fitted(field, value, row) for row, value in slot.others.items()]
    if len(values) == len(out) > 0 and type(values[0]) is not np.ndarray:
        with contextlib.suppress(DataError):  # the slow way finds the row and the cause
            column = as_array(values)
            if (column.shape, column.dtype) == (out.shape, out.dtype):
                out[...] = column
                return out  # type: ignore[no-any-return]
    for row, value in slot.others.items():
        out[row] = _fitted(field, value, row)
    return out  # type: ignore[no-any-return]


def _joined(field: Field, parts: list[Any]) -> Checked:
    """Joins the parts of a ragged or string field into a column."""
    samples = [sample for part in parts for sample in part]
    if not samples:
        return no_rows(field, True)
    return TensorList.of(samples) if field.varies else np.stack(samples)


def _fitted(field: Field, value: Any, row: int) -> Array:
    """Returns a result as an array of the field's type. A dense field stays dense, so its shape is checked."""
    is_typed = type(value) is np.ndarray and value.dtype == field.dtype != STRING
    array = _as_field(field, shaped_if_empty(value if is_typed else _array(value, field.name, row), field), row)
    if field.varies or array.shape == field.dims:
        return array
    dims = [size if size == dim else -1 for size, dim in zip(array.shape, field.dims, strict=True)]
    error = DataError(
        f'field "{field.name}" from map has shape {array.shape}, but in the records that were tried {field.dims}',
        f'if its size varies, declare it ragged in fields=: {{"name": "{field.name}", "dims": {dims}}}',
    )
    raise BadRecord(row, error)


def _as_field(field: Field, array: Array, row: int) -> Array:
    if array.ndim == len(field.dims) and array.dtype == field.dtype:
        return array
    if array.ndim == len(field.dims) and (not array.size or STRING not in (array.dtype, field.dtype)):
        with contextlib.suppress(DataError):
            return exact_cast(array, field.dtype) if array.size else array.astype(field.dtype)
    raise BadRecord(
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
    mixed = runs_user_code = True
    cost = uncounted
    batched: bool = arg(default=True, doc="With 0 the inputs are one record.")

    def is_batch(self, *inputs: Spec) -> bool:
        return self.batched

    def as_batches(self, x: Checked, *more: Checked) -> tuple[Checked, ...]:
        return x, *map(as_batch, more)

    def var_type(self, function: Spec, *fields: Spec) -> list[Spec]:
        if function.kind is not Kind.UNKNOWN or function.fields and len(function.fields) != len(self.site.outputs):
            raise DTypeError("function must be the blob that bf.stream has made for this operator")
        return [Spec(dtype=f.dtype) for f in function.fields] if function.fields else [UNKNOWN] * len(self.site.outputs)

    def infer(self, function: Spec, x: Spec, *more: Spec) -> list[Spec]:
        if not (function.fields and self.batched):
            return self.var_type(function)
        return [field.batched(None if x.lod_level else x.shape[0]) for field in function.fields]

    def apply(self, context: SampleContext, function: RecordFunction, *columns: Checked) -> tuple[Checked, ...]:
        states = context.rng_key.bits(self.salt(), 4)
        dense = _dense_columns(function.fields, len(columns[0]), partial(context.empty, CPU))
        run = self._in_processes if function.pool else self._in_threads
        parts = run(context, function, columns, states, dense)
        made = [
            _joined(field, [part[i] for part in parts]) if dense[i] is None else dense[i]
            for i, field in enumerate(function.fields)
        ]
        return tuple(context.on(self.site.device, column) for column in made)

    def _in_threads(
        self, context: SampleContext, function: RecordFunction, columns: Columns, states: Array, dense: Columns
    ) -> list[Columns]:
        """Fills the `dense` columns, and returns the results for each part of the rows, by field."""
        count = len(states)
        step = max(1, min(_PART_ROWS, _PART_BYTES * count // max(1, sum(d.nbytes for d in dense if d is not None))))
        step = max(1, count) if function.is_quick else step
        parts: dict[int, Columns] = {}

        def job(first: int) -> None:
            """Maps a few rows, whose copies are then still in the processor's cache."""
            rows = slice(first, first + step)
            try:
                samples = samples_of(self.site.inputs[1:], columns, rows)
                parts[first] = function.columns(samples, states[rows], [d if d is None else d[rows] for d in dense])
            except BadRecord as bad:
                bad.row += first
                raise

        context.each(job, range(0, count, step))
        return [parts[first] for first in sorted(parts)]

    def _in_processes(
        self, context: SampleContext, function: RecordFunction, columns: Columns, states: Array, dense: Columns
    ) -> list[Columns]:
        """Like `_in_threads`, with a part of the rows for each process of the function's pool."""
        pool, count, key = function.pool, len(states), context.rng_key
        assert pool
        seeds, step = record_seeds(key, self.salt()), max(1, -(-count // max(1, pool.count)))
        tasks = {}
        for first in range(0, count, step):
            stop = min(first + step, count)
            rows = [column.part(first, stop) if hasattr(column, "part") else column[first:stop] for column in columns]
            request = list(self.site.inputs[1:]), rows, states[first:stop], seeds[first:stop]
            tasks[first] = pool.submit(function.job, request, partial(name_row, "map", key.records[first:stop]))
        parts = results_by_row(tasks)
        for out, pieces in zip(dense, zip(*parts, strict=True), strict=False):
            if out is not None:
                np.concatenate(pieces, out=out)
        return parts
