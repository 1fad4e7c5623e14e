"""Updates of rows in place. NumPy gives the same bits, but needs a pass for each repeat of an index."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.emitter import load, loop, prefetch, store, vectors
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.formulas import Fusion, part_at, traced_rule
from blobflow.runtime.native.host_kernel import HostKernel, host_kernel
from blobflow.runtime.native.rows import RowLayout, later_index, row_index, update_rows
from blobflow.runtime.native.tasks import Pointer


def row_updater(
    rule: Callable[..., Sequence[Any]], dtype: DType, numbers: int, tables: int, width: int
) -> Callable[..., int]:
    """Returns a function of contiguous arrays: `(numbers, indices, values, *tables, *extras)`. See `update_rows`."""
    fusion, scalars = traced_rule(rule, dtype, numbers + tables + 1)
    kernel = host_kernel(_update, fusion, len(scalars), numbers, tables, RowLayout(1 if width == 1 else LANES, True))
    return functools.partial(kernel, np.array(scalars, np.int64))


def _update(rule: Fusion, scalars: int, numbers: int, tables: int, layout: RowLayout, *arrays: Pointer) -> None:
    words, given, indices, values, *outputs = arrays
    constants, variables = ([load(x.at(i), x.dtype) for i in range(n)] for x, n in ((words, scalars), (given, numbers)))
    update_rows(rule, constants, layout, variables, indices, values, outputs[:tables], outputs[tables:])


def add_rows(sums: Array, indices: Array, values: Array) -> None:
    """Adds (outer, count, inner) values to (outer, size, inner) sums. The indices have 1 or `outer` rows."""
    host_kernel(_add, RowLayout.of(values.shape[2], sums[0].nbytes))(sums, indices, values)


def _add(layout: RowLayout, sums: Pointer, indices: Pointer, values: Pointer) -> None:
    rule, _ = traced_rule(lambda total, value: [total + value], sums.dtype, 2)
    for outer in loop(0, values.shape[0]):
        places = part_at(indices, outer % indices.shape[0])
        update_rows(rule, (), layout, (), places, part_at(values, outer), [part_at(sums, outer)])


@HostKernel
def copy_rows(target: Pointer, source: Pointer, indices: Pointer) -> None:
    """Copies the rows at the indices between two contiguous matrices of one shape."""
    for position in loop(0, indices.shape[0]):
        index, later = row_index(indices, position, target.shape[0]), later_index(indices, position)
        rows, ahead = ([table.at(row) for table in (source, target)] for row in (index, later))
        for column, mask in vectors(0, target.shape[1], LANES):
            offset = column * target.dtype.itemsize
            for row in ahead:
                prefetch(row + offset)
            store(rows[1] + offset, load(rows[0] + offset, target.dtype, LANES, mask), mask)
