"""Affine and perspective warps, which give what Pillow's `Image.transform` does.

A matrix here is a row of eight numbers, a to h. The output's point (x, y) comes from the source's point
(ax + by + c, dx + ey + f) / (gx + hy + 1). A pixel's centre is at a half.
"""

from typing import Any, Literal

import numpy as np

from blobflow.operators.images.augment.base import (
    ENABLED,
    Augmentation,
    Filling,
    as_written,
    check_ranges,
    within,
)
from blobflow.operators.images.base import ANY_PIXELS, MAX_SIDE, Moving, Numbers, check_blendable, pair
from blobflow.operators.images.edits.batch import Edits, EditStep
from blobflow.operators.images.edits.jobs import Edit
from blobflow.proto.errors import NetError
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.sample_context import SampleContext

IDENTITY = np.array([1.0, 0, 0, 0, 1, 0, 0, 0])
INTERPOLATIONS = {"nearest": Edit.NEAREST, "linear": Edit.LINEAR, "cubic": Edit.CUBIC}
_FIXED_ONE = 1 << 16


def affine_matrices(centres: Array, degrees: Array, shift: Any = 0, scale: Any = 1, shear: Any = (0, 0)) -> Array:
    """The matrices that shear about a centre, turn clockwise, scale and then shift. Points are (x, y)."""
    angle, (shear_x, shear_y) = np.radians(degrees), np.radians(shear)
    cos, sin = np.cos(angle - shear_y) / np.cos(shear_y), np.sin(angle - shear_y) / np.cos(shear_y)
    inverse = [np.cos(angle) - sin * np.tan(shear_x), np.sin(angle) + cos * np.tan(shear_x), -sin, cos]
    linear = np.round(np.array(inverse) / scale, 15).T.reshape(-1, 2, 2)  # a right angle gives exact zeros
    matrices = np.zeros((len(linear), 8))
    matrices[:, [0, 1, 3, 4]] = linear.reshape(-1, 4)
    matrices[:, [2, 5]] = centres - (linear * (centres + shift)[:, None]).sum(axis=2)
    return matrices


def for_nearest(matrices: Array) -> Array:
    """Rounds matrices to the 16 binary places in which Pillow finds the nearest pixel of a turn or a shear."""
    rows = matrices[:, :6].reshape(-1, 2, 3).copy()
    rows[..., 2] += rows[..., :2].sum(axis=2) / 2
    rows = np.floor(rows * _FIXED_ONE + 0.5) / _FIXED_ONE
    rows[..., 2] -= rows[..., :2].sum(axis=2) / 2
    is_fixed: Any = matrices[:, [1, 3]].any(axis=1) & ~matrices[:, 6:].any(axis=1)
    return np.where(is_fixed[:, None], np.hstack([rows.reshape(-1, 6), matrices[:, 6:]]), matrices)


def _square(matrices: Array) -> Array:
    return np.column_stack([matrices, np.ones(len(matrices))]).reshape(-1, 3, 3)


class Warping(Moving, Augmentation, Filling):
    inputs = (ANY_PIXELS, ENABLED)
    interp_type: Literal["nearest", "linear", "cubic"] = arg(default="nearest", doc="`nearest` takes any dtype.")

    def infer(self, x: Spec, *enabled: Spec) -> tuple[Spec, Spec]:
        check_blendable(x, self.interp_type)
        return self.unchanged(x, *enabled), self.geometry_spec(x)

    def warped(self, edits: Edits, chosen: Array, matrices: Array, extent: Array | None = None) -> Any:
        fill = self.fill_for(edits.views.channels, edits.views.source.dtype)
        rounded = for_nearest(matrices) if self.interp_type == "nearest" else matrices
        result = edits.then(EditStep(chosen * INTERPOLATIONS[self.interp_type], rounded, fill, extent=extent))

        def geometry() -> Array:
            forward = np.linalg.inv(_square(np.where(chosen[:, None], matrices, IDENTITY)))
            return np.hstack([forward.reshape(-1, 9), result.extent])

        return self.with_geometry(result, geometry)


@register
class WarpAffine(Warping):
    """Warps images by a matrix that maps the output's points to the input's, as Pillow's `Image.transform` does."""

    matrix: tuple[int, ...] | tuple[float, ...] = arg(
        doc="Two rows of three numbers. Two more numbers make it a perspective."
    )

    @property
    def _row(self) -> Array:
        return np.array([[*map(as_written, self.matrix), 0, 0][:8]], float)

    def check(self) -> None:
        if len(self.matrix) not in (6, 8):
            raise NetError(f"matrix takes 6 or 8 numbers, not {len(self.matrix)}")
        if not np.isfinite(self._row).all() or not np.linalg.det(_square(self._row)[0]):
            raise NetError(f"matrix must be finite and invertible, not {list(self.matrix)}")

    def apply(self, context: SampleContext, x: Checked, enabled: Array | None = None) -> Any:
        edits = self.edits(context, x)
        return self.warped(edits, self.draw(context, enabled)[0], self._row.repeat(len(edits), axis=0))


