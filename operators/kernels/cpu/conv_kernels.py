"""Convolutions of one or two dimensions, with their channels innermost."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.gemm_kernels import Gemm, Grid, packed
from blobflow.operators.kernels.cpu.layout import (
    Images,
    borrow,
    folded_bias,
    form_for,
    give_back,
    has_images,
    in_two_dimensions,
    is_planar,
)
from blobflow.operators.kernels.cpu.pool_kernels import Depthwise
from blobflow.operators.kernels.cpu.spatial_kernels import padding
from blobflow.operators.kernels.cpu.winograd_kernels import Winograd, suits, transformed
from blobflow.operators.nn.conv import Conv, ConvTranspose
from blobflow.operators.nn.window import Window
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import PLAIN, Kernel, KernelRequest, require_finite

_MOST_PHASES = 64
_MOST_PADDED = 1024  # times the image. The plain kernel needs no padded copy


class _Phase(NamedTuple):
    """Along one dimension, the cells of Y that use the same taps of the filter."""

    taps: range
    reach: range  # the cell of X that each tap lies on, for the first cell of Y
    stride: int  # in X
    cells: range  # of Y


def _phases(window: Window, dim: int, transposed: bool) -> list[_Phase]:
    """A convolution has one. A transposed one is as many small convolutions as its stride says, interleaved."""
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
    """How far the phases reach past each end of X."""
    before = max((-cell for phase in phases for cell in phase.reach), default=0)
    last = max((cell + (len(p.cells) - 1) * p.stride for p in phases for cell in p.reach), default=0)
    return max(0, before), max(0, last + 1 - size)


class _Convolution(Kernel):
    def __init__(self, op: Conv | ConvTranspose, request: KernelRequest) -> None:
        self.takes = self.gives = form_for(op)
        self.weights = range(1, len(request.inputs))
        self._op = op
        self._x, self._y = Images.of(op, request.inputs[0]), Images.of(op, request.outputs[0])
        self._window = in_two_dimensions(op.window(op.sizes(request.inputs[0].shape)))

    def _filters(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, Array]:
        """As (groups, outputs, height, width, channels), with the bias."""
        op = self._op
        w = weights[0] if op.channels_last else np.moveaxis(weights[0], 1, -1)
        w = w.reshape(op.group, len(w) // op.group, *self._window.kernel, -1)
        bias = folded_bias(self._y.channels, weights[1:], scale, shift)
        return w.swapaxes(1, -1) if isinstance(op, ConvTranspose) else w, bias


class _Dense(_Convolution):
    """X is copied only to pad it or to bring its channels together."""

    def __init__(self, op: Conv | ConvTranspose, request: KernelRequest) -> None:
        super().__init__(op, request)
        x, y = self._x, self._y
        by_line, by_cell = (_phases(self._window, dim, isinstance(op, ConvTranspose)) for dim in (0, 1))
        (top, bottom), (left, right) = _margins(by_line, x.height), _margins(by_cell, x.width)
        padded = x._replace(height=top + x.height + bottom, width=left + x.width + right)
        planar = is_planar(op, request) and not request.epilogue.residual  # which must come in X's form
        self.takes = PLAIN if planar else self.takes
        self._pad, self._floats = (
            padding(x, padded, (top, left), planar) if planar or padded != x else None,
            padded.size,
        )

        # The plain transposed and depthwise kernels skip the padding, where this one gives zero times the weight.
        self.may_decline = padded != x and (isinstance(op, ConvTranspose) or 1 < op.group == x.channels)

        self._phases, self._products = list(itertools.product(by_line, by_cell)), []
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
            self._products.append(
                Gemm(counts, source, target, offsets.reshape(op.group, -1), columns, request.epilogue)
            )

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, ...]:
        w, bias = self._filters(weights, scale, shift)
        if self.may_decline:
            require_finite(w)
        return tuple(
            packed(w[:, :, down.taps.start :: down.taps.step, across.taps.start :: across.taps.step], bias, scale)
            for down, across in self._phases
        )

    def run(self, inputs: Sequence[Any], prepared: Sequence[Array], residual: Any, outputs: Sequence[Any]) -> None:
        x = inputs[0]
        if self._pad:
            x = borrow(self._floats)
            self._pad(inputs[0], x)
        for i, product in enumerate(self._products):
            product(x, prepared[i], residual, outputs[0])
        if self._pad:
            give_back(x)


class _Tiled(_Convolution):
    """A transposed convolution whose windows lie edge to edge: each line of a window is one wider product."""

    def __init__(self, op: ConvTranspose, request: KernelRequest) -> None:
        super().__init__(op, request)
        x, y, (height, width) = self._x, self._y, self._window.kernel
        x_line, y_line, columns = x.width * x.channels, y.width * y.channels, width * y.channels
        source, offsets = Grid(0, x.height * x_line, x_line, x.channels), np.arange(x.channels)[None]
        targets = (Grid(line * y_line, y.height * y_line, height * y_line, columns) for line in range(height))
        self._products = [Gemm(x[:3], source, target, offsets, columns, request.epilogue) for target in targets]

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, ...]:
        w, bias = self._filters(weights, scale, shift)
        width = self._window.kernel[1]
        bias, scale = np.tile(bias, width), None if scale is None else np.tile(scale, width)
        return tuple(packed(line.reshape(1, len(bias), -1), bias, scale) for line in np.moveaxis(w[0], 0, 2))

    def run(self, inputs: Sequence[Any], prepared: Sequence[Array], residual: Any, outputs: Sequence[Any]) -> None:
        for product, weights in zip(self._products, prepared, strict=True):
            product(inputs[0], weights, residual, outputs[0])


class _Transformed(_Convolution):
    may_decline = True

    def __init__(self, op: Conv, request: KernelRequest) -> None:
        super().__init__(op, request)
        self._convolve = Winograd(self._x, self._y, self._window.before, request.epilogue)

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, ...]:
        w, bias = self._filters(weights, scale, shift)
        return (transformed(w[0], bias, scale),)

    def run(self, inputs: Sequence[Any], prepared: Sequence[Array], residual: Any, outputs: Sequence[Any]) -> None:
        self._convolve(inputs[0], prepared[0], residual, outputs[0])


def choose(op: Conv | ConvTranspose, request: KernelRequest) -> Kernel | None:
    if not has_images(request):
        return None
    x, y = Images.of(op, request.inputs[0]), Images.of(op, request.outputs[0])
    window = op.window(op.sizes(request.inputs[0].shape))
    if isinstance(op, ConvTranspose):
        covered = tuple(count * size for count, size in zip(window.output, window.kernel, strict=True))
        if op.group == 1 and window.kernel == window.strides and covered == window.image and not any(window.before):
            return _Tiled(op, request)
        return _Dense(op, request) if math.prod(window.strides) <= _MOST_PHASES else None
    if 1 < op.group == x.channels == y.channels:
        return Depthwise(op, request, window)
    if (
        math.prod(map(sum, zip(window.before, window.image, window.after, strict=True)))
        > _MOST_PADDED * x.height * x.width
    ):
        return None
    return _Transformed(op, request) if op.group == 1 and suits(x, y, window) else _Dense(op, request)
