"""RoI pooling: a feature map of fixed size for each region of interest.

The operators work out each RoI's bins with arithmetic that can be traced. The two primitives then reduce the bins of
channels-last images, and operators/kernels/cpu/regions.py implements them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from blobflow.operators.common.arrays import occurs, per_row
from blobflow.operators.detection.base import check_shape
from blobflow.operators.detection.boxes import check_rois, images_of
from blobflow.operators.detection.geometry import Coordinates, direction, packed, rounded, sizes_of, unpacked
from blobflow.operators.detection.sampling import blended_rows, cell_table, taps_of
from blobflow.operators.nn.channels import Ordered
from blobflow.proto.errors import DataError, ShapeError
from blobflow.runtime.gradient import refuses
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import primitive
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, INDICES, INT32, Port
from blobflow.runtime.op.registry import register

MAX_COORDINATE = 1 << 15  # in cells. It bounds the samples of a RoI
_MOST_BINS, _MOST_SAMPLES = 1 << 12, 256  # of a RoI and of a bin, along one axis


def _sample_weights(start: Any, step: Any, samples: Any, bins: int, size: int) -> tuple[slice, Array]:
    """Along one axis: the cells that a RoI's samples touch, and the summed weight of each for each bin."""
    owners, within = np.divmod(np.arange(bins * int(samples)), int(samples))
    at = start + step * (owners.astype(np.float32) + (within.astype(np.float32) + 0.5) / samples)
    inside = (at >= -1) & (at <= size)
    owners, at = owners[inside], at[inside].clip(0, size - 1)
    low, weights = at.astype(np.int64), np.zeros((bins, size + 1), np.float32)
    np.add.at(weights, (owners, low), 1 - (at - low))
    np.add.at(weights, (owners, low + 1), at - low)
    cells = slice(low.min(initial=size), min(low.max(initial=0) + 2, size))
    return cells, weights[:, cells]


@primitive
def summed_samples(x: Array, images: Array, grids: Array, bins: tuple[int, int]) -> Array:
    """Sums bilinear samples that are evenly spread over each bin. Samples more than a cell outside the image are 0.

    A row of `grids` holds where the bins start, their size, and the samples in each: for the height, then the width.
    """
    y = np.zeros((len(images), *bins, x.shape[3]), x.dtype)
    for result, image, grid in zip(y, images, grids.reshape(-1, 2, 3), strict=True):
        if grid[:, 2].min() > 0:
            (rows, down), (columns, across) = (_sample_weights(*grid[i], bins[i], x.shape[1 + i]) for i in (0, 1))  # type: ignore[call-arg]
            result[:] = across @ np.tensordot(down, x[image, rows, columns], 1)
    return y


def _for_each_bin(reduce: Callable[..., Any], y: Array, x: Array, images: Array, rows: Array, columns: Array) -> Array:
    """Sets y[roi, i, j] to `reduce(cells, i, j, top, left)` for each bin that has cells."""
    for result, image, down, across in zip(y, images, rows.tolist(), columns.tolist(), strict=True):
        for i, (top, bottom) in enumerate(down):
            for j, (left, right) in enumerate(across):
                if top < bottom and left < right:
                    result[i, j] = reduce(x[image, top:bottom, left:right], i, j, top, left)
    return y


@primitive
def bin_maxima(x: Array, images: Array, rows: Array, columns: Array) -> Array:
    """Each bin's largest value, or 0 if it is empty. `rows` and `columns` hold the start and stop of each bin."""
    y = np.zeros((len(images), rows.shape[1], columns.shape[1], x.shape[3]), x.dtype)
    return _for_each_bin(lambda cells, *_: np.fmax.reduce(cells, (0, 1), initial=-np.inf), y, x, images, rows, columns)


