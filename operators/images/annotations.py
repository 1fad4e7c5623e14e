"""Masks and boxes, which follow their image's crops, resizes, flips and warps."""

from typing import Literal

import numpy as np

from blobflow.operators.images.base import FLOAT64, GEOMETRY_COLUMNS, OnImages
from blobflow.operators.images.views import Views, refuse_rows
from blobflow.proto.errors import ShapeError
from blobflow.runtime.ir.dims import conflict, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked, TensorList
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, FLOAT32, NUMBERS, Port
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.per_sample import PerSample
from blobflow.runtime.transforms.sample_context import SampleContext


@register
class MatchMask(OnImages):
    """Passes masks on, and makes a bad record of any whose height and width are not its image's.

    Operators with one seed take the same window of an image and of its mask only if the two have one size.
    """

    inputs = (Port("masks", NUMBERS + BOOL, ragged=True), Port("images", anywhere=True, ragged=True))
    outputs = (Port("result", like="masks"),)
    takes_deferred = False
    image_layout: Literal["HWC", "CHW", "HW"] = arg(default="HWC", doc="The layout of `images`.")
    squeeze: bool = arg(default=False, doc="The masks have one channel, and the result is HW.")

    def infer(self, masks: Spec, images: Spec) -> Spec:
        channels = self.dims_of(masks)["C"]
        if self.squeeze and conflict(channels, 1):
            raise ShapeError(f"squeeze needs masks of one channel, but they have {channels}")
        return self.shaped(masks, layout="HW" if self.squeeze else "")

    def apply(self, context: SampleContext, masks: Checked, images: Checked) -> Checked:
        ours, theirs = self.views(context, masks), Views.of(context, images, self.image_layout)
        if len(ours) != len(theirs):
            raise ShapeError(f"there are {len(ours)} masks for {len(theirs)} images")
        refuse_rows(
            (ours.extent != theirs.extent).any(axis=1),
            lambda row: f"the mask is {ours.show(row)}, but its image is {theirs.show(row)}",
        )
        if not self.squeeze:
            return masks
        refuse_rows(ours.channels != 1, lambda row: f"the mask has {ours.channels[row]} channels, and not one")
        if isinstance(masks, TensorList):
            return TensorList(masks.data, ours.extent)
        return masks.reshape(len(ours), *ours.dense or ())


@register
class MoveBoxes(PerSample):
    """Moves boxes (x1, y1, x2, y2 in pixels) as image operators moved their image, given by their `geometry` outputs.

    After each step a box becomes the bounds of its four corners, clipped to the image. Every box keeps its row, so one
    that has left the image has no area.
    """

    inputs = (Port("boxes", NUMBERS, ragged=True), Port("geometry", FLOAT64, variadic=True))
    outputs = (Port("result", FLOAT32),)
    host_only = True

    def is_batch(self, *inputs: Spec) -> bool:
        return len(inputs[1].shape) > 1

    def infer(self, boxes: Spec, *geometries: Spec) -> Spec:
        batched = self.is_batch(boxes, *geometries)
        if boxes.lod_level or len(boxes.shape) <= batched or boxes.shape[-1] != 0 and conflict(boxes.shape[-1], 4):
            raise ShapeError(f"boxes has the shape {show(boxes.shape)}, but needs rows of 4 numbers for each image")
        for spec in geometries:
            wanted = (*boxes.shape[:batched], GEOMETRY_COLUMNS)
            if len(spec.shape) != len(wanted) or any(map(conflict, spec.shape, wanted)):
                raise ShapeError(f"geometry has the shape {show(spec.shape)}, but these boxes need {show(wanted)}")
        return Spec(boxes.shape, ragged=boxes.ragged)

    def apply(self, context: SampleContext, boxes: Checked, *geometries: Array) -> Checked:
        if isinstance(boxes, TensorList):
            data, sizes, widths = boxes.data, np.diff(boxes.offsets), boxes.shapes[:, -1]
            refuse_rows((sizes > 0) & (widths != 4), lambda row: f"a box has {widths[row]} numbers, not 4")
        else:
            data, sizes = boxes, np.full(len(boxes), boxes[:1].size)
        rows, moved = np.arange(len(sizes)).repeat(sizes // 4), data.reshape(-1, 4).astype(float)
        for geometry in geometries:
            matrices, limits = geometry[rows, :9].reshape(-1, 3, 3, 1), geometry[rows][:, [10, 9, 10, 9]]
            x, y = moved[:, None, [0, 2, 0, 2]], moved[:, None, [1, 1, 3, 3]]
            corners = matrices[:, :, 0] * x + matrices[:, :, 1] * y + matrices[:, :, 2]
            corners = corners[:, :2] / corners[:, 2:]
            moved = np.hstack([corners.min(axis=2), corners.max(axis=2)]).clip(0, limits)
        result = moved.astype(np.float32).reshape(data.shape)
        return boxes.holding(result) if isinstance(boxes, TensorList) else result
