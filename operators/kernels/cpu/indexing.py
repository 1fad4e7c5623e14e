"""Counting and running sums, gathering rows by index, and reducing segments of them.

A check elsewhere in the launch refuses a bad index or length. These kernels clamp them, so that they stay within
their buffers even if another thread changes a feed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from blobflow.operators.kernels.cpu.convolution import FEW_CHANNELS, channels_first, channels_last
from blobflow.operators.sparse.lengths import reduce_segments, segment_ids
from blobflow.runtime.ir.formula import Untraceable, check_dtype
from blobflow.runtime.ir.symbolic import ceil_div, larger
from blobflow.runtime.jit.emitter import (
    FLOAT32,
    INT64,
    Mask,
    Value,
    Variable,
    constant,
    first_lanes,
    gather,
    lane_numbers,
    load,
    loop,
    maximum,
    minimum,
    prefetch,
    select,
    split,
    store,
    vectors,
)
from blobflow.runtime.jit.llvm import HAS_FLOAT16, LANES
from blobflow.runtime.native.formulas import EMITTERS, Epilogue, EpilogueVariant, Producer
from blobflow.runtime.native.nodes import KERNEL
from blobflow.runtime.native.rows import clamped, later_index, row_index
from blobflow.runtime.native.tasks import MOVE_WORK, Task
from blobflow.runtime.native.tracing import Tensor, Trace, implements
from blobflow.runtime.native.views import View

_ITEM_ELEMENTS = 1 << 11


@implements(np.arange)
def _arange(trace: Trace, count: int) -> Tensor:
    return trace.node(KERNEL, (), _Range(), (count,), INT64)


@dataclass(frozen=True)
class _Range(Producer):
    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        (count,) = epilogue.views[0].shape
        return Task(_count, epilogue.variant, (epilogue.arguments, count), 1, count * epilogue.work)


def _count(frame: Value, first: Value, stop: Value, arguments: Any, epilogue: EpilogueVariant) -> None:
    for start, mask in vectors(0, arguments[1], LANES):
        epilogue.apply(arguments[0], frame, [(lane_numbers(LANES).astype(INT64) + start, (start,), mask)])


@implements(np.cumsum)
def _cumsum(x: Tensor, axis: int, dtype: Any) -> Tensor:
    check_dtype(x.dtype)
    lines = x.astype(dtype).reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
    return x.tracer.node(KERNEL, (lines,), _RunningSums(), lines.shape, lines.dtype).reshape(x.shape)


@dataclass(frozen=True)
class _RunningSums(Producer):
    """Sums along the middle one of three axes."""

    fuses = False

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        return Task(_run_sums, None, (*inputs, *epilogue.views), inputs[0].shape[0], 4 * MOVE_WORK * inputs[0].size)


def _run_sums(frame: Value, first: Value, stop: Value, arguments: Any, variant: None) -> None:
    x, y = arguments
    for outer in loop(first, stop):
        for inner in loop(0, x.shape[2]):
            total = Variable(constant(0, x.dtype))
            for step in loop(0, x.shape[1]):
                total.set(total + load(x.at(outer, step, inner), x.dtype))
                store(y.at(outer, step, inner), total)


@implements(np.take)
def _take(x: Tensor, indices: Any, axis: int) -> Tensor:
    check_dtype(x.dtype)
    axis, picked = axis % x.ndim, x.tracer.tensor(indices)
    is_image = x.ndim in (4, 5) and axis > 1 and picked.ndim == 1 and x.shape[1] >= FEW_CHANNELS
    # Images are channels-last. A map of class scores leaves the net as planes, so it turns before its height grows.
    if is_image and not (axis == 2 and x.shape[1] % FEW_CHANNELS and picked.size >= 4 * x.shape[2]):
        return channels_first(_rows_at(channels_last(x), picked, axis - 1))
    return _rows_at(x, picked, axis)


def _rows_at(x: Tensor, picked: Tensor, axis: int) -> Tensor:
    outer, inner = x.shape[:axis], x.shape[axis + 1 :]
    table = x.reshape(math.prod(outer), x.shape[axis], math.prod(inner)).contiguous(1)
    shape = (table.shape[0], picked.size, *table.shape[2:] * (table.shape[2] != 1))
    rows = x.tracer.node(KERNEL, (table, picked.reshape(-1).contiguous(1)), _Gather(), shape, x.dtype)
    return rows.reshape(*outer, *picked.shape, *inner)


@dataclass(frozen=True)
class _Gather(Producer):
    """Where a row is one element, the result has no axis for it, and vectors lie along the indices."""

    is_preparation = True  # as for a table of position biases

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        table, indices = inputs
        item_rows = larger(_ITEM_ELEMENTS // table.shape[2], 1)
        blocks, kernel = ceil_div(indices.size, item_rows), _gather_elements if table.shape[2] == 1 else _gather_rows
        work = table.shape[0] * indices.size * (table.shape[2] + 4) * (MOVE_WORK + epilogue.work)
        arguments = table, indices, epilogue.arguments, item_rows, blocks
        return Task(kernel, epilogue.variant, arguments, table.shape[0] * blocks, work)


def _gather_rows(frame: Value, first: Value, stop: Value, arguments: Any, epilogue: EpilogueVariant) -> None:
    table, indices, results, item_rows, blocks = arguments
    for item in loop(first, stop):
        outer, block = divmod(item, blocks)
        for row in loop(block * item_rows, minimum((block + 1) * item_rows, indices.shape[0])):
            source = table.at(outer, row_index(indices, row, table.shape[1]))
            later = table.at(outer, later_index(indices, row))
            for column, mask in vectors(0, table.shape[2], LANES):
                prefetch(later + column * table.dtype.itemsize)
                values = load(source + column * table.dtype.itemsize, table.dtype, LANES, mask)
                epilogue.apply(results, frame, [(values, (outer, row, column), mask)])


def _gather_elements(frame: Value, first: Value, stop: Value, arguments: Any, epilogue: EpilogueVariant) -> None:
    table, indices, results, item_rows, blocks = arguments
    for item in loop(first, stop):
        outer, block = divmod(item, blocks)
        for row, mask in vectors(block * item_rows, minimum((block + 1) * item_rows, indices.shape[0]), LANES):
            picked = clamped(load(indices.at(row), indices.dtype, LANES, mask), table.shape[1])
            values = gather(picked * table.strides[1] + table.at(outer), table.dtype)
            epilogue.apply(results, frame, [(values, (outer, row), mask)])


def _offsets(lengths: Tensor, count: int) -> Tensor:
    return lengths.tracer.node(KERNEL, (lengths,), _Offsets(count), (lengths.size + 1,), INT64)


@dataclass(frozen=True)
class _Offsets(Producer):
    """Where each segment starts, and the last ends. The offsets never fall, and end at `count`."""

    count: int
    fuses = False

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        return Task(_accumulate, None, (*inputs, *epilogue.views, self.count), 1, 4 * MOVE_WORK * inputs[0].size)


def _accumulate(frame: Value, first: Value, stop: Value, arguments: Any, variant: None) -> None:
    (lengths, offsets, count), offset = arguments, Variable(0)
    for segment in loop(0, lengths.shape[0]):
        store(offsets.at(segment), offset)
        offset.set(offset + minimum(maximum(load(lengths.at(segment), lengths.dtype).astype(INT64), 0), count - offset))
    store(offsets.at(lengths.shape[0]), count)


@implements(segment_ids)
def _segment_ids(device: Any, lengths: Any, count: int) -> Tensor:
    offsets = _offsets(device.tensor(lengths), count)
    return offsets.tracer.node(KERNEL, (offsets,), _SegmentIds(), (count,), INT64)


@dataclass(frozen=True)
class _SegmentIds(Producer):
    fuses = False

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        (offsets,), (ids,) = inputs, epilogue.views
        return Task(_number, None, (offsets, ids), offsets.size - 1, 4 * MOVE_WORK * (offsets.size + ids.size))


def _number(frame: Value, first: Value, stop: Value, arguments: Any, variant: None) -> None:
    offsets, ids = arguments
    for segment in loop(first, stop):
        for row in loop(load(offsets.at(segment)), load(offsets.at(segment + 1))):
            store(ids.at(row), segment)


@implements(reduce_segments)
def _reduce_segments(
    device: Any, x: Any, lengths: Any, method: str, indices: Any = None, weights: Any = None
) -> Tensor:
    x = device.tensor(x)
    if x.dtype != FLOAT32 and not (x.dtype == np.float16 and HAS_FLOAT16 and x.node.kind == "input"):
        raise Untraceable
    given = [device.tensor(array).contiguous(1) for array in (indices, weights) if array is not None]
    offsets = _offsets(device.tensor(lengths), (given[0] if given else x).shape[0])
    rows, shape = x.reshape(x.shape[0], -1).contiguous(1), (lengths.size, math.prod(x.shape[1:]))
    y = x.tracer.node(KERNEL, (rows, offsets, *given), _Segments(method), shape, FLOAT32)
    return y.reshape(-1, *x.shape[1:])  # type: ignore[no-any-return]


_VECTORS_IN_A_PASS = range(4 if LANES == 16 else 8, 0, -1)


@dataclass(frozen=True)
class _Segments(Producer):
    method: str

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        rows, offsets, *given = inputs
        count = next(count for count in _VECTORS_IN_A_PASS if rows.shape[1] > (count - 1) * LANES)
        work = 2 * MOVE_WORK * ((given[0] if given else rows).shape[0] + offsets.size) * (rows.shape[1] + 4)
        arguments = rows, offsets, given, epilogue.arguments
        variant = self.method, count, bool(rows.shape[1] <= count * LANES), epilogue.variant
        return Task(_reduce, variant, arguments, offsets.size - 1, work)


def _reduce(frame: Value, first: Value, stop: Value, arguments: Any, variant: Any) -> None:
    """An item is a segment. An empty one gives 0."""
    (rows, offsets, given, results), (method, count, is_one_pass, epilogue) = arguments, variant
    width, last_row = LANES * rows.dtype.itemsize, (rows.shape[0] - 1).view("u8")
    fixed_masks = [*[None] * (count - 1), first_lanes(rows.shape[1] - (count - 1) * LANES, LANES)]

    def passes() -> Iterator[tuple[Value, Sequence[Mask]]]:
        for left, mask in vectors(0, rows.shape[1], count * LANES):
            yield left, [None] * count if mask is None else split(mask, LANES)

    def picked(position: Value) -> Value:
        index = load(given[0].address + position * given[0].dtype.itemsize, given[0].dtype).astype(INT64)
        return minimum(index.view("u8"), last_row).view(INT64)

    for segment in loop(first, stop):
        start, end = load(offsets.at(segment)), load(offsets.at(segment + 1))
        for left, masks in [(constant(0), fixed_masks)] if is_one_pass else passes():
            totals = [Variable(constant(-math.inf if method == "max" else 0, FLOAT32, LANES)) for _ in masks]
            corner = rows.address + left * rows.dtype.itemsize
            for position in loop(start, end):
                row = corner + rows.strides[0] * (picked(position) if given else position)
                if given:
                    later = corner + rows.strides[0] * later_index(given[0], position)
                    for line in range(0, count * width, 64):
                        prefetch(later, offset=line)
                factors = [load(weights.at(position), weights.dtype).astype(FLOAT32) for weights in given[1:]]
                for i, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                    values = math.prod(factors, start=load(row, rows.dtype, LANES, mask, i * width).astype(FLOAT32))
                    total.set(EMITTERS["maximum" if method == "max" else "add"](total, values))
            means = [total / (end - start).astype(FLOAT32) if method == "mean" else total for total in totals]
            found = means if method == "sum" else [select(start < end, result, 0) for result in means]
            epilogue.apply(results, frame, [(found[i], (segment, left + i * LANES), masks[i]) for i in range(count)])
