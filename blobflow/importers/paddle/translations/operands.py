"""Helpers for operands that Paddle gives as an attribute, as a tensor, or as a list of tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.importers.paddle.writer import NetWriter

PADDLE_3, PADDLE_3_1 = 3_000_000, 3_001_000  # as releases


def integers(net: NetWriter, tensor: str | None, tensors: Sequence[str], numbers: Sequence[int]) -> str:
    """Returns a vector of integers from the first of the three forms that is given."""
    if tensor:
        return tensor if len(net.spec(tensor).shape or ()) == 1 else net.op("FlattenToVec", [tensor])
    return net.vector(tensors or numbers)


def constants(
    net: NetWriter, tensor: str | None, tensors: Sequence[str], numbers: Sequence[Any], slot: str
) -> list[Any]:
    """As `integers`, for values that the translation itself needs."""
    return net.constant([tensor] if tensor else tensors, slot) if tensor or tensors else list(numbers)


def with_number(net: NetWriter, kind: str, name: str, number: float, output: str | None = None) -> str:
    """Adds a binary operator whose second operand is a number."""
    return net.op(kind, [name, net.number(number, net.dtype(name))], output)


def choose(net: NetWriter, condition: str, a: str | float, b: str | float, output: str | None = None) -> str:
    """Adds a broadcasting Where. One of the alternatives may be a number."""
    dtype = net.dtype(a if isinstance(a, str) else str(b))
    options = [option if isinstance(option, str) else net.number(option, dtype) for option in (a, b)]
    return net.op("Where", [condition, *options], output, broadcast=True)


def converted(net: NetWriter, name: str, dtype: Any, output: str) -> None:
    """Writes a blob to `output` in this dtype."""
    if net.dtype(name) == dtype:
        net.op("Copy", [name], output)
    else:
        net.op("Cast", [name], output, to=np.dtype(dtype))


def size_op(net: NetWriter, kind: str, a: int | str, b: int | str) -> int | str:
    """Combines two sizes, each a number or a blob of one element. `kind` is Sub, Mul or FloorDiv."""
    if isinstance(a, int) and isinstance(b, int):
        return a - b if kind == "Sub" else a * b if kind == "Mul" else a // b
    return net.op(kind, [net.cast(size, np.int64) if isinstance(size, str) else net.vector([size]) for size in (a, b)])
