"""The operators that decode, encode, clip and compare boxes."""

from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator, ExtensionOperator
from blobflow.operators.common.arrays import check_range, per_row
from blobflow.operators.detection.base import ROTATED, check_shape
from blobflow.operators.detection.geometry import (
    MAX_LOG_SCALE,
    Coordinates,
    around,
    clipped,
    decoded,
    original_size,
    packed,
    sizes_of,
    unpacked,
)
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.dims import broadcast, conflict, product, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, FLOATS, INDICES, Port
from blobflow.runtime.op.registry import register


def check_boxes(**specs: Spec | None) -> None:
    for name, spec in specs.items():
        if spec is not None:
            check_shape(name, spec, *spec.shape[:-1], 4)


class _OnBoxes(ExtensionOperator):
    allocates = True
    plus_one: bool = arg(default=False, doc="A box's width is x2 - x1 + 1.")


class _Coding(_OnBoxes):
    inputs = (
        Port("X", FLOATS, rank=1, or_more=True),
        Port("priors", like="X", rank=1, or_more=True),
        Port("variances", like="X", rank=1, or_more=True, optional=True),
    )
    outputs = (Port("Y", like="X"),)

    def infer(self, x: Spec, priors: Spec, variances: Spec | None = None) -> Spec:
        check_boxes(X=x, priors=priors, variances=variances)
        shape = broadcast(x.shape, priors.shape)
        if variances is not None:
            check_shape("Y", Spec(shape), *broadcast(shape, variances.shape))
        return Spec((*shape[:-1], 4), lod_level=x.lod_level)


@register
class DecodeBoxes(_Coding):
    """Moves and scales the priors by R-CNN's deltas X, times the variances. The inputs broadcast."""

    def run(self, deltas: Array, priors: Array, variances: Array | None = None) -> Any:
        deltas = deltas if variances is None else deltas * variances
        return packed(decoded(unpacked(priors), unpacked(deltas), self.plus_one))


@register
class EncodeBoxes(_Coding):
    """The deltas from the priors to the boxes X, over the variances. `plus_one` does not move the centers of X."""

    def run(self, boxes: Array, priors: Array, variances: Array | None = None) -> Any:
        box, prior = unpacked(boxes), unpacked(priors)
        sizes, units = sizes_of(box, self.plus_one), sizes_of(prior, self.plus_one)
        shifts = [((box[i] + box[i + 2]) * 0.5 - (prior[i] + units[i] * 0.5)) / units[i] for i in (0, 1)]
        deltas = packed([*shifts, *(np.log(abs(size / unit)) for size, unit in zip(sizes, units, strict=True))])
        return deltas if variances is None else deltas / variances


@register
class ClipBoxes(_OnBoxes):
    """Clips each row's boxes to its image before scaling. `im_info` has a (height, width, scale) for each row."""

    inputs = (Port("boxes", FLOATS, rank=2, or_more=True), Port("im_info", like="boxes", rank=2))
    outputs = (Port("Y", like="boxes"),)

    def infer(self, boxes: Spec, im_info: Spec) -> Spec:
        check_boxes(boxes=boxes)
        check_shape("im_info", im_info, boxes.shape[0], 3)
        return Spec(boxes.shape, lod_level=boxes.lod_level)

    def run(self, boxes: Array, im_info: Array) -> Any:
        width, height = (per_row(size, boxes.ndim - 1) for size in original_size(unpacked(im_info)))
        return packed(clipped(unpacked(boxes), width, height, self.plus_one))


@register
class BoxOverlaps(_OnBoxes):
    """The intersection over the union of each box of A with each box of B."""

    inputs = (Port("A", FLOATS, rank=2), Port("B", like="A", rank=2))
    outputs = (Port("Y", like="A"),)

    def infer(self, a: Spec, b: Spec) -> Spec:
        check_boxes(A=a, B=b)
        return Spec((a.shape[0], b.shape[0]), lod_level=a.lod_level)

    def run(self, a: Array, b: Array) -> Any:
        first, second = unpacked(a[:, None]), unpacked(b)
        both = [(np.maximum if i < 2 else np.minimum)(first[i], second[i]) for i in range(4)]
        shared = np.multiply(*(np.maximum(size, 0) for size in sizes_of(both, self.plus_one)))
        ours, theirs = (np.multiply(*sizes_of(box, self.plus_one)) for box in (first, second))
        return shared / (ours + theirs - shared + 1e-10)


