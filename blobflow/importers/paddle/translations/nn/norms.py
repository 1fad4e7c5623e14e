"""Rules for normalisation. Most operators may lack their Scale, their Bias or both."""

from typing import Literal

import numpy as np

from blobflow.importers.paddle.rules import rule
from blobflow.importers.paddle.translations.nn.layers import Layout, order_of
from blobflow.importers.paddle.translations.operands import with_number
from blobflow.importers.paddle.writer import NetWriter
from blobflow.proto.errors import NetError, ShapeError


def _affine(net: NetWriter, scale: str | None, bias: str | None, like: str | None = None) -> list[str]:
    """Returns scale and bias, with ones or zeros for a missing one, or [] if nothing gives their shape."""
    if not (like := scale or bias or like):
        return []
    pairs = (scale, 1.0), (bias, 0.0)
    return [given or net.op("ConstantFill", [like], value=neutral, dtype=net.dtype(like)) for given, neutral in pairs]


@rule("batch_norm", "sync_batch_norm", ignores="momentum MomentumTensor")
def batch_norm(
    net: NetWriter,
    X: str,
    Scale: str | None,
    Bias: str | None,
    Mean: str,
    Variance: str,
    Y: str,
    *,
    epsilon: float = 1e-5,
    data_layout: Layout = "NCHW",
    is_test: bool = False,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> None:
    if not 0 <= epsilon <= float(np.float32(1e-3)):
        raise NetError(f"epsilon is {epsilon:g}, but must be from 0 to 0.001")
    stored = use_global_stats or (is_test and not trainable_statistics)
    outputs = [Y, *(net.fresh() for _ in range(0 if stored else 4))]
    inputs = [X, *_affine(net, Scale, Bias, like=Mean), Mean, Variance]
    net.ops("SpatialBN", inputs, outputs, is_test=stored, epsilon=epsilon, order=order_of(data_layout))


@rule()
def layer_norm(
    net: NetWriter,
    X: str,
    Scale: str | None,
    Bias: str | None,
    Y: str,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> None:
    affine = _affine(net, Scale, Bias)
    net.op("LayerNorm", [X, *affine], Y, axis=begin_norm_axis, epsilon=epsilon, elementwise_affine=bool(affine))


# The Python layers write a momentum and a data_format, which no kernel reads: channels always come first.
@rule(ignores="momentum data_format")
def instance_norm(
    net: NetWriter, X: str, Scale: str | None, Bias: str | None, Y: str, *, epsilon: float = 1e-5
) -> None:
    if affine := _affine(net, Scale, Bias):
        net.op("InstanceNorm", [X, *affine], Y, epsilon=epsilon)
    else:
        net.op("LayerNorm", [X], Y, axis=2, epsilon=epsilon)


@rule()
def group_norm(
    net: NetWriter,
    X: str,
    Scale: str | None,
    Bias: str | None,
    Y: str,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_layout: Layout = "NCHW",
) -> None:
    rank, last = net.rank(X), data_layout == "NHWC"
    if rank < 2:
        raise ShapeError(f'"{X}" needs a dimension for the batch and one for the channels')
    planar = net.op("Transpose", [X], axes=[0, rank - 1, *range(1, rank - 1)]) if last else X
    channels = net.shape(planar)[1]
    if groups < 1 or (isinstance(channels, int) and channels % groups):
        raise ShapeError(f'groups={groups} does not divide the channels of "{X}"')
    normal = net.op("LayerNorm", [net.reshaped(planar, [0, groups, -1])], axis=2, epsilon=epsilon)
    affine = _affine(net, Scale, Bias)
    result = net.op("ResizeLike", [normal, planar], None if affine or last else Y)
    if affine:
        result = net.op("AffineChannel", [result, *affine], None if last else Y)
    if last:
        net.op("Transpose", [result], Y, axes=[0, *range(2, rank), 1])


@rule()
def affine_channel(
    net: NetWriter, X: str, Scale: str, Bias: str, Out: str, *, data_layout: Layout = "AnyLayout"
) -> None:
    net.op("AffineChannel", [X, Scale, Bias], Out, order="NCHW" if data_layout == "NCHW" else "NHWC", is_learnable=True)


@rule(ignores="MidOut")
def lrn(
    net: NetWriter,
    X: str,
    Out: str,
    *,
    n: int = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    data_format: Layout = "NCHW",
) -> None:
    net.op("LRN", [X], Out, size=n, alpha=alpha * n, beta=beta, bias=k, order=order_of(data_format))


@rule(ignores="epsilon summary_decay_rate sync_stats data_layout")
def data_norm(
    net: NetWriter,
    X: str,
    BatchSize: str,
    BatchSum: str,
    BatchSquareSum: str,
    Y: str,
    Means: str | None,
    Scales: str | None,
    *,
    slot_dim: Literal[-1] = -1,
    enable_scale_and_shift: Literal[False] = False,
) -> None:
    centred = net.op("Sub", [X, net.op("Div", [BatchSum, BatchSize], Means)])
    net.op("Mul", [centred, net.op("Sqrt", [net.op("Div", [BatchSize, BatchSquareSum])], Scales)], Y)


@rule()
def spectral_norm(
    net: NetWriter, Weight: str, U: str, V: str, Out: str, *, dim: int = 0, power_iters: int = 1, eps: float = 1e-12
) -> None:
    if not 0 <= power_iters <= 100:
        raise NetError(f"power_iters is {power_iters}, but must be from 0 to 100")
    axes = [dim, *(axis for axis in range(net.rank(Weight)) if axis != dim)]
    matrix = net.op("Flatten", [net.op("Transpose", [Weight], axes=axes)])
    u, v = (net.reshaped(vector, [-1, 1]) for vector in (U, V))

    def unit(vector: str) -> str:
        return net.op("Div", [vector, with_number(net, "Add", net.op("ReduceL2", [vector]), eps)])

    for _ in range(power_iters):
        v = unit(net.op("MatMul", [matrix, u], trans_a=True))
        u = unit(net.op("MatMul", [matrix, v]))
    net.op("Div", [Weight, net.op("SumElements", [net.op("Mul", [u, net.op("MatMul", [matrix, v])])])], Out)
