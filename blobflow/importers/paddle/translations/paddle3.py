"""Rules for the operators of Paddle 3 that Paddle 2 has no spelling for."""

import numpy as np

from blobflow.importers.paddle.rules import rule
from blobflow.importers.paddle.translations.operands import choose, with_number
from blobflow.importers.paddle.variables import dtype_for
from blobflow.importers.paddle.writer import NetWriter


@rule()
def shape64(net: NetWriter, Input: str, Out: str) -> None:
    net.op("Shape", [Input], Out, dtype=np.dtype(np.int64))


@rule()
def join_numbers(net: NetWriter, X: list[str], Out: str) -> None:
    """Makes a tensor of a vector of numbers, which Paddle 3 accepts wherever it takes a list of integers."""
    net.copy(net.vector(X), Out)


@rule()
def full_like(net: NetWriter, X: str, Value: str, Out: str, *, dtype: int = -1) -> None:
    elements = net.dtype(X) if dtype < 0 else dtype_for(dtype)
    net.op("ConstantFill", [net.op("Shape", [X]), net.cast(Value, elements)], Out, input_as_shape=True, dtype=elements)


@rule()
def arange(net: NetWriter, Start: str, End: str, Step: str, Out: str, *, dtype: int) -> None:
    net.op("Range", [net.cast(bound, dtype_for(dtype)) for bound in (Start, End, Step)], Out)


@rule()
def masked_fill(net: NetWriter, X: str, Mask: str, Value: str, Out: str) -> None:
    choose(net, Mask, net.cast(Value, net.dtype(X)), X, Out)


@rule()
def swiglu(net: NetWriter, X: str, Y: str | None, Out: str) -> None:
    if Y is None:
        X, Y = net.ops("Split", [X], [net.fresh(), net.fresh()], axis=-1)
    net.op("Mul", [net.op("Mul", [X, net.op("Sigmoid", [X])]), Y], Out)


@rule()
def copysign(net: NetWriter, X: str, Y: str, Out: str) -> None:
    inverse = net.op("Div", [net.number(1, net.dtype(Y)), Y])  # which tells -0 from 0
    is_negative = net.op("Or", [with_number(net, "LT", value, 0) for value in (Y, inverse)])
    magnitude = net.op("Abs", [X])
    choose(net, is_negative, net.op("Negative", [magnitude]), magnitude, Out)
