"""Rules for the operators that make, reshape, join and cut tensors."""

import contextlib
from collections.abc import Sequence

import numpy as np

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.variables import dtype_for
from blobflow.importers.paddle.writer import NetWriter, fill_value
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.ir.dims import axis_in


@rule(keeps_lod=True)
def reshape2(
    net: NetWriter, X: str, ShapeTensor: list[str], Shape: str | None, Out: str, *, shape: Sequence[int] = ()
) -> None:
    if Shape and not ShapeTensor:
        net.op("Reshape", [X, Shape], Out)
    else:
        net.reshaped(X, ShapeTensor or shape, Out)


@rule()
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


@rule()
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


@rule()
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


@rule(ignores="data_format")
def transpose2(net: NetWriter, X: str, Out: str, *, axis: Sequence[int]) -> None:
    net.op("Transpose", [X], Out, axes=[axis_in(old, len(axis)) for old in axis])


def _axis(net: NetWriter, tensor: str | None, axis: int) -> int:
    values = net.constant([tensor], "AxisTensor") if tensor else [axis]
    if len(values) != 1:
        raise ShapeError(f"AxisTensor has {counted(len(values), 'value')}, but needs 1")
    return int(values[0])


@rule()
def concat(net: NetWriter, X: list[str], AxisTensor: str | None, Out: str, *, axis: int = 0) -> None:
    axis = _axis(net, AxisTensor, axis)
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
    axis = _axis(net, AxisTensor, axis)
    sizes = net.constant(SectionsTensorList, "SectionsTensorList") or list(sections)
    if (len(sizes) or num) != len(Out):
        raise NetError(f"it has {counted(len(Out), 'output')}, but num and sections make {len(sizes) or num} parts")
    if sizes.count(-1) == 1:
        (whole,), others = net.sizes(X, [axis_in(axis, net.rank(X))]), sum(sizes) + 1
        rest = (
            whole - others if isinstance(whole, int) else net.op("Sub", [whole, net.number(others, net.dtype(whole))])
        )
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
        bounds = (
            StartsTensor or net.vector(StartsTensorList or starts),
            EndsTensor or net.vector(EndsTensorList or ends),
        )
        net.op("SliceAxes", [Input, *bounds], Out, axes=axes, drop=decrease_axis or None)
    else:
        net.op("SliceAxes", [Input], Out, axes=axes, starts=starts, ends=ends, drop=decrease_axis or None)


@rule("shape")
def shape_of(net: NetWriter, Input: str, Out: str) -> None:
    net.op("Shape", [Input], Out, dtype=np.dtype(np.int32))


@rule(ignores="force_cpu place_type")
def fill_constant(
    net: NetWriter,
    ShapeTensor: str | None,
    ShapeTensorList: list[str],
    ValueTensor: str | None,
    Out: str,
    *,
    shape: Sequence[int] = (),
    dtype: int = 5,
    value: float = 0.0,
    str_value: str = "",
) -> None:
    elements, value = dtype_for(dtype), _parsed(str_value) if str_value else value
    sizes = ShapeTensor or (net.vector(ShapeTensorList) if ShapeTensorList else None)
    if ValueTensor or elements == np.float64:
        tensor = net.cast(ValueTensor, elements) if ValueTensor else net.number(value, elements)
        net.op("ConstantFill", [sizes or net.vector(shape), tensor], Out, input_as_shape=True, dtype=elements)
    elif sizes:
        net.op("ConstantFill", [sizes], Out, input_as_shape=True, value=fill_value(value, elements), dtype=elements)
    else:
        net.op("ConstantFill", [], Out, shape=shape, value=fill_value(value, elements), dtype=elements)


@rule(ignores="force_cpu")
def fill_constant_batch_size_like(
    net: NetWriter,
    Input: str,
    Out: str,
    *,
    shape: Sequence[int],
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    dtype: int = 5,
    value: float = 0.0,
    str_value: str = "",
) -> None:
    if net.spec(Input).lod_level and input_dim_idx == 0:
        raise NotTranslated("an Input that has a LoD")
    sizes: list[int | str] = list(shape)
    sizes[axis_in(output_dim_idx, len(sizes), "output_dim_idx")] = net.op("Shape", [Input], axes=[input_dim_idx])
    fill_constant(net, net.vector(sizes), [], None, Out, dtype=dtype, value=value, str_value=str_value)


def _parsed(text: str) -> float:
    if len(text) < 20:  # an int64, which a float would round
        with contextlib.suppress(ValueError):
            return int(text)
    try:
        return float(text)
    except ValueError:
        raise NetError(f"str_value {text!r:.40} is not a number") from None
