"""Rules for the operators that read or write parts of a tensor."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.translations.operands import PADDLE_3, choose, integers, with_number
from blobflow.importers.paddle.translations.tensor.fills import given_tensor
from blobflow.importers.paddle.translations.tensor.shapes import axis_of
from blobflow.importers.paddle.variables import dtype_for
from blobflow.importers.paddle.writer import NetWriter
from blobflow.proto.errors import ShapeError
from blobflow.runtime.ir.dims import axis_in

_PAST_THE_START = -(2**62)


def _flat_indices(net: NetWriter, name: str) -> str:
    """Paddle takes a column of indices for a vector."""
    return net.op("Squeeze", [name], dims=[1]) if net.rank(name) == 2 else name


@rule(ignores="overwrite")
def gather(net: NetWriter, X: str, Index: str, Axis: str | None, Out: str, *, axis: int = 0) -> None:
    net.op("Gather", [X, _flat_indices(net, Index)], Out, axis=axis_of(net, Axis, axis), wrap_indices=True)


@rule()
def index_select(net: NetWriter, X: str, Index: str, Out: str, *, dim: int = 0) -> None:
    net.op("Gather", [X, net.op("FlattenToVec", [Index])], Out, axis=dim, wrap_indices=True)


@rule()
def gather_nd(net: NetWriter, X: str, Index: str, Out: str) -> None:
    net.op("GatherND", [X, Index], Out)


@rule()
def index_sample(net: NetWriter, X: str, Index: str, Out: str) -> None:
    net.op("GatherElements", [X, Index], Out, axis=1)


@rule()
def take_along_axis(net: NetWriter, Input: str, Index: str, Result: str, *, Axis: int) -> None:
    net.op("GatherElements", [Input, Index], Result, axis=Axis)


@rule()
def put_along_axis(
    net: NetWriter,
    Input: str,
    Index: str,
    Value: str,
    Result: str,
    *,
    Axis: int,
    Reduce: Literal["assign", "add"] = "assign",
    Include_self: Literal[True] = True,
) -> None:
    net.op("Scatter", [Input, Index, Value], Result, axis=Axis, reduction="add" if Reduce == "add" else "none")


@rule()
def scatter(net: NetWriter, X: str, Ids: str, Updates: str, Out: str, *, overwrite: bool = True) -> None:
    rows = net.op("ExpandDims", [net.op("FlattenToVec", [Ids])], dims=[1])
    if net.rank(Updates) < net.rank(X):  # the index is 0-d
        Updates = net.op("ExpandDims", [Updates], dims=[0])
    if overwrite:
        net.op("ScatterND", [X, rows, Updates], Out)
    else:  # the updates are added up, but still replace what was there
        cleared = net.op("ScatterND", [X, rows, net.op("ZerosLike", [Updates])])
        net.op("ScatterND", [cleared, rows, Updates], Out, reduction="add")


@rule()
def scatter_nd_add(net: NetWriter, X: str, Index: str, Updates: str, Out: str) -> None:
    net.op("ScatterND", [X, Index, Updates], Out, reduction="add")


@rule()
def index_put(net: NetWriter, x: str, indices: list[str], value: str, out: str, *, accumulate: bool = False) -> None:
    parts = []
    for index in indices:
        if net.dtype(index).kind == "b":
            rows = [net.fresh() for _ in range(net.rank(index))]
            parts += net.ops("Split", [net.op("NonZero", [index])], rows, axis=0, add_axis=True)
        else:
            parts.append(net.cast(index, np.int64))
    tuples = net.op("Concat", broadcast_together(net, parts), axis=-1, add_axis=True)
    shape = net.op("Shape", [net.op("GatherND", [x, tuples])])
    values = net.op("Expand", [net.reshaped(value, []) if net.spec(value).shape == (1,) else value, shape])
    net.op("ScatterND", [x, tuples, values], out, reduction="add" if accumulate else "none")


def broadcast_together(net: NetWriter, names: Sequence[str], outputs: Sequence[str] = ()) -> list[str]:
    """Returns the blobs in the shape that they broadcast to."""
    whole = names[0] if names else ""
    for name in names[1:]:
        whole = net.op("Expand", [whole, net.op("Shape", [name])])
    if len(outputs or names) != len(names) or not names:
        raise ShapeError(f"it has {len(names)} inputs and {len(outputs)} outputs, but needs one for each")
    shape = net.op("Shape", [whole])
    return [net.op("Expand", [name, shape], outputs[i] if outputs else None) for i, name in enumerate(names)]


@rule()
def broadcast_tensors(net: NetWriter, X: list[str], Out: list[str]) -> None:
    broadcast_together(net, X, Out)


@rule()
def meshgrid(net: NetWriter, X: list[str], Out: list[str]) -> None:
    shapes = ([-1 if axis == i else 1 for axis in range(len(X))] for i in range(len(X)))
    broadcast_together(net, [net.reshaped(name, shape) for name, shape in zip(X, shapes, strict=True)], Out)


@rule()
def where_index(net: NetWriter, Condition: str, Out: str) -> None:
    net.op("Transpose", [net.op("NonZero", [Condition])], Out)


@rule()
def masked_select(net: NetWriter, X: str, Mask: str, Y: str) -> None:
    net.op("BooleanMask", [net.op("FlattenToVec", [name]) for name in broadcast_together(net, [X, Mask])], Y)


def _open_ended(net: NetWriter, ends: str, steps: str, otherwise: str) -> str:
    """Converts the ends of a slice. In Paddle 2 an end of -1 lies before the start if the step is negative."""
    is_open = net.op("And", [with_number(net, "LT", steps, 0), with_number(net, "EQ", ends, -1)])
    return choose(net, is_open, _PAST_THE_START, net.cast(otherwise, np.int64))


@rule(ignores="infer_flags")
def strided_slice(
    net: NetWriter,
    Input: str,
    StartsTensor: str | None,
    EndsTensor: str | None,
    StridesTensor: str | None,
    StartsTensorList: list[str],
    EndsTensorList: list[str],
    StridesTensorList: list[str],
    Out: str,
    *,
    axes: Sequence[int],
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    strides: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> None:
    first = integers(net, None if StartsTensorList else StartsTensor, StartsTensorList, starts)
    last = integers(net, None if EndsTensorList else EndsTensor, EndsTensorList, ends)
    steps = integers(net, None if StridesTensorList else StridesTensor, StridesTensorList, strides)
    is_forward = all(isinstance(step, int) and step > 0 for step in net.spec(steps).value or [None])
    if not is_forward and net.release < PADDLE_3:  # any other end stops short of the first cell
        lowest = net.op("Negative", [net.op("Shape", [Input], axes=axes)])
        last = net.cast(last, np.int64)
        last = _open_ended(net, last, steps, net.op("Max", [last, lowest]))
    net.op("SliceAxes", [Input, first, last, steps], Out, axes=axes, drop=decrease_axis or None)


@rule()
def set_value(
    net: NetWriter,
    Input: str,
    ValueTensor: str | None,
    StartsTensorList: list[str],
    EndsTensorList: list[str],
    StepsTensorList: list[str],
    Out: str,
    *,
    axes: Sequence[int],
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    steps: Sequence[int] = (),
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
    dtype: int = 5,
    shape: Sequence[int] = (),
    values: Sequence[int | float] = (),
    bool_values: Sequence[int] = (),
    fp16_values: Sequence[float] = (),
    fp32_values: Sequence[float] = (),
    fp64_values: Sequence[float] = (),
    int32_values: Sequence[int] = (),
    int64_values: Sequence[int] = (),
) -> None:
    numbers: Any = values or bool_values or fp16_values or fp32_values or fp64_values or int32_values or int64_values
    value = (
        net.cast(ValueTensor, net.dtype(Input)) if ValueTensor else given_tensor(net, numbers, shape, net.dtype(Input))
    )
    if none_axes:  # they count among the slice's axes before any is dropped
        kept = iter(range(net.rank(Input)))
        layout = [None if at in none_axes else next(kept, None) for at in range(net.rank(Input) + len(none_axes))]
        is_new = [axis is None for axis in layout if axis not in decrease_axes]
        rank = net.rank(value)
        if ones := [rank - 1 - back for back, new in enumerate(is_new[::-1][:rank]) if new]:
            value = net.op("Squeeze", [value], dims=ones)
    given = (StartsTensorList, starts), (EndsTensorList, ends), (StepsTensorList, steps or [1] * len(axes))
    bounds = [net.vector(tensors or numbers) for tensors, numbers in given]
    if (StepsTensorList or min(steps, default=0) < 0) and net.release < PADDLE_3:
        bounds[1] = _open_ended(net, bounds[1], bounds[2], bounds[1])
    net.op("SliceAssign", [Input, value, *bounds], Out, axes=axes, drop=decrease_axes or None)


@rule("flip", "reverse", ignores="dims")
def flip(net: NetWriter, X: str, Out: str, *, axis: Sequence[int]) -> None:
    if not axis or net.spec(X).shape == ():
        net.op("Copy", [X], Out)
        return
    back = [-1] * len(axis)
    net.op("SliceAxes", [X], Out, axes=axis, starts=back, ends=[_PAST_THE_START] * len(axis), steps=back)


@rule()
def roll(
    net: NetWriter, X: str, ShiftsTensor: str | None, Out: str, *, shifts: Sequence[int] = (), axis: Sequence[int] = ()
) -> None:
    moves = integers(net, ShiftsTensor, (), shifts)
    if axis:
        net.op("Roll", [X, moves], Out, axes=axis)
    else:
        net.op("ResizeLike", [net.op("Roll", [net.op("FlattenToVec", [X]), moves], axes=[0]), X], Out)


@rule()
def crop_tensor(
    net: NetWriter,
    X: str,
    Shape: str | None,
    ShapeTensor: list[str],
    Offsets: str | None,
    OffsetsTensor: list[str],
    Out: str,
    *,
    shape: Sequence[int] = (),
    offsets: Sequence[int] = (),
) -> None:
    axes = range(net.rank(X))
    sizes = net.cast(integers(net, None if ShapeTensor else Shape, ShapeTensor, shape), np.int64)
    first = net.cast(
        integers(net, None if OffsetsTensor else Offsets, OffsetsTensor, offsets or [0] * len(axes)), np.int64
    )
    last = choose(net, with_number(net, "EQ", sizes, -1), -_PAST_THE_START, net.op("Add", [first, sizes]))
    net.op("SliceAxes", [X, first, last], Out, axes=axes)


@rule()
def repeat_interleave(
    net: NetWriter, X: str, RepeatsTensor: str | None, Out: str, *, Repeats: int = 0, dim: int = 0
) -> None:
    axis = axis_in(dim, net.rank(X), "dim")
    if RepeatsTensor:
        net.op("Gather", [X, net.op("LengthsToSegmentIds", [net.cast(RepeatsTensor, np.int32)])], Out, axis=axis)
    else:
        copies = net.op("Tile", [net.op("ExpandDims", [X], dims=[axis + 1])], tiles=Repeats, axis=axis + 1)
        net.reshaped(copies, [*[0] * axis, -1, *net.sizes(X, range(axis + 1, net.rank(X)))], Out)


@rule()
def tril_triu(net: NetWriter, X: str, Out: str, *, diagonal: int = 0, lower: bool = False) -> None:
    net.op("Trilu", [X], Out, upper=not lower, k=diagonal)


def _one_hot(name: str, drops_last: bool) -> None:
    @rule(name)
    def translate(
        net: NetWriter,
        X: str,
        depth_tensor: str | None,
        Out: str,
        *,
        depth: int = -1,
        dtype: int = 5,
        allow_out_of_range: bool = False,
    ) -> None:
        if dtype_for(dtype) != np.float32:
            raise NotTranslated(f"dtype={dtype}")
        indices = net.op("Squeeze", [X], dims=[net.axis(X, -1)]) if drops_last else X
        net.op("OneHot", [indices, depth_tensor or net.vector([depth])], Out, allow_out_of_range=allow_out_of_range)


_one_hot("one_hot", True)
_one_hot("one_hot_v2", False)


@rule()
def index_add(net: NetWriter, X: str, Index: str, AddValue: str, Out: str, *, axis: int = 0) -> None:
    order = list(range(net.rank(X)))
    order[0], order[axis] = axis_in(axis, len(order)), 0
    rows, values = (net.op("Transpose", [name], axes=order) for name in (X, AddValue))
    added = net.op("ScatterND", [rows, net.op("ExpandDims", [Index], dims=[1]), values], reduction="add")
    net.op("Transpose", [added], Out, axes=order)


@rule()
def diagonal(net: NetWriter, Input: str, Out: str, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> None:
    pair = [axis_in(axis, net.rank(Input)) for axis in (axis1, axis2)]
    matrices = net.op(
        "Transpose", [Input], axes=[*(axis for axis in range(net.rank(Input)) if axis not in pair), *pair]
    )
    starts = [max(-offset, 0), max(offset, 0)]
    corner = net.op("SliceAxes", [matrices], axes=[-2, -1], starts=starts, ends=[-_PAST_THE_START] * 2)
    side = net.op("Expand", [net.op("ReduceMin", [net.op("Shape", [corner], axes=[-2, -1])]), net.vector([2])])
    square = net.op("SliceAxes", [corner, net.vector([0, 0]), side], axes=[-2, -1])
    step = with_number(net, "Add", net.op("Shape", [square], axes=[-1]), 1)
    flat = net.reshaped(square, [*[0] * (net.rank(Input) - 2), -1])
    net.op("SliceAxes", [flat, net.vector([0]), net.vector([-_PAST_THE_START]), step], Out, axes=[-1])


@rule()
def trace(net: NetWriter, Input: str, Out: str, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> None:
    diagonal(net, Input, elements := net.fresh(), offset=offset, axis1=axis1, axis2=axis2)
    net.op("ReduceSum", [elements], Out, axes=[-1], keepdims=False)


@rule()
def diag_v2(net: NetWriter, X: str, Out: str, *, offset: int = 0, padding_value: float = 0.0) -> None:
    if net.rank(X) == 2:
        diagonal(net, X, Out, offset=offset)
        return
    columns = net.op("Pad", [X, net.vector([max(offset, 0), max(-offset, 0)])])
    numbers = net.op("Range", [net.op("Size", [columns])])
    on_diagonal = net.op("EQ", [with_number(net, "Add", net.op("ExpandDims", [numbers], dims=[1]), offset), numbers])
    choose(net, on_diagonal, columns, padding_value, Out)
