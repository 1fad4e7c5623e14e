"""Resizing, sampling, and the operators of detectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.importers.onnx.rules import one_of, rule
from blobflow.importers.onnx.values import OnnxWriter, Value
from blobflow.importers.writing.writer import NotTranslated
from blobflow.proto.errors import NetError, counted


def _given(x: Value | None) -> Value | None:
    """Before opset 13, an input that is left out is an empty tensor."""
    return x if x and x.spec.shape != (0,) else None


@rule("Resize")
def resize(
    net: OnnxWriter,
    x: Value,
    roi: Value | None,
    scales: Value | None,
    sizes: Value | None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    if net.opset < 11:
        roi, scales = None, roi
        if mode == "nearest" and scales and min(scales.required("scales"), default=1) < 1:
            nearest_mode = "ceil"  # the opset does not say, and ONNX Runtime rounds up where an axis shrinks
            if max(scales.required("")) > 1:
                raise NotTranslated("scales both above and below 1, before opset 11")
    if (target := _given(scales) or _given(sizes)) is None:
        raise NetError("it has neither scales nor sizes")
    mode, coordinates = "linear" if mode == "bilinear" else mode, coordinate_transformation_mode
    is_plain = not (antialias or exclude_outside or axes) and keep_aspect_ratio_policy == "stretch"
    if is_plain and mode == "linear" and (y := _interpolated(x, target, coordinates)):
        return y
    region = [roi] if roi and coordinates == "tf_crop_and_resize" else []
    return x.apply(
        "Resample",
        target,
        *region,
        axes=axes or None,
        method=mode,
        coordinates=coordinates,
        rounding=nearest_mode,
        cubic_coefficient=cubic_coeff_a,
        antialias=bool(antialias),
        exclude_outside=bool(exclude_outside),
        outside_value=extrapolation_value,
        aspect=keep_aspect_ratio_policy,
    )


def _interpolated(x: Value, target: Value, coordinates: str) -> Value | None:
    """Returns a bilinear resize as an Interpolate, or None if only Resample has its geometry."""
    if x.dtype.kind != "f" or x.spec.shape is None or x.rank < 3 or target.spec.shape != (x.rank,):
        return None
    if target.dtype.kind == "f":
        known = target.constant
        if known is None or list(known[:2]) != [1, 1] or (known % 1).any() or (known < 1).any():
            return None
    elif (target.spec.value or ())[:2] != x.shape[:2] or None in x.shape[:2]:
        return None
    if coordinates not in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
        return None
    options = {"align_corners": coordinates == "align_corners", "half_pixel": "half_pixel" in coordinates}
    if target.dtype.kind == "f":
        return x.apply("Interpolate", scale=target.required("")[2:], **options)
    sizes = target.cut(0, 2)
    if coordinates == "half_pixel" and (sizes.constant is None or 1 in sizes.constant):  # a single cell is not centred
        return None
    return x.apply("Interpolate", sizes, **options)


@rule("Upsample")
def upsample(net: OnnxWriter, x: Value, scales: Value, *, mode: str) -> Value:
    method = "linear" if mode == "bilinear" else mode
    y = _interpolated(x, scales, "asymmetric") if method == "linear" else None
    return y or x.apply("Resample", scales, method=method, coordinates="asymmetric", rounding="floor")


@rule("GridSample")
def grid_sample(net: OnnxWriter, x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int) -> Value:
    method = one_of("mode", mode, "linear", "bilinear", "nearest").removeprefix("bi")
    return x.apply(
        "GridSample", grid.astype(x.dtype), method=method, padding=padding_mode, align_corners=bool(align_corners)
    )


@rule("AffineGrid")
def affine_grid(net: OnnxWriter, theta: Value, size: Value, *, align_corners: int) -> Value:
    return theta.apply("AffineGrid", size, align_corners=bool(align_corners))


@rule("DeformConv")
def deformable(
    net: OnnxWriter, x: Value, w: Value, offsets: Value, b: Value | None, mask: Value | None, **window: Any
) -> Value:
    """The operator's arguments have the attributes' names, and it takes the kernel's shape from W."""
    if x.rank != 4:
        raise NotTranslated(f"{counted(x.rank - 2, 'spatial dimension')}")
    y = x.apply("DeformableConv", w, offsets, *filter(None, [mask]), **window | {"kernel_shape": None})
    return y + b.along(1, 4) if b else y


@rule("RoiAlign")
def roi_align(
    net: OnnxWriter,
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    one_of("mode", mode, "avg")
    coordinates = one_of(
        "coordinate_transformation_mode", coordinate_transformation_mode, "half_pixel", "output_half_pixel"
    )
    bins = {"pooled_h": output_height, "pooled_w": output_width, "sampling_ratio": sampling_ratio}
    operands = x.astype(np.float32), rois.astype(np.float32), images
    y = net.apply(
        "RoIAlign", *operands, spatial_scale=spatial_scale, aligned=coordinates == "half_pixel", empty_value=0, **bins
    )
    return y.astype(x.dtype)


@rule("MaxRoiPool")
def roi_pool(net: OnnxWriter, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float) -> Value:
    if len(pooled_shape) != 2:
        raise NetError("pooled_shape needs a height and a width")
    return x.apply("RoIPool", rois, spatial_scale=spatial_scale, pooled_h=pooled_shape[0], pooled_w=pooled_shape[1])


@rule("NonMaxSuppression")
def suppress(
    net: OnnxWriter,
    boxes: Value,
    scores: Value,
    most: Value | None,
    iou_threshold: Value | None,
    score_threshold: Value | None,
    *,
    center_point_box: int,
) -> Value:
    first, second = boxes.cut(2, 0, 2), boxes.cut(2, 2)
    corners = (
        (first - second / 2, first + second / 2) if center_point_box else (first.minimum(second), first.maximum(second))
    )
    limits = {"iou_threshold": _given(iou_threshold), "score_threshold": _given(score_threshold)}
    count = most.maximum(0).minimum(1 << 31) if most and _given(most) else 0
    return net.concat(corners, 2).apply("NonMaxSuppression", scores, max_per_class=count, **limits)
