"""Rules for arithmetic, the common activations and matrix products."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.variables import dtype_for
from blobflow.importers.paddle.writer import NetWriter
from blobflow.proto.errors import DTypeError, ShapeError
from blobflow.runtime.ir.dims import axis_in

_PADDLE_2 = 2_000_000
_ON_BOOLS = {"Add": "Or", "Mul": "And"}


def unary(name: str, kind: str, ignores: str = "") -> None:
    @rule(name, ignores=ignores)
    def translate(net: NetWriter, X: str, Out: str) -> None:
        net.op(kind, [X], Out)


def binary(name: str, kind: str, **arguments: Any) -> None:
    @rule(name, ignores="force_cpu", keeps_lod=True)
    def translate(net: NetWriter, X: str, Y: str, Out: str, *, axis: int = -1) -> None:
        x, y = net.spec(X).shape, net.spec(Y).shape
        if kind in _ON_BOOLS and net.dtype(X) == net.dtype(Y) == np.bool_ and axis == -1:
            net.op(_ON_BOOLS[kind], [X, Y], Out)
        elif axis == -1:
            net.op(kind, [X, Y], Out, **arguments)
        elif x and y and len(y) < len(x) and _fits_inside(y, x[axis:]) and axis >= 0 and not arguments:
            net.op(kind, [X, Y], Out, broadcast=True, axis=axis)
        else:
            rank = max(net.rank(X), net.rank(Y))
            net.op(kind, [_aligned(net, X, rank, axis), _aligned(net, Y, rank, axis)], Out, **arguments)


def _fits_inside(inner: Sequence[Any], outer: Sequence[Any]) -> bool:
    """Whether only `inner` is broadcast, which is all that Caffe2's axis broadcasting can do."""
    pairs = zip(inner, outer, strict=False)
    return len(inner) <= len(outer) and all(isinstance(a, int) and a in (1, b) for a, b in pairs)


def _aligned(net: NetWriter, name: str, rank: int, axis: int) -> str:
    shape = net.shape(name)
    if len(shape) in (0, rank):
        return name
    excess = axis + len(shape) - rank
    if axis < 0 or any(size != 1 for size in shape[len(shape) - excess :]) or excess > len(shape):
        raise ShapeError(f'the {len(shape)} dimensions of "{name}" do not fit in {rank} from axis={axis} on')
    if excess > 0:  # early versions let trailing ones reach past the other operand
        return net.op("Squeeze", [name], dims=range(len(shape) - excess, len(shape)))
    return net.op("ExpandDims", [name], dims=range(len(shape), rank - axis)) if excess else name


unary("relu", "Relu")
unary("sigmoid", "Sigmoid")
unary("tanh", "Tanh")
unary("sqrt", "Sqrt")
unary("assign", "Copy")
binary("elementwise_add", "Add")
binary("elementwise_sub", "Sub")
binary("elementwise_mul", "Mul")
binary("elementwise_div", "Div")


# Recent releases ignore the attributes of relu6, swish and hard_swish, and write only the defaults. Any other value
# comes from an older release, which applied it.
@rule()
def relu6(net: NetWriter, X: str, Out: str, *, threshold: float = 6.0) -> None:
    net.op("Clip", [X], Out, min=0.0, max=threshold)


@rule()
def swish(net: NetWriter, X: str, Out: str, *, beta: float = 1.0) -> None:
    net.op("Mul", [X, net.op("Sigmoid", [X if beta == 1 else net.op("Scale", [X], scale=beta)])], Out)


@rule()
def hard_swish(
    net: NetWriter, X: str, Out: str, *, offset: float = 3.0, threshold: float = 6.0, scale: float = 6.0
) -> None:
    if (offset, threshold, scale) == (3, 6, 6):
        net.op("HardSwish", [X], Out)
        return
    gate = net.op("Clip", [net.op("Add", [X, net.number(offset, net.dtype(X))])], min=0.0, max=threshold)
    net.op("Div", [net.op("Mul", [X, gate]), net.number(scale, net.dtype(X))], Out)


@rule()
def hard_sigmoid(net: NetWriter, X: str, Out: str, *, slope: float = 0.2, offset: float = 0.5) -> None:
    shifted = net.op("Add", [net.op("Scale", [X], scale=slope), net.number(offset, net.dtype(X))])
    net.op("Clip", [shifted], Out, min=0.0, max=1.0)


@rule()
def leaky_relu(net: NetWriter, X: str, Out: str, *, alpha: float = 0.02) -> None:
    if alpha > 1 and 0 < net.release < _PADDLE_2:  # Paddle 1 took the larger of x and alpha * x
        net.op("Max", [X, net.op("Scale", [X], scale=alpha)], Out)
    else:
        net.op("LeakyRelu", [X], Out, alpha=alpha)


@rule()
def prelu(
    net: NetWriter,
    X: str,
    Alpha: str,
    Out: str,
    *,
    mode: Literal["all", "channel", "element"] = "all",
    data_format: Literal["NCHW", "NHWC"] = "NCHW",
) -> None:
    if mode == "channel" or (mode == "all" and net.rank(X) > 1):
        net.op("PRelu", [X, Alpha], Out, order=data_format)
        return
    slope = net.reshaped(Alpha, [] if mode == "all" else net.sizes(X, range(1, net.rank(X))))
    net.op("Add", [net.op("Relu", [X]), net.op("Mul", [net.op("Clip", [X], max=0.0), slope])], Out)


@rule()
def gelu(net: NetWriter, X: str, Out: str, *, approximate: bool = False) -> None:
    net.op("Gelu", [X], Out, fast_gelu=approximate)


