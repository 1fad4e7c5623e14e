"""Rules for anchors, for arithmetic on boxes, and for sampling between cells."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.translations.detection import counts_of, rows_of
from blobflow.importers.paddle.writer import NetWriter
from blobflow.proto.errors import NetError

_MOST_ANCHORS = 1 << 14  # for each cell


def _table(net: NetWriter, values: Any, like: str, *row: int) -> str:
    """Adds a constant with rows of this shape, in the dtype of a blob."""
    array = np.array(values, np.float32)
    if array.size % math.prod(row):
        raise NetError(f"{array.size} values do not make rows of {row[0]}")
    table = net.op("GivenTensorFill", [], shape=list(array.reshape(-1, *row).shape), values=array.reshape(-1))
    return net.cast(table, net.dtype(like))


def _check_anchors(count: int, *numbers: float) -> None:
    if not 0 < count <= _MOST_ANCHORS:
        raise NetError(f"it has {count} boxes for each cell, but needs 1 to {_MOST_ANCHORS:,}")
    if not all(0 < number < math.inf for number in numbers):
        raise NetError("its sizes, ratios, densities and strides must be positive")


def _centered(width: float, height: float) -> list[float]:
    return [-width / 2, -height / 2, width / 2, height / 2]


def _stretched(size: float, ratio: float) -> list[float]:
    return _centered(size * math.sqrt(ratio), size / math.sqrt(ratio))


def _grid(
    net: NetWriter, base: Any, variances: Sequence[float], inputs: list[str], outputs: list[str], **arguments: Any
) -> None:
    tables = _table(net, base, inputs[0], 4), _table(net, variances, inputs[0])
    net.ops("AnchorGrid", [*tables, *inputs], outputs, **arguments)


@rule()
def prior_box(
    net: NetWriter,
    Input: str,
    Image: str,
    Boxes: str,
    Variances: str,
    *,
    min_sizes: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    variances: Sequence[float] = (),
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> None:
    _check_anchors(len(min_sizes) * (1 + len(aspect_ratios)), *min_sizes, *max_sizes, *aspect_ratios)
    if len(max_sizes) not in (0, len(min_sizes)):
        raise NetError(f"it has {len(min_sizes)} min_sizes, but {len(max_sizes)} max_sizes")
    ratios, base = [1.0], []
    for ratio in aspect_ratios:
        if abs(np.array(ratios) - ratio).min() >= 1e-6:
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    for i, size in enumerate(min_sizes):
        square, *others = (_stretched(size, ratio) for ratio in ratios)
        larger = [_stretched(math.sqrt(size * max_sizes[i]), 1)] if max_sizes else []
        base += [square, *larger, *others] if min_max_aspect_ratios_order else [square, *others, *larger]
    cells = {"steps": [step_w, step_h] if step_w and step_h else [], "offset": offset}
    _grid(net, base, variances, [Input, Image], [Boxes, Variances], clip="all" if clip else "none", **cells)


@rule()
def density_prior_box(
    net: NetWriter,
    Input: str,
    Image: str,
    Boxes: str,
    Variances: str,
    *,
    variances: Sequence[float],
    fixed_sizes: Sequence[float] = (),
    fixed_ratios: Sequence[float] = (),
    densities: Sequence[int] = (),
    clip: bool = True,
    flatten_to_2d: bool = False,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
) -> None:
    _check_anchors(len(fixed_ratios) * sum(n * n for n in densities), *fixed_sizes, *fixed_ratios, *densities)
    if len(fixed_sizes) != len(densities):
        raise NetError(f"it has {len(fixed_sizes)} fixed_sizes, but {len(densities)} densities")
    base, subcells = [], []
    for (size, density), ratio in itertools.product(zip(fixed_sizes, densities, strict=True), fixed_ratios):
        base += [_stretched(size, ratio)] * density**2
        subcells += [(column, row, density) for row in range(density) for column in range(density)]
    outputs = [net.fresh(), net.fresh()] if flatten_to_2d else [Boxes, Variances]
    cells = {"steps": [step_w, step_h] if step_w and step_h else [], "offset": offset}
    inputs = [Input, Image, _table(net, subcells, Input, 3)]
    _grid(net, base, variances, inputs, outputs, clip="all" if clip else "outward", **cells)
    if flatten_to_2d:
        for grid, name in zip(outputs, (Boxes, Variances), strict=True):
            net.reshaped(grid, [-1, 4], name)


@rule()
def anchor_generator(
    net: NetWriter,
    Input: str,
    Anchors: str,
    Variances: str,
    *,
    anchor_sizes: Sequence[float],
    aspect_ratios: Sequence[float],
    variances: Sequence[float],
    stride: Sequence[float] = (16.0, 16.0),
    offset: float = 0.5,
) -> None:
    _check_anchors(len(anchor_sizes) * len(aspect_ratios), *anchor_sizes, *aspect_ratios, *stride)
    if len(stride) != 2:
        raise NetError(f"stride is {list(stride)}, but needs two values")
    base = []
    for ratio, size in itertools.product(aspect_ratios, anchor_sizes):
        width = math.floor(math.sqrt(stride[0] * stride[1] / ratio) + 0.5)
        height = math.floor(width * ratio + 0.5)
        box = _centered(size / stride[0] * width - 1, size / stride[1] * height - 1)
        base.append([corner - offset for corner in box])  # the offset spans one pixel less than the stride
    _grid(net, base, variances, [Input], [Anchors, Variances], steps=stride, offset=offset)


@rule()
def box_coder(
    net: NetWriter,
    PriorBox: str,
    PriorBoxVar: str | None,
    TargetBox: str,
    OutputBox: str,
    *,
    code_type: Literal["encode_center_size", "decode_center_size"] = "encode_center_size",
    box_normalized: bool = True,
    axis: Literal[0, 1] = 0,
    variance: Sequence[float] = (),
) -> None:
    encodes, boxes = code_type == "encode_center_size", rows_of(net, TargetBox)
    if net.rank(TargetBox) != 3 - encodes or net.rank(PriorBox) != 2:
        raise NetError(f"{code_type} needs a TargetBox of {3 - encodes} dimensions, and a PriorBox of 2")
    priors = [rows_of(net, name) for name in (PriorBox, PriorBoxVar) if name]
    if encodes:
        boxes = net.op("ExpandDims", [boxes], dims=[1])
    elif axis == 1:
        priors = [net.op("ExpandDims", [name], dims=[1]) for name in priors]
    if variance and not PriorBoxVar:
        priors.append(_table(net, variance, TargetBox))
    source = PriorBox if axis == 1 and not encodes else TargetBox  # of the LoD
    kind, has_lod = "EncodeBoxes" if encodes else "DecodeBoxes", net.spec(source).lod_level
    result = net.op(kind, [boxes, *priors], None if has_lod else OutputBox, plus_one=not box_normalized)
    if has_lod:
        net.op("CopyLoD", [result, source], OutputBox)


@rule()
def box_clip(net: NetWriter, Input: str, ImInfo: str, Output: str) -> None:
    images = net.op("CountsToImages", [Input, counts_of(net, Input)])
    net.op("ClipBoxes", [Input, net.op("Gather", [rows_of(net, ImInfo), images])], Output, plus_one=True)


@rule()
def iou_similarity(net: NetWriter, X: str, Y: str, Out: str, *, box_normalized: bool = True) -> None:
    net.op("BoxOverlaps", [X, Y], Out, plus_one=not box_normalized)


@rule()
def yolo_box(
    net: NetWriter,
    X: str,
    ImgSize: str,
    Boxes: str,
    Scores: str,
    *,
    anchors: Sequence[int],
    class_num: int = 1,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> None:
    arguments = {"classes": class_num, "stride": downsample_ratio, "threshold": conf_thresh, "clip": clip_bbox}
    arguments |= {"center_scale": scale_x_y} | ({"iou_weight": iou_aware_factor} if iou_aware else {})
    net.ops("YoloBoxes", [X, ImgSize, _table(net, anchors, X, 2)], [Boxes, Scores], **arguments)


@rule()
def grid_sampler(
    net: NetWriter,
    X: str,
    Grid: str,
    Output: str,
    *,
    mode: Literal["bilinear", "nearest"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = True,
) -> None:
    if mode == "nearest" and net.rank(X) == 5:  # Paddle tests these points against the border before it rounds them
        raise NotTranslated("mode='nearest' for volumes")
    method = "linear" if mode == "bilinear" else "nearest_away"
    net.op("GridSample", [X, Grid], Output, method=method, padding=padding_mode, align_corners=align_corners)


@rule()
def affine_grid(
    net: NetWriter,
    Theta: str,
    OutputShape: str | None,
    Output: str,
    *,
    output_shape: Sequence[int] = (),
    align_corners: bool = True,
) -> None:
    net.op("AffineGrid", [Theta, OutputShape or net.vector(output_shape)], Output, align_corners=align_corners)


@rule("deformable_conv", "deformable_conv_v1", ignores="im2col_step")
def deformable_conv(
    net: NetWriter,
    Input: str,
    Offset: str,
    Filter: str,
    Mask: str | None,
    Output: str,
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
) -> None:
    window = {"strides": strides, "pads": [*paddings, *paddings], "dilations": dilations}
    inputs = [Input, Filter, Offset, *filter(None, [Mask])]
    net.op("DeformableConv", inputs, Output, group=groups, offset_group=deformable_groups, **window)
