"""Rules for the rarer matrix products."""

from typing import Literal

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.translations.math.arithmetic import matmul_v2, mul
from blobflow.importers.paddle.writer import NetWriter

_FIRST_OF_THREE = 9  # as the axis of `cross`: the first whose size is 3


@rule()
def bmm(net: NetWriter, X: str, Y: str, Out: str) -> None:
    net.op("BatchMatMul", [X, Y], Out)


@rule()
def mv(net: NetWriter, X: str, Vec: str, Out: str) -> None:
    matmul_v2(net, X, Vec, Out)


@rule()
def dot(net: NetWriter, X: str, Y: str, Out: str) -> None:
    net.op("ReduceSum", [net.op("Mul", [X, Y])], Out, axes=[-1], keepdims=False)


@rule()
def addmm(net: NetWriter, Input: str, X: str, Y: str, Out: str, *, Alpha: float = 1.0, Beta: float = 1.0) -> None:
    net.op("Add", [net.op("Scale", [net.op("MatMul", [X, Y])], scale=Alpha), net.op("Scale", [Input], scale=Beta)], Out)


@rule()
def fc(
    net: NetWriter,
    Input: str,
    W: str,
    Bias: str | None,
    Out: str,
    *,
    in_num_col_dims: int = 1,
    activation_type: Literal["", "relu"] = "",
    padding_weights: Literal[False] = False,
) -> None:
    mul(net, Input, W, y := net.fresh(), x_num_col_dims=in_num_col_dims)
    y = net.op("Add", [y, net.op("FlattenToVec", [Bias])]) if Bias else y
    net.op("Relu" if activation_type else "Copy", [y], Out)


@rule(ignores="InnerCache")
def einsum(net: NetWriter, Operands: list[str], Out: str, *, equation: str) -> None:
    net.op("Einsum", Operands, Out, equation=equation)


@rule()
def bilinear_tensor_product(net: NetWriter, X: str, Y: str, Weight: str, Bias: str | None, Out: str) -> None:
    product = net.op("Einsum", [X, Weight, Y], None if Bias else Out, equation="ni,oij,nj->no")
    if Bias:
        net.op("Add", [product, Bias], Out)


@rule()
def inverse(net: NetWriter, Input: str, Output: str) -> None:
    net.op("MatrixInverse", [Input], Output)


@rule()
def cross(net: NetWriter, X: str, Y: str, Out: str, *, dim: int = _FIRST_OF_THREE) -> None:
    if dim == _FIRST_OF_THREE:
        dim = next((axis for axis, size in enumerate(net.shape(X)) if size == 3 or not isinstance(size, int)), 0)
        if not isinstance(net.shape(X)[dim], int):
            raise NotTranslated("an axis that only running can tell")
    x, y = (net.ops("Split", [name], [net.fresh() for _ in range(3)], axis=dim, split=[1, 1, 1]) for name in (X, Y))
    products = ([net.op("Mul", [x[i], y[j]]), net.op("Mul", [x[j], y[i]])] for i, j in ((1, 2), (2, 0), (0, 1)))
    net.op("Concat", [net.op("Sub", pair) for pair in products], Out, axis=dim)