class _RegionPooling(Ordered):
    """A RoI is (image, x1, y1, x2, y2), or a box whose image is in `images` or else is the first."""

    inputs = (Port("X", FLOAT32, rank=4), Port("rois", FLOAT32, rank=2), Port("images", INDICES, rank=1, optional=True))
    outputs: ClassVar[tuple[Port, ...]] = (Port("Y", FLOAT32),)
    host_only = True
    columns: ClassVar[int] = 4  # of a box
    gradient = refuses("it is implemented for inference only")
    spatial_scale: float = arg(default=1.0, doc="The cells of X for each unit of a RoI.")
    pooled_h: int = arg(default=1, ge=1, le=_MOST_BINS, doc="The rows of bins.")
    pooled_w: int = arg(default=1, ge=1, le=_MOST_BINS, doc="The columns of bins.")

    def infer(self, x: Spec, rois: Spec, images: Spec | None = None) -> Any:
        check_rois(rois, self.columns)
        if images is not None:
            check_shape("images", images, rois.shape[0])
        if 0 in self.sizes(x.shape):
            raise ShapeError("X has a spatial dimension of size 0")
        return Spec(self.joined(rois.shape[0], self.channels(x.shape), (self.pooled_h, self.pooled_w)), layout=x.layout)

    def in_cells(self, box: Array) -> Coordinates:
        """Scales boxes. A launch runs its kernels before it declines, so boxes past the limit are also set to 0."""
        scaled = box * self.spatial_scale
        is_wild = ~(abs(scaled) <= MAX_COORDINATE)
        if occurs(is_wild):
            raise DataError(
                f"RoI {is_wild.any(1).argmax()} is not finite, or reaches past the limit of {MAX_COORDINATE:,} cells"
            )
        return unpacked(np.where(is_wild, 0, scaled))

    def operands(self, x: Array, rois: Array, images: Array | None) -> tuple[Array, Array]:
        """X with its channels last, and each RoI's image."""
        x = x if self.channels_last else x.transpose(0, 2, 3, 1)
        return x, images_of(self.xp, rois, x.shape[0], images, self.columns)

    def in_order(self, y: Array) -> Array:
        return y if self.channels_last else y.transpose(0, 3, 1, 2).copy()

    def bins(self, x: Array, starts: Coordinates, sizes: Coordinates, moves_last: bool) -> list[Array]:
        """The rows and the columns of whole cells that each bin touches. `moves_last` adds the start after rounding."""
        spans = []
        for i, count, limit in ((1, self.pooled_h, x.shape[1]), (0, self.pooled_w, x.shape[2])):
            edges, start = (sizes[i] / count)[:, None] * np.arange(count + 1, dtype=np.float32), starts[i][:, None]
            edges, shift = (edges, start) if moves_last else (edges + start, 0)
            span = packed([np.floor(edges[:, :-1]) + shift, shift - np.floor(-edges[:, 1:])])
            spans.append(np.minimum(np.maximum(span, 0), limit).astype(np.int64))
        return spans


@register
class RoIAlign(_RegionPooling):
    """Divides each RoI into bins, and averages bilinear samples in each.

    A RoI is (image, x1, y1, x2, y2), or a box whose image is in `images` or else is the first.
    """

    sampling_ratio: int = arg(
        default=-1, le=_MOST_SAMPLES, doc="A bin's samples along each axis. Below 1, its size rounded up."
    )
    aligned: bool = arg(default=False, doc="Cells have their centers at halves, and a RoI may be smaller than one.")
    empty_value: float = arg(default=np.nan, doc="What a RoI without samples gives.")

    def run(self, x: Array, rois: Array, images: Array | None = None) -> Array:
        box, grid = [corner - 0.5 * self.aligned for corner in self.in_cells(rois[:, -4:])], list[Any]()
        sizes = [size if self.aligned else np.maximum(size, 1) for size in sizes_of(box, False)]
        for i, count in ((1, self.pooled_h), (0, self.pooled_w)):
            step = sizes[i] / count
            fixed = self.xp.full(step.shape, self.sampling_ratio, np.float32)
            grid += box[i], step, fixed if self.sampling_ratio > 0 else np.maximum(-np.floor(-step), 0)
        sums = summed_samples(*self.operands(x, rois, images), packed(grid), (self.pooled_h, self.pooled_w))
        samples = grid[2] * grid[5]
        is_empty = samples == 0
        factor, filler = np.where(is_empty, 0, 1 / samples), np.where(is_empty, self.empty_value, samples * 0)
        return self.in_order(sums * per_row(factor, 4) + per_row(filler, 4))


