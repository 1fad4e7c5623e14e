"""Resample: resizing along any axes, with every choice of geometry and filter that ONNX's Resize has."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blobflow.operators.base import ExtensionOperator
from blobflow.operators.common.arrays import per_row, widened
from blobflow.operators.nn.resizing.interpolation import cubic_weights, size_as_float
from blobflow.operators.nn.resizing.spatial import scaled_size
from blobflow.proto.errors import ShapeError
from blobflow.runtime.ir.dims import Shape, axis_in, check_size, conflict
from blobflow.runtime.ir.formula import polynomial
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, FLOATS, INDICES, NUMBERS, Port
from blobflow.runtime.op.registry import register

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


@register
class Resample(ExtensionOperator):
    """Resizes X along `axes`, to the sizes in `target` or by its factors if it holds floats.

    `region` has the start on each axis and then each end, as fractions. Only tf_crop_and_resize reads it.
    """

    inputs = (
        Port("X", NUMBERS, rank=1, or_more=True),
        Port("target", INDICES + FLOAT32, rank=1, host=True),
        Port("region", FLOATS, rank=1, optional=True, host=True),
    )
    outputs = (Port("Y", like="X"),)
    allocates = True
    axes: tuple[int, ...] = arg(default=(), doc="The axes to resize. By default, all.")
    method: Literal["nearest", "linear", "cubic"] = arg(default="nearest", doc="The filter.")
    coordinates: Coordinates = arg(default="half_pixel", doc="Where a cell of Y lies in X, by ONNX's names.")
    rounding: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = arg(
        default="round_prefer_floor", doc="Which cell is the nearest."
    )
    cubic_coefficient: float = arg(default=-0.75, doc="The parameter of Keys' kernel.")
    antialias: bool = arg(default=False, doc="Widen the filter where X shrinks.")
    exclude_outside: bool = arg(default=False, doc="Taps past an edge have no weight, instead of repeating it.")
    outside_value: float = arg(default=0.0, doc="What the cells of a region hold that lie outside X.")
    aspect: Literal["stretch", "not_larger", "not_smaller"] = arg(
        default="stretch", doc="Otherwise the sizes are bounds, and all axes take one factor."
    )

    def _axes(self, rank: int) -> list[int]:
        return [axis_in(axis, rank, "axes") for axis in self.axes] or list(range(rank))

    def _geometry(self, old: Shape, target: Sequence[Any], dtype: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        """Returns the new sizes, and each one's factor, which is None where it is the ratio of the sizes."""
        if dtype.kind == "f":
            pairs = zip(old, target, strict=True)
            return [None if factor is None else scaled_size(size, factor) for size, factor in pairs], target
        if any(isinstance(n, int) and (n < 0 or n and size == 0) for size, n in zip(old, target, strict=True)):
            raise ShapeError(f"cannot resize {old} to {tuple(target)}")
        if self.aspect == "stretch":
            return target, [None] * len(old)
        sizes: Any = old
        if not all(isinstance(size, int) and size for size in (*old, *target)):
            return [None] * len(old), ()
        factor = (min if self.aspect == "not_larger" else max)(n / size for size, n in zip(sizes, target, strict=True))
        return [int(size * factor + 0.5) for size in sizes], [factor] * len(old)

    def infer(self, x: Spec, target: Spec, region: Spec | None = None) -> Spec:
        axes = self._axes(len(x.shape))
        if conflict(target.shape[0], len(axes)) or len(set(axes)) < len(axes):
            raise ShapeError(f"target has {target.shape[0]} values, but there are {len(set(axes))} axes to resize")
        if self.coordinates == "tf_crop_and_resize" and (region is None or conflict(region.shape[0], 2 * len(axes))):
            raise ShapeError("region needs a start and an end for each axis")
        old = tuple(x.shape[axis] for axis in axes)
        new = dict(zip(axes, self._geometry(old, target.value or [None] * len(axes), target.dtype)[0], strict=True))
        return Spec([new.get(axis, size) for axis, size in enumerate(x.shape)])

    def _positions(self, old: int, new: int, factor: float | None, span: Sequence[float]) -> Any:
        cells, mode, is_single = self.xp.arange(new, dtype=np.float64), self.coordinates, new == 1
        n, m = size_as_float(self.xp, old), size_as_float(self.xp, new)
        if mode in ("align_corners", "tf_crop_and_resize"):
            start, end = span if mode == "tf_crop_and_resize" else (0, 1)
            if is_single:
                return cells + (start + end) / 2 * (n - 1) * (mode == "tf_crop_and_resize")
            return start * (n - 1) + cells * (end - start) * (n - 1) / (m - 1)
        if mode == "pytorch_half_pixel" and is_single:
            return cells
        centres = cells if mode == "asymmetric" else cells + 0.5
        positions: Array = centres * n / m if factor is None else centres / factor
        if self.method == "nearest" and factor is not None:  # 1 / float32(1 / 3) must be 3, and not fall into cell 2
            positions = positions.astype(np.float32).astype(np.float64)
        if mode == "half_pixel_symmetric" and factor is not None:
            positions = positions + n / 2 * (1 - m / (factor * n))
        return positions if mode in ("asymmetric", "tf_half_pixel_for_nn") else positions - 0.5

    def _taps(self, positions: Array, old: int, narrowing: float) -> tuple[list[Array], list[Array]]:
        """Returns, for each tap of the filter, the cell that each position reads and its weight. Nearest has none."""
        last = size_as_float(self.xp, old - 1)

        def inside(cells: Array) -> Any:
            return np.where(cells > 0, np.minimum(cells, last), 0).astype(np.int64)  # also for NaN

        if self.method == "nearest":
            rounded = np.floor if self.rounding in ("floor", "round_prefer_ceil") else np.ceil
            shift = {"round_prefer_ceil": 0.5, "round_prefer_floor": -0.5}.get(self.rounding, 0)
            return [inside(rounded(positions + shift))], []
        reach = math.ceil((1 if self.method == "linear" else 2) / narrowing)
        check_size((2 * reach, *positions.shape))
        taps, weights = [np.floor(positions) + offset for offset in range(1 - reach, reach + 1)], []
        for cells in taps:
            distances = np.abs(cells - positions) * narrowing
            if self.method == "linear":
                weight = np.maximum(1 - distances, 0)
            else:
                near, far = (polynomial(distances, terms) for terms in cubic_weights(self.cubic_coefficient))
                weight = np.where(distances < 1, near, np.where(distances < 2, far, 0))
            weights.append(np.where((cells >= 0) & (cells <= last), weight, 0) if self.exclude_outside else weight)
        total = sum(weights[1:], weights[0])
        return list(map(inside, taps)), [weight / total for weight in weights]

    def _repeats(self, old: int, new: int, factor: float | None) -> bool:
        """Whether each cell is only repeated, which needs no gather."""
        if self.coordinates == "tf_crop_and_resize":
            return False
        if new == old and factor in (None, 1):
            return True
        is_centred = self.coordinates in ("half_pixel", "pytorch_half_pixel") and self.rounding.startswith("round")
        is_floored = (self.coordinates, self.rounding) == ("asymmetric", "floor")
        return (
            self.method == "nearest" and (is_centred or is_floored) and new % old == 0 and factor in (None, new // old)
        )

    def run(self, x: Array, target: Array, region: Array | None = None) -> Any:
        axes = self._axes(x.ndim)
        sizes, factors = self._geometry(tuple(x.shape[axis] for axis in axes), target.tolist(), target.dtype)
        shape = self.infer(Spec(x.shape), Spec(target.shape, target.dtype, value=tuple(target.tolist())), region).shape  # type: ignore[arg-type]
        check_size(shape)
        if 0 in shape:
            return self.xp.zeros(shape, x.dtype)
        y: Any = x if self.method == "nearest" else widened(x) if x.dtype.kind == "f" else x.astype(np.float64)
        outside = []
        for at, axis in sorted(enumerate(axes), key=lambda pair: -pair[1]):  # the later passes copy whole rows
            old, new, factor = x.shape[axis], sizes[at], factors[at]
            if self._repeats(old, new, factor):
                y = y if new == old else y.repeat(new // old, axis)
                continue
            positions = self._positions(old, new, factor, () if region is None else region.tolist()[at :: len(axes)])
            cells, weights = self._taps(positions, old, min(factor or new / old, 1) if self.antialias else 1)
            terms = [y.take(row, axis=axis) for row in cells]
            if weights:
                terms = [t * per_row(w.astype(y.dtype), x.ndim - axis) for t, w in zip(terms, weights, strict=True)]
            y = sum(terms[1:], terms[0])
            if self.coordinates == "tf_crop_and_resize":
                outside.append(per_row((positions < 0) | (positions > old - 1), x.ndim - axis))
        if y.dtype != x.dtype and x.dtype.kind != "f":
            y = np.minimum(np.maximum(np.rint(y), np.iinfo(x.dtype).min), np.iinfo(x.dtype).max)
        y = y.astype(x.dtype, order="C")
        for mask in outside:
            y = np.where(mask, np.array(self.outside_value).astype(x.dtype)[()], y)
        return y
