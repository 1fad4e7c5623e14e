"""RoI pooling, sampling and keypoints."""

from typing import Any

import numpy as np

from blobflow.exporters.onnx.registry import rule
from blobflow.exporters.onnx.rules.layers import back, first
from blobflow.exporters.onnx.tracing.control import loop
from blobflow.exporters.onnx.tracing.functions import concatenate, pad, stack
from blobflow.exporters.onnx.tracing.sizes import is_static
from blobflow.exporters.onnx.tracing.tensor import Operand, arange, node, symbol
from blobflow.operators.common.arrays import per_row
from blobflow.operators.detection import regions, sampling
from blobflow.operators.detection.boxes import BBoxTransform, images_of
from blobflow.operators.detection.geometry import rounded, sizes_of, unpacked
from blobflow.runtime.ir.formula import Untraceable


def with_images(rois: Operand) -> Operand:
    """Returns RoIs as five columns. Those that lack the first, their image, belong to image 0."""
    return pad(rois, [(0, 0), (5 - rois.shape[1], 0)]).reshape(rois.shape[0], 5)


def refuse_rotated(is_rotated: bool) -> None:
    if is_rotated:
        raise Untraceable("a rotated box has no counterpart")


@rule(BBoxTransform)
def _transform(op: Any, rois: Operand, deltas: Operand, im_info: Operand) -> Any:
    refuse_rotated(op.rotated)
    return op.run(with_images(rois), deltas, im_info.reshape(im_info.shape[0], 3))


@rule(regions.RoIAlign)
def _align(op: Any, x: Operand, rois: Operand, images: Operand = None) -> Any:
    rois = with_images(rois)
    y = node(
        "RoiAlign",
        first(op, x),
        rois[:, -4:],
        images_of(op.xp, rois, x.shape[0], images),
        coordinate_transformation_mode="half_pixel" if op.aligned else "output_half_pixel",
        output_height=op.pooled_h,
        output_width=op.pooled_w,
        sampling_ratio=max(op.sampling_ratio, 0),
        spatial_scale=op.spatial_scale,
    )
    if op.aligned and op.sampling_ratio <= 0:
        is_empty = np.minimum(*sizes_of(unpacked(rois[:, -4:]), False)) <= 0
        y = np.where(per_row(is_empty, 4), op.empty_value, y)
    return back(op, y)


@rule(regions.RoIPool)
def _max_pool(op: Any, x: Operand, rois: Operand, images: Operand = None) -> Any:
    rois = with_images(rois)
    rows = concatenate([images_of(op.xp, rois, x.shape[0], images).astype(rois.dtype)[:, None], rois[:, -4:]], 1)
    sizes = [op.pooled_h, op.pooled_w]
    return back(op, node("MaxRoiPool", first(op, x), rows, pooled_shape=sizes, spatial_scale=op.spatial_scale))


@rule(regions.PSRoIAveragePool)
def _position_sensitive_pool(op: Any, x: Operand, rois: Operand, images: Operand = None) -> Any:
    rois = with_images(rois)
    box = op.in_cells(rounded(rois[:, -4:]) + np.array([0, 0, 1, 1], np.float32))
    x, images = op.operands(x, rois, images)
    bins = op.bins(x, box, [np.maximum(size, 0.1) for size in sizes_of(box, False)], moves_last=False)
    shares = []
    for spans, size in zip(bins, x.shape[1:3], strict=True):
        inside = ((arange(size) >= spans[..., :1]) & (arange(size) < spans[..., 1:])).astype(x.dtype)
        shares.append(inside / np.maximum(inside.sum(2, keepdims=True), 1))
    depth = x.shape[3] // (op.pooled_h * op.pooled_w)
    maps = x.reshape(*x.shape[:3], depth, op.pooled_h, op.pooled_w)

    def pooled(roi: Operand) -> list[Operand]:
        return [node("Einsum", maps[images[roi]], shares[0][roi], shares[1][roi], equation="hwcij,ih,jw->ijc")]

    (y,) = loop(rois.shape[0], None, [], pooled)
    return op.in_order(y.reshape(rois.shape[0], op.pooled_h, op.pooled_w, depth))


@rule(sampling.GridSample)
def _sample(op: Any, x: Operand, grid: Operand) -> Any:
    if op.method != "nearest_away":
        return node("GridSample", x, grid, mode=op.method, padding_mode=op.padding, align_corners=int(op.align_corners))
    if is_static(*x.shape[2:]):
        return NotImplemented
    if op.padding == "reflection":
        raise Untraceable("it rounds away from zero and reflects, on images whose size the model leaves free")
    sizes = [symbol(size, grid.dtype) for size in x.shape[:1:-1]]
    centers = [(op.position(at, size) + 0.5) * 2 / size - 1 for at, size in zip(unpacked(grid), sizes, strict=True)]
    return node("GridSample", x, stack(centers, -1), mode="nearest")


@rule(sampling.AffineGrid)
def _affine_grid(op: Any, theta: Operand, shape: Operand) -> Any:
    sizes = shape.tolist()
    if is_static(*sizes[2:]):
        return op.run(theta, symbol([1, 1, *sizes[2:]]))
    return node("AffineGrid", theta, [theta.shape[0], *sizes[1:]], align_corners=int(op.align_corners))