@register
class RoIAlignRotated(RoIAlign):
    """RoIAlign whose boxes are (center x, center y, width, height, degrees counterclockwise)."""

    columns = 5

    def means(self, x: Array, table: Array, images: Array, box: Coordinates, counts: Sequence[int]) -> Array:
        """Pools RoIs whose bins all have `counts` samples, down and across."""
        offsets = []  # from a RoI's center, as (RoIs, rows, columns, samples down, samples across)
        for i, (bins, count) in enumerate(zip((self.pooled_h, self.pooled_w), counts, strict=True)):
            shares = (np.arange(bins * count, dtype=np.float32) + 0.5) / (bins * count) - 0.5
            shape = (bins, 1, count, 1) if i == 0 else (bins, 1, count)
            offsets.append(per_row(box[3 - i], 5) * shares.reshape(shape))
        (down, across), (cos, sin) = offsets, (per_row(value, 5) for value in direction(box[4]))
        positions = down * cos - across * sin + per_row(box[1], 5), across * cos + down * sin + per_row(box[0], 5)
        pairs = list(zip(positions, x.shape[1:3], strict=True))
        is_inside = np.logical_and(*((at >= -1) & (at <= size) for at, size in pairs))
        nearest = [np.minimum(np.maximum(at, 0), size - 1) for at, size in pairs]
        taps = taps_of(x, per_row(images, 5), nearest, True, is_inside.astype(np.float32) / math.prod(counts))
        y = blended_rows(table, *(tap.reshape(math.prod(tap.shape[:3]), math.prod(tap.shape[3:])) for tap in taps))
        return y.reshape(images.shape[0], self.pooled_h, self.pooled_w, x.shape[3])  # type: ignore[no-any-return]

    def run(self, x: Array, rois: Array, images: Array | None = None) -> Array:
        cells, (x, images) = self.in_cells(rois[:, -5:-1]), self.operands(x, rois, images)
        sizes = [size if self.aligned else np.maximum(size, 1) for size in cells[2:]]
        box, table = [*(at - 0.5 * self.aligned for at in cells[:2]), *sizes, rois[:, -1]], cell_table(self.xp, x)
        if self.sampling_ratio > 0:
            return self.in_order(self.means(x, table, images, box, [self.sampling_ratio] * 2))
        counts = np.ceil(np.asarray(packed([sizes[1] / self.pooled_h, sizes[0] / self.pooled_w]))).astype(np.int64)
        if counts.max(initial=0) > _MOST_SAMPLES:
            raise DataError(f"RoI {counts.max(1).argmax()} has bins past the limit of {_MOST_SAMPLES} cells")
        y = np.full((len(rois), self.pooled_h, self.pooled_w, x.shape[3]), self.empty_value, np.float32)
        for pair in np.unique(counts[counts.min(1) > 0], axis=0).tolist():
            alike = (counts == pair).all(1)
            y[alike] = self.means(x, table, images[alike], [value[alike] for value in box], pair)
        return self.in_order(y)


@register
class RoIPool(_RegionPooling):
    """Rounds each RoI to whole cells, divides it into bins, and takes each bin's largest value. See RoIAlign.

    `argmax` counts the cells of an image. An empty bin gives 0 and -1.
    """

    outputs = (Port("Y", FLOAT32), Port("argmax", INT32, optional=True))
    ignored = ("is_test", "sampling_ratio")

    def infer(self, x: Spec, rois: Spec, images: Spec | None = None) -> tuple[Spec, Spec]:
        y = super().infer(x, rois, images)
        return y, y

    def run(self, x: Array, rois: Array, images: Array | None = None) -> tuple[Array, ...]:
        box, (x, images) = list(map(rounded, self.in_cells(rois[:, -4:]))), self.operands(x, rois, images)
        bins = self.bins(x, box, [np.maximum(size, 1) for size in sizes_of(box, True)], moves_last=True)
        y = bin_maxima(x, images, *bins)
        if len(self.site.outputs) == 1:
            return (self.in_order(y),)

        def place(cells: Array, i: int, j: int, top: int, left: int) -> Any:
            row, column = np.divmod(cells.reshape(-1, cells.shape[2]).argmax(0), cells.shape[1])
            return (top + row) * x.shape[2] + left + column

        places = _for_each_bin(place, np.full(y.shape, -1, np.int32), x, np.asarray(images), *bins)
        return self.in_order(y), self.in_order(places)


@register
class PSRoIAveragePool(_RegionPooling):
    """R-FCN's position-sensitive pooling: channel c of bin (i, j) averages channel (c * pooled_h + i) * pooled_w + j.

    RoIs are as in RoIAlign, and are rounded to whole pixels.
    """

    from_caffe2 = False

    def infer(self, x: Spec, rois: Spec, images: Spec | None = None) -> Spec:
        y, channels, bins = super().infer(x, rois, images), self.channels(x.shape), self.pooled_h * self.pooled_w
        if isinstance(channels, int) and channels % bins:
            raise ShapeError(f"X has {channels} channels, which its {bins} bins do not divide")
        return self.resized(y, channels // bins if isinstance(channels, int) else None, self.sizes(y.shape))

    def run(self, x: Array, rois: Array, images: Array | None = None) -> Array:
        pixels = rounded(np.asarray(rois)[:, -4:]) + np.array([0, 0, 1, 1], np.float32)
        box, (x, images) = self.in_cells(pixels), self.operands(x, rois, images)
        bins = self.bins(x, box, [np.maximum(size, 0.1) for size in sizes_of(box, False)], moves_last=False)
        count = self.pooled_h * self.pooled_w
        y = np.zeros((len(rois), self.pooled_h, self.pooled_w, x.shape[3] // count), np.float32)

        def mean(cells: Array, i: int, j: int, top: int, left: int) -> Any:
            return cells[:, :, i * self.pooled_w + j :: count].mean((0, 1))

        return self.in_order(_for_each_bin(mean, y, x, images, *bins))
