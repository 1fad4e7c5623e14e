"""Rules for the operators that reshape, join, cut and repeat tensors."""

from collections.abc import Sequence

import numpy as np

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.translations.operands import integers, size_op
from blobflow.importers.paddle.writer import NetWriter
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.ir.dims import axis_in, check_rank


@rule("reshape2", "reshape", ignores="inplace", keeps_lod=True)
def reshape2(
    net: NetWriter, X: str, ShapeTensor: list[str], Shape: str | None, Out: str, *, shape: Sequence[int] = ()
) -> None:
    if Shape and not ShapeTensor:
        net.op("Reshape", [X, Shape], Out)
    else:
        net.reshaped(X, ShapeTensor or shape, Out)


@rule("flatten2", "flatten")
def flatten2(net: NetWriter, X: str, Out: str, *, axis: int = 1) -> None:
    net.op("Flatten", [X], Out, axis=axis)


@rule()
def flatten_contiguous_range(net: NetWriter, X: str, Out: str, *, start_axis: int = 1, stop_axis: int = 1) -> None:
    if net.spec(X).shape == ():
        net.reshaped(X, [1], Out)
        return
    start, rank = axis_in(start_axis, net.rank(X), "start_axis"), net.rank(X)
    stop = axis_in(stop_axis, rank, "stop_axis")
    if stop < start:
        raise ShapeError(f"stop_axis={stop_axis} comes before start_axis={start_axis}")
    net.reshaped(X, [*[0] * start, -1, *net.sizes(X, range(stop + 1, rank))], Out)


@rule("squeeze2", "squeeze")
def squeeze2(net: NetWriter, X: str, Out: str, *, axes: Sequence[int] = ()) -> None:
    shape = net.spec(X).shape
    listed = [axis_in(axis, len(shape), "axes") for axis in axes] if shape else []
    if listed and all(shape[axis] == 1 for axis in listed):
        net.op("Squeeze", [X], Out, dims=[net.axis(X, axis) for axis in axes])
    else:
        declared = net.variables[X].type.lod_tensor.tensor.dims if X in net.variables else ()
        # Like Paddle, it expects a listed dimension that is left open to be 1, though not the batch.
        expected = [axis for axis, size in enumerate(declared) if size == 1 or (size < 0 < axis and axis in listed)]
        net.op("SqueezeOnes", [X], Out, axes=axes, expected=expected or None)


@rule("unsqueeze2", "unsqueeze")
def unsqueeze2(
    net: NetWriter, X: str, AxesTensor: str | None, AxesTensorList: list[str], Out: str, *, axes: Sequence[int] = ()
) -> None:
    if AxesTensorList or AxesTensor:
        axes = net.constant(AxesTensorList or [AxesTensor or ""], "AxesTensor")
    added: list[int] = []
    for axis in axes:
        at = axis if axis >= 0 else axis_in(axis, net.rank(X) + len(added) + 1, "axes")
        added = [*(earlier + (earlier >= at) for earlier in added), at]
    if added:
        net.op("ExpandDims", [X], Out, dims=sorted(added))
    else:
        net.op("Copy", [X], Out)


@rule("transpose2", "transpose", ignores="data_format")
def transpose2(net: NetWriter, X: str, Out: str, *, axis: Sequence[int]) -> None:
    net.op("Transpose", [X], Out, axes=[axis_in(old, len(axis)) for old in axis])


def axis_of(net: NetWriter, tensor: str | None, axis: int) -> int:
    values = net.constant([tensor], "AxisTensor") if tensor else [axis]
    if len(values) != 1:
        raise ShapeError(f"AxisTensor has {counted(len(values), 'value')}, but needs 1")
    return int(values[0])


@rule()
def concat(net: NetWriter, X: list[str], AxisTensor: str | None, Out: str, *, axis: int = 0) -> None:
    axis = axis_of(net, AxisTensor, axis)
    levels = {net.spec(name).lod_level for name in X}
    if len(levels) == 1 and levels != {0} and net.axis(X[0], axis) == 0:
        net.op("CopyLoD", [net.op("Concat", X, axis=0), *X], Out)
    else:
        net.op("Concat", X, Out, axis=axis)


@rule()
def stack(net: NetWriter, X: list[str], Y: str, *, axis: int = 0) -> None:
    net.op("Concat", X, Y, axis=axis, add_axis=True)


