"""Windows that slide over vectors of channels: pooling, and convolution whose groups are narrower than a vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from blobflow.runtime.native.formulas import EMITTERS, Epilogue, EpilogueVariant, Parts, Producer
from blobflow.runtime.native.nodes import KERNEL
from blobflow.runtime.native.tasks import Banding, Task
from blobflow.runtime.native.tracing import Tensor
from blobflow.runtime.native.views import Sizes, View

_WIDEST_KERNEL = 32  # its cells are unrolled


def slide(
    x: Tensor, window: Window, combine: str, neutral: float, weights: Tensor | None = None, zero: Tensor | None = None
) -> Any:
    """Combines each window's cells by "add" or "maximum", times `weights` if given.

    The images are channels-last, and have one or two spatial dimensions. Cells outside them are left out. The weights
    are (*kernel, members, channels): each channel sums over the members of its group, whose number divides LANES.
    Images of bytes are converted to floats, less their `zero` point.
    """
    if len(window.image) > 2 or window.kernel[-1] > _WIDEST_KERNEL or x.dtype not in (FLOAT32, *BYTES):
        raise Untraceable
    if weights is None and (integers := quantized_form(x)) and (x.tracer.value_of(integers.scale) or 0) > 0:
        return slide(integers.values, window, combine, neutral, None, integers.zero) * integers.scale
    if len(window.image) == 1:
        sizes = (window.image, window.kernel, window.strides, window.dilations)
        flat = Window(*((1, *size) for size in sizes), (0, *window.before), (0, *window.after), (1, *window.output))  # type: ignore[call-arg]
        return slide(x[:, None], flat, combine, neutral, None if weights is None else weights[None], zero)[:, 0]
    inputs = [x.contiguous(1)] if weights is None else [x.contiguous(1), weights.contiguous(4)]
    inputs += [] if zero is None else [zero.astype(FLOAT32)]
    shape = (x.shape[0], *window.output, x.shape[-1])
    return x.tracer.node(KERNEL, inputs, _Sliding(window, combine, neutral), shape, FLOAT32)


class _Variant(NamedTuple):
    kernel: int  # this and the next two are along the width
    stride: int
    dilation: int
    members: int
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
    kernel: Any  # this and the next two are along the height
    stride: Any
    dilation: Any


@dataclass(frozen=True)
class _Sliding(Producer):
    window: Window
    combine: str
    neutral: float

    def parts(self, inputs: Sequence[View], shape: Sizes) -> Parts | None:
        return Parts([0, None, None][: len(inputs)], 0, shape[0])

    def banding(self, inputs: Sequence[View], shape: Sizes) -> Banding | None:
        window = self.window
        span = (window.kernel[0] - 1) * window.dilations[0] + 1
        # The lines of a batch are numbered through, so a window must move evenly from one sample to the next.
        if shape[0] != 1 and window.image[0] != window.strides[0] * shape[1]:
            return None
        return Banding(self.plan, shape[0] * shape[1], 0, (window.strides[0], window.before[0], span))

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        (x, *others), window = inputs, self.window
        weights, zero = ([view for view in others if bool(view.shape) == is_it] for is_it in (True, False))
        lines, width = window.output
        cells = 8 if is_symbolic(width) else min((8, 7, 4), key=lambda n: ceil_div(width, n) * (n + 1))
        across = int(window.kernel[1]), int(window.strides[1]), int(window.dilations[1])
        members = int(weights[0].shape[2]) if weights else 1
        variant = _Variant(*across, members, cells, self.combine, self.neutral, epilogue.variant)
        down = window.kernel[0], window.strides[0], window.dilations[0]
        arguments = _Arguments(x, weights, zero, epilogue.arguments, window.output, window.before, *down)
        work = x.shape[0] * lines * width * x.shape[3] * ((1 + members) * math.prod(window.kernel) + epilogue.work)
        return Task(_slide, variant, arguments, x.shape[0] * lines, work)


def _slide(frame: Value, first: Value, stop: Value, given: _Arguments, variant: _Variant) -> None:
    """An item is one line of the output."""
    x, (lines, width), cells = given.x, given.output, variant.cells
    span = (cells - 1) * variant.stride + (variant.kernel - 1) * variant.dilation + 1
    held = stack_space(4 * LANES * cells)
    for item in loop(first, stop):
        sample, line = divmod(item, lines)
        # LLVM is not asked to hoist anything, so each address is emitted in the outermost loop that can hold it.
        top, dilation = line * given.stride - given.before[0], given.dilation
        rows = (
            maximum(dilation - 1 - top, 0) // dilation,
            minimum(maximum(x.shape[1] - top + dilation - 1, 0) // dilation, given.kernel),
        )
        image, taps = x.at(sample, top + rows[0] * dilation), [weights.at(rows[0]) for weights in given.weights]
        epilogue, (views, scalars) = variant.epilogue.within(given.epilogue, (sample, line))
        for cell in loop(0, width, cells):
            left = cell * variant.stride - given.before[1]
            corner = _Corner(image + left * x.strides[2], taps, rows[1] - rows[0], left)
            outputs = [view._replace(address=view.at(cell)) for view in views], scalars
            # The common case, with no test of the edges, gets code of its own.
            is_inside = (left >= 0) & (left + span <= x.shape[2])
            for channel, mask in vectors(0, x.shape[3], LANES):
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
                    for at in loop(0, minimum(width - cell, cells)):
                        result = load(held + at * (4 * LANES), FLOAT32, LANES)
                        epilogue.apply(outputs, frame, [(result, (at, channel), mask)])


class _Corner(NamedTuple):
    """Where the windows of some neighbouring results start, in their first row that lies in the image."""

    image: Value
    weights: Sequence[Value]  # none or one
    rows: Value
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
    line, row_taps = (
        Variable(corner.image + x.dtype.itemsize * channel),
        [Variable(at + 4 * channel) for at in corner.weights],
    )
    for _ in loop(0, corner.rows):
        for member in range(variant.members):
            taps = [
                load(start + tap * weights.strides[1] + member * weights.strides[2], FLOAT32, LANES, mask)
                for start, weights in zip(row_taps, given.weights, strict=True)
                for tap in range(variant.kernel)
            ]
            lanes = [lane - lane % variant.members + member for lane in range(LANES)]
            address, previous = line.get(), 0
            for column in sorted(users):
                address, previous = address + (column - previous) * x.strides[2], column
                exists = constant(1) == 1 if is_inside else (corner.left + column).view("u8") < x.shape[2].view("u8")
                with when(exists, likely=True):
                    value = load(address, x.dtype, LANES, mask).astype(FLOAT32).shuffled(lanes)
                    value = value - zero[0] if zero else value
                    for total, tap in users[column]:
                        total.set(multiply_add(value, taps[tap], total) if taps else combine(total, value))
        line.set(line + given.dilation * x.strides[1])
        for start, weights in zip(row_taps, given.weights, strict=True):
            start.set(start + weights.strides[0])
