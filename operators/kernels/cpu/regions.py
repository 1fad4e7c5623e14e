"""RoI pooling and bilinear sampling, with vectors along the channels.

A check elsewhere in the launch refuses a bad image index. These kernels clamp it, and every cell, to their buffers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from blobflow.operators.detection.regions import bin_maxima, summed_samples
from blobflow.operators.detection.sampling import blended_rows
from blobflow.operators.sparse.lengths import reduce_segments
from blobflow.runtime.jit.emitter import (
    FLOAT32,
    INT64,
    Value,
    Variable,
    constant,
    first_lanes,
    load,
    loop,
    maximum,
    minimum,
    multiply_add,
    select,
    when,
)
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.formulas import Epilogue, EpilogueVariant, Producer
from blobflow.runtime.native.nodes import KERNEL
from blobflow.runtime.native.rows import row_index
from blobflow.runtime.native.tasks import MOVE_WORK, Pointer, Task
from blobflow.runtime.native.tracing import Tensor, implements
from blobflow.runtime.native.views import View

_CELLS_IN_A_BIN = 16  # a typical number, for the estimate of work


@implements(blended_rows)
def _blended_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Any:
    lengths = table.tracer.xp.full(rows.shape[:1], rows.shape[1], np.int64)
    return reduce_segments(table.tracer, table, lengths, "sum", rows.reshape(-1), weights.reshape(-1))  # type: ignore[arg-type]


@implements(summed_samples)
def _summed_samples(x: Tensor, images: Any, grids: Tensor, bins: tuple[int, int]) -> Tensor:
    return _pooled(_write_sums, x, images, [grids], bins)


@implements(bin_maxima)
def _bin_maxima(x: Tensor, images: Any, rows: Tensor, columns: Tensor) -> Tensor:
    return _pooled(_write_maxima, x, images, [rows, columns], (rows.shape[1], columns.shape[1]))


def _pooled(
    write: Callable[..., None], x: Tensor, images: Any, tables: Sequence[Tensor], bins: Sequence[int]
) -> Tensor:
    inputs = x.contiguous(1), x.tracer.tensor(images).contiguous(1), *tables
    return x.tracer.node(KERNEL, inputs, _Pooling(write), (images.shape[0], *bins, x.shape[3]), FLOAT32)


@dataclass(frozen=True)
class _Pooling(Producer):
    write: Callable[..., None]

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        x, images, *tables = inputs
        rois, rows, columns, channels = shape = epilogue.views[0].shape
        count = next(count for count in (8, 4, 2, 1) if channels > count // 2 * LANES)  # of vectors in a pass
        work = math.prod(shape) * (_CELLS_IN_A_BIN * MOVE_WORK // 2 + epilogue.work)
        arguments = x, images, tables, epilogue.arguments, rows, columns
        return Task(self.write, (count, epilogue.variant), arguments, rois * rows, work)


def _write_sums(frame: Value, first: Value, stop: Value, arguments: Any, variant: Any) -> None:
    _write_bins(_sum_samples, frame, first, stop, arguments, *variant)


def _write_maxima(frame: Value, first: Value, stop: Value, arguments: Any, variant: Any) -> None:
    _write_bins(_take_maxima, frame, first, stop, arguments, *variant)


def _write_bins(
    reduce: Callable[..., Any],
    frame: Value,
    first: Value,
    stop: Value,
    arguments: Any,
    count: int,
    epilogue: EpilogueVariant,
) -> None:
    """An item is a row of bins of one RoI."""
    x, images, tables, results, rows, columns = arguments
    for item in loop(first, stop):
        roi, row = divmod(item, rows)
        image = x.at(row_index(images, roi, x.shape[0]))
        for column in loop(0, columns):
            for channel in loop(0, x.shape[3], count * LANES):
                masks = [first_lanes(x.shape[3] - channel - i * LANES, LANES) for i in range(count)]
                totals = reduce(x._replace(address=image + channel * 4), masks, tables, roi, row, column)
                for i, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                    epilogue.apply(results, frame, [(total, (roi, row, column, channel + i * LANES), mask)])


def _cell(x: Pointer, row: Value, column: Value, masks: Sequence[Value]) -> list[Value]:
    address = x.at(None, row, column)
    return [load(address, FLOAT32, LANES, mask, 4 * LANES * i) for i, mask in enumerate(masks)]


def _samples(grid: Sequence[Value], position: Value, size: Value) -> Iterator[list[tuple[Value, Value]]]:
    """Emits a loop over a bin's samples along one axis. Yields the two cells that one reads, with their weights."""
    (start, step, count), extent = grid, size.astype(FLOAT32)
    for sample in loop(0, count.astype(INT64)):
        at = start + step * (position.astype(FLOAT32) + (sample.astype(FLOAT32) + 0.5) / count)
        with when((at >= -1) & (at <= extent)):
            at = minimum(maximum(at, 0), extent - 1)
            low = minimum(at.astype(INT64), size - 1)
            share = at - low.astype(FLOAT32)
            yield [(low, 1 - share), (minimum(low + 1, size - 1), share)]


def _sum_samples(
    x: Pointer, masks: Sequence[Value], tables: Sequence[Pointer], roi: Value, row: Value, column: Value
) -> Sequence[Value]:
    grid = [load(tables[0].at(roi, i), FLOAT32) for i in range(6)]
    totals = [Variable(constant(0, FLOAT32, LANES)) for _ in masks]
    for down in _samples(grid[:3], row, x.shape[1]):
        for across in _samples(grid[3:], column, x.shape[2]):
            for (y, vertical), (at, horizontal) in ((a, b) for a in down for b in across):
                for total, values in zip(totals, _cell(x, y, at, masks), strict=True):
                    total.set(multiply_add(values, vertical * horizontal, total))
    return [total.get() for total in totals]


def _take_maxima(
    x: Pointer, masks: Sequence[Value], tables: Sequence[Pointer], roi: Value, row: Value, column: Value
) -> Sequence[Value]:
    (top, bottom), (left, right) = (
        (maximum(load(table.at(roi, position, 0)), 0), minimum(load(table.at(roi, position, 1)), size))
        for table, position, size in zip(tables, (row, column), x.shape[1:3], strict=True)
    )
    largest = [Variable(constant(-math.inf, FLOAT32, LANES)) for _ in masks]
    for y in loop(top, bottom):
        for at in loop(left, right):
            for total, values in zip(largest, _cell(x, y, at, masks), strict=True):
                total.set(maximum(total.get(), values))
    return [select((top < bottom) & (left < right), total, 0) for total in largest]
