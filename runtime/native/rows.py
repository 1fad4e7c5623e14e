"""Emits work on the rows of tables, by index.

A check elsewhere refuses a bad index. This code clamps it, and so stays within its buffers even if another thread
changes the indices.
"""

from collections.abc import Sequence
from typing import NamedTuple

from blobflow.runtime.ir.symbolic import hint_of
from blobflow.runtime.jit.emitter import INT64, Value, constant, load, loop, minimum, prefetch, select, store, vectors
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.formulas import Evaluator, Fusion
from blobflow.runtime.native.tasks import Pointer

_CACHED_BYTES = 1 << 18
_AHEAD = 16  # rows that are prefetched, since a large table misses the cache at each


class RowLayout(NamedTuple):
    lanes: int  # 1 if a row is one element
    prefetches: bool
    is_padded: bool = False  # the tables' rows are whole vectors, which may be more than the values have

    @classmethod
    def of(cls, width: int, table_bytes: int) -> "RowLayout":
        return cls(1 if width == 1 else LANES, hint_of(table_bytes) > _CACHED_BYTES)


def clamped(index: Value, size: Value) -> Value:
    """A negative index counts from the end."""
    index = index.astype(INT64)
    return minimum(select(index < 0, index + size, index).view("u8"), (size - 1).view("u8")).view(INT64)


def row_index(indices: Pointer, position: Value, size: Value) -> Value:
    """The indices are contiguous."""
    return clamped(load(indices.address + position * indices.dtype.itemsize, indices.dtype), size)


def later_index(indices: Pointer, position: Value) -> Value:
    """For prefetching, which any index is safe for."""
    later = minimum(position + _AHEAD, indices.shape[0] - 1)
    return load(indices.address + later * indices.dtype.itemsize, indices.dtype).astype(INT64)


def update_rows(
    rule: Fusion,
    scalars: Sequence[Value],
    layout: RowLayout,
    numbers: Sequence[Value],
    indices: Pointer,
    values: Pointer,
    tables: Sequence[Pointer],
    extras: Sequence[Pointer] = (),
) -> None:
    """For each index in turn, the tables' rows become `rule(*numbers, *rows, row of values)`.

    The rule's further results go to `extras`, with a row for each index, as `values` has. Tables are contiguous.
    """
    dtype, lanes = values.dtype, layout.lanes
    for position in loop(0, indices.shape[0]):
        index, later = row_index(indices, position, tables[0].shape[0]), later_index(indices, position)
        row_bytes = dtype.itemsize if lanes == 1 else tables[0].shape[1] * dtype.itemsize
        rows, ahead = ([table.address + row * row_bytes for table in tables] for row in (index, later))
        given, *further = (pointer.at(position) for pointer in (values, *extras))
        for column, mask in vectors(0, values.shape[1], lanes) if lanes > 1 else [(constant(0), None)]:
            offset = column * dtype.itemsize
            for row in ahead if layout.prefetches else ():
                prefetch(row + offset)
            masks = [None if layout.is_padded else mask] * len(rows) + [mask] * (1 + len(extras))
            operands = [load(row + offset, dtype, lanes, own) for row, own in zip([*rows, given], masks, strict=False)]
            evaluate = Evaluator(rule, scalars, [*numbers, *operands].__getitem__, {})
            for row, step, own in zip([*rows, *further], rule.stored, masks, strict=False):
                store(row + offset, evaluate(step).splat(lanes), own)
