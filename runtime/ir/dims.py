"""Arithmetic on dimensions: a number, a name such as "N" or "3*N", or None for unknown."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from blobflow.proto.errors import ShapeError
from blobflow.proto.tensors import MAX_RANK

Dim: TypeAlias = int | str | None
Shape: TypeAlias = tuple[Dim, ...]

MAX_ELEMENTS = 1 << 38  # of a tensor: 1 TiB of float32
_MOST_NAMES = 8  # in a product. Each operator could double their number


def show(shape: Shape | None) -> str:
    if shape is None:
        return "?"
    dims = ", ".join("?" if dim is None else str(dim) for dim in shape)
    return f"({dims},)" if len(shape) == 1 else f"({dims})"


def is_concrete(shape: Shape | None) -> bool:
    return shape is not None and all(map(int.__instancecheck__, shape))


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise ShapeError(f"the result would have {rank} dimensions, but the most is {MAX_RANK}")


def check_size(shape: Sequence[Dim]) -> None:
    """Refuses a shape past the limits. NumPy leaves zeros out when it counts, and so does this."""
    check_rank(len(shape))
    if math.prod(dim for dim in shape if isinstance(dim, int) and dim) > MAX_ELEMENTS:
        raise ShapeError(f"shape {show(tuple(shape))} is too large: the limit is {MAX_ELEMENTS:,} elements")


def conflict(a: Dim, b: Dim) -> bool:
    """Whether two dimensions are known to differ. A name may stand for any size."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def shapes_conflict(a: Shape, b: Shape) -> bool:
    return len(a) != len(b) or any(map(conflict, a, b))


def unify(*dims: Dim) -> Dim:
    """The best known of dimensions that must be equal."""
    numbers = [dim for dim in dims if isinstance(dim, int)]
    return numbers[0] if numbers else next((dim for dim in dims if dim is not None), None)


def _factors(dim: int | str) -> tuple[int, list[str]]:
    if isinstance(dim, int):
        return dim, []
    parts = dim.split("*")
    return math.prod(int(part) for part in parts if part.isdecimal()), [part for part in parts if not part.isdecimal()]


def _joined(number: int, names: list[str]) -> Dim:
    if not names or not number:
        return number
    if len(names) > _MOST_NAMES or number > MAX_ELEMENTS:
        return None
    return "*".join(sorted(names) if number == 1 else [str(number), *sorted(names)])


def product(dims: Iterable[Dim]) -> Dim:
    number, names, unknown = 1, [], False
    for dim in dims:
        if isinstance(dim, int):
            number *= dim
        elif dim is None:
            unknown = True
        else:
            factor, more = _factors(dim)
            number *= factor
            names += more
    return None if unknown and number else _joined(number, names)


def quotient(a: Dim, b: Dim) -> Dim:
    """a / b where that is known to be whole, else None."""
    if a is None or b is None or b == 0:
        return None
    (top, names), (bottom, cancelled) = _factors(a), _factors(b)
    for name in cancelled:
        if name not in names:
            return None
        names.remove(name)
    return None if top % bottom else _joined(top // bottom, names)


def total(dims: Iterable[Dim]) -> Dim:
    """The sum, where it can be written as one dimension."""
    terms = []
    for dim in dims:
        if dim is None:
            return None
        if dim != 0:
            terms.append(_factors(dim))
    if any(names != terms[0][1] for _, names in terms):
        return None
    return _joined(sum(number for number, _ in terms), terms[0][1] if terms else [])


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's rule."""
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for dims in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        stretched = [dim for dim in dims if dim != 1]
        best = unify(*stretched) if stretched else 1
        if any(conflict(best, dim) for dim in stretched):
            raise ShapeError(f"shapes {' and '.join(map(show, shapes))} do not broadcast")
        result.append(best if isinstance(best, int) or len(set(stretched)) == 1 else None)
    return tuple(result)


def axis_in(axis: int, rank: int, name: str = "axis") -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        raise ShapeError(f"{name}={axis} is out of range for {rank} dimensions")
    return axis % rank
