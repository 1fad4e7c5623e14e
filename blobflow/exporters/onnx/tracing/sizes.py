"""Sizes that only running the exported graph can tell.

Unlike the compiler's symbolic sizes these have no guards, since a file cannot be compiled again for another shape. A
comparison that depends on the size raises Untraceable.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from blobflow.exporters.onnx.tracing.graph import OnnxValue, Type, constant, current_scope, emit, name_size
from blobflow.runtime.ir.dims import Dim, product, quotient, total
from blobflow.runtime.ir.formula import Untraceable

INT64 = np.dtype(np.int64)
_ONE_NUMBER = [Type(INT64, (1,))]
_DEPENDS = "it depends on a size that the model leaves free"


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, int | np.integer | Size):
            return NotImplemented
        other = other if isinstance(other, Size) else int(other)
        return function(other, self) if reflected else function(self, other)

    return method


def _add(a: Any, b: Any) -> Any:
    is_positive = all(isinstance(x, Size) or x >= 0 for x in (a, b))
    dim = total(map(dim_of, (a, b))) if is_positive else None
    return _computed("Add", a, b) if dim is None else size_of(dim)


def _subtract(a: Any, b: Any) -> Any:
    return 0 if same(a, b) else a if same(b, 0) else _computed("Sub", a, b)


def _multiply(a: Any, b: Any) -> Any:
    dim = product(map(dim_of, (a, b))) if all(isinstance(x, Size) or x >= 0 for x in (a, b)) else None
    return _computed("Mul", a, b) if dim is None else size_of(dim)


def _floor_divide(a: Any, b: Any) -> Any:
    if (exact := quotient(dim_of(a), dim_of(b))) is not None and not any(is_static(x) and x < 0 for x in (a, b)):
        return size_of(exact)
    # ONNX's Div rounds towards zero.
    return _computed("Div", a if is_extent(a) and is_extent(b) else a - a % b, b)


def _modulo(a: Any, b: Any) -> Any:
    return 0 if quotient(dim_of(a), dim_of(b)) is not None else _computed("Mod", a, b)


@dataclass(frozen=True, eq=False)
class Size:
    """Stands in for an int. It is a product of a number and of sizes that the graph has named."""

    dim: str
    __array_priority__ = 1  # a NumPy scalar then defers to the reflected operators

    __add__ = __radd__ = _arithmetic(_add)
    __mul__ = __rmul__ = _arithmetic(_multiply)
    __sub__, __rsub__ = _arithmetic(_subtract), _arithmetic(_subtract, True)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_divide), _arithmetic(_floor_divide, True)
    __mod__, __rmod__ = _arithmetic(_modulo), _arithmetic(_modulo, True)

    def __neg__(self) -> Any:
        return 0 - self

    def __eq__(self, other: object) -> bool:
        """An axis is taken not to be empty, since operators only test that to skip work."""
        if same(self, other) or (is_extent(self) and isinstance(other, int) and other <= 0):
            return same(self, other)
        raise Untraceable(_DEPENDS)

    def __hash__(self) -> int:
        return hash(self.dim)

    def __bool__(self) -> bool:
        return self != 0

    def _unknown(self, other: object = None) -> Any:
        if hasattr(type(other), "takes_sizes"):
            return NotImplemented
        raise Untraceable(_DEPENDS)

    __lt__ = __le__ = __gt__ = __ge__ = __index__ = __float__ = _unknown


def size_of(dim: Dim) -> Any:
    return Size(dim) if isinstance(dim, str) else dim


def dim_of(size: Any) -> Any:
    return size.dim if isinstance(size, Size) else size


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are known to be equal."""
    return bool(dim_of(a) == dim_of(b))


def is_static(*sizes: Any) -> bool:
    return not any(isinstance(size, Size) for size in sizes)


def is_extent(size: Any) -> bool:
    """Whether a size is known not to be negative, as is a product of the lengths of axes."""
    if not isinstance(size, Size):
        return bool(size >= 0)
    return all(part.isdecimal() or current_scope().sizes[part][1] is not None for part in size.dim.split("*"))


def smaller(a: Any, b: Any) -> Any:
    return min(a, b) if is_static(a, b) else _computed("Min", a, b)


def larger(a: Any, b: Any) -> Any:
    return max(a, b) if is_static(a, b) else _computed("Max", a, b)


def named(number: OnnxValue) -> Any:
    """Returns the size that an int64 vector of one element holds."""
    if number.elements is None:
        number.elements = np.array([Size(name_size(number, None))], object)
    return number.elements[0]


def _computed(op_type: str, a: Any, b: Any) -> Any:
    return named(emit(op_type, [vector([a]), vector([b])], {}, _ONE_NUMBER)[0])


def _factor(name: str) -> OnnxValue:
    if name.isdecimal():
        return vector([int(name)])
    value, axis = current_scope().sizes[name]
    return value if axis is None else emit("Shape", [value], {"start": axis, "end": axis + 1}, _ONE_NUMBER)[0]


def _product(size: Size) -> OnnxValue:
    return functools.reduce(lambda a, b: emit("Mul", [a, b], {}, _ONE_NUMBER)[0], map(_factor, size.dim.split("*")))


def vector(sizes: Sequence[Any]) -> OnnxValue:
    """Returns an int64 vector of numbers and Sizes."""
    if is_static(*sizes):
        return constant(np.array(sizes, INT64))
    parts: list[OnnxValue] = []
    for are_numbers, group in itertools.groupby(sizes, is_static):
        run = list(group)
        parts += [vector(run)] if are_numbers else map(_product, run)
    result = parts[0] if len(parts) == 1 else emit("Concat", parts, {"axis": 0}, [Type(INT64, (len(sizes),))])[0]
    result.elements = np.array(sizes, object)
    return result