@rule(ignores="data_format", keeps_lod=True)
def softmax(net: NetWriter, X: str, Out: str, *, axis: int = -1) -> None:
    if net.spec(X).shape == ():
        net.reshaped(net.op("Softmax", [net.reshaped(X, [1])], axis=-1), [], Out)
    elif axis == -1 or axis == net.rank(X) - 1:
        net.op("Softmax", [X], Out, axis=-1)
    else:  # Softmax takes all the dimensions from its axis on
        swapped, axis = list(range(net.rank(X))), axis_in(axis, net.rank(X))
        swapped[axis], swapped[-1] = swapped[-1], axis
        net.op("Transpose", [net.op("Softmax", [net.op("Transpose", [X], axes=swapped)], axis=-1)], Out, axes=swapped)


@rule(ignores="Seed seed fix_seed")
def dropout(
    net: NetWriter,
    X: str,
    Out: str,
    *,
    dropout_prob: float = 0.5,
    is_test: bool = False,
    dropout_implementation: Literal["downgrade_in_infer", "upscale_in_train"] = "downgrade_in_infer",
) -> None:
    if dropout_prob and not is_test:
        raise NotTranslated("is_test=False")
    scale(net, X, None, Out, scale=1 - dropout_prob if dropout_implementation == "downgrade_in_infer" else 1)


@rule()
def scale(
    net: NetWriter,
    X: str,
    ScaleTensor: str | None,
    Out: str,
    *,
    scale: float = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
) -> None:
    dtype = net.dtype(X)
    steps: list[tuple[str, list[str], dict[str, Any]]] = []
    if ScaleTensor:
        steps.append(("Mul", [net.reshaped(net.cast(ScaleTensor, dtype), [])], {}))
    elif scale != 1:
        steps.append(("Scale", [], {"scale": scale}) if dtype.kind == "f" else ("Mul", [net.number(scale, dtype)], {}))
    if bias:
        steps.insert(len(steps) if bias_after_scale else 0, ("Add", [net.number(bias, dtype)], {}))
    for number, (kind, operands, arguments) in enumerate(steps or [("Copy", [], {})], 1):
        X = net.op(kind, [X, *operands], Out if number >= len(steps) else None, **arguments)


@rule()
def clip(net: NetWriter, X: str, Min: str | None, Max: str | None, Out: str, *, min: float, max: float) -> None:
    dtype = net.dtype(X)
    if dtype.kind == "b":
        raise DTypeError(f'"{X}" is bool, but must hold numbers')
    if dtype.kind == "f" and not (Min or Max):
        net.op("Clip", [X], Out, min=min, max=max)
        return

    def bound(tensor: str | None, number: float) -> str:
        if dtype.kind != "f":  # an open end is saved as a float, which may lie past the last integer
            number = sorted((np.iinfo(dtype).min, number, np.iinfo(dtype).max))[1]
        value = net.cast(tensor, dtype) if tensor else net.number(number, dtype)
        return net.op("ConstantFill", [X, value], dtype=dtype)

    net.op("Min", [net.op("Max", [X, bound(Min, min)]), bound(Max, max)], Out)


@rule(ignores="in_dtype")
def cast(net: NetWriter, X: str, Out: str, *, out_dtype: int) -> None:
    dtype = dtype_for(out_dtype)
    if dtype == net.dtype(X):
        net.op("Copy", [X], Out)
    else:
        net.op("Cast", [X], Out, to=dtype)


@rule("sum")
def add_all(net: NetWriter, X: list[str], Out: str) -> None:
    net.op("Sum", X, Out)


@rule(keeps_lod=True)
def mul(net: NetWriter, X: str, Y: str, Out: str, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> None:
    kept = range(y_num_col_dims, net.rank(Y))
    if x_num_col_dims < 1 or y_num_col_dims < 1 or not kept:
        raise ShapeError("x_num_col_dims and y_num_col_dims must each leave dimensions on both sides")
    is_matrix = x_num_col_dims == len(kept) == 1
    product = net.op("MatMul", [X, Y], Out if is_matrix else None, axis_a=x_num_col_dims, axis_b=y_num_col_dims)
    if not is_matrix:
        axis_in(x_num_col_dims, net.rank(X), "x_num_col_dims")
        net.reshaped(product, [*net.sizes(X, range(x_num_col_dims)), *net.sizes(Y, kept)], Out)


@rule()
def matmul_v2(net: NetWriter, X: str, Y: str, Out: str, *, trans_x: bool = False, trans_y: bool = False) -> None:
    if all(len(net.spec(name).shape or ()) == 1 for name in (X, Y)) and net.rank(X) == net.rank(Y):
        net.reshaped(net.op("BatchMatMul", [X, Y]), [], Out)
    else:
        net.op("BatchMatMul", [X, Y], Out, trans_a=trans_x, trans_b=trans_y, broadcast=True)


@rule(keeps_lod=True)
def matmul(
    net: NetWriter,
    X: str,
    Y: str,
    Out: str,
    *,
    transpose_X: bool = False,
    transpose_Y: bool = False,
    alpha: float = 1.0,
    head_number: Literal[1] = 1,
) -> None:
    if (transpose_X or transpose_Y) and len(net.spec(X).shape or ()) == len(net.spec(Y).shape or ()) == 1:
        raise NotTranslated("two vectors, of which one is transposed")
    product = Out if alpha == 1 else net.fresh()
    matmul_v2(net, X, Y, product, trans_x=transpose_X, trans_y=transpose_Y)
    if alpha != 1:
        net.op("Scale", [product], Out, scale=alpha)