class DetectronDecoding(Caffe2Operator):
    """The base of Caffe2's operators that apply deltas to upright or rotated boxes."""

    allocates = True
    gradient = stops
    ignored = ("correct_transform_coords",)
    legacy_plus_one: bool = arg(default=True, doc="A box's width is x2 - x1 + 1.")
    angle_bound_on: bool = arg(default=True, doc="Move an angle that is out of bounds by their distance, once.")
    angle_bound_lo: int = arg(default=-90, doc="The lower bound, in degrees.")
    angle_bound_hi: int = arg(default=90, doc="The upper bound.")
    clip_angle_thresh: float = arg(default=1.0, doc="A rotated box is clipped only up to this angle, as if upright.")

    def check_angles(self) -> None:
        if self.angle_bound_on and ((period := self.angle_bound_hi - self.angle_bound_lo) <= 0 or period % 180):
            raise NetError(f"the angle's bounds are {period} degrees apart, but need a positive multiple of 180")

    def moved(self, prior: Coordinates, deltas: Coordinates, width: Any, height: Any) -> Coordinates:
        """Decodes boxes, and clips them to an image of this size."""
        plus_one = self.legacy_plus_one
        box = decoded(prior, deltas, plus_one, MAX_LOG_SCALE)
        if len(box) == 4:
            return clipped(box, width, height, plus_one)
        angle, low, high = box[4], self.angle_bound_lo, self.angle_bound_hi
        if self.angle_bound_on:
            angle = np.where(angle < low, angle + (high - low), np.where(angle > high, angle - (high - low), angle))
        corners = clipped(around(box[:2], [size - int(plus_one) for size in box[2:4]]), width, height, plus_one)
        inside = *((corners[i] + corners[i + 2]) * 0.5 for i in (0, 1)), *sizes_of(corners, plus_one)
        return [*(np.where(abs(angle) <= self.clip_angle_thresh, inside[i], box[i]) for i in range(4)), angle]


