"""Winograd's F(2x2, 3x3): a 2x2 block of Y from 16 multiplications for each pair of channels, in place of 36.

The blocks are processed in slabs that fit in cache: input transform, one GEMM of 16 groups, output transform.

Larger blocks would save more, but lose a digit of precision. The transforms subtract sums from each other, which turns
an infinity into NaN, so the kernel declines a batch in which any result is not finite.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.gemm_kernels import Gemm, Grid, pack_weights
from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob, thread_pool
from blobflow.operators.kernels.cpu.layout import MOVE_WORK, Images, borrow_scratch, bounds, ceil_div, release_scratch
from blobflow.operators.kernels.cpu.vector_kernels import WIDTH, clamp, load, put_int, splat, store, total
from blobflow.operators.nn.window import Window
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.decorators import inlined
from blobflow.runtime.op.tuning import Declined, Epilogue

_FILTER = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_ITEM_BLOCKS = 6
_SLAB_FLOATS = 1 << 20  # for each thread: transformed values should stay in the shared cache
_MIN_SLAB = 96  # blocks; with fewer, rereading the weights dominates


class _Plan(NamedTuple):
    first: int  # the slab's first block
    blocks: int
    down: int  # blocks in one sample
    across: int
    height: int  # of the image that is read or written
    width: int
    channels: int
    top: int
    left: int
    step: int  # floats from one block's transformed values to the next one's
    low: float
    high: float


@inlined
def _place(plan: _Plan, block: int) -> tuple[int, int, int]:
    """Returns the line and cell of a block's top left corner, and that corner's offset in bytes."""
    row, column = divmod(plan.first + block, plan.across)
    line, cell = row % plan.down * 2 - plan.top, column * 2 - plan.left
    return line, cell, 4 * plan.channels * ((row // plan.down * plan.height + line) * plan.width + cell)


@inlined
def _input_transform_1d(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, ...]:
    return a - c, b + c, c - b, b - d


@inlined
def _read_line(plan: _Plan, x: int, line: int, cell: int, count: int) -> tuple[Any, ...]:
    step, width = 4 * plan.channels, plan.width if 0 <= line < plan.height else 0
    return _input_transform_1d(
        load(x, count) if 0 <= cell < width else splat(0),
        load(x + step, count) if 0 <= cell + 1 < width else splat(0),
        load(x + 2 * step, count) if 0 <= cell + 2 < width else splat(0),
        load(x + 3 * step, count) if 0 <= cell + 3 < width else splat(0),
    )


def _transform_input(plan: _Plan, arrays: Addresses, item: int) -> None:
    step, down = 4 * plan.channels, 4 * plan.channels * plan.width
    for block in range(item * _ITEM_BLOCKS, min((item + 1) * _ITEM_BLOCKS, plan.blocks)):
        line, cell, corner = _place(plan, block)
        for channel in range(0, plan.channels, WIDTH):
            x, count = arrays[0] + corner + 4 * channel, plan.channels - channel
            a, b = _read_line(plan, x, line, cell, count), _read_line(plan, x + down, line + 1, cell, count)
            c = _read_line(plan, x + 2 * down, line + 2, cell, count)
            d = _read_line(plan, x + 3 * down, line + 3, cell, count)
            for j in range(4):
                column = _input_transform_1d(a[j], b[j], c[j], d[j])
                for i in range(4):
                    store(arrays[1] + 4 * (block * plan.step + channel) + (4 * i + j) * step, count, column[i])


@inlined
def _output_transform_1d(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, ...]:
    return a + b + c, b - c - d


@inlined
def _read_products(at: int, step: int, count: int) -> tuple[Any, ...]:
    return _output_transform_1d(
        load(at, count), load(at + step, count), load(at + 2 * step, count), load(at + 3 * step, count)
    )


def _transform_output(plan: _Plan, arrays: Addresses, item: int) -> None:
    """The output transform and the epilogue.

    Takes the GEMM's results, the residual or None, Y, and a flag that it sets if a result is not finite before its
    epilogue.
    """
    step, checksum = 4 * plan.channels, splat(0)
    for block in range(item * _ITEM_BLOCKS, min((item + 1) * _ITEM_BLOCKS, plan.blocks)):
        line, cell, corner = _place(plan, block)
        for channel in range(0, plan.channels, WIDTH):
            at, count = arrays[0] + 4 * (block * plan.step + channel), plan.channels - channel
            a, b = _read_products(at, step, count), _read_products(at + 4 * step, step, count)
            c, d = _read_products(at + 8 * step, step, count), _read_products(at + 12 * step, step, count)
            for j in range(2):
                column = _output_transform_1d(a[j], b[j], c[j], d[j])
                for i in range(2):
                    if line + i < plan.height and cell + j < plan.width:
                        result, place = column[i], corner + (i * plan.width + j) * step + 4 * channel
                        checksum += result
                        if arrays[1]:
                            result += load(arrays[1] + place, count)
                        store(arrays[2] + place, count, clamp(result, plan.low, plan.high))
    if not math.isfinite(total(checksum)):
        put_int(arrays[3], 1)


def suits_winograd(x: Images, y: Images, window: Window) -> bool:
    """Whether Winograd applies, and saves enough multiplications to pay for its transforms and larger weights."""
    blocks = y.batch * ceil_div(y.height, 2) * ceil_div(y.width, 2)
    fits = (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    is_wide = x.channels * y.channels >= 16 * (x.channels + y.channels)
    return fits and is_wide and blocks >= 24 and min(y.height, y.width) > 3


def transform_filters(w: Array, bias: Array, scale: Array | None) -> Array:
    """Applies the filter transform to weights of shape (outputs, 3, 3, channels), and packs them for the GEMM."""
    matrices = np.kron(_FILTER, _FILTER) @ w.reshape(len(w), 9, -1)
    biases = np.zeros((16, len(w)), np.float32)
    biases[5] = bias  # the one product that all four results add
    return pack_weights(matrices.swapaxes(0, 1), biases, None if scale is None else np.tile(scale, 16))


class Winograd:
    """A convolution of fixed shape. Call it with X, the transformed filters, the residual or None, and Y."""

    def __init__(self, x: Images, y: Images, before: Sequence[int], epilogue: Epilogue) -> None:
        down, across = ceil_div(y.height, 2), ceil_div(y.width, 2)
        # With a cache line between blocks, the rows of a tile do not all fall in one set of the cache.
        blocks, x_step, y_step = y.batch * down * across, 16 * x.channels + 16, 16 * y.channels + 16
        most = max(_MIN_SLAB, thread_pool().threads * _SLAB_FLOATS // (x_step + y_step))
        slab = ceil_div(blocks, ceil_div(blocks, most))
        self._floats = slab * x_step, slab * y_step
        offsets = np.arange(16 * x.channels).reshape(16, -1)
        grids = Grid(0, 0, 0, x_step), Grid(0, 0, 0, y_step)
        products = {
            count: Gemm((1, 1, count), *grids, offsets, y.channels, Epilogue())
            for count in {slab, blocks % slab or slab}
        }
        self._slabs = []
        for first in range(0, blocks, slab):
            count = min(slab, blocks - first)
            there = _Plan(first, count, down, across, *x[1:], before[0], before[1], x_step, *bounds(epilogue))
            back = _Plan(first, count, down, across, *y[1:], 0, 0, y_step, *bounds(epilogue))
            items, work = ceil_div(count, _ITEM_BLOCKS), 2 * MOVE_WORK * count
            self._slabs.append(
                (
                    KernelJob(_transform_input, there, items, work * x_step),
                    products[count],
                    KernelJob(_transform_output, back, items, work * y_step),
                )
            )

    def __call__(self, x: Array, weights: Array, residual: Array | None, y: Array) -> None:
        space = borrow_scratch(sum(self._floats))
        products, not_finite = space[self._floats[0] :], np.zeros(1, np.int64)
        for transform, multiply, transform_back in self._slabs:
            transform(x, space)
            multiply(space, weights, None, products)
            transform_back(products, residual, y, not_finite)
        release_scratch(space)
        if not_finite[0]:
            raise Declined
