"""Constants, and other tensors that are made from nothing but sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.importers.onnx.files import dtype_for
from blobflow.importers.onnx.rules import rule, rules
from blobflow.importers.onnx.values import OnnxWriter, Value
from blobflow.importers.writing.writer import NotTranslated
from blobflow.proto.errors import NetError
from blobflow.proto.tensors import string_array
from blobflow.runtime.ir.dims import axis_in


@rule("Constant")
def constant(net: OnnxWriter, *, value: Value | None = None, **plain: Any) -> Value:
    """In the place of a tensor it may have `value_int`, `value_floats`, `value_string` and the like."""
    if value:
        return value
    if not plain:
        raise NetError("it has no value")
    name, given = plain.popitem()
    if name == "sparse_value":
        raise NotTranslated(f"{name}={given!r:.60}")
    if "string" not in name:
        return net.value(given, np.float32 if "float" in name else np.int64)
    texts = [given] if isinstance(given, str) else given
    strings = string_array([text.encode(errors="surrogateescape") for text in texts])
    return net.value(strings.reshape(np.shape(given)))


@rule("ConstantOfShape")
def constant_of_shape(net: OnnxWriter, shape: Value, *, value: Value | None = None) -> Value:
    value = value or net.value(0, np.float32)
    if value.stored_as:
        raise NotTranslated(f"the type {value.stored_as}")
    return net.full(shape, value, value.dtype)


@rule("Range", ignores="stash_type")
def count(net: OnnxWriter, start: Value, limit: Value, delta: Value) -> Value:
    wide = np.promote_types(start.dtype, np.float32 if start.dtype.kind == "f" else np.int32)
    return net.apply("Range", *(x.astype(wide) for x in (start, limit, delta))).astype(start.dtype)


@rule("EyeLike")
def eye_like(net: OnnxWriter, x: Value, *, k: int, dtype: int | None = None) -> Value:
    diagonals = net.arange(x.size(1)) - net.arange(x.size(0)).along(0, 2)
    return diagonals.equals(k).astype(dtype_for(dtype) if dtype else x.dtype)


@rule("OneHot")
def one_hot(net: OnnxWriter, indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    axis, indices, depth = axis_in(axis, indices.rank + 1), indices.astype(np.int64), depth.astype(np.int64).reshape()
    if net.opset >= 11:
        indices = (indices < 0).where(indices + depth, indices)
    is_hot = indices.apply("ExpandDims", dims=[axis]).equals(net.arange(depth).along(axis, indices.rank + 1))
    return is_hot.where(values.pick(0, 1), values.pick(0, 0))


def _random(
    kind: str,
    net: OnnxWriter,
    like: Value | None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    low: float = 0,
    high: float = 1,
) -> Value:
    """The numbers follow the workspace's seed, as ONNX leaves the generator to each runtime."""
    arguments = {"mean": mean, "std": scale} if kind == "GaussianFill" else {"min": low, "max": high}
    y = like.apply(kind, **arguments) if like else net.apply(kind, shape=shape, **arguments)
    return y.astype(like.dtype if like and not dtype else dtype_for(dtype or 1))


_DISTRIBUTIONS = {"RandomNormal": "GaussianFill", "RandomUniform": "UniformFill"}
rules({name + end: kind for name, kind in _DISTRIBUTIONS.items() for end in ("", "Like")}, _random, "seed")
