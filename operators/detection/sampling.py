"""The operators that read images between their cells: grid sampling and deformable convolution."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blobflow.operators.base import ExtensionOperator
from blobflow.operators.common.arrays import per_row, widened
from blobflow.operators.detection.base import check_shape
from blobflow.operators.detection.geometry import packed, rounded, unpacked
from blobflow.proto.errors import DataError, NetError, ShapeError
from blobflow.runtime.ir.dims import Dim, conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import primitive
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, Port
from blobflow.runtime.op.cost import Cost, Specs, size_of
from blobflow.runtime.op.registry import register


@primitive
def blended_rows(table: Array, rows: Array, weights: Array) -> Any:
    """For each row of `rows`, the sum of those rows of the table times their weights."""
    return sum(table.take(rows[:, tap], axis=0) * weights[:, tap, None] for tap in range(rows.shape[1]))


def _taps(at: Any, size: int, is_linear: bool) -> list[tuple[Any, Any, Any]]:
    """Along one axis: each cell that a position reads, whether that is inside the image, and its weight."""
    at = np.minimum(np.where(at > -2, at, -2), size + 1)  # NaN is outside too
    low = np.floor(at)
    cell, share = low.astype(np.int32), at - low
    taps = [(cell, 1 - share), (cell + 1, share)] if is_linear else [(cell, 1 - share)]
    return [(cell.astype(np.int64), (cell >= 0) & (cell < size), weight) for cell, weight in taps]


def cell_table(xp: Any, x: Array) -> Any:
    """A row for each cell of channels-last images, and then a row of zeros."""
    return np.concatenate([x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), xp.zeros((1, x.shape[-1]), x.dtype)])


def sampled(
    xp: Any, x: Array, images: Any, positions: Sequence[Array], is_linear: bool = True, factors: Array | None = None
) -> Any:
    """Reads channels-last images at positions, with zeros outside. The result has their shape, and then the channels.

    There is an array of positions for each spatial axis, and `images` broadcasts against them. Unless `is_linear`, they
    are whole numbers.
    """
    table, shape = cell_table(xp, x), positions[0].shape
    rows, weights = taps_of(x, images, positions, is_linear, factors)
    taps = math.prod(shape), rows.shape[-1]
    return blended_rows(table, rows.reshape(taps), weights.reshape(taps)).reshape(*shape, x.shape[-1])


def taps_of(x: Array, images: Any, positions: Sequence[Array], is_linear: bool, factors: Any) -> tuple[Any, Any]:
    """The rows of `cell_table` that each position reads, and their weights, along a new last axis."""
    sizes, outside = x.shape[1:-1], math.prod(x.shape[:-1])
    rows, weights = [], []
    for corner in itertools.product(*(_taps(at, size, is_linear) for at, size in zip(positions, sizes, strict=True))):
        row, is_inside, weight = images, True, 1 if factors is None else factors
        for (cell, is_within, share), size in zip(corner, sizes, strict=True):
            row, is_inside, weight = cell + row * size, is_within & is_inside, share * weight
        rows.append(np.where(is_inside, row - outside, 0) + outside)
        weights.append(weight)
    return packed(rows), packed(weights)


@register
class GridSample(ExtensionOperator):
    """Reads X, which is (N, C, ...), at the points of `grid`, which is (N, ..., axes).

    A point has its coordinates from the last axis to the first, and each runs from -1 to 1 across the image.
    """

    inputs = (Port("X", FLOATS, rank=3, or_more=True), Port("grid", like="X", rank=3, or_more=True))
    outputs = (Port("Y", like="X"),)
    allocates = True
    method: Literal["linear", "nearest", "nearest_away"] = arg(
        default="linear", doc="Blend the cells around, or take the nearest: at a tie the even one, or that away from 0."
    )
    padding: Literal["zeros", "border", "reflection"] = arg(default="zeros", doc="What lies outside the image.")
    align_corners: bool = arg(default=False, doc="-1 and 1 are the centers of the outer cells, and not their edges.")

    def infer(self, x: Spec, grid: Spec) -> Spec:
        axes = len(x.shape) - 2
        if axes > 3 or 0 in x.shape[2:]:
            raise ShapeError("X needs 1 to 3 spatial dimensions, and none of size 0")
        check_shape("grid", grid, x.shape[0], *[None] * axes, axes)
        return Spec((*x.shape[:2], *grid.shape[1:-1]), layout=x.layout, lod_level=x.lod_level)

    def position(self, coordinate: Any, size: int) -> Any:
        span, margin = (size - 1, 0.0) if self.align_corners else (size, 0.5)
        at = (coordinate + 1) * 0.5 * span - margin
        if self.padding == "reflection" and span > 0:
            distance = abs(at + margin)
            rest = distance - np.floor(distance / (2 * span)) * (2 * span)
            at = np.minimum(rest, 2 * span - rest) - margin
        if self.padding != "zeros":
            at = np.minimum(np.maximum(at, 0), size - 1)
        if self.method == "linear":
            return at
        nearest = rounded(at)
        return (
            np.where(abs(nearest - at) == 0.5, 2 * rounded(at * 0.5), nearest) if self.method == "nearest" else nearest
        )

    def run(self, x: Array, grid: Array) -> Any:
        positions = list(map(self.position, unpacked(widened(grid))[::-1], x.shape[2:]))
        images = per_row(self.xp.arange(x.shape[0]), x.ndim - 1)
        y = sampled(self.xp, np.moveaxis(widened(x), 1, -1), images, positions, self.method == "linear")
        return np.moveaxis(y, -1, 1).astype(x.dtype, order="C")


@register
class AffineGrid(ExtensionOperator):
    """The grid with which GridSample applies the affine maps `theta`, (N, 2, 3) or (N, 3, 4).

    `shape` is that of the sampled images, (N, C, ...).
    """

    inputs = (Port("theta", FLOATS, rank=3), Port("shape", INDICES, rank=1, host=True))
    outputs = (Port("grid", like="theta"),)
    allocates = True
    align_corners: bool = arg(default=False, doc="-1 and 1 are the centers of the outer cells, and not their edges.")

    def infer(self, theta: Spec, shape: Spec) -> Spec:
        (rank,) = shape.shape
        axes: Any = rank - 2 if isinstance(rank, int) else theta.shape[1]
        if axes not in (2, 3):
            raise ShapeError("shape needs 4 values with a theta of (N, 2, 3), or 5 with one of (N, 3, 4)")
        check_shape("theta", theta, None, axes, axes + 1)
        check_shape("shape", shape, axes + 2)
        return Spec((theta.shape[0], *(shape.value or [None] * (axes + 2))[2:], axes))

    def run(self, theta: Array, shape: Array) -> Any:
        sizes, maps = shape.tolist()[2:], widened(theta)
        if any(size < 0 for size in sizes):
            raise DataError(f"shape is {shape.tolist()}, which has a negative size")
        maps = maps.reshape(theta.shape[0], *[1] * len(sizes), *theta.shape[1:])
        grid = maps[..., -1]
        for i, size in enumerate(reversed(sizes)):
            cells = self.xp.arange(size, dtype=maps.dtype) * 2
            line = (cells / max(size - 1, 1) if self.align_corners else (cells + 1) / size) - 1
            grid = grid + maps[..., i] * per_row(line, i + 2)
        return grid.astype(theta.dtype, copy=False)


@register
class DeformableConv(ExtensionOperator):
    """A 2-D convolution whose taps each move by an offset, and are weighted by `mask` (arXiv:1811.11168).

    For each offset group and tap, `offsets` has a channel for the rows and one for the columns, and `mask` has one.
    """

    inputs = (
        Port("X", FLOATS, rank=4),
        Port("W", like="X", rank=4),
        Port("offsets", like="X", rank=4),
        Port("mask", like="X", rank=4, optional=True),
    )
    outputs = (Port("Y", like="X"),)
    allocates = True
    strides: tuple[int, ...] = arg(default=(1, 1), ge=1, le=1 << 24, doc="The step between windows, down and across.")
    pads: tuple[int, ...] = arg(default=(0, 0, 0, 0), ge=0, le=1 << 24, doc="Zeros at the top, left, bottom and right.")
    dilations: tuple[int, ...] = arg(default=(1, 1), ge=1, le=1 << 24, doc="The step between a window's cells.")
    group: int = arg(default=1, ge=1, doc="Splits the channels of X and of Y into this many blocks, joined one to one.")
    offset_group: int = arg(default=1, ge=1, doc="Splits the channels of X into blocks that have their own offsets.")

    def check(self) -> None:
        if (len(self.strides), len(self.dilations), len(self.pads)) != (2, 2, 4):
            raise NetError("it needs two strides, two dilations and four pads")

    def output_size(self, axis: int, size: Dim, kernel: Dim) -> Dim:
        if not (isinstance(size, int) and isinstance(kernel, int)):
            return None
        room = size + self.pads[axis] + self.pads[axis + 2] - (kernel - 1) * self.dilations[axis] - 1
        if room < 0 or not (size and kernel):
            raise ShapeError(f"a kernel of {kernel} does not fit the {size} cells of X")
        return room // self.strides[axis] + 1

    def infer(self, x: Spec, w: Spec, offsets: Spec, mask: Spec | None = None) -> Spec:
        if conflict(x.shape[1], taken := product((w.shape[1], self.group))):
            raise ShapeError(f"X has {x.shape[1]} channels, but W takes {taken} with group={self.group}")
        for size, name in ((w.shape[0], "group"), (x.shape[1], "offset_group")):
            if isinstance(size, int) and size % getattr(self, name):
                raise ShapeError(f"{name}={getattr(self, name)} does not divide {size} channels")
        sizes = map(self.output_size, (0, 1), x.shape[2:], w.shape[2:])
        taps = product((self.offset_group, *w.shape[2:]))
        check_shape("offsets", offsets, x.shape[0], product((2, taps)), *sizes)
        if mask is not None:
            check_shape("mask", mask, x.shape[0], taps, *offsets.shape[2:])
        return Spec((x.shape[0], w.shape[0], *offsets.shape[2:]), layout=x.layout)

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        return Cost(product((size_of(outputs[0]), *inputs[1].shape[1:])))

    def columns(self, x: Array, kernel: Sequence[int], offsets: Array, mask: Array | None) -> Any:
        """What the taps read, as (N, rows, columns, kernel rows, kernel columns, offset groups, channels)."""
        (batch, channels, *image), sizes, blocks = x.shape, offsets.shape[2:], self.offset_group
        arange, positions = self.xp.arange, []
        moves = offsets.reshape(batch, blocks, *kernel, 2, *sizes).transpose(4, 0, 5, 6, 2, 3, 1)
        for i in (0, 1):
            starts = per_row(arange(sizes[i], dtype=x.dtype) * self.strides[i] - self.pads[i], 5 - i)
            positions.append(moves[i] + (starts + per_row(arange(kernel[i], dtype=x.dtype) * self.dilations[i], 3 - i)))
        if mask is not None:
            mask = mask.reshape(batch, blocks, *kernel, *sizes).transpose(0, 4, 5, 2, 3, 1)
        parts = np.moveaxis(x.reshape(batch * blocks, channels // blocks, *image), 1, -1)
        return sampled(self.xp, parts, arange(batch * blocks).reshape(batch, 1, 1, 1, 1, blocks), positions, True, mask)

    def run(self, x: Array, w: Array, offsets: Array, mask: Array | None = None) -> Any:
        (filters, depth, *kernel), (batch, _, *sizes), group = w.shape, offsets.shape, self.group
        cells, taps = batch * math.prod(sizes), math.prod(kernel)
        columns = self.columns(widened(x), kernel, widened(offsets), mask if mask is None else widened(mask))
        columns = columns.reshape(cells, taps, group, depth).transpose(2, 0, 1, 3).reshape(group, cells, taps * depth)
        weights = widened(w).reshape(group, filters // group, depth, taps).transpose(0, 3, 2, 1)
        y = columns @ weights.reshape(group, taps * depth, filters // group)
        return y.transpose(1, 0, 2).reshape(batch, *sizes, filters).transpose(0, 3, 1, 2).astype(x.dtype, order="C")