@register
class BBoxTransform(DetectronDecoding):
    """Applies each class's deltas to each RoI, and clips the results to the RoI's image.

    A RoI is (image, x1, y1, x2, y2), or a box if there is one image. `im_info` has each image's (height, width, scale).
    """

    inputs = tuple(Port(name, FLOAT32, rank=2) for name in ("rois", "deltas", "im_info"))
    outputs = (Port("boxes", FLOAT32), Port("batch_splits", FLOAT32, optional=True))
    weights: tuple[float, ...] = arg(default=(1.0, 1.0, 1.0, 1.0), doc="The divisors of the four deltas.")
    apply_scale: bool = arg(default=True, doc="Give boxes in the scaled image, and not in the original.")
    rotated: bool = arg(default=False, doc=ROTATED)

    def check(self) -> None:
        if self.rotated:
            self.check_angles()
        if len(self.weights) != 4:
            raise NetError(f"weights has {len(self.weights)} values, but needs 4")

    def infer(self, rois: Spec, deltas: Spec, im_info: Spec) -> tuple[Spec, Spec]:
        check_rois(rois, columns := 4 + self.rotated)
        check_shape("deltas", deltas, rois.shape[0], None)
        check_shape("im_info", im_info, 1 if rois.shape[1] == columns else None, 3)
        if isinstance(deltas.shape[1], int) and deltas.shape[1] % columns:
            raise ShapeError(f"deltas has {deltas.shape[1]} columns, but needs {columns} for each class")
        return Spec(deltas.shape), Spec(im_info.shape[:1])

    def run(self, rois: Array, deltas: Array, im_info: Array) -> tuple[Array, Array]:
        columns = 4 + self.rotated
        images = images_of(self.xp, rois, im_info.shape[0], columns=columns)
        info, prior = unpacked(im_info.take(images, axis=0)[:, None]), unpacked(rois[:, None, -columns:])
        steps = unpacked(deltas.reshape(deltas.shape[0], deltas.shape[1] // columns, columns))
        steps = [*(step / weight for step, weight in zip(steps, self.weights, strict=False)), *steps[4:]]
        box = self.moved([*(x / info[2] for x in prior[:4]), *prior[4:]], steps, *original_size(info))
        boxes = packed([*(x * info[2] for x in box[:4]), *box[4:]] if self.apply_scale else box).reshape(deltas.shape)
        return boxes, (images[:, None] == self.xp.arange(im_info.shape[0])).astype(np.float32).sum(0)


def check_rois(rois: Spec, columns: int = 4) -> None:
    """Raises unless each row is a box of this many columns, perhaps after its image's number."""
    if conflict(rois.shape[1], columns) and conflict(rois.shape[1], columns + 1):
        raise ShapeError(f"rois has shape {show(rois.shape)}, but needs {columns} or {columns + 1} columns")


def images_of(xp: Any, rois: Array, count: int, given: Array | None = None, columns: int = 4) -> Array:
    """Each RoI's image: as given, else from the column before the box's, else 0."""
    if given is None:
        given = rois[:, 0] if rois.shape[1] > columns else xp.zeros(rois.shape[0], np.int64)
    images: Array = given.astype(np.int64)
    check_range(images, 0, count, "image")
    return images


@register
class YoloBoxes(ExtensionOperator):
    """Decodes a YOLOv3 head into boxes (N, A H W, 4) in pixels, and scores (N, A H W, classes).

    For each of A anchors, X has the channels x, y, width, height, objectness, and one for each class. `sizes` holds
    each image's height and width, and `anchors` each anchor's width and height.
    """

    inputs = (Port("X", FLOATS, rank=4), Port("sizes", INDICES, rank=2), Port("anchors", like="X", rank=2))
    outputs = (Port("boxes", like="X"), Port("scores", like="X"))
    allocates = True
    classes: int = arg(ge=1, doc="The number of classes.")
    stride: int = arg(default=32, ge=1, doc="The pixels of the net's input for each cell of X.")
    threshold: float = arg(default=0.0, doc="A box with a lower objectness, and its scores, are zeros.")
    clip: bool = arg(default=True, doc="Move the edges that stick out of the image to its first or last pixel.")
    center_scale: float = arg(default=1.0, doc="Stretches the range of a center about the middle of its cell.")
    iou_weight: float | None = arg(
        default=None,
        doc="X starts with A channels of IoUs, which have this weight in a geometric mean with objectness.",
    )

    def infer(self, x: Spec, sizes: Spec, anchors: Spec) -> tuple[Spec, Spec]:
        check_shape("anchors", anchors, None, 2)
        check_shape("sizes", sizes, x.shape[0], 2)
        channels = product((anchors.shape[0], 5 + self.classes + (self.iou_weight is not None)))
        check_shape("X", x, x.shape[0], channels, *x.shape[2:])
        count = product((anchors.shape[0], *x.shape[2:]))
        return Spec((x.shape[0], count, 4)), Spec((x.shape[0], count, self.classes))

    def run(self, x: Array, sizes: Array, anchors: Array) -> tuple[Array, Array]:
        (batch, _, height, width), count = x.shape, anchors.shape[0]
        ious = 0 if self.iou_weight is None else count
        head = x[:, ious:].reshape(batch, count, 5 + self.classes, height, width)
        objectness = _sigmoid(head[:, :, 4])
        if self.iou_weight is not None:
            objectness = _power(objectness, 1 - self.iou_weight) * _power(_sigmoid(x[:, :ious]), self.iou_weight)
        cells = self.xp.arange(width, dtype=x.dtype), self.xp.arange(height, dtype=x.dtype)[:, None]
        image = [per_row(sizes[:, i].astype(x.dtype), 4) for i in (1, 0)]
        centers, extents = [], []
        for i, size in enumerate((width, height)):
            within = _sigmoid(head[:, :, i]) * self.center_scale - 0.5 * (self.center_scale - 1)
            centers.append((within + cells[i]) * image[i] / size)
            extents.append(np.exp(head[:, :, 2 + i]) * per_row(anchors[:, i], 3) * image[i] / (self.stride * size))
        box = around(centers, extents)
        if self.clip:
            box = [
                np.maximum(box[0], 0),
                np.maximum(box[1], 0),
                *(np.minimum(box[2 + i], image[i] - 1) for i in (0, 1)),
            ]
        is_weak, rows = objectness < self.threshold, count * height * width
        scores = np.where(is_weak[:, :, None], 0, objectness[:, :, None] * _sigmoid(head[:, :, 5:]))
        boxes = packed([np.where(is_weak, 0, x) for x in box])
        return boxes.reshape(batch, rows, 4), scores.transpose(0, 1, 3, 4, 2).reshape(batch, rows, self.classes)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _power(x: Array, exponent: float) -> Any:
    """For x that is not negative. Unlike `np.power`, this can be traced for any exponent."""
    return np.exp(np.log(x) * exponent) if exponent else 1