@register
class RandomAffine(Warping):
    """Shears, turns, scales and shifts each image by random amounts, as torchvision's does.

    `degrees`, `scale` and the shears are each a range to draw from, or one fixed number.
    """

    degrees: Numbers = arg(default=0, doc="Clockwise. torchvision's RandomRotation turns the other way.")
    translate: Numbers = arg(default=0, ge=0, le=1, doc="The largest shift, as [share of width, share of height].")
    scale: Numbers = arg(default=1, ge=1e-4, le=1e4, doc="A factor.")
    shear_x: Numbers = arg(default=0, ge=-180, le=180, doc="In degrees.")
    shear_y: Numbers = arg(default=0, ge=-180, le=180, doc="In degrees.")
    center: Numbers | None = arg(default=None, ge=-MAX_SIDE, le=MAX_SIDE, doc="[x, y]. By default the image's middle.")
    expand: bool = arg(default=False, doc="Enlarge each result to hold its whole turned image.")

    def check(self) -> None:
        check_ranges(self, "degrees", "scale", "shear_x", "shear_y")
        pair("translate", self.translate)
        pair("center", self.center or 0)
        if self.expand and any(map(np.any, (self.translate, self.shear_x, self.shear_y, np.subtract(self.scale, 1)))):
            raise NetError("expand goes only with degrees, and not with translate, scale or a shear")

    def infer(self, x: Spec, *enabled: Spec) -> tuple[Spec, Spec]:
        result, geometry = super().infer(x, *enabled)
        return self.shaped(x, H=None, W=None).but(ragged=self.is_batch(x)) if self.expand else result, geometry

    def apply(self, context: SampleContext, x: Checked, enabled: Array | None = None) -> Any:
        edits, (chosen, numbers) = self.edits(context, x), self.draw(context, enabled, 6)
        sizes = edits.extent[:, ::-1]
        matrices = affine_matrices(
            sizes / 2 if self.center is None else np.broadcast_to(self.center, sizes.shape),
            within(self.degrees, numbers[:, 0]),
            np.rint((2 * numbers[:, 1:3] - 1) * sizes * self.translate),
            within(self.scale, numbers[:, 3]),
            (within(self.shear_x, numbers[:, 4]), within(self.shear_y, numbers[:, 5])),
        )
        if not self.expand:
            return self.warped(edits, chosen, matrices)
        rows = matrices[:, :6].reshape(-1, 2, 3)
        reach = rows[..., :2] * sizes[:, None]
        low, high = (rows[..., 2] + bound(reach, 0).sum(axis=2) for bound in (np.minimum, np.maximum))
        enlarged = np.where(chosen[:, None], np.ceil(high) - np.floor(low), sizes).astype(np.int64)
        if self.center is None:  # Pillow only transposes for a right angle
            enlarged = np.where((chosen & (rows[:, 0, 0] == 0))[:, None], sizes[:, ::-1], enlarged)
        matrices[:, [2, 5]] -= (rows[..., :2] * (enlarged - sizes)[:, None]).sum(axis=2) / 2
        return self.warped(edits, chosen, matrices, enlarged[:, ::-1])


@register
class RandomPerspective(Warping):
    """Moves each corner of an image inwards by a random amount, as torchvision's does."""

    distortion_scale: int | float = arg(default=0.5, ge=0, le=1, doc="The most, as a share of half of each side.")

    def apply(self, context: SampleContext, x: Checked, enabled: Array | None = None) -> Any:
        edits, (chosen, numbers) = self.edits(context, x), self.draw(context, enabled, 8)
        sizes, is_far = edits.extent[:, None, ::-1], np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        moves = np.floor(numbers.reshape(-1, 4, 2) * (np.floor(as_written(self.distortion_scale) * (sizes // 2)) + 1))
        corners = is_far * (sizes - 1.0)
        moved = corners + moves * (1 - 2 * is_far)
        # Each corner gives two equations for the matrix that maps the moved corner back.
        equations: Array = np.zeros((len(edits), 4, 2, 8))
        equations[:, :, 0, :2] = equations[:, :, 1, 3:5] = moved
        equations[:, :, 0, 2] = equations[:, :, 1, 5] = 1
        equations[..., 6:] = -corners[..., None] * moved[:, :, None]
        equations = equations.reshape(-1, 8, 8)
        solvable = np.linalg.matrix_rank(equations) == 8  # the corners of a tiny image may fall on one line
        equations[~solvable] = np.eye(8)
        matrices = np.linalg.solve(equations, corners.reshape(-1, 8, 1))[..., 0].astype(np.float32).astype(float)
        return self.warped(edits, chosen & solvable & (np.linalg.det(_square(matrices)) != 0), matrices)
