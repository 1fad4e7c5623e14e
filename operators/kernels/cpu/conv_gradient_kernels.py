"""The weight, bias and data gradients of a 1-D or 2-D Conv, channels-last, as GEMMs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.kernels.cpu.depthwise_gradient_kernels import DepthwiseGradients
from blobflow.operators.kernels.cpu.gemm_kernels import Gemm, Grid, Packing
from blobflow.operators.kernels.cpu.layout import (
    Images,
    borrow_scratch,
    channels_last_format,
    has_images,
    in_two_dimensions,
    release_scratch,
)
from blobflow.operators.kernels.cpu.pool_gradient_kernels import window_scatter
from blobflow.operators.kernels.cpu.pool_kernels import COLUMNS
from blobflow.operators.kernels.cpu.spatial_kernels import padding
from blobflow.operators.nn.conv import ConvGradient, ConvolutionGradient
from blobflow.operators.nn.window import Window
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Epilogue, Kernel, KernelRequest

_COLUMN_FLOATS = 1 << 19  # a batch is cut into equal parts whose im2col matrix fits in this, or into single samples
_MAX_PADDED = 16  # a padded copy may be this many times the image; beyond that the plain kernel runs
_ONE = np.ones(1, np.float32)


def _grid(counts: Sequence[int], strides: Sequence[int]) -> Any:
    """Returns the offset of every position of a strided grid, in row-major order."""
    return np.asarray(strides) @ np.indices(counts).reshape(len(counts), -1)


class _WeightGradient:
    """dW = im2col(X).T @ dY, as an implicit GEMM that reduces over the windows, with dY as the packed matrix. db is a
    row of ones times the same packed dY.
    """

    def __init__(self, x: Images, y: Images, window: Window, group: int) -> None:
        top, left = before = [max(0, cells) for cells in window.before]
        padded = x._replace(
            height=top + x.height + max(0, window.after[0]), width=left + x.width + max(0, window.after[1])
        )
        self._pad, self._floats = padding(x, padded, before, False) if padded != x else None, padded.size
        line, depth, columns = padded.width * x.channels, x.channels // group, y.channels // group
        start = (top - window.before[0]) * line + (left - window.before[1]) * x.channels
        windows = _grid(y[:3], (padded.height * line, window.strides[0] * line, window.strides[1] * x.channels))
        self._pack = Packing(np.arange(len(windows)) * y.channels, np.arange(y.channels).reshape(group, -1))
        source = Grid(start, window.dilations[0] * line, window.dilations[1] * x.channels, 1)
        target = Grid(0, window.kernel[1] * depth * y.channels, depth * y.channels, y.channels)
        offsets, counts = np.arange(group)[:, None] * depth + windows, (window.kernel[0], window.kernel[1], depth)
        self._multiply = Gemm(counts, source, target, offsets, columns, Epilogue())
        self._add_up = Gemm((1, 1, 1), Grid(0, 0, 0, 0), Grid(0, 0, 0, 0), 0 * offsets, columns, Epilogue())
        self._shape = (*counts, y.channels)

    def __call__(self, x: Array, dy: Array, db: Array | None) -> Array:
        """Returns dW as (height, width, channels, filters), and fills `db` if it is given."""
        image = x
        if self._pad:
            self._pad(x, image := borrow_scratch(self._floats))
        panels, dw = borrow_scratch(self._pack.floats), np.empty(self._shape, np.float32)
        self._pack(dy, panels)
        self._multiply(image, panels, None, dw)
        if db is not None:
            self._add_up(_ONE, panels, None, db)
        release_scratch(panels)
        if self._pad:
            release_scratch(image)
        return dw


class _DataGradient:
    """dX = col2im(dY @ W), for a convolution with a single group."""

    def __init__(self, x: Images, y: Images, window: Window, channels_last: bool) -> None:
        taps, positions = math.prod(window.kernel), y.height * y.width
        cells = taps * x.channels
        most = max(1, min(x.batch, _COLUMN_FLOATS // (positions * cells)))
        self._part = next(part for part in range(most, 0, -1) if x.batch % part == 0)
        self._floats = self._part * positions * cells
        columns = _grid((taps, x.channels), (x.channels, 1) if channels_last else (1, taps))
        self._pack = Packing(np.arange(y.channels) * cells, columns[None])
        grids, steps = (Grid(0, 0, 0, y.channels), Grid(0, 0, 0, cells)), np.arange(y.channels)[None]
        self._multiply = Gemm((1, 1, self._part * positions), *grids, steps, cells, Epilogue())
        self._add = window_scatter(x._replace(batch=self._part), window, COLUMNS)

    def __call__(self, w: Array, dy: Array, dx: Array) -> None:
        panels, columns = borrow_scratch(self._pack.floats), borrow_scratch(self._floats)
        self._pack(w, panels)
        for first in range(0, len(dy), self._part):
            self._multiply(dy[first:], panels, None, columns)
            self._add(None, None, columns, dx[first:])  # type: ignore[arg-type]
        release_scratch(columns)
        release_scratch(panels)


class _Gradients(Kernel):
    formed, plain_outputs = (0, 2), (0,)

    def __init__(self, op: ConvGradient, request: KernelRequest, window: Window) -> None:
        conv = op.forward
        self.takes = self.gives = channels_last_format(conv)
        x, y = Images.of(conv, request.inputs[0]), Images.of(conv, request.inputs[2])
        self._weight_gradient, self._to_bias = _WeightGradient(x, y, window, conv.group), not op.no_bias
        self._data_gradient = _DataGradient(x, y, window, conv.channels_last) if op.to_input else None
        self._axes = (3, 0, 1, 2) if conv.channels_last else (3, 2, 0, 1)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        x, w, dy = inputs
        if self._data_gradient:
            self._data_gradient(w, dy, outputs[-1])
        dw = self._weight_gradient(x, dy, outputs[1] if self._to_bias else None).transpose(self._axes)
        outputs[0].reshape(dw.shape)[...] = dw


def choose(op: ConvolutionGradient[Any], request: KernelRequest) -> Kernel | None:
    if not (has_images(request) and isinstance(op, ConvGradient)):
        return None
    conv, x, dy = op.forward, request.inputs[0].shape, request.inputs[2].shape
    window = in_two_dimensions(conv.window(conv.sizes(x)))
    if conv.channels(x) == conv.channels(dy) == conv.group > 1:
        return DepthwiseGradients(op, request, window)
    if conv.group > 1 and op.to_input:
        return None
    padded = math.prod(map(sum, zip(window.before, window.image, window.after, strict=True)))
    return _Gradients(op, request, window) if padded <= _MAX_PADDED * math.prod(window.image) else None
