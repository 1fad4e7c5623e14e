"""Keypoints from heatmaps."""

import numpy as np

from blobflow.operators.detection.base import DetectronOperator, check_shape
from blobflow.proto.errors import ShapeError
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, Port
from blobflow.runtime.op.registry import register

_LONGEST_STEP = 1.5  # in cells
_FLAT = 1e-4  # a Hessian with a smaller determinant gives no step


def _peak_near(cells: Array) -> tuple[Array, Array, Array]:
    """One Newton step from the center of 3x3 neighbourhoods, on the first two axes: the step's x, y and value."""
    center = cells[1, 1]
    dx, dy = (cells[1, 2] - cells[1, 0]) / 2, (cells[2, 1] - cells[0, 1]) / 2
    dxx, dyy = cells[1, 0] - 2 * center + cells[1, 2], cells[0, 1] - 2 * center + cells[2, 1]
    dxy = (cells[2, 2] - cells[2, 0] - cells[0, 2] + cells[0, 0]) / 4
    determinant = dxx * dyy - dxy * dxy
    step = np.where(abs(determinant) < _FLAT, 0, np.stack([dxy * dy - dyy * dx, dxy * dx - dxx * dy]) / determinant)
    x, y = step / np.maximum(abs(step).max(0) / _LONGEST_STEP, 1)
    return x, y, center + dx * x + dy * y + (dxx * x * x + 2 * dxy * x * y + dyy * y * y) / 2


@register
class HeatmapMaxKeypoint(DetectronOperator):
    """The peak of each of K square heatmaps of each box, refined by a quadratic fit.

    The result is (boxes, 4, K): x and y in the boxes' units, the peak's value, and its probability.
    """

    inputs = (Port("heatmaps", FLOAT32, rank=4), Port("boxes", FLOAT32, rank=2))
    outputs = (Port("keypoints", FLOAT32),)
    should_output_softmax: bool = arg(default=False, doc="Compute the probability, which is otherwise 0.")

    def infer(self, heatmaps: Spec, boxes: Spec) -> Spec:
        count, keypoints, size, _ = heatmaps.shape
        check_shape("heatmaps", heatmaps, boxes.shape[0], keypoints, size, size)
        if size in (0, 1) or boxes.shape[1] in (0, 1, 2, 3):
            raise ShapeError("heatmaps need at least 2 cells on a side, and boxes at least 4 columns")
        return Spec((count, 4, keypoints))

    def run(self, heatmaps: Array, boxes: Array) -> Array:
        count, keypoints, size, _ = heatmaps.shape
        maps = heatmaps.reshape(count * keypoints, size * size)
        row, column = maps.argmax(1) // size, maps.argmax(1) % size
        # At an edge, the neighbours are mirrored.
        rows, columns = (size - 1 - abs(size - 1 - abs(at + np.arange(-1, 2)[:, None])) for at in (row, column))
        cells = maps.reshape(-1).take((self.xp.arange(count * keypoints) * size + rows[:, None]) * size + columns, 0)
        *steps, values = _peak_near(cells)
        results = []
        for i, (at, step) in enumerate(zip((column, row), steps, strict=True)):
            extent, place = np.maximum(boxes[:, i + 2, None] - boxes[:, i, None], 1), at.astype(np.float32) + 0.5 + step
            results.append(boxes[:, i, None] + place.reshape(count, keypoints) * extent / size)
        shares = 1 / np.exp(maps - cells[1, 1][:, None]).sum(1) if self.should_output_softmax else np.zeros_like(values)
        return np.stack([*results, values.reshape(count, keypoints), shares.reshape(count, keypoints)], 1)
