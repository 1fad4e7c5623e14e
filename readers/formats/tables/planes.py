"""Converts a column's cells to a field's dtype and shape, and lays them out as planes. This imports Numba.

A plane is a run of bytes for each row, so one kernel gathers the rows of any field. A field's first plane has its
values. Then come, where they do not follow from its size: the lengths of a row's strings, and a row's shape. A field
that is read from files has the paths as its second plane.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from blobflow.proto.tensors import STRING
from blobflow.readers.formats.parsing.base import declaration
from blobflow.readers.formats.parsing.named import default_value
from blobflow.readers.formats.tables.cells import Cells, Fault
from blobflow.readers.formats.tables.plane_kernels import interleave, pack
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.dims import show
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, offsets_of

SMALL_ROW_BYTES = 64  # a line of the processor's cache


class Plane(NamedTuple):
    data: Array  # of uint8
    offsets: Ids | None  # of the rows in `data`
    size: int = 0  # of every row, if there are no offsets
    column: int | None = None  # if `data` is a matrix that several planes share: where this one starts in each row

    @classmethod
    def of(cls, values: Array, offsets: Ids | None, unit: int = 0) -> Self:
        """`offsets` and `unit` count values here, not bytes."""
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        return cls(data, None if offsets is None else offsets * values.itemsize, unit * values.itemsize)

    @classmethod
    def packed(cls, spans: Array) -> Self:
        """Copies rows, each given as an address and a size."""
        offsets = offsets_of(spans[:, 1])
        pack(spans, (data := np.empty(offsets[-1], np.uint8)).ctypes.data)
        return cls(data, offsets)

    def place(self) -> tuple[int, int, int, int]:
        """The address of its bytes, that of its offsets or 0, and without offsets the rows' stride and size."""
        if self.column is not None:
            return self.data.ctypes.data + self.column, 0, self.data.shape[1], self.size
        return self.data.ctypes.data, 0 if self.offsets is None else self.offsets.ctypes.data, self.size, self.size

    def replaced(self, mask: Array, row: Array) -> Self:
        """Returns a copy that has the bytes of `row` in the rows of a mask."""
        offsets = np.arange(len(mask) + 1) * self.size if self.offsets is None else self.offsets
        spans = np.stack([offsets[:-1] + self.data.ctypes.data, np.diff(offsets)], 1)
        spans[mask] = row.ctypes.data, row.nbytes
        return self.packed(spans)


def interleaved(planes: Sequence[Plane], rows: int, allocate: Callable[[int], Array]) -> list[Plane]:
    """Copies the planes of small rows into one matrix, so that a shuffle reads one place for a row and not many."""
    narrow = [i for i, plane in enumerate(planes) if plane.offsets is None and 0 < plane.size <= SMALL_ROW_BYTES]
    result, columns = list(planes), offsets_of([planes[i].size for i in narrow]).tolist()
    if len(narrow) > 1:
        matrix = allocate(rows * columns[-1]).reshape(rows, columns[-1])
        jobs = [(planes[i].data.ctypes.data, planes[i].size, at) for i, at in zip(narrow, columns, strict=False)]
        interleave(np.array(jobs, np.int64), matrix)
        for i, at in zip(narrow, columns, strict=False):
            result[i] = Plane(matrix, None, planes[i].size, at)
    return result


def has_lengths(field: Field) -> bool:
    return bool(field.dtype == STRING and field.dims)


def has_shapes(field: Field) -> bool:
    return field.dims.count(None) > 1 or (None in field.dims and 0 in field.dims)


def fixed_size(field: Field) -> int:
    return math.prod(dim for dim in field.dims if dim is not None)


def planes_of(cells: Cells, field: Field, reads_files: bool = False) -> tuple[list[Plane], list[Fault]]:
    """Returns a field's planes, and the faults of the rows that do not fit it. Those rows must not be gathered."""
    if reads_files:
        return _with_paths(cells, field)
    if _is_plain_number(cells, field):  # a wide table has many such columns
        return [Plane.of(cells.values, None, 1)], []  # type: ignore[arg-type]
    faults, default = list(cells.faults), default_value(field)
    if cells.values is None:
        cells.values = np.zeros(cells.row_offsets()[-1], np.uint8 if field.dtype == STRING else field.dtype)
        cells.ends = np.zeros(len(cells.values) + 1, np.int64) if field.dtype == STRING else None
    if cells.holes is not None:
        _fill_holes(cells, field, default, faults)
    counts: int | Ids = cells.unit if cells.offsets is None else np.diff(cells.offsets)
    if cells.ends is None:
        planes = [Plane.of(_cast(cells, field, faults), cells.offsets, cells.unit)]
    else:
        row_ends = cells.ends if not cells.shape and cells.offsets is None else cells.ends[cells.row_offsets()]
        planes = [Plane(cells.values, row_ends)]
        if has_lengths(field):
            planes.append(Plane.of(np.diff(cells.ends), cells.offsets, cells.unit))
        elif field.dtype != STRING:  # the bytes are raw numbers
            counts, rest = np.divmod(np.diff(cells.ends[cells.row_offsets()]), field.dtype.itemsize)
            faults.append(Fault(np.flatnonzero(rest), f"has bytes that are no whole number of {field.dtype}"))
            cells.shape = [counts]
    shapes = _checked_shapes(cells, counts, field, faults)
    if has_shapes(field):
        planes.append(Plane.of(shapes, None, len(field.dims)))
    if cells.nulls is not None and default is None:
        faults.insert(0, _null_fault(np.flatnonzero(cells.nulls), "is null", field))
    elif cells.nulls is not None and default is not None:
        planes = [plane.replaced(cells.nulls, row) for plane, row in zip(planes, _row_of(default, field), strict=True)]
    named = [fault._replace(message=f'field "{field.name}" {fault.message}') for fault in faults if len(fault.rows)]
    return planes, named


