"""1-D and 2-D convolution and transposed convolution, channels-last. `choose` picks the algorithm.

The general one is an implicit GEMM: each output pixel is a row of the im2col matrix, which is never built. The GEMM
reads each window in place, through a table of offsets.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.gemm_kernels import Gemm, Grid, pack_weights
from blobflow.operators.kernels.cpu.layout import (
    Images,
    borrow_scratch,
    channels_last_format,
    folded_bias,
    has_images,
    in_two_dimensions,
    is_planar,
    release_scratch,
)
from blobflow.operators.kernels.cpu.pool_kernels import Depthwise
from blobflow.operators.kernels.cpu.spatial_kernels import padding
from blobflow.operators.kernels.cpu.winograd_kernels import Winograd, suits_winograd, transform_filters
from blobflow.operators.nn.conv import Conv, ConvTranspose
from blobflow.operators.nn.window import Window
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import PLAIN, Kernel, KernelRequest, require_finite

_MAX_PHASES = 64
_MAX_PADDED = 1024  # a padded copy may be this many times the image; beyond that the plain kernel runs


class _Phase(NamedTuple):
    """Along one dimension, the output pixels that use the same filter taps."""

    taps: range
    reach: range  # for the first output pixel, the input pixel under each tap
    stride: int  # in X
    cells: range  # of Y


def _phases(window: Window, dim: int, transposed: bool) -> list[_Phase]:
    """Returns the phases along `dim`.

    A convolution has one. A transposed convolution of stride s is s small interleaved convolutions (its polyphase
    decomposition).
    """
    kernel, stride, before = window.kernel[dim], window.strides[dim], window.before[dim]
    if not transposed:
        reach = range(-before, kernel * window.dilations[dim] - before, window.dilations[dim])
        return [_Phase(range(kernel), reach, stride, range(window.output[dim]))]
    phases = []
    for first in range(min(stride, window.image[dim])):
        nearest, tap = divmod(first + before, stride)
        taps = range(tap, kernel, stride)
        phases.append(_Phase(taps, range(nearest, nearest - len(taps), -1), 1, range(first, window.image[dim], stride)))
    return phases


def _margins(phases: Sequence[_Phase], size: int) -> tuple[int, int]:
    """Returns the padding that the phases need before and after an input dimension of this size."""
    before = max((-cell for phase in phases for cell in phase.reach), default=0)
    last = max((cell + (len(p.cells) - 1) * p.stride for p in phases for cell in p.reach), default=0)
    return max(0, before), max(0, last + 1 - size)


class _Convolution(Kernel):
    def __init__(self, op: Conv | ConvTranspose, request: KernelRequest) -> None:
        self.takes = self.gives = channels_last_format(op)
        self.weights = range(1, len(request.inputs))
        self._op = op
        self._x, self._y = Images.of(op, request.inputs[0]), Images.of(op, request.outputs[0])
        self._window = in_two_dimensions(op.window(op.sizes(request.inputs[0].shape)))

    def _filters(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, Array]:
        """Returns the filters as (groups, outputs, height, width, channels), and the folded bias."""
        op = self._op
        w = weights[0] if op.channels_last else np.moveaxis(weights[0], 1, -1)
        w = w.reshape(op.group, len(w) // op.group, *self._window.kernel, -1)
        bias = folded_bias(self._y.channels, weights[1:], scale, shift)
        return w.swapaxes(1, -1) if isinstance(op, ConvTranspose) else w, bias


class _ImplicitGemm(_Convolution):
    """One implicit GEMM for each phase. X is copied only to pad it or to transpose it to channels-last."""

    def __init__(self, op: Conv | ConvTranspose, request: KernelRequest) -> None:
        super().__init__(op, request)
        x, y = self._x, self._y
        by_line, by_cell = (_phases(self._window, dim, isinstance(op, ConvTranspose)) for dim in (0, 1))
        (top, bottom), (left, right) = _margins(by_line, x.height), _margins(by_cell, x.width)
        padded = x._replace(height=top + x.height + bottom, width=left + x.width + right)
        planar = is_planar(op, request) and not request.epilogue.residual  # a residual shares X's format
        self.takes = PLAIN if planar else self.takes
        self._pad, self._floats = (
            padding(x, padded, (top, left), planar) if planar or padded != x else None,
            padded.size,
        )

        # The plain transposed and depthwise kernels skip the padding. This one multiplies its zeros by the weights,
        # which gives NaN if a weight is infinite.
        self.may_decline = padded != x and (isinstance(op, ConvTranspose) or 1 < op.group == x.channels)

        self._phases, self._gemms = list(itertools.product(by_line, by_cell)), []
        self.prepared_as = tuple((down.taps, across.taps) for down, across in self._phases)
        x_line, y_line = padded.width * x.channels, y.width * y.channels
        for down, across in self._phases:
            taps = np.add.outer(np.array(down.reach) * x_line, np.array(across.reach) * x.channels)
            offsets = np.arange(x.channels).reshape(op.group, 1, -1) + taps.reshape(-1, 1)
            origin = top * x_line + left * x.channels
            source = Grid(origin, padded.height * x_line, down.stride * x_line, across.stride * x.channels)
            origin = down.cells.start * y_line + across.cells.start * y.channels
            target = Grid(origin, y.height * y_line, down.cells.step * y_line, across.cells.step * y.channels)
            counts, columns = (x.batch, len(down.cells), len(across.cells)), y.channels // op.group
            self._gemms.append(Gemm(counts, source, target, offsets.reshape(op.group, -1), columns, request.epilogue))

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, ...]:
        w, bias = self._filters(weights, scale, shift)
        if self.may_decline:
            require_finite(w)
        return tuple(
            pack_weights(w[:, :, down.taps.start :: down.taps.step, across.taps.start :: across.taps.step], bias, scale)
            for down, across in self._phases
        )

    def run(self, inputs: Sequence[Any], prepared: Sequence[Array], residual: Any, outputs: Sequence[Any]) -> None:
        x = inputs[0]
        if self._pad:
            x = borrow_scratch(self._floats)
            self._pad(inputs[0], x)
        for i, gemm in enumerate(self._gemms):
            gemm(x, prepared[i], residual, outputs[0])
        if self._pad:
            release_scratch(x)


class _NonOverlappingTranspose(_Convolution):
    """A transposed convolution whose windows tile the output without overlap: one GEMM for each filter row."""

    def __init__(self, op: ConvTranspose, request: KernelRequest) -> None:
        super().__init__(op, request)
        x, y, (height, width) = self._x, self._y, self._window.kernel
        x_line, y_line, columns = x.width * x.channels, y.width * y.channels, width * y.channels
        source, offsets = Grid(0, x.height * x_line, x_line, x.channels), np.arange(x.channels)[None]
        targets = (Grid(line * y_line, y.height * y_line, height * y_line, columns) for line in range(height))
        self._gemms = [Gemm(x[:3], source, target, offsets, columns, request.epilogue) for target in targets]

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, ...]:
        w, bias = self._filters(weights, scale, shift)
        width = self._window.kernel[1]
        bias, scale = np.tile(bias, width), None if scale is None else np.tile(scale, width)
        return tuple(pack_weights(line.reshape(1, len(bias), -1), bias, scale) for line in np.moveaxis(w[0], 0, 2))

    def run(self, inputs: Sequence[Any], prepared: Sequence[Array], residual: Any, outputs: Sequence[Any]) -> None:
        for gemm, weights in zip(self._gemms, prepared, strict=True):
            gemm(inputs[0], weights, residual, outputs[0])


class _WinogradConv(_Convolution):
    """A 3x3 convolution by Winograd's algorithm, which declines non-finite values."""

    may_decline = True

    def __init__(self, op: Conv, request: KernelRequest) -> None:
        super().__init__(op, request)
        self._convolve = Winograd(self._x, self._y, self._window.before, request.epilogue)

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, ...]:
        w, bias = self._filters(weights, scale, shift)
        return (transform_filters(w[0], bias, scale),)

    def run(self, inputs: Sequence[Any], prepared: Sequence[Array], residual: Any, outputs: Sequence[Any]) -> None:
        self._convolve(inputs[0], prepared[0], residual, outputs[0])


def choose(op: Conv | ConvTranspose, request: KernelRequest) -> Kernel | None:
    """Returns the depthwise, Winograd or GEMM kernel that suits these shapes, or None for the plain operator."""
    if not has_images(request):
        return None
    x, y = Images.of(op, request.inputs[0]), Images.of(op, request.outputs[0])
    window = op.window(op.sizes(request.inputs[0].shape))
    if isinstance(op, ConvTranspose):
        covered = tuple(count * size for count, size in zip(window.output, window.kernel, strict=True))
        if op.group == 1 and window.kernel == window.strides and covered == window.image and not any(window.before):
            return _NonOverlappingTranspose(op, request)
        return _ImplicitGemm(op, request) if math.prod(window.strides) <= _MAX_PHASES else None
    if 1 < op.group == x.channels == y.channels:
        return Depthwise(op, request, window)
    if (
        math.prod(map(sum, zip(window.before, window.image, window.after, strict=True)))
        > _MAX_PADDED * x.height * x.width
    ):
        return None
    return _WinogradConv(op, request) if op.group == 1 and suits_winograd(x, y, window) else _ImplicitGemm(op, request)
