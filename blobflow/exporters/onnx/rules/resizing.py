"""Padding and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.exporters.onnx.registry import rule
from blobflow.exporters.onnx.rules.layers import back, first
from blobflow.exporters.onnx.tracing.functions import concatenate, pad
from blobflow.exporters.onnx.tracing.sizes import dim_of, is_static, larger, same, size_of
from blobflow.exporters.onnx.tracing.tensor import Operand, arange, node, symbol
from blobflow.operators.common.arrays import per_row
from blobflow.operators.nn.resizing import interpolation, resampling, spatial
from blobflow.runtime.ir.formula import Untraceable


@rule(spatial.Pad)
def _pad(op: Any, x: Operand, pads: Operand) -> Any:
    widths = pads.tolist()
    return pad(x, list(zip(widths[: x.ndim], widths[x.ndim :], strict=True)), op.mode, op.value)


def _nearest(x: Operand, scales: Operand) -> Operand:
    factors = concatenate([np.ones(2, np.float32), symbol(scales, np.float32)])
    return node("Resize", x, None, factors, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@rule(spatial.ResizeNearest)
def _resize_nearest(op: Any, x: Operand, scales: Operand = None) -> Any:
    return back(op, _nearest(first(op, x), [op.height_scale, op.width_scale] if scales is None else scales))


def _scaled(size: Any, scale: Operand) -> Any:
    if scale.constant is not None and (is_static(size) or scale.item() % 1 == 0):
        return size_of(spatial.scaled_size(dim_of(size), scale.item()))
    return (symbol(size, np.float32) * scale).astype(np.int64).item()


def _whole_factor(old: Any, new: Any, scale: Operand) -> int | None:
    """The power of two by which an axis grows, if that is known. Only then do all ways to round pick the same cell."""
    factor = next((n for n in (1, 2, 4, 8, 16, 32) if same(old * n, new)), None)
    return factor if scale is None or scale.constant == factor else None


def _nearest_cells(op: Any, old: Any, new: Any, scale: Operand) -> Operand:
    if op.align_corners:
        ratio = symbol(old - 1, float) / larger(new - 1, 1)
    else:
        ratio = symbol(old, float) / new if scale is None else 1 / scale.astype(float)
    cells = (arange(new, dtype=np.float32) * ratio.astype(np.float32)).astype(float) + 0.5 * op.align_corners
    return np.minimum(cells.astype(np.int64), old - 1)


def _by_gathering(op: Any, x: Operand, *geometry: Sequence[Any]) -> Operand:
    """Interpolates each axis at the plain kernel's own positions, which needs constant sizes."""
    y = x if x.dtype == np.float64 else x.astype(np.float32)
    for axis, (old, new, scale) in reversed(list(enumerate(zip(*geometry, strict=True), 2))):
        at = op.positions(np, old, new, None if scale is None else scale.item())
        if op.method == "bicubic":
            y = interpolation._cubic(y, axis, at)
        else:
            cells, share = at.astype(np.int64), per_row((at % 1).astype(y.dtype), x.ndim - axis)
            y = y.take(cells, axis) * (1 - share) + y.take(np.minimum(cells + 1, old - 1), axis) * share
    return y


@rule(interpolation.Interpolate)
def _interpolate(op: Any, x: Operand, target: Operand = None) -> Any:
    y, size = first(op, x), list(op.size)
    factors: Operand = symbol(op.scale, np.float32) if op.scale else None
    old = y.shape[2:]
    if target is not None and target.dtype.kind == "f":
        factors = target.reshape(-1).astype(np.float32).broadcast_to([len(old)])
    elif target is not None:
        size = target.reshape(-1).tolist()
    new = size or list(map(_scaled, old, factors))
    factors = None if op.recompute_scale else factors
    scales = [None] * len(old) if factors is None else list(factors)
    if all(map(same, old, new)):
        return x
    if op.method == "nearest":
        if not op.align_corners and all(whole := list(map(_whole_factor, old, new, scales))):
            return back(op, _nearest(y, whole))
        for axis, geometry in enumerate(zip(old, new, scales, strict=True), 2):
            y = y.take(_nearest_cells(op, *geometry), axis)
        return back(op, y)
    is_odd = x.dtype != np.float32 or op.method == "bicubic" and (len(old) != 2 or any(same(n, 1) for n in new))
    has_both = size and factors is not None and not op.align_corners
    if (is_odd or has_both) and is_static(*old, *new):
        return back(op, _by_gathering(op, y, old, new, scales))
    if has_both:
        raise Untraceable("it has both a size and a scale, on images whose size the model leaves free")
    mode = "align_corners" if op.align_corners else "pytorch_half_pixel" if op.half_pixel else "asymmetric"
    if factors is None or size:
        geometry = (None, None, [*y.shape[:2], *new])
    else:
        geometry = (None, concatenate([np.ones(2, np.float32), factors]), None)
    kind = "cubic" if op.method == "bicubic" else "linear"
    shape = (*y.shape[:2], *new)
    resized = node(
        "Resize", y.astype(np.float32), *geometry, mode=kind, coordinate_transformation_mode=mode, shape=shape
    )
    return back(op, resized)


@rule(resampling.Resample)
def _resample(op: Any, x: Operand, target: Operand, region: Operand = None) -> Any:
    geometry = (target, None) if target.dtype.kind == "f" else (None, target.astype(np.int64))
    return node(
        "Resize",
        x,
        region,
        *geometry,
        mode=op.method,
        coordinate_transformation_mode=op.coordinates,
        nearest_mode=op.rounding,
        cubic_coeff_a=op.cubic_coefficient,
        antialias=int(op.antialias),
        exclude_outside=int(op.exclude_outside),
        extrapolation_value=op.outside_value,
        keep_aspect_ratio_policy=op.aspect,
        axes=list(op.axes) or None,
    )
