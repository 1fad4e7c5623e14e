"""Rules for what goes with blocks: selecting their results, tensor arrays, counters and assertions."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.writer import NetWriter
from blobflow.importers.writing.control_flow import branch
from blobflow.proto.errors import NetError

_PRINTING = (
    "first_n message summarize is_forward print_phase print_tensor_name print_tensor_type print_tensor_shape "
    "print_tensor_layout print_tensor_lod"
)


@rule()
def select_input(net: NetWriter, X: list[str], Mask: str, Out: str) -> None:
    if not X:
        raise NetError("its slot X is empty")

    def select(first: int, stop: int) -> None:
        if stop - first == 1:
            net.copy(X[first], Out)
            return
        middle = (first + stop) // 2
        is_before = net.op("LT", [Mask, net.number(middle, net.dtype(Mask))])
        branch(net, is_before, lambda: select(first, middle), lambda: select(middle, stop), [Out])

    select(0, len(X))


@rule()
def select_output(net: NetWriter, X: str, Mask: str, Out: list[str]) -> None:
    """Copies X to every output. Only the block that the mask selects goes on to read its own."""
    for name in Out:
        net.copy(X, name)


@rule()
def create_array(net: NetWriter, Out: str) -> None:
    net.op("CreateArray", [], Out)


@rule()
def write_to_array(net: NetWriter, X: str, I: str, Out: str) -> None:  # noqa: E741 (Paddle's name)
    net.op("ArrayWrite", [Out, X, I], Out)


@rule()
def read_from_array(net: NetWriter, X: str, I: str, Out: str) -> None:  # noqa: E741
    net.op("ArrayRead", [X, I], Out)


@rule()
def lod_array_length(net: NetWriter, X: str, Out: str) -> None:
    is_scalar = Out in net.variables and not net.variables[Out].type.lod_tensor.tensor.dims
    net.reshaped(net.op("ArrayLength", [X]), [] if is_scalar else [1], Out)


@rule()
def array_pop(net: NetWriter, X: str, Rest: str, Out: str, *, index: int = -1) -> None:
    position = net.vector([index])
    net.op("ArrayRead", [X, position], Out)
    net.op("ArrayErase", [X, position], Rest)


@rule()
def tensor_array_to_tensor(
    net: NetWriter, X: str, Out: str, OutIndex: str | None, *, axis: int = 0, use_stack: bool = False
) -> None:
    net.ops("ArrayConcat", [X], [Out, *filter(None, [OutIndex])], axis=axis, add_axis=use_stack)


@rule("assign", on_arrays=True)
def assign_array(net: NetWriter, X: str, Out: str) -> None:
    net.copy(X, Out)


@rule("concat", on_arrays=True)
def concat_array(net: NetWriter, X: str, Out: str, *, axis: int = 0) -> None:
    net.op("ArrayConcat", [X], Out, axis=axis)


@rule("stack", on_arrays=True)
def stack_array(net: NetWriter, X: str, Y: str, *, axis: int = 0) -> None:
    net.op("ArrayConcat", [X], Y, axis=axis, add_axis=True)


@rule("reverse", on_arrays=True)
def reverse_array(net: NetWriter, X: str, Out: str, *, axis: Sequence[Literal[0]] = (0,)) -> None:
    net.op("ArraySlice", [X], Out, step=-1)


@rule("slice", "strided_slice", ignores="infer_flags", on_arrays=True)
def slice_array(
    net: NetWriter,
    Input: str,
    StartsTensor: str | None,
    EndsTensor: str | None,
    StartsTensorList: list[str],
    EndsTensorList: list[str],
    Out: str,
    *,
    axes: Sequence[Literal[0]] = (0,),
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    strides: Sequence[int] = (1,),
    decrease_axis: Sequence[int] = (),
) -> None:
    if len(strides) != 1:
        raise NotTranslated("an array with several strides")
    start = StartsTensor or net.vector(StartsTensorList or starts)
    if net.is_array(Out):
        end = net.cast(EndsTensor or net.vector(EndsTensorList or ends), np.int64)
        net.op("ArraySlice", [Input, start, end], Out, step=strides[0])
    else:
        net.op("ArrayRead", [Input, start], Out)


@rule()
def increment(net: NetWriter, X: str, Out: str, *, step: float = 1.0) -> None:
    net.op("Add", [X, net.number(step, net.dtype(X))], Out)


@rule("assert", ignores="Data summarize")
def require(net: NetWriter, Cond: str) -> None:
    net.ops("Assert", [Cond], [], error_msg="the program's own assertion does not hold")


@rule("print", ignores=_PRINTING)
def pass_on(net: NetWriter, In: str, Out: str | None) -> None:
    """Prints nothing: it is left over from debugging the program."""
    net.copy(In, Out)
