"""Rules for the operators that make tensors."""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.translations.operands import choose, converted, integers, with_number
from blobflow.importers.paddle.variables import dtype_for
from blobflow.importers.paddle.writer import NetWriter, fill_value
from blobflow.proto.errors import NetError
from blobflow.runtime.ir.dims import axis_in
from blobflow.runtime.ir.spec import DType


def given_tensor(
    net: NetWriter, values: Sequence[Any], shape: Sequence[int], dtype: DType, output: str | None = None
) -> str:
    """Adds a constant with these elements."""
    stored = np.dtype(np.float32) if dtype == np.float16 else dtype
    elements = np.array([fill_value(value, dtype) for value in values], stored if dtype.kind == "f" else np.int64)
    made = net.op(
        "GivenTensorFill", [], output if stored == dtype else None, shape=shape, values=elements, dtype=stored
    )
    return made if stored == dtype else net.op("Cast", [made], output, to=dtype)


@rule()
def assign_value(
    net: NetWriter,
    Out: str,
    *,
    shape: Sequence[int],
    dtype: int,
    values: Sequence[int | float] = (),
    bool_values: Sequence[int] = (),
    fp32_values: Sequence[float] = (),
    fp64_values: Sequence[float] = (),
    int8_values: Sequence[int] = (),
    int32_values: Sequence[int] = (),
    int64_values: Sequence[int] = (),
) -> None:
    numbers = values or bool_values or fp32_values or fp64_values or int8_values or int32_values or int64_values
    given_tensor(net, numbers, shape, dtype_for(dtype), Out)


@rule("fill_any_like", "fill_zeros_like", "fill_any")
def fill_any_like(net: NetWriter, X: str, Out: str, *, value: int | float = 0, dtype: int = -1) -> None:
    elements = dtype_for(dtype) if dtype >= 0 else net.dtype(X)
    if elements == np.float64:
        net.op("ConstantFill", [X, net.number(value, elements)], Out, dtype=elements)
    else:
        net.op("ConstantFill", [X], Out, value=fill_value(value, elements), dtype=elements)


@rule()
def empty(
    net: NetWriter,
    ShapeTensor: str | None,
    ShapeTensorList: list[str],
    Out: str,
    *,
    shape: Sequence[int] = (),
    dtype: int = 5,
) -> None:
    fill_constant(net, ShapeTensor, ShapeTensorList, None, Out, shape=shape, dtype=dtype)


@rule("range")
def count_up(net: NetWriter, Start: str, End: str, Step: str, Out: str) -> None:
    net.op("Range", [Start, End, Step], Out)


def _positions(net: NetWriter, count: int | str) -> str:
    return net.op("Range", [net.vector([count])])


@rule()
def linspace(net: NetWriter, Start: str, Stop: str, Num: str, Out: str, *, dtype: int) -> None:
    elements = dtype_for(dtype)
    start, stop = (net.cast(net.cast(bound, elements), np.float64) for bound in (Start, Stop))
    done = net.cast(_positions(net, Num), np.float64)
    last = with_number(net, "Sub", net.cast(Num, np.float64), 1)
    step = net.op("Div", [net.op("Sub", [stop, start]), choose(net, with_number(net, "GT", last, 0), last, 1)])
    left = net.op("Sub", [last, done])
    # As in Paddle, each half counts from its own end, which decides how integers are truncated.
    in_first_half = net.op("Or", [net.op("LT", [done, left]), with_number(net, "EQ", done, 0)])
    halves = net.op("Add", [start, net.op("Mul", [step, done])]), net.op("Sub", [stop, net.op("Mul", [step, left])])
    converted(net, choose(net, in_first_half, *halves), elements, Out)


@rule()
def eye(net: NetWriter, Out: str, *, num_rows: int, num_columns: int = -1, dtype: int = 5) -> None:
    rows = net.op("ExpandDims", [_positions(net, num_rows)], dims=[1])
    columns = _positions(net, num_rows if num_columns == -1 else num_columns)
    converted(net, net.op("EQ", [rows, columns]), dtype_for(dtype), Out)


@rule()
def sequence_mask(
    net: NetWriter, X: str, MaxLenTensor: str | None, Y: str, *, out_dtype: int, maxlen: int = -1
) -> None:
    lengths = net.cast(X, np.int64)
    width = MaxLenTensor or (maxlen if maxlen >= 0 else net.op("ReduceMax", [lengths]))
    columns = net.op("ExpandDims", [lengths], dims=[net.rank(X)])
    converted(net, net.op("LT", [net.cast(_positions(net, width), np.int64), columns]), dtype_for(out_dtype), Y)


@rule(ignores="seed")
def gaussian_random(
    net: NetWriter,
    ShapeTensor: str | None,
    ShapeTensorList: list[str],
    Out: str,
    *,
    shape: Sequence[int] = (),
    mean: float = 0.0,
    std: float = 1.0,
    dtype: int = 5,
) -> None:
    sizes = integers(net, ShapeTensor, ShapeTensorList, shape)
    converted(net, net.op("GaussianFill", [sizes], input_as_shape=True, mean=mean, std=std), dtype_for(dtype), Out)


@rule(ignores="seed diag_step diag_val")
def uniform_random(
    net: NetWriter,
    ShapeTensor: str | None,
    ShapeTensorList: list[str],
    Out: str,
    *,
    shape: Sequence[int] = (),
    min: float = -1.0,
    max: float = 1.0,
    dtype: int = 5,
    diag_num: Literal[0] = 0,
) -> None:
    sizes = integers(net, ShapeTensor, ShapeTensorList, shape)
    converted(net, net.op("UniformFill", [sizes], input_as_shape=True, min=min, max=max), dtype_for(dtype), Out)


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
