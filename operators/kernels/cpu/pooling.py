"""Pooling and its gradient."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.convolution import FEW_CHANNELS, padded
from blobflow.operators.kernels.cpu.sliding import slide
from blobflow.operators.nn.windows.pool import pool, unpool
from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.symbolic import ceil_div, larger
from blobflow.runtime.jit.emitter import (
    BOOL,
    INT32,
    Mask,
    Value,
    Variable,
    constant,
    first_lanes,
    lane_numbers,
    load,
    loop,
    maximum,
    minimum,
    vectors,
    when,
)
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.formulas import (
    OPERAND,
    SCALAR,
    Epilogue,
    EpilogueVariant,
    Evaluator,
    Fusion,
    Partition,
    Producer,
    traced_rule,
)
from blobflow.runtime.native.nodes import INPUT, KERNEL
from blobflow.runtime.native.tasks import MOVE_WORK, Task, unravel
from blobflow.runtime.native.tracing import Tensor, implements
from blobflow.runtime.native.views import Sizes, View, inverse

_ITEM_ELEMENTS = 1 << 12
_MAX_TERMS = 64


@implements(pool)
def _pool(xp: Any, x: Tensor, axes: tuple[int, ...], window: Window, combine: np.ufunc, neutral: float) -> Tensor:
    others = [axis for axis in range(x.ndim) if axis not in axes]
    is_image = len(others) == 2 and len(axes) <= 3 and x.dtype == np.float32
    if is_image and (x.shape[others[1]] >= FEW_CHANNELS or math.prod(window.kernel) > _MAX_TERMS // 4):
        order = [0, *axes, others[1]]
        pooled: Tensor = slide(x.transpose(order), window, combine.__name__, neutral).transpose(np.argsort(order))
        return pooled
    # With few channels, or along them as in LRN, a loop nest reduces a view of the windows.
    x = padded(x, axes, window.before, window.after, neutral)
    view = [(axis, size, 1) for axis, size in enumerate(x.shape)]
    for axis, count, stride in zip(axes, window.output, window.strides, strict=True):
        view[axis] = axis, count, stride
    cells = x.windows([*zip(axes, window.kernel, window.dilations, strict=True), *view])
    if math.prod(window.kernel) > _MAX_TERMS // 4:
        return (cells.sum if combine is np.add else cells.max)(tuple(range(len(axes))))
    return functools.reduce(combine, (cells[tap] for tap in itertools.product(*map(range, window.kernel))))


@implements(unpool)
def _unpool(
    xp: Any, x: Tensor, y: Tensor, dy: Tensor, axes: tuple[int, ...], window: Window, passed: Callable[..., Any]
) -> Tensor:
    """The vectors lie along the axis that is likely to be innermost in X: the channels, if a kernel has computed it."""
    order, others = list(range(x.ndim)), [axis for axis in range(x.ndim) if axis not in axes]
    if x.node.kind != INPUT and x.shape[others[-1]] >= FEW_CHANNELS:
        order.append(order.pop(others[-1]))
    spans = dict(zip(axes, map(_Span, map(int, window.kernel), map(int, window.strides)), strict=True))
    before = dict(zip(axes, window.before, strict=True))
    kernel = _Unpool(
        tuple(spans.get(axis, _Span(1, 1)) for axis in order),
        tuple(before.get(axis, 0) for axis in order),
        *traced_rule(lambda *operands: [passed(*operands)], dy.dtype, 3),
    )
    if max(kernel.spans[-1].stride, math.prod(span.windows for span in kernel.spans)) > _MAX_TERMS:
        raise Untraceable
    if dy.shape[order[-1]] >= 1 << 31:  # windows are counted in int32
        raise Untraceable
    # In place of X or Y, a rule that does not read them gets dY, which costs no copy.
    read = {i for step in kernel.rule.steps if step.name not in (OPERAND, SCALAR) for i in step.arguments}
    inputs = [(given if i in read else dy).transpose(order).contiguous(1) for i, given in enumerate((x, y, dy))]
    return x.tracer.node(KERNEL, inputs, kernel, x.transpose(order).shape, dy.dtype).transpose(inverse(order))


class _Span(NamedTuple):
    """The windows along one axis. Those of the batch and the channels hold one cell."""

    kernel: int
    stride: int

    @property
    def windows(self) -> int:
        """The most that cover one cell."""
        return -(-self.kernel // self.stride)


class _Variant(NamedTuple):
    spans: tuple[_Span, ...]
    left_padding: int
    rule: Fusion
    epilogue: EpilogueVariant


class _Arguments(NamedTuple):
    inputs: Any
    before: Any
    scalars: Any
    epilogue: Any
    item_rows: Any
    blocks: Any


@dataclass(frozen=True)
class _Unpool(Producer):
    """Each cell of X sums `rule(x, y, dy)` over the windows that cover it, in the order of the plain kernel's taps."""

    spans: tuple[_Span, ...]
    before: tuple[int, ...]
    rule: Fusion
    scalars: tuple[int, ...]
    is_exact = True

    def parts(self, inputs: Sequence[View], shape: Sizes) -> Partition | None:
        return Partition([0] * len(inputs), 0, shape[0])

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        *outer, rows, columns = shape = epilogue.views[0].shape
        item_rows = larger(_ITEM_ELEMENTS // columns, 1)
        blocks, terms = ceil_div(rows, item_rows), math.prod(span.windows for span in self.spans)
        arguments = _Arguments(inputs, self.before, self.scalars, epilogue.arguments, item_rows, blocks)
        work = math.prod(shape) * (MOVE_WORK * (1 + terms) + epilogue.work)
        variant = _Variant(self.spans, int(self.before[-1]), self.rule, epilogue.variant)
        return Task(_spread, variant, arguments, math.prod(outer) * blocks, work)


class _Covering(NamedTuple):
    """A part of Y and the same of dY, and whether its windows cover the part of X at hand."""

    y: Value
    dy: Value
    covers: Value


def _covering(parts: Sequence[_Covering], cell: Value, axis: int, given: _Arguments, span: _Span) -> list[_Covering]:
    """Narrows the parts to the windows along an axis that may cover a cell, from the last window to the first."""
    padded_cell, (_, y, dy) = cell + given.before[axis], given.inputs
    last, tap = divmod(maximum(padded_cell, 0), span.stride)
    windows = []
    for shift in range(span.windows):
        exists = (padded_cell >= 0) & ((last - shift).view("u8") < dy.shape[axis].view("u8"))
        windows.append((last - shift, exists & (tap + shift * span.stride < span.kernel)))
    return [
        _Covering(part.y + window * y.strides[axis], part.dy + window * dy.strides[axis], part.covers & covers)
        for part, (window, covers) in itertools.product(parts, windows)
    ]


def _spread(frame: Value, first: Value, stop: Value, given: _Arguments, variant: _Variant) -> None:
    """An item is some rows of a matrix of the last two axes."""
    (x, y, dy), (*outer, rows, columns) = given.inputs, given.epilogue[0][0].shape
    for item in loop(first, stop):
        *at, block = unravel(item, [*outer, given.blocks])
        planes = [_Covering(y.address, dy.address, constant(1, BOOL))]
        for axis, cell in enumerate(at):
            planes = _covering(planes, cell, axis, given, variant.spans[axis])
        plane, (for_plane, plane_results) = x.at(*at), variant.epilogue.within(given.epilogue, at)
        for row in loop(block * given.item_rows, minimum((block + 1) * given.item_rows, rows)):
            lines, (for_row, results) = (
                _covering(planes, row, -2, given, variant.spans[-2]),
                for_plane.within(plane_results, [row]),
            )
            for total, left, mask in _row(plane + row * x.strides[-2], columns, lines, given, variant):
                for_row.apply(results, frame, [(total, (left,), mask)])


def _row(
    cells: Value, columns: Value, lines: Sequence[_Covering], given: _Arguments, variant: _Variant
) -> Iterator[tuple[Value, Value, Mask]]:
    """Emits a loop over a row of X, and yields each vector of sums with its first column and its mask.

    The lanes pick their windows by shuffles from a vector of neighbouring ones. A lane that has none gets a dY of 0.
    """
    span, (_, _, dy), size = variant.spans[-1], given.inputs, given.inputs[2].dtype.itemsize
    lanes = max(LANES, 1 << (span.stride - 1).bit_length())
    step = lanes - lanes % span.stride  # whole strides, so that a lane always has the same place in its windows
    places = [divmod(lane + variant.left_padding % span.stride, span.stride) for lane in range(lanes)]
    together = min(span.windows, lanes - places[-1][0])  # shifts that one load serves
    loaded = max(1 << (places[-1][0] + together - 1).bit_length(), 4)
    in_steps = ((left, first_lanes(minimum(columns - left, step), lanes)) for left in loop(0, columns, step))
    for left, mask in vectors(0, columns, lanes) if step == lanes else in_steps:
        own, total = load(cells + left * size, dy.dtype, lanes, mask), Variable(constant(0, dy.dtype, lanes))
        loads = []
        for least in range(0, span.windows, together):
            shifts = range(least, min(least + together, span.windows))
            start = left // span.stride + (variant.left_padding // span.stride - shifts[-1])
            exist = (lane_numbers(loaded) + start.astype(INT32)).view("u4") < dy.shape[-1].astype("u4")
            loads.append((shifts, start * size, exist))
        for line in lines:
            with when(line.covers, likely=True):
                for shifts, offset, exist in loads:
                    near = [load(start + offset, dy.dtype, loaded, exist) for start in (line.y, line.dy)]
                    for shift in shifts:
                        picks = [
                            window + shifts[-1] - shift if tap + shift * span.stride < span.kernel else loaded
                            for window, tap in places
                        ]
                        operands = [own, *(v.shuffled(picks, constant(0, dy.dtype, loaded)) for v in near)]
                        evaluate = Evaluator(variant.rule, given.scalars, operands.__getitem__, {})
                        total.set(total + evaluate(*variant.rule.stored))
        yield total.get(), left, mask
