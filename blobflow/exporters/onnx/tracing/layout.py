"""Emits the nodes that only move elements, in the form that other runtimes handle best."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.exporters.onnx.tracing.graph import OnnxValue, Type, constant, emit
from blobflow.exporters.onnx.tracing.sizes import dim_of, is_static, same, size_of, vector
from blobflow.runtime.ir.formula import Untraceable

_LAST, _FIRST = np.iinfo(np.int64).max, np.iinfo(np.int64).min
_POINTWISE = frozenset(
    [
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Max",
        "Min",
        "Neg",
        "Abs",
        "Exp",
        "Log",
        "Sqrt",
        "Cast",
        "Clip",
        "Relu",
        "LeakyRelu",
        "Elu",
        "Selu",
        "Gelu",
        "Mish",
        "Sigmoid",
        "HardSigmoid",
        "HardSwish",
        "Tanh",
        "Softplus",
        "Where",
        "Equal",
        "Less",
        "Greater",
        "Round",
        "Floor",
        "Sign",
        "QuantizeLinear",
        "DequantizeLinear",
    ]
)


def shape_of(x: OnnxValue) -> tuple[Any, ...]:
    if x.type.dims is None:
        raise Untraceable("the number of its input's dimensions is not known")
    return tuple(map(size_of, x.type.dims))


def typed(x: OnnxValue, shape: Sequence[Any]) -> list[Type]:
    return [Type(x.type.dtype, tuple(map(dim_of, shape)))]


def _made_by(x: OnnxValue, *op_types: str) -> Any:
    return x.node if x.node and x.node.op_type in op_types else None


def reshaped(x: OnnxValue, shape: Sequence[Any]) -> OnnxValue:
    """One size may be -1. The node's shape is constant where ONNX's 0 and -1 express it for empty tensors too."""
    shape = [int(size) if is_static(size) else size for size in shape]
    rest = next((axis for axis, size in enumerate(shape) if same(size, -1)), None)
    if x.type.dims is None:
        result = typed(x, [None if axis == rest else size for axis, size in enumerate(shape)])
        return emit("Reshape", [x, vector(shape)], {}, result)[0]
    if rest is not None:
        others = math.prod(shape[:rest] + shape[rest + 1 :])
        shape[rest] = 0 if same(others, 0) else math.prod(shape_of(x)) // others
    if x.constant is not None and is_static(*shape):
        return x if x.constant.shape == tuple(shape) else constant(x.constant.reshape(shape))
    wanted = tuple(map(dim_of, shape))
    while x.type.dims != wanted and (node := _made_by(x, "Reshape", "Squeeze", "Unsqueeze")):
        if node.inputs[0].type.dims is None:
            break
        x = node.inputs[0]
    old = tuple(map(dim_of, shape_of(x)))
    if old == wanted:
        return x
    free = [axis for axis, size in enumerate(shape) if not is_static(size)]
    if 0 not in wanted and (len(free) <= 1 or all(old[axis : axis + 1] == (wanted[axis],) for axis in free)):
        template = [(-1 if len(free) == 1 else 0) if axis in free else size for axis, size in enumerate(shape)]
        return emit("Reshape", [x, vector(template)], {}, typed(x, shape))[0]
    if old == tuple(dim for dim in wanted if dim != 1):
        return emit("Unsqueeze", [x, vector([at for at, dim in enumerate(wanted) if dim == 1])], {}, typed(x, shape))[0]
    if wanted == tuple(dim for dim in old if dim != 1):
        return emit("Squeeze", [x, vector([at for at, dim in enumerate(old) if dim == 1])], {}, typed(x, shape))[0]
    return emit("Reshape", [x, vector(shape)], {"allowzero": 1}, typed(x, shape))[0]


def transposed(x: OnnxValue, order: Sequence[int]) -> OnnxValue:
    order = tuple(order)
    if order == tuple(range(len(order))):
        return x
    if x.constant is not None:
        return constant(x.constant.transpose(order))
    if node := _made_by(x, "Transpose"):
        return transposed(node.inputs[0], [node.attributes["perm"][axis] for axis in order])
    if (node := _made_by(x, "DequantizeLinear")) and node.inputs[0].constant is not None:
        axis = {name: order.index(axis) for name, axis in node.attributes.items()}
        return emit(node.op_type, [transposed(node.inputs[0], order), *node.inputs[1:]], axis)[0]
    return emit("Transpose", [x], {"perm": order}, typed(x, [shape_of(x)[axis] for axis in order]))[0]


def sunk_transpose(op_type: str, inputs: Sequence[OnnxValue | None], attributes: dict[str, Any]) -> OnnxValue | None:
    """Computes a pointwise node before the transposition to channels-last that its inputs have had, or returns None.

    That transposition then cancels against the one before the next convolution.
    """
    large = [x for x in inputs if x and x.type.dims != ()]
    nodes = [_made_by(x, "Transpose") for x in large]
    if op_type not in _POINTWISE or not (nodes and all(nodes)):
        return None
    order = (0, *range(2, len(nodes[0].attributes["perm"])), 1)
    if len(order) < 4 or any(node.attributes["perm"] != order for node in nodes):
        return None
    sources = [x.node.inputs[0] if x and x.node and x in large else x for x in inputs]
    return transposed(emit(op_type, sources, attributes)[0], order)


def sliced(x: OnnxValue, cuts: dict[int, slice]) -> OnnxValue:
    """Applies a Python slice, which may hold Sizes, to each of some axes."""
    shape, bounds = list(shape_of(x)), []
    for axis, cut in cuts.items():
        size, step = shape[axis], 1 if cut.step is None else cut.step
        if not is_static(step) and (cut.start is None or cut.stop is None):
            raise Untraceable("its step is computed")
        start = cut.start if cut.start is not None else 0 if step > 0 else -1
        stop = cut.stop if cut.stop is not None else _LAST if step > 0 else _FIRST
        if is_static(size, start, stop, step):
            cells = range(size)[cut]
            start, stop = (cells.start, cells.stop if cells.stop >= 0 else _FIRST) if cells else (0, 0)
            shape[axis] = len(cells)
        else:
            is_whole = same(stop, size) or is_static(stop) and stop >= np.iinfo(np.int32).max
            shape[axis] = size if same(start, 0) and same(step, 1) and is_whole else None
        if not (same(step, 1) and same(shape[axis], size)):
            bounds.append((start, stop, axis, step))
    if not bounds:
        return x
    if x.constant is not None and all(is_static(*bound) for bound in bounds):
        return constant(x.constant[tuple(cuts.get(axis, slice(None)) for axis in range(len(shape)))])
    return emit("Slice", [x, *map(vector, zip(*bounds, strict=True))], {}, typed(x, shape))[0]
