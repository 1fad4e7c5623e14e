"""Rules for reductions, norms, running sums and sorting."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.translations.operands import choose, constants, converted, with_number
from blobflow.importers.paddle.variables import dtype_for
from blobflow.importers.paddle.writer import NetWriter
from blobflow.proto.errors import ShapeError


def _over(net: NetWriter, name: str, axes: Sequence[int], keepdims: bool, everything: bool = False) -> dict[str, Any]:
    """Returns the arguments of a reduction. Paddle lets a 0-d tensor have an axis."""
    return {"axes": None if everything or net.spec(name).shape == () else list(axes) or None, "keepdims": keepdims}


def _reduction(name: str, kind: str) -> None:
    @rule(name, ignores="in_dtype")
    def translate(
        net: NetWriter,
        X: str,
        AxisTensor: str | None,
        AxisTensorList: list[str],
        Out: str,
        *,
        dim: Sequence[int] = (0,),
        keep_dim: bool = False,
        reduce_all: bool = False,
        out_dtype: int = -1,
    ) -> None:
        over = _over(net, X, constants(net, AxisTensor, AxisTensorList, dim, "dim"), keep_dim, reduce_all)
        if name in ("reduce_all", "reduce_any"):
            truths = net.cast(X, np.bool_)
            counted = net.op("Not", [truths]) if name == "reduce_all" else truths
            with_number(net, kind, net.op("ReduceMax", [net.cast(counted, np.int32)], **over), 1, Out)
            return
        widens = kind == "ReduceSum" and net.dtype(X) in (np.bool_, np.int32)
        X = net.cast(X, dtype_for(out_dtype) if out_dtype >= 0 else np.int64 if widens else net.dtype(X))
        net.op(kind, [X], Out, **over)


_reduction("reduce_sum", "ReduceSum")
_reduction("reduce_mean", "ReduceMean")
_reduction("reduce_prod", "ReduceProd")
_reduction("frobenius_norm", "ReduceL2")
_reduction("reduce_all", "LT")
_reduction("reduce_any", "GE")
for _name in ("max", "min"):
    _reduction(f"reduce_{_name}", f"Reduce{_name.title()}")
    _reduction(f"reduce_a{_name}", f"Reduce{_name.title()}")


@rule()
def mean(net: NetWriter, X: str, Out: str) -> None:
    net.op("ReduceMean", [X], Out, keepdims=False)


@rule()
def logsumexp(
    net: NetWriter, X: str, Out: str, *, axis: Sequence[int] = (0,), keepdim: bool = False, reduce_all: bool = False
) -> None:
    over = _over(net, X, axis, keepdim, reduce_all)
    peak = net.op("StopGradient", [net.op("ReduceMax", [X], axes=over["axes"])])
    total = net.op("ReduceSum", [net.op("Exp", [net.op("Sub", [X, peak])])], **over)
    net.op("Add", [net.op("Log", [total]), net.op("ResizeLike", [peak, total])], Out)


@rule()
def log_softmax(net: NetWriter, X: str, Out: str, *, axis: int = -1) -> None:
    if net.spec(X).shape == ():
        net.op("Sub", [X, X], Out)
    else:  # Paddle raises what lies more than 64 below the largest
        lowered = net.op("Sub", [X, net.op("StopGradient", [net.op("ReduceMax", [X], axes=[axis])])])
        net.op("LogSoftmax", [net.op("Clip", [lowered], min=-64.0)], Out, axis=axis)


@rule(ignores="epsilon")
def p_norm(
    net: NetWriter,
    X: str,
    Out: str,
    *,
    porder: float = 2.0,
    axis: int = -1,
    keepdim: bool = False,
    asvector: bool = False,
) -> None:
    over = _over(net, X, [axis], keepdim, asvector)
    if porder in (1, 2):
        net.op(f"ReduceL{porder:.0f}", [X], Out, **over)
    elif porder == 0:
        net.op("ReduceSum", [net.cast(with_number(net, "NE", X, 0), net.dtype(X))], Out, **over)
    elif math.isinf(porder):
        net.op("ReduceMax" if porder > 0 else "ReduceMin", [net.op("Abs", [X])], Out, **over)
    else:
        total = net.op("ReduceSum", [net.op("Pow", [net.op("Abs", [X])], exponent=porder)], **over)
        with_number(net, "Pow", total, 1 / porder, Out)


@rule()
def dist(net: NetWriter, X: str, Y: str, Out: str, *, p: float = 2.0) -> None:
    p_norm(net, net.op("Sub", [X, Y]), Out, porder=p, asvector=True)


@rule()
def norm(net: NetWriter, X: str, Out: str, Norm: str | None, *, axis: int, epsilon: float = 1e-10) -> None:
    squares = net.op("ReduceSum", [net.op("Sqr", [X])], axes=[axis])
    net.op("Div", [X, net.op("Sqrt", [with_number(net, "Add", squares, epsilon)], Norm)], Out)


@rule()
def cumsum(
    net: NetWriter,
    X: str,
    Out: str,
    *,
    axis: int = -1,
    flatten: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
) -> None:
    if net.spec(X).shape == () and not flatten:
        net.op("Copy", [X], Out)
    else:
        line = net.op("FlattenToVec", [X]) if flatten else X
        net.op("CumSum", [line], Out, axis=-1 if flatten else axis, exclusive=exclusive, reverse=reverse)


def _position(name: str, kind: str) -> None:
    @rule(name)
    def translate(
        net: NetWriter,
        X: str,
        Out: str,
        *,
        axis: int,
        keepdims: bool = False,
        flatten: bool = False,
        dtype: Literal[-1, 2, 3] = 3,
    ) -> None:
        indices = net.fresh() if dtype == 2 else Out
        if flatten or net.spec(X).shape == ():
            index = net.op(kind, [net.op("FlattenToVec", [X])])
            net.reshaped(index, [1] * (net.rank(X) if flatten else 1) if keepdims else [], indices)
        else:
            net.op(kind, [X], indices, axis=axis, keepdims=keepdims)
        if dtype == 2:
            net.op("Cast", [indices], Out, to=np.dtype(np.int32))


_position("arg_max", "ArgMax")
_position("arg_min", "ArgMin")


@rule(ignores="stable")
def argsort(net: NetWriter, X: str, Out: str | None, Indices: str, *, axis: int = -1, descending: bool = False) -> None:
    net.ops("Sort", [X], [Out or net.fresh(), Indices], axis=axis, descending=descending)


@rule("top_k", "top_k_v2", ignores="sorted")
def top_k(
    net: NetWriter, X: str, K: str | None, Out: str, Indices: str, *, k: int = 1, axis: int = -1, largest: bool = True
) -> None:
    # TopK would fill up a short axis, and takes no k of 0, which follows a selection that left nothing.
    known = net.spec(K).value if K else (k,)
    size = net.spec(X).shape[axis] if -len(net.spec(X).shape or ()) <= axis < len(net.spec(X).shape or ()) else None
    if known and isinstance(known[0], int) and known[0] > 0:
        if isinstance(size, int) and known[0] > size:
            raise ShapeError(f'k is {known[0]}, but "{X}" has {size} along axis {axis}')
        net.ops("TopK", [X], [Out, Indices], k=known[0], axis=axis, largest=largest, nan_largest=True)
        return
    bounds = net.vector([0]), net.vector([K or k])
    everything = net.ops("Sort", [X], [net.fresh(), net.fresh()], axis=axis, descending=largest)
    for ordered, output in zip(everything, (Out, Indices), strict=True):
        net.op("SliceAxes", [ordered, *bounds], output, axes=[axis])


@rule()
def unique(
    net: NetWriter,
    X: str,
    Out: str,
    Index: str | None,
    Indices: str | None,
    Counts: str | None,
    *,
    is_sorted: bool = False,
    axis: Sequence[int] = (),
    dtype: Literal[2, 3] = 3,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> None:
    if not is_sorted or (axis and net.rank(X) != 1):
        raise NotTranslated("an axis" if is_sorted else "is_sorted=False")
    _, *results = net.ops("Unique", [X], [Out, *(net.fresh() for _ in range(3))])
    asked = return_inverse, return_index, return_counts
    for result, output, is_asked in zip(results, (Index, Indices, Counts), asked, strict=True):
        if output and is_asked:
            converted(net, result, dtype_for(dtype), output)


@rule(ignores="numeric_stable_mode")
def softmax_with_cross_entropy(
    net: NetWriter,
    Logits: str,
    Label: str,
    Softmax: str,
    Loss: str,
    *,
    soft_label: bool = False,
    use_softmax: Literal[True] = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> None:
    log_softmax(net, Logits, logs := net.fresh(), axis=axis)
    net.op("Exp", [logs], Softmax)
    if soft_label:
        net.op("Negative", [net.op("ReduceSum", [net.op("Mul", [logs, Label])], axes=[axis])], Loss)
    else:
        counts = with_number(net, "NE", Label, ignore_index)
        picked = net.op("GatherElements", [logs, choose(net, counts, Label, 0)], axis=axis)
        choose(net, counts, net.op("Negative", [picked]), 0, Loss)


@rule()
def kthvalue(
    net: NetWriter, X: str, Out: str, Indices: str, *, k: int = 1, axis: int = -1, keepdim: bool = False
) -> None:
    if k < 1:
        raise ShapeError(f"k is {k}, but must be at least 1")
    for ordered, output in zip(
        net.ops("Sort", [X], [net.fresh(), net.fresh()], axis=axis), (Out, Indices), strict=True
    ):
        picked = net.vector([k - 1])
        net.op("Gather", [ordered, picked if keepdim else net.reshaped(picked, [])], output, axis=axis)


@rule()
def searchsorted(
    net: NetWriter, SortedSequence: str, Values: str, Out: str, *, out_int32: bool = False, right: bool = False
) -> None:
    bounds = net.op("ExpandDims", [SortedSequence], dims=[net.axis(SortedSequence, -1)])
    values = net.op("ExpandDims", [net.cast(Values, net.dtype(bounds))], dims=[net.rank(Values)])
    passed = net.cast(
        net.op("Not", [net.op("GT" if right else "GE", [bounds, values])]), np.int32 if out_int32 else np.int64
    )
    net.op("ResizeLike", [net.op("ReduceSum", [passed], axes=[-1]), Values], Out)


@rule()
def cumprod(net: NetWriter, X: str, Out: str, *, dim: int) -> None:
    net.op("CumProd", [X], Out, axis=dim)
