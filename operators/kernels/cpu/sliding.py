"""Windows that slide over vectors of channels: pooling, and convolution whose groups are narrower than a vector."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.quantized import quantized_form
from blobflow.operators.nn.windows.window import Window
from blobflow.operators.quantized.linear import BYTES
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.symbolic import ceil_div, is_symbolic
from blobflow.runtime.jit.emitter import (
    FLOAT32,
    Mask,
    Value,
    Variable,
    branches,
    constant,
    first_lanes,
    load,
    loop,
    maximum,
    minimum,
    multiply_add,
    stack_space,
    store,
    vectors,
    when,
)
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.formulas import EMITTERS, IN_STEP, Epilogue, EpilogueVariant, Partition, Producer
from blobflow.runtime.native.nodes import KERNEL
from blobflow.runtime.native.tasks import Banding, Task, unravel
from blobflow.runtime.native.tracing import Tensor
from blobflow.runtime.native.views import Sizes, View

_WIDEST_KERNEL = 32  # its cells are unrolled
_MOST_PIECES = 16
_SEPARATED_KERNEL = 5  # from this side on, a maximum is taken along one axis at a time
_ITEM_CELLS = 224  # of a single long line; a multiple of every number of cells that are computed together


def slide(
    x: Tensor, window: Window, combine: str, neutral: float, weights: Tensor | None = None, zero: Tensor | None = None
) -> Any:
    """Combines each window's cells by "add" or "maximum", times `weights` if given.

    The images are channels-last. Cells outside them are left out. The weights
    are (*kernel, members, filters): each filter sums over the channels of its group, whose filters divide LANES.
    Images of bytes are converted to floats, less their `zero` point.
    """
    if len(window.image) > 3 or x.dtype not in (FLOAT32, *BYTES):
        raise Untraceable
    if weights is None and (integers := quantized_form(x)) and (x.tracer.value_of(integers.scale) or 0) > 0:
        return slide(integers.values, window, combine, neutral, None, integers.zero) * integers.scale
    if len(window.image) == 1:
        sizes = (window.image, window.kernel, window.strides, window.dilations)
        flat = Window(*((1, *size) for size in sizes), (0, *window.before), (0, *window.after), (1, *window.output))  # type: ignore[call-arg]
        return slide(x[:, None], flat, combine, neutral, None if weights is None else weights[None], zero)[:, 0]
    if combine == "maximum" and min(window.kernel) >= _SEPARATED_KERNEL and max(window.strides) == 1 and zero is None:
        return functools.reduce(lambda y, own: slide(y, own, combine, neutral), _separated(window), x)
    if window.kernel[-1] > _WIDEST_KERNEL:
        sums = (slide(x.contiguous(1), own, combine, neutral, taps, zero) for own, taps in _pieces(window, weights))
        return functools.reduce(getattr(np, combine), sums)
    inputs = [x.contiguous(1)] if weights is None else [x.contiguous(1), weights.contiguous(weights.ndim)]
    inputs += [] if zero is None else [zero.astype(FLOAT32)]
    shape = (x.shape[0], *window.output, (x if weights is None else weights).shape[-1])
    return x.tracer.node(KERNEL, inputs, _Sliding(window, combine, neutral), shape, FLOAT32)


def _separated(window: Window) -> Iterator[Window]:
    """Yields a window along each axis. One after another, they cover the cells that this one does."""
    for axis in range(len(window.image)):
        kernel, before, after = (
            tuple(size if i == axis else other for i, size in enumerate(sizes))
            for sizes, other in ((window.kernel, 1), (window.before, 0), (window.after, 0))
        )
        image, output = ((*window.output[:done], *window.image[done:]) for done in (axis, axis + 1))
        yield replace(window, image=image, kernel=kernel, before=before, after=after, output=output)


def _pieces(window: Window, weights: Tensor | None) -> Iterator[tuple[Window, Tensor | None]]:
    """Cuts a wide kernel into narrower ones, whose results are to be combined."""
    width = window.kernel[-1]
    if (count := ceil_div(width, _WIDEST_KERNEL)) > _MOST_PIECES:
        raise Untraceable
    for start, stop in itertools.pairwise(width * i // count for i in range(count + 1)):
        before = *window.before[:-1], window.before[-1] - start * window.dilations[-1]
        piece = replace(window, kernel=(*window.kernel[:-1], stop - start), before=before)
        yield piece, None if weights is None else weights[..., start:stop, :, :]


class _Variant(NamedTuple):
    kernel: int  # this and the next two are along the width
    stride: int
    dilation: int
    members: int
    copies: int  # filters for each channel
    cells: int  # windows that are computed together, and share their loads
    combine: str
    neutral: float
    epilogue: EpilogueVariant


class _Arguments(NamedTuple):
    x: Any
    weights: Any  # none or one
    zero: Any  # none or one
    epilogue: Any
    output: Any
    before: Any
    down: Any  # the kernel's size, the stride and the dilation along each axis before the width
    item_cells: Any


@dataclass(frozen=True)
class _Sliding(Producer):
    window: Window
    combine: str
    neutral: float

    def parts(self, inputs: Sequence[View], shape: Sizes) -> Partition | None:
        return Partition([0, None, None][: len(inputs)], 0, shape[0])

    def banding(self, inputs: Sequence[View], shape: Sizes) -> Banding | None:
        window = self.window
        span = (window.kernel[0] - 1) * window.dilations[0] + 1
        # The lines of a batch are numbered through, so a window must move evenly from one sample to the next.
        if len(shape) > 4 or shape[1] == 1 or shape[0] != 1 and window.image[0] != window.strides[0] * shape[1]:
            return None
        return Banding(self.plan, shape[0] * shape[1], 0, (window.strides[0], window.before[0], span))

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        (x, *others), window = inputs, self.window
        weights, zero = ([view for view in others if bool(view.shape) == is_it] for is_it in (True, False))
        *outer, width = window.output
        cells = 8 if is_symbolic(width) else min((8, 7, 4), key=lambda n: ceil_div(width, n) * (n + 1))
        *down, across = zip(window.kernel, window.strides, window.dilations, strict=True)
        members, lines = int(weights[0].shape[-2]) if weights else 1, math.prod(outer)
        (kernel, stride, dilation), filters = map(int, across), epilogue.views[0].shape[-1]
        copies = int(filters // x.shape[-1])
        variant = _Variant(
            kernel, stride, dilation, members, copies, cells, self.combine, self.neutral, epilogue.variant
        )
        step, items = (_ITEM_CELLS, ceil_div(width, _ITEM_CELLS)) if lines == 1 else (width, lines)
        arguments = _Arguments(x, weights, zero, epilogue.arguments, window.output, window.before, down, step)
        work = x.shape[0] * lines * width * filters * ((1 + members) * math.prod(window.kernel) + epilogue.work)
        return Task(_slide, variant, arguments, x.shape[0] * items, work)


def _slide(frame: Value, first: Value, stop: Value, given: _Arguments, variant: _Variant) -> None:
    """An item is one line of the output, or a stretch of it if it is the only one."""
    x, (*outer, width), cells = given.x, given.output, variant.cells
    span = (cells - 1) * variant.stride + (variant.kernel - 1) * variant.dilation + 1
    held = stack_space(4 * LANES * cells)
    for item in loop(first, stop):
        sample, *line, stretch = unravel(item, [x.shape[0], *outer, (width - 1) // given.item_cells + 1])
        # LLVM is not asked to hoist anything, so each address is emitted in the outermost loop that can hold it.
        tops, first_taps, counts = [], [], []
        for at, size, before, (kernel, stride, dilation) in zip(
            line, x.shape[1:], given.before, given.down, strict=False
        ):
            top = at * stride - before
            first_taps.append(tap := maximum(dilation - 1 - top, 0) // dilation)
            counts.append(minimum(maximum(size - top + dilation - 1, 0) // dilation, kernel) - tap)
            tops.append(top + tap * dilation)
        image, taps = x.at(sample, *tops), [weights.at(*first_taps) for weights in given.weights]
        epilogue, (views, scalars) = variant.epilogue.within(given.epilogue, (sample, *line))
        for cell in loop(stretch * given.item_cells, minimum((stretch + 1) * given.item_cells, width), cells):
            left = cell * variant.stride - given.before[-1]
            corner = _Corner(image + left * x.strides[-2], taps, counts, left)
            outputs = [view._replace(address=view.at(cell)) for view in views], scalars
            # The common case, with no test of the edges, gets code of its own.
            is_inside = (left >= 0) & (left + span <= x.shape[-2])
            for channel, mask in vectors(0, x.shape[-1] * variant.copies, LANES):
                totals = [Variable(constant(variant.neutral, FLOAT32, LANES)) for _ in range(cells)]
                for inside in branches(is_inside) if mask is None else [False]:
                    _accumulate(given, variant, totals, corner, channel, mask, inside)
                is_short = epilogue.is_short and (mask is None or LANES == 16)
                for in_registers in branches(cell + cells <= width) if is_short else [False]:
                    if in_registers:
                        epilogue.apply(
                            outputs, frame, [(total, (constant(i), channel), mask) for i, total in enumerate(totals)]
                        )
                        continue
                    for i, total in enumerate(totals):
                        store(held, total, offset=4 * LANES * i)
                    count, step = minimum(width - cell, cells), 1 if epilogue.is_short or mask is not None else IN_STEP
                    for start in loop(0, count, step):
                        ats = [minimum(start + i, count - 1) for i in range(step)]
                        results = [(load(held + at * (4 * LANES), FLOAT32, LANES), (at, channel), mask) for at in ats]
                        epilogue.apply(outputs, frame, results)


class _Corner(NamedTuple):
    """Where the windows of some neighbouring results start, in their first row that lies in the image."""

    image: Value
    weights: Sequence[Value]  # none or one
    rows: Sequence[Value]  # how many lie in the image, along each axis before the width
    left: Value  # the column, which may be negative


def _accumulate(
    given: _Arguments,
    variant: _Variant,
    totals: Sequence[Variable],
    corner: _Corner,
    channel: Value,
    mask: Mask,
    is_inside: bool,
) -> None:
    """Emits the windows of neighbouring results. Each cell of X is loaded once, and serves all that cover it."""
    x, combine = given.x, EMITTERS[variant.combine]
    zero = [load(number.address, FLOAT32) for number in given.zero]
    users: dict[int, list[tuple[Variable, int]]] = {}
    for i, total in enumerate(totals):
        for tap in range(variant.kernel):
            users.setdefault(i * variant.stride + tap * variant.dilation, []).append((total, tap))
    first, width = channel // variant.copies, LANES // variant.copies  # the channels that these filters read
    own = mask if mask is None or width == LANES else first_lanes(x.shape[-1] - first, width)
    starts = [corner.image + x.dtype.itemsize * first, *(at + 4 * channel for at in corner.weights)]
    for line, *row_taps in _rows(given, corner.rows, starts):
        for member in range(variant.members):
            taps = [
                load(start + tap * weights.strides[-3] + member * weights.strides[-2], FLOAT32, LANES, mask)
                for start, weights in zip(row_taps, given.weights, strict=True)
                for tap in range(variant.kernel)
            ]
            lanes = [lane // (variant.members * variant.copies) * variant.members + member for lane in range(LANES)]
            address, previous = line, 0
            for column in sorted(users):
                address, previous = address + (column - previous) * x.strides[-2], column
                exists = constant(1) == 1 if is_inside else (corner.left + column).view("u8") < x.shape[-2].view("u8")
                with when(exists, likely=True):
                    value = load(address, x.dtype, width, own).astype(FLOAT32).shuffled(lanes)
                    value = value - zero[0] if zero else value
                    for total, tap in users[column]:
                        total.set(multiply_add(value, taps[tap], total) if taps else combine(total, value))


def _rows(given: _Arguments, counts: Sequence[Value], starts: Sequence[Value], axis: int = 0) -> Iterator[list[Value]]:
    """Emits the loops over a window's rows. Yields the address of each in X, and in the weights if there are any."""
    steps = [given.down[axis][2] * given.x.strides[1 + axis], *(weights.strides[axis] for weights in given.weights)]
    addresses = list(map(Variable, starts))
    for _ in loop(0, counts[axis]):
        current = [address.get() for address in addresses]
        yield from _rows(given, counts, current, axis + 1) if axis + 1 < len(counts) else [current]
        for address, step in zip(addresses, steps, strict=True):
            address.set(address + step)
