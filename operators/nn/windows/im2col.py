"""The reference convolution and its data and weight gradients, by im2col and GEMM on channels-first arrays."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import primitive

COLUMN_BYTES = 1 << 25  # the most im2col bytes for one chunk of a batch, unless a single sample needs more

_ALL: Any = slice(None)  # NumPy's stubs cannot type an index with unpacked parts


def _chunks(batch: int, sample_bytes: int) -> Iterator[slice]:
    """Splits a batch into chunks of samples whose im2col matrices fit COLUMN_BYTES. The first chunk is the largest."""
    step = max(1, COLUMN_BYTES // sample_bytes)
    return (slice(start, min(start + step, batch)) for start in range(0, batch, step))


def _im2col(xp: Any, x: Array, window: Window, group: int) -> Iterator[tuple[slice, Array]]:
    """Yields each chunk's slice of the batch and its im2col matrices, as (samples, group, cells, positions).

    All chunks share one buffer, so each must be used before the next is taken.
    """
    channels, positions = x.shape[1], math.prod(window.output)
    if window.is_pointwise:
        yield slice(None), x.reshape(len(x), group, -1, positions)
        return
    parts = list(_chunks(len(x), channels * math.prod(window.kernel) * positions * x.itemsize))
    # No tap writes to the padding's entries, so they stay zero from chunk to chunk.
    buffer = xp.zeros((parts[0].stop, channels, *window.kernel, *window.output), x.dtype)
    for part in parts:
        columns = buffer[: part.stop - part.start]
        for tap in window.taps():
            columns[_ALL, _ALL, *tap.offset, *tap.windows] = x[part, _ALL, *tap.cells]
        yield part, columns.reshape(len(columns), group, -1, positions)


@primitive
def correlate(xp: Any, x: Array, w: Array, window: Window, group: int) -> Array:
    """The forward convolution: multiplies each window of `x` by each of the filters `w`."""
    if not (x.size and w.size):
        return xp.zeros((len(x), len(w), *window.output), x.dtype)  # type: ignore[no-any-return]
    if group > 1 and w.shape[1] == 1:
        return _depthwise(xp, x, w, window, group)
    y: Array = xp.empty((len(x), len(w), *window.output), x.dtype)
    matrices, products = w.reshape(group, len(w) // group, -1), y.reshape(len(x), group, len(w) // group, -1)
    for part, columns in _im2col(xp, x, window, group):
        xp.matmul(matrices, columns, out=products[part])
    return y


def _depthwise(xp: Any, x: Array, w: Array, window: Window, group: int) -> Array:
    """A depthwise convolution, summed tap by tap: with one channel in each group, im2col and GEMM gain nothing."""
    copies = len(w) // group
    y: Array = xp.zeros((len(x), group, copies, *window.output), x.dtype)
    weights = w.reshape(group, copies, *window.kernel, *[1] * len(window.kernel))
    for part in _chunks(len(x), y.nbytes // len(x)):
        for tap in window.taps():
            sums = y[part, _ALL, _ALL, *tap.windows]
            sums += x[part, _ALL, np.newaxis, *tap.cells] * weights[_ALL, _ALL, *tap.offset]
    return y.reshape(len(x), len(w), *window.output)


@primitive
def data_gradient(xp: Any, y: Array, w: Array, window: Window, group: int) -> Array:
    """The gradient of `correlate` with respect to its input, given the output's gradient `y`: GEMM, then col2im."""
    channels, positions = w.shape[1] * group, math.prod(window.output)
    x: Array = xp.zeros((len(y), channels, *window.image), y.dtype)
    if y.size and w.size:
        matrices = w.reshape(group, len(w) // group, -1).swapaxes(1, 2)
        rows = y.reshape(len(y), group, -1, positions)
        if window.is_pointwise:
            xp.matmul(matrices, rows, out=x.reshape(len(x), group, -1, positions))
            return x
        for part in _chunks(len(y), channels * math.prod(window.kernel) * positions * x.itemsize):
            columns = (matrices @ rows[part]).reshape(-1, channels, *window.kernel, *window.output)
            for tap in window.taps():
                sums = x[part, _ALL, *tap.cells]
                sums += columns[_ALL, _ALL, *tap.offset, *tap.windows]
    return x


@primitive
def weight_gradient(xp: Any, x: Array, y: Array, window: Window, group: int) -> Array:
    """The gradient of `correlate` with respect to its filters, given its input `x` and the output's gradient `y`."""
    w: Array = xp.zeros((y.shape[1], x.shape[1] // group, *window.kernel), x.dtype)
    if y.size and w.size and 1 < group == x.shape[1] == y.shape[1]:
        # The depthwise case skips the padding, as its forward pass does: 0 times an infinite gradient would be NaN.
        for tap in window.taps():
            terms = x[_ALL, _ALL, *tap.cells] * y[_ALL, _ALL, *tap.windows]
            w[_ALL, 0, *tap.offset] = terms.sum(axis=tuple(range(2, x.ndim))).sum(axis=0)
    elif y.size and w.size:
        sums, rows = w.reshape(group, len(w) // group, -1), y.reshape(len(y), group, len(w) // group, -1)
        for part, columns in _im2col(xp, x, window, group):
            # The samples are laid side by side, so that one GEMM also sums over the batch.
            left = rows[part].transpose(1, 2, 0, 3).reshape(group, rows.shape[2], -1)
            sums += left @ columns.transpose(1, 2, 0, 3).reshape(group, columns.shape[2], -1).swapaxes(1, 2)
    return w