@rule()
def split(
    net: NetWriter,
    X: str,
    AxisTensor: str | None,
    SectionsTensorList: list[str],
    Out: list[str],
    *,
    axis: int = 0,
    num: int = 0,
    sections: Sequence[int] = (),
) -> None:
    axis = axis_of(net, AxisTensor, axis)
    sizes = net.elements(SectionsTensorList) or list(sections)
    if (len(sizes) or num) != len(Out):
        raise NetError(f"it has {counted(len(Out), 'output')}, but num and sections make {len(sizes) or num} parts")
    if sizes.count(-1) == 1:
        (rest,) = net.sizes(X, [axis_in(axis, net.rank(X))])
        for size in sizes:
            rest = rest if size == -1 else size_op(net, "Sub", rest, size)
        sizes[sizes.index(-1)] = rest
    if all(isinstance(size, int) for size in sizes):
        net.ops("Split", [X], Out, axis=axis, split=sizes or None)
    else:
        net.ops("Split", [X, net.vector(sizes)], Out, axis=axis)


@rule("slice", ignores="infer_flags")
def cut(
    net: NetWriter,
    Input: str,
    StartsTensor: str | None,
    EndsTensor: str | None,
    StartsTensorList: list[str],
    EndsTensorList: list[str],
    Out: str,
    *,
    axes: Sequence[int],
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> None:
    if StartsTensor or EndsTensor or StartsTensorList or EndsTensorList:
        bounds = integers(net, StartsTensor, StartsTensorList, starts), integers(net, EndsTensor, EndsTensorList, ends)
        net.op("SliceAxes", [Input, *bounds], Out, axes=axes, drop=decrease_axis or None)
    else:
        net.op("SliceAxes", [Input], Out, axes=axes, starts=starts, ends=ends, drop=decrease_axis or None)


@rule("shape")
def shape_of(net: NetWriter, Input: str, Out: str) -> None:
    net.op("Shape", [Input], Out, dtype=np.dtype(np.int32))


@rule("size")
def size_of(net: NetWriter, Input: str, Out: str) -> None:
    net.op("Size", [Input], Out)


@rule()
def is_empty(net: NetWriter, X: str, Out: str) -> None:
    net.op("IsEmpty", [X], Out)


@rule()
def unstack(net: NetWriter, X: str, Y: list[str], *, axis: int = 0, num: int = 0) -> None:
    net.ops("Split", [X], Y, axis=axis, add_axis=True)


@rule()
def unbind(net: NetWriter, X: str, Out: list[str], *, axis: int = 0) -> None:
    unstack(net, X, Out, axis=axis)


@rule()
def expand_v2(
    net: NetWriter, X: str, Shape: str | None, expand_shapes_tensor: list[str], Out: str, *, shape: Sequence[int] = ()
) -> None:
    net.op("Expand", [X, integers(net, Shape, expand_shapes_tensor, shape)], Out)


@rule()
def expand_as_v2(
    net: NetWriter, X: str, Y: str | None, target_tensor: str | None, Out: str, *, target_shape: Sequence[int] = ()
) -> None:
    like = Y or target_tensor
    net.op("Expand", [X, net.op("Shape", [like]) if like else net.vector(target_shape)], Out)


@rule()
def tile(
    net: NetWriter,
    X: str,
    RepeatTimes: str | None,
    repeat_times_tensor: list[str],
    Out: str,
    *,
    repeat_times: Sequence[int] = (),
) -> None:
    repeats = integers(net, RepeatTimes, repeat_times_tensor, repeat_times)
    if not isinstance(count := net.shape(repeats)[0], int):
        raise NotTranslated("a RepeatTimes whose length only running can tell")
    check_rank(count)
    if count > net.rank(X):
        X = net.op("ExpandDims", [X], dims=range(count - net.rank(X)))
    elif count < net.rank(X):
        repeats = net.op("Concat", [net.vector([1] * (net.rank(X) - count)), net.cast(repeats, np.int64)], axis=0)
    net.op("NumpyTile", [X, repeats], Out)


@rule()
def expand(
    net: NetWriter,
    X: str,
    ExpandTimes: str | None,
    expand_times_tensor: list[str],
    Out: str,
    *,
    expand_times: Sequence[int] = (),
) -> None:
    tile(net, X, ExpandTimes, expand_times_tensor, Out, repeat_times=expand_times)


@rule()
def expand_as(net: NetWriter, X: str, target_tensor: str, Out: str) -> None:
    net.op("NumpyTile", [X, net.op("FloorDiv", [net.op("Shape", [target_tensor]), net.op("Shape", [X])])], Out)


def _partial(name: str, kind: str, **arguments: int) -> None:
    @rule(name)
    def translate(net: NetWriter, X: list[str], Out: str, *, start_index: int = 0, length: int = -1) -> None:
        tails = [net.op("SliceAxes", [x], axes=[1], starts=[start_index], ends=[2**62]) for x in X]
        parts = tails if length < 0 else [net.op("SliceAxes", [x], axes=[1], starts=[0], ends=[length]) for x in tails]
        net.op(kind, parts, Out, **arguments)


_partial("partial_concat", "Concat", axis=1)
_partial("partial_sum", "Sum")