def _is_plain_number(cells: Cells, field: Field) -> bool:
    """Whether each row has one number, which is just what the field wants."""
    is_one_each = not (field.dims or cells.shape or cells.faults) and cells.nulls is cells.holes is cells.ends is None
    return is_one_each and cells.values is not None and cells.values.dtype == field.dtype


def _with_paths(cells: Cells, field: Field) -> tuple[list[Plane], list[Fault]]:
    """A row that has its bytes gets no path, and so the path is empty exactly where no file is to be read."""
    paths = cells.paths or Cells.missing(cells.rows)
    (names,), faults = planes_of(paths, Field(field.name, STRING, (), default=(b"",)))
    assert names.offsets is not None
    lacking = np.zeros(cells.rows, bool) if cells.nulls is None else cells.nulls
    has_path = lacking & (np.diff(names.offsets) > 0)
    nulls = lacking & ~has_path
    contents, more = planes_of(replace(cells, nulls=nulls if nulls.any() else None, holes=None), field)
    return [*contents, names.replaced(~has_path, np.empty(0, np.uint8))], faults + more


def _row_of(default: Array, field: Field) -> list[Array]:
    """Returns the bytes of one row in each of the field's planes."""
    rows: list[Array]
    if field.dtype == STRING:
        strings = default.reshape(-1).tolist()
        rows = [np.frombuffer(b"".join(strings), np.uint8), np.array(list(map(len, strings)), np.int64)]
    else:
        rows = [np.ascontiguousarray(default)]
    shapes: list[Array] = [np.array(default.shape, np.int64)] if has_shapes(field) else []
    return rows[: 1 + has_lengths(field)] + shapes


def _null_fault(rows: Ids, message: str, field: Field) -> Fault:
    example = '""' if field.dtype == STRING else "0"
    hint = (
        f'declare a default, as in fields=[{{"name": "{field.name}", "default": {example}}}], '
        "or pick the other columns with fields="
    )
    return Fault(rows, message, hint, is_null=True)


def _fill_holes(cells: Cells, field: Field, default: Array | None, faults: list[Fault]) -> None:
    """Gives null elements the default, if that is one value. Otherwise a null within a row makes the row bad."""
    assert cells.holes is not None and cells.values is not None
    fills = default is not None and len(field.default or ()) == 1 and default.size > 0
    if cells.shape and not fills:
        faults.append(_null_fault(cells.rows_of(cells.holes)[0], "holds a null", field))
    if cells.ends is None:  # what lies under a null is undefined
        cells.values = np.where(cells.holes, cells.values.dtype.type(0), cells.values)
    if not (cells.shape and fills and default is not None):
        return
    if cells.ends is None:
        cells.values = np.where(cells.holes, default.flat[0], _cast(cells, field, faults))
    else:
        filled = Plane(cells.values, cells.ends).replaced(cells.holes, np.frombuffer(default.flat[0], np.uint8))
        cells.values, cells.ends = filled.data, filled.offsets


def _cast(cells: Cells, field: Field, faults: list[Fault]) -> Array:
    """Floats may round to narrower ones, but any other number must keep its value."""
    values, dtype = cells.values, field.dtype
    assert values is not None
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        cast: Array = values.astype(dtype)
        if values.dtype.kind == dtype.kind == "f":
            changed = np.isinf(cast) & np.isfinite(values)
        else:  # a comparison alone would go through float64, and the way back alone would miss a change of sign
            changed = (cast != values) | (cast.astype(values.dtype) != values)
    if changed.any():
        rows, firsts = cells.rows_of(changed)
        faults.append(Fault(rows, "holds ", details=values[firsts], ending=f", which does not fit {dtype}"))
    return cast


def _checked_shapes(cells: Cells, counts: int | Ids, field: Field, faults: list[Fault]) -> Array:
    """Returns each row's shape in the field's rank. A flat list fills any dims of which one at most varies."""
    rank, unit = len(field.dims), fixed_size(field)
    is_as_stored = cells.offsets is None and tuple(map(_number, cells.shape)) == field.dims and not field.varies
    if is_as_stored or (field.dims == (None,) and len(cells.shape) == 1):  # no row can be wrong, or needs its shape
        return np.empty((0, rank), np.int64)
    stored = np.empty((cells.rows, len(cells.shape)), np.int64)
    for axis, size in enumerate(cells.shape):
        stored[:, axis] = size
    each = np.broadcast_to(counts, cells.rows)
    if len(cells.shape) == rank:
        shapes, wrong = stored.copy(), np.zeros(cells.rows, bool)
        is_reached = np.ones(cells.rows, bool)  # within an empty list, nothing has a size
        for axis, dim in enumerate(field.dims):
            if dim is not None:
                wrong |= is_reached & (stored[:, axis] != dim)
                shapes[:, axis] = dim
            is_reached &= stored[:, axis] > 0
    else:
        shapes = np.empty((cells.rows, rank), np.int64)
        for axis, dim in enumerate(field.dims):
            shapes[:, axis] = each // max(unit, 1) if dim is None else dim
        wrong = shapes.prod(1) != each
    rows = np.flatnonzero(wrong if cells.nulls is None else wrong & ~cells.nulls)
    if len(rows):
        ragged = declaration(replace(field, dims=(None,) * len(cells.shape)))
        hint = f"if its size varies, declare it ragged: {ragged}" if cells.shape else ""
        faults.append(Fault(rows, "has shape ", hint, stored[rows], f", not {show(field.dims)}"))
    return shapes


def _number(size: int | Ids) -> int:
    return size if isinstance(size, int) else -1
