"""Anchors, which SSD calls prior boxes: a set of boxes that is repeated at each cell of a feature map."""

from typing import Any, Literal

import numpy as np

from blobflow.operators.base import ExtensionOperator
from blobflow.operators.detection.base import check_shape
from blobflow.operators.detection.geometry import packed, unpacked
from blobflow.proto.errors import NetError
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Port
from blobflow.runtime.op.registry import register


@register
class AnchorGrid(ExtensionOperator):
    """Shifts the A boxes of `base` to each cell of `features`, and repeats the four variances. Both are (H, W, A, 4).

    With `image`, the boxes are fractions of its size. Only the shapes of these two NCHW inputs are read. `subcells`
    holds a (column, row, density) for each box, which then moves to that place of a finer grid within its cell.
    """

    inputs = (
        Port("base", FLOATS, rank=2),
        Port("variances", like="base", rank=1),
        Port("features", rank=4, anywhere=True),
        Port("image", rank=4, anywhere=True, optional=True),
        Port("subcells", like="base", rank=2, optional=True),
    )
    outputs = (Port("anchors", like="base"), Port("all_variances", like="base", optional=True))
    allocates = True
    steps: tuple[float, ...] = arg(default=(), doc="A cell's width and height. By default, its share of the image.")
    offset: float = arg(default=0.5, doc="Where the boxes' origin lies in a cell, as a fraction of it.")
    clip: Literal["none", "outward", "all"] = arg(
        default="none", doc="Clip to the range from 0 to 1: nothing, x1 and y1 below and x2 and y2 above, or all."
    )

    def check(self) -> None:
        if len(self.steps) != 2 and (self.steps or len(self.site.inputs) == 3):
            raise NetError("it needs two steps, or an image")

    def infer(
        self, base: Spec, variances: Spec, features: Spec, image: Spec | None = None, subcells: Spec | None = None
    ) -> tuple[Spec, Spec]:
        check_shape("base", base, None, 4)
        check_shape("variances", variances, 4)
        if subcells is not None:
            check_shape("subcells", subcells, base.shape[0], 3)
        anchors = Spec((*features.shape[2:], base.shape[0], 4))
        return anchors, anchors

    def run(
        self, base: Array, variances: Array, features: Array, image: Any = None, subcells: Array | None = None
    ) -> tuple[Array, Array]:
        xp, (height, width) = self.xp, features.shape[2:]
        extents = [] if image is None else [xp.full((1,), image.shape[axis], base.dtype) for axis in (3, 2)]
        steps = [xp.full((1,), step, base.dtype) for step in self.steps] or [extents[0] / width, extents[1] / height]
        cells = xp.arange(width, dtype=base.dtype)[:, None], xp.arange(height, dtype=base.dtype)[:, None, None]
        origins = [(cell + self.offset) * step for cell, step in zip(cells, steps, strict=True)]
        if subcells is not None:
            *places, density = unpacked(subcells)
            span = np.floor((steps[0] + steps[1]) * 0.5)
            shift = np.floor(span / density)
            origins = [x + ((place + 0.5) * shift - span * 0.5) for x, place in zip(origins, places, strict=True)]
        shape, box = (height, width, base.shape[0]), []
        for i, corner in enumerate(unpacked(base)):
            x = (origins[i % 2] + corner) / extents[i % 2] if extents else origins[i % 2] + corner
            if self.clip == "all" or self.clip == "outward" and i < 2:
                x = np.maximum(x, 0)
            if self.clip == "all" or self.clip == "outward" and i >= 2:
                x = np.minimum(x, 1)
            box.append(np.broadcast_to(x, shape))
        return packed(box), np.broadcast_to(variances, (*shape, 4)).copy()
