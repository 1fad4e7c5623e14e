"""Gathering rows by index, and reducing segments of them.

A check elsewhere in the launch refuses a bad index or length. These kernels clamp them, so that they stay within
their buffers even if another thread changes a feed.
"""

import math
from collections.abc import Sequence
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
    Value,
    Variable,
    constant,
    load,
    loop,
    maximum,
    minimum,
    prefetch,
    select,
    store,
    vectors,
)
from blobflow.runtime.jit.llvm import HAS_FLOAT16, LANES
from blobflow.runtime.native.formulas import EMITTERS, Epilogue, EpilogueVariant, Producer
from blobflow.runtime.native.nodes import KERNEL
from blobflow.runtime.native.tasks import MOVE_WORK, Pointer, Task
from blobflow.runtime.native.tracing import Tensor, implements
from blobflow.runtime.native.views import View

_ITEM_ELEMENTS = 1 << 11
_AHEAD = 8  # rows that are prefetched, since a large table misses the cache at each


def _index(indices: Pointer, position: Value, size: Value) -> Value:
    """A negative index counts from the end."""
    index = load(indices.at(minimum(position, indices.shape[0] - 1)), indices.dtype).astype(INT64)
    return minimum(maximum(select(index < 0, index + size, index), 0), size - 1)


@implements(np.take)
def _take(x: Tensor, indices: Any, axis: int) -> Tensor:
    check_dtype(x.dtype)
    axis, picked = axis % x.ndim, x.tracer.tensor(indices)
    if x.ndim == 4 and axis > 1 and picked.ndim == 1 and x.shape[1] >= FEW_CHANNELS:  # images, which are channels-last
        return channels_first(_take(channels_last(x), picked, axis - 1))
    outer, inner = x.shape[:axis], x.shape[axis + 1 :]
    table = x.reshape(math.prod(outer), x.shape[axis], math.prod(inner)).contiguous(1)
    shape = (table.shape[0], picked.size, table.shape[2])
    rows = x.tracer.node(KERNEL, (table, picked.reshape(-1)), _Gather(), shape, x.dtype)
    return rows.reshape(*outer, *picked.shape, *inner)


@dataclass(frozen=True)
class _Gather(Producer):
    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        table, indices = inputs
        item_rows = larger(_ITEM_ELEMENTS // table.shape[2], 1)
        blocks, lanes = ceil_div(indices.size, item_rows), 1 if table.shape[2] == 1 else LANES
        work = table.shape[0] * indices.size * (table.shape[2] + 4) * (MOVE_WORK + epilogue.work)
        arguments = table, indices, epilogue.arguments, item_rows, blocks
        return Task(_gather, (lanes, epilogue.variant), arguments, table.shape[0] * blocks, work)


def _gather(frame: Value, first: Value, stop: Value, arguments: Any, variant: tuple[int, EpilogueVariant]) -> None:
    (table, indices, results, item_rows, blocks), (lanes, epilogue) = arguments, variant
    for item in loop(first, stop):
        outer, block = divmod(item, blocks)
        for row in loop(block * item_rows, minimum((block + 1) * item_rows, indices.shape[0])):
            source, later = (table.at(outer, _index(indices, row + i, table.shape[1])) for i in (0, _AHEAD))
            for column, mask in vectors(0, table.shape[2], lanes):
                if lanes > 1:
                    prefetch(later + column * table.dtype.itemsize)
                values = load(source + column * table.dtype.itemsize, table.dtype, lanes, mask)
                epilogue.apply(results, frame, [(values, (outer, row, column))], mask)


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
    given = [device.tensor(array) for array in (indices, weights) if array is not None]
    offsets = _offsets(device.tensor(lengths), (given[0] if given else x).shape[0])
    rows, shape = x.reshape(x.shape[0], -1).contiguous(1), (lengths.size, math.prod(x.shape[1:]))
    y = x.tracer.node(KERNEL, (rows, offsets, *given), _Segments(method), shape, FLOAT32)
    return y.reshape(-1, *x.shape[1:])


@dataclass(frozen=True)
class _Segments(Producer):
    method: str

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        rows, offsets, *given = inputs
        lanes = LANES * next(count for count in (4, 2, 1) if count == 1 or rows.shape[1] >= count * LANES)
        work = 2 * MOVE_WORK * ((given[0] if given else rows).shape[0] + offsets.size) * (rows.shape[1] + 4)
        arguments = rows, offsets, given, epilogue.arguments
        return Task(_reduce, (self.method, lanes, epilogue.variant), arguments, offsets.size - 1, work)


def _reduce(frame: Value, first: Value, stop: Value, arguments: Any, variant: tuple[str, int, EpilogueVariant]) -> None:
    """An item is a segment. An empty one gives 0."""
    (rows, offsets, given, results), (method, lanes, epilogue) = arguments, variant
    for segment in loop(first, stop):
        start, end = load(offsets.at(segment)), load(offsets.at(segment + 1))
        for column, mask in vectors(0, rows.shape[1], lanes):
            total = Variable(constant(-math.inf if method == "max" else 0, FLOAT32, lanes))
            for position in loop(start, end):
                row, later = (_index(given[0], position + i, rows.shape[0]) if given else position for i in (0, _AHEAD))
                for line in range(0, lanes * rows.dtype.itemsize, 64):
                    prefetch(rows.at(later) + column * rows.dtype.itemsize, offset=line)
                values = load(rows.at(row) + column * rows.dtype.itemsize, rows.dtype, lanes, mask).astype(FLOAT32)
                for weights in given[1:]:
                    values *= load(weights.at(position), weights.dtype).astype(FLOAT32)
                total.set(EMITTERS["maximum" if method == "max" else "add"](total, values))
            result = total / (end - start).astype(FLOAT32) if method == "mean" else total
            epilogue.apply(results, frame, [(select(start < end, result, 0), (segment, column))], mask)
