"""The rows of `blobflow bench operators`: operators of every family, at sizes that nothing was tuned for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from blobflow.runtime.ir.values import Array


class Sizes(NamedTuple):
    batch: int
    channels: int
    side: int
    rows: int
    columns: int


SIZES = {"small": Sizes(3, 6, 10, 5, 37), "large": Sizes(11, 44, 46, 1300, 790)}


@dataclass(frozen=True)
class Case:
    """An operator to time. An input is an array, or a shape to fill at random. `torch` takes that module first."""

    name: str  # the operator's type, and what tells this row from its others
    inputs: Sequence[Any]
    torch: Callable[..., Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    outputs: str = "y"  # the inputs are x0, x1 and so on
    learns: int = 1  # how many inputs get gradients; the backward pass has its own row
    gives_views: bool = False  # in PyTorch, whose results are then made contiguous, as those of the others are


def _case(name: str, inputs: Sequence[Any], torch: Callable[..., Any] | None = None, **arguments: Any) -> Case:
    own = {key: arguments.pop(key) for key in ("outputs", "learns", "gives_views") if key in arguments}
    return Case(name, inputs, torch, arguments, **own)


def _layer(name: str, *more: Any, **keywords: Any) -> Callable[..., Any]:
    return lambda t, *inputs: getattr(t.nn.functional, name)(*inputs, *more, **keywords)


def _torch(name: str, *more: Any, **keywords: Any) -> Callable[..., Any]:
    return lambda t, *inputs: getattr(t, name)(*inputs, *more, **keywords)


def _positive(*shape: int) -> Array:
    return np.random.default_rng(1).random(shape, np.float32) * 0.9 + 0.05


def _below(limit: int, count: int) -> Array:
    return np.random.default_rng(2).integers(0, limit, count, np.int32)


def cases(sizes: Sizes) -> Iterator[Case]:
    for family in (_elementwise, _products, _windows, _norms, _reductions, _moves, _sparse, _optimizers):
        yield from family(sizes)


def _elementwise(s: Sizes) -> Iterator[Case]:
    m, x, c = (s.rows, s.columns), (s.batch, s.channels, s.side, s.side), (s.channels,)
    for kind in ("Relu", "Sigmoid", "Tanh", "Elu", "Softplus", "Gelu", "HardSwish"):
        yield _case(kind, [m], _layer(kind.lower()), learns=kind not in ("Gelu", "HardSwish"))
    yield _case("LeakyRelu", [m], _layer("leaky_relu"))
    yield _case("Abs", [m], _torch("abs"))
    yield _case("Exp", [m], _torch("exp"), learns=0)
    yield _case("Log", [_positive(*m)], _torch("log"), learns=0)
    yield _case("Clip", [m], _torch("clamp", -0.5, 0.5), min=-0.5, max=0.5)
    yield _case("Pow", [_positive(*m)], _torch("pow", 1.7), exponent=1.7)
    yield _case("Cast", [m], lambda t, x: x.int(), to=2, learns=0)
    yield _case("Add", [m, m[1:]], _torch("add"), learns=2)
    yield _case("Mul channels", [x, (*c, 1, 1)], _torch("mul"), learns=2)
    yield _case("Div", [m, _positive(*m)], _torch("div"), learns=2)
    yield _case("Div integers", [_below(999, m[0] * m[1]), _below(9, m[0] * m[1]) + 1], learns=0)
    yield _case("Max", [m, m], _torch("maximum"), learns=2)
    yield _case("Sum", [m, m, m], learns=0)
    yield _case("WeightedSum", [m, (1,), m, (1,)], learns=0)
    yield _case("Where", [_positive(*m) > 0.5, m, m], _torch("where"), learns=0)
    yield _case("PRelu", [x, c], _layer("prelu"), learns=2)
    yield _case("AffineChannel", [x, c, c], is_learnable=1, learns=3)
    yield _case("Dropout", [m], _layer("dropout", 0.3), ratio=0.3, is_test=0, outputs="y mask")
    yield _case("GaussianFill", [], lambda t: t.randn(m), shape=m, learns=0)
    yield _case("UniformFill", [], lambda t: t.rand(m), shape=m, learns=0)


def _products(s: Sizes) -> Iterator[Case]:
    m, heads, hidden = (s.rows, s.columns), (s.batch * 4, s.side * 2, s.channels), s.channels * 2
    yield _case("FC", [m, (hidden, s.columns), (hidden,)], _layer("linear"), learns=3)
    yield _case("FC one row", [(1, s.columns), m, m[:1]], _layer("linear"), learns=3)
    halves = [_positive(*shape).astype(np.float16) for shape in ((hidden, s.columns), (hidden, s.columns), (hidden,))]
    yield _case("FC float16", halves, _layer("linear"), learns=0)
    yield _case("MatMul", [m, (s.columns, hidden)], _torch("matmul"), learns=2)
    yield _case("BatchMatMul", [heads, heads], lambda t, a, b: a @ b.mT, trans_b=1, learns=2)
    yield _case("BatchMatMul tiny", [(s.rows * 4, 5, 7), (s.rows * 4, 7, 3)], _torch("bmm"), learns=2)
    yield _case("DotProduct", [m, m], learns=2)
    state, steps = (s.batch, hidden), (s.side, s.batch, s.channels)
    for kind, gates in (("LSTM", 4 * hidden), ("GRU", 3 * hidden)):
        weights = [_positive(gates, s.channels) / 9 - 0.05, _positive(gates, hidden) / 9 - 0.05, (gates,), (gates,)]
        yield _case(kind, [steps, *weights, *[state] * (1 + (kind == "LSTM"))], _recurrent, learns=0)


def _recurrent(t: Any, x: Any, *others: Any) -> Any:
    states = [state[None] for state in others[4:]]
    function, start = (t.lstm, states) if len(states) == 2 else (t.gru, states[0])
    return function(x, start, others[:4], True, 1, 0.0, False, False, False)[0]


def _windows(s: Sizes) -> Iterator[Case]:
    n, c, side = s.batch // 3, s.channels, s.side
    few, x, last = (n, c, side, side), (s.batch, c, side, side), (s.batch, side, side, c)
    line, cube = (s.batch, c, side * 9), (n, c // 2, side // 4, side // 2, side // 2)
    yield _case("Conv", [few, (c, c, 3, 3), (c,)], _layer("conv2d", 1, 1), kernel=3, pad=1, learns=3)
    yield _case("Conv 5x5 by 2", [few, (c, c, 5, 5), (c,)], _layer("conv2d", 2), kernel=5, stride=2, learns=3)
    yield _case("Conv dilated", [few, (c, c, 3, 3), (c,)], _layer("conv2d", 1, 0, 2), kernel=3, dilation=2, learns=3)
    yield _case("Conv depthwise", [few, (c, 1, 3, 3), (c,)], _layer("conv2d", groups=c), kernel=3, group=c, learns=3)
    yield _case("Conv grouped", [few, (c, c // 2, 3, 3), (c,)], _layer("conv2d", groups=2), kernel=3, group=2, learns=3)
    yield _case("Conv NHWC", [(n, side, side, c), (c, 3, 3, c), (c,)], kernel=3, order="NHWC", learns=3)
    yield _case("Conv 1-D", [line, (c, c, 5), (c,)], _layer("conv1d"), kernels=[5], learns=3)
    yield _case("Conv 3-D", [cube, (c, c // 2, 2, 3, 3), (c,)], _layer("conv3d"), kernels=[2, 3, 3], learns=3)
    transposed = _layer("conv_transpose2d", 2, 1)
    yield _case("ConvTranspose", [few, (c, c // 2, 4, 4), (c // 2,)], transposed, kernel=4, stride=2, pad=1, learns=3)
    for kind, name in (("MaxPool", "max_pool"), ("AveragePool", "avg_pool")):
        yield _case(kind, [x], _layer(f"{name}2d", 3, 2), kernel=3, stride=2)
        yield _case(f"{kind} NHWC", [last], kernel=2, stride=2, order="NHWC")
        yield _case(f"{kind} three channels", [(s.batch, 3, 4 * side, 4 * side)], kernel=3, stride=2)
        yield _case(f"{kind} global", [x], _layer(f"{name}2d", side), global_pooling=1)
        yield _case(f"{kind} 3-D", [cube], _layer(f"{name}3d", 2), kernels=[2] * 3, strides=[2] * 3)
    yield _case("AdaptiveAveragePool", [x], _layer("adaptive_avg_pool2d", 7), output_size=[7, 7], learns=0)
    yield _case("PadImage", [x], _layer("pad", [2] * 4, "reflect"), pad=2, mode="reflect")
    yield _case("ResizeNearest", [few], _layer("interpolate", None, 2), width_scale=2.0, height_scale=2.0)
    yield _case(
        "Interpolate", [few], _layer("interpolate", 61, None, "bilinear"), size=[61] * 2, half_pixel=1, learns=0
    )


def _norms(s: Sizes) -> Iterator[Case]:
    m, x, c = (s.rows, s.columns), (s.batch, s.channels, s.side, s.side), (s.channels,)
    moments, labels, training = [x, c, c, c, _positive(*c)], _below(s.columns, s.rows), "y x3 x4 mean inv_std"
    yield _case(
        "SpatialBN", moments, lambda t, x, a, b, m, v: _layer("batch_norm")(t, x, m, v, a, b), is_test=1, learns=0
    )
    yield _case("SpatialBN training", moments, _batch_norm, is_test=0, outputs=training, learns=3)
    flat = [(*m, 1, 1), *[m[1:]] * 3, _positive(s.columns)]
    yield _case("SpatialBN 1x1", flat, _batch_norm, is_test=0, outputs=training, learns=3)
    yield _case("InstanceNorm", [x, c, c], lambda t, x, a, b: t.group_norm(x, c[0], a, b), learns=3)
    yield _case("LayerNorm", [m], _layer("layer_norm", m[1:]), outputs="y mean std")
    yield _case("LRN", [x], size=5, alpha=1e-4, beta=0.75, outputs="y scale")
    yield _case("Softmax", [m], _torch("softmax", 1))
    yield _case("Softmax narrow", [(s.rows * s.columns // 3, 3)], _torch("softmax", 1))
    yield _case("SoftmaxWithLoss", [m, labels], lambda t, x, y: _layer("cross_entropy")(t, x, y.long()), outputs="p y")
    yield _case("LabelCrossEntropy", [_positive(*m), labels])
    yield _case("CrossEntropy", [_positive(*m), _positive(*m)])
    yield _case("SigmoidCrossEntropyWithLogits", [m, _positive(*m)])
    yield _case("SquaredL2Distance", [m, m], learns=2)
    scores = _positive(*m)  # Caffe2 leaves a row early if its label is far down, which a trained net's is not
    yield _case("Accuracy", [scores, scores.argmax(axis=1).astype(np.int32)], top_k=3, learns=0)


def _batch_norm(t: Any, x: Any, scale: Any, bias: Any, mean: Any, var: Any) -> Any:
    return t.nn.functional.batch_norm(x, mean, var, scale, bias, training=True)


def _reductions(s: Sizes) -> Iterator[Case]:
    m, x, narrow = (s.rows, s.columns), (s.batch, s.channels, s.side, s.side), (s.rows * s.columns // 3, 3)
    yield _case("ReduceSum", [x], _torch("sum", (0, 2), True), axes=[0, 2], gives_views=True)
    yield _case("ReduceMean", [x], _torch("mean", (2, 3), True), axes=[2, 3], gives_views=True)
    yield _case("ReduceMax", [m], _torch("amax", 1, True), axes=[1])
    yield _case("ReduceMax narrow", [narrow], _torch("amax", 1, True), axes=[1], learns=0)
    yield _case("ReduceFrontSum", [m], _torch("sum", 0), learns=0)
    yield _case("ReduceFrontSum narrow", [narrow], _torch("sum", 0), learns=0)
    yield _case("ReduceBackMean narrow", [narrow], _torch("mean", 1), learns=0)
    yield _case("ReduceBackSum lengths", [m, _below(s.columns, s.rows)])
    yield _case("SumElements", [m], _torch("sum"), learns=0)
    yield _case("ArgMax", [m], _torch("argmax", 1, True), learns=0)
    yield _case("ArgMax channels", [x], _torch("argmax", 1, True), axis=1, learns=0)
    yield _case("TopK", [m], lambda t, x: x.topk(5)[0], k=5, outputs="y indices")


def _moves(s: Sizes) -> Iterator[Case]:
    m, x, narrow = (s.rows, s.columns), (s.batch, s.channels, s.side, s.side), (s.rows * s.columns // 8, 2)
    yield _case("Concat", [x, x], lambda t, *parts: t.cat(parts, 1), outputs="y sizes", gives_views=True, learns=2)
    yield _case("Concat narrow", [narrow] * 4, lambda t, *parts: t.cat(parts, 1), outputs="y sizes", learns=0)
    yield _case("Slice", [m], starts=[0, 3], ends=[-1, -3], gives_views=True)
    yield _case("Tile", [(s.rows, 5)], lambda t, x: x.repeat(1, s.side), tiles=s.side, axis=1)
    yield _case("Transpose", [m], gives_views=True, learns=0)
    yield _case("NHWC2NCHW", [(s.batch * 9, s.side, s.side, 3)], gives_views=True, learns=0)
    yield _case("NCHW2NHWC", [x], gives_views=True, learns=0)
    yield _case("ChannelShuffle", [x], _torch("channel_shuffle", 2), group=2, kernel=1)
    yield _case("ConstantFill", [m], _torch("full_like", 2.0), value=2.0, gives_views=True, learns=0)


def _sparse(s: Sizes) -> Iterator[Case]:
    lengths = _below(21, s.rows)
    count, table = int(lengths.sum()), (s.rows * 20, s.channels)
    rows, indices = (count, s.channels), _below(table[0], count)
    yield _case("Gather", [table, indices], lambda t, x, i: x.index_select(0, i), learns=0)
    yield _case("BatchGather", [(s.rows, s.columns), _below(s.columns, s.columns // 2)])
    yield _case("Embedding", [table, indices.astype(np.int64)], lambda t, x, i: x.index_select(0, i), learns=0)
    for method in ("Sum", "Mean", "Max"):
        yield _case(f"Lengths{method}", [rows, lengths])
    yield _case("SparseLengthsSum", [table, indices, lengths])
    yield _case("SparseLengthsSum float16", [_positive(*table).astype(np.float16), indices, lengths], learns=0)
    yield _case("SparseLengthsWeightedSum", [table, (count,), indices, lengths])
    yield _case("LengthsRangeFill", [lengths], learns=0)
    yield _case("PackSegments", [lengths, rows], learns=0)
    yield _case("UnpackSegments", [lengths, (s.rows, int(lengths.max()), s.channels)], learns=0)
    yield _case("SparseToDense", [indices, rows, table], learns=0)
    yield _case("ScatterWeightedSum", [table, np.ones(1, "f"), indices, rows, (1,)], outputs="x0", learns=0)


def _optimizers(s: Sizes) -> Iterator[Case]:
    m, rate, step = (s.rows, s.columns), np.array([-0.01], np.float32), np.array([3])
    yield _case("MomentumSGDUpdate", [m, m, rate, m], momentum=0.5, outputs="y x1 x3", learns=0)
    yield _case("Adagrad", [m, _positive(*m), m, rate], outputs="x0 x1", learns=0)
    yield _case("Adam", [m, m, _positive(*m), m, rate, step], outputs="x0 x1 x2", learns=0)
    table = (s.rows * 80, s.channels)
    indices, rows = np.random.default_rng(0).permutation(table[0])[: s.rows], (s.rows, s.channels)
    yield _case("SparseAdagrad", [table, _positive(*table), indices, rows, rate], outputs="x0 x1", learns=0)
    few, repeated = (3, s.channels), [_below(3, s.rows), rows, rate]
    yield _case("SparseAdagrad three rows", [few, _positive(*few), *repeated], outputs="x0 x1", learns=0)
    state = [table, table, _positive(*table)]
    yield _case("SparseAdam", [*state, indices, rows, rate, step], outputs="x0 x1 x2", learns=0)
