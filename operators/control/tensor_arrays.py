"""Tensor arrays: lists of tensors of one dtype, in which loops collect their results.

An array never changes, like every other value: a write gives a new array. Its spec has the shape that all its elements
share, and not its length, so a loop that appends to it is compiled once.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import ExtensionOperator, check_one_element
from blobflow.proto.errors import DataError, DTypeError, NetError, ShapeError, counted
from blobflow.proto.limits import MAX_ITERATIONS
from blobflow.proto.tensors import dtype_name
from blobflow.runtime.devices import move
from blobflow.runtime.ir.dims import axis_in, show
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.ir.values import Array, Handle
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import INDICES, INT32, INT64, Port
from blobflow.runtime.op.cost import uncounted
from blobflow.runtime.op.registry import register

EMPTY_ARRAY = Spec(kind=Kind.ARRAY, batch=0)
MAX_LENGTH = 10 * MAX_ITERATIONS


def join_arrays(a: Spec, b: Spec) -> Spec:
    """Returns the spec of an array that holds the elements of either array, or of both."""
    if a.batch == 0 or b.batch == 0:
        return b if a.batch == 0 else a
    if a.dtype is None or b.dtype is None or a.dtype != b.dtype:
        return Spec(kind=Kind.ARRAY)
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Spec(None, a.dtype, Kind.ARRAY)
    return Spec([x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)], a.dtype, Kind.ARRAY)


class TensorArray(Handle):
    """The first `length` entries of `items`, where None is a position that has not been written.

    An array shares its list with those that were made by appending to it, so that appending takes constant time.
    """

    def __init__(self, items: list[Array | None], length: int, spec: Spec) -> None:
        self._items, self.length, self._spec = items, length, spec

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def signature(self) -> Hashable:
        return self._spec.batch, self._spec.shape, self._spec.dtype and self._spec.dtype.num

    def position(self, index: int) -> int:
        if not -self.length <= index < self.length:
            raise DataError(f"index {index} is out of range for an array of {counted(self.length, 'tensor')}")
        return index % self.length

    def __getitem__(self, index: int) -> Array:
        if (item := self._items[self.position(index)]) is None:
            raise DataError(f"element {index} of the array has not been written")
        return item

    def picked(self, positions: Sequence[int]) -> "TensorArray":
        return TensorArray([self._items[at] for at in positions], len(positions), self._spec)

    def inserted(self, index: int, item: Array) -> "TensorArray":
        at = index if index == self.length else self.position(index)
        return self.written(self.length, item).picked([*range(at), self.length, *range(at, self.length)])

    def written(self, index: int, item: Array) -> "TensorArray":
        spec, items = self._spec, self._items
        if index >= MAX_LENGTH:
            raise DataError(f"index {index} is past the limit of {MAX_LENGTH:,} tensors in an array")
        if item.shape != spec.shape or item.dtype != spec.dtype:
            spec = _with_element(spec, Spec(item.shape, item.dtype))
        if 0 < index == self.length == len(items):
            items.append(item)
            if items[index] is item:  # else another thread has appended to the same array
                return TensorArray(items, index + 1, spec)
        items = items[: self.length] + [None] * (index + 1 - self.length)
        items[index if index >= 0 else self.position(index)] = item
        return TensorArray(items, len(items), spec)


def _with_element(array: Spec, x: Spec) -> Spec:
    if array.dtype is not None and array.dtype != x.dtype:
        raise DTypeError(f"X is {dtype_name(x.dtype)}, but the array holds {dtype_name(array.dtype)}")
    return join_arrays(array, Spec(x.shape, x.dtype, Kind.ARRAY))


def _index(name: str, optional: bool = False) -> Port:
    return Port(name, INDICES, host=True, by_value=False, optional=optional)


_ARRAY, _RESULT = Port("array", kinds=(Kind.ARRAY,)), Port("result", kinds=(Kind.ARRAY,))


class _OnArrays(ExtensionOperator):
    cost = uncounted


@register
class CreateArray(_OnArrays):
    """An array of no tensors."""

    outputs = (_RESULT,)

    def infer(self) -> Spec:
        return EMPTY_ARRAY

    def run(self) -> TensorArray:
        return TensorArray([], 0, EMPTY_ARRAY)


@register
class ArrayWrite(_OnArrays):
    """The array with X at `index`, or by default after its last tensor. It grows as far as `index`."""

    inputs = (_ARRAY, Port("X"), _index("index", optional=True))
    outputs = (_RESULT,)

    def infer(self, array: Spec, x: Spec, *index: Spec) -> Spec:
        for spec in index:
            check_one_element(spec, "index")
        return _with_element(array, x)

    def run(self, array: TensorArray, x: Array, index: Array | None = None) -> TensorArray:
        return array.written(array.length if index is None else index.item(), x)


@register
class ArrayInsert(ArrayWrite):
    """The array with X put before its tensor at `index`, or by default after the last."""

    def run(self, array: TensorArray, x: Array, index: Array | None = None) -> TensorArray:
        return array.inserted(array.length if index is None else index.item(), x)


@register
class ArrayRead(_OnArrays):
    """The array's tensor at `index`. A negative index counts from the end."""

    inputs = (_ARRAY, _index("index"))
    outputs = (Port("Y", like="array"),)

    def infer(self, array: Spec, index: Spec) -> Spec:
        check_one_element(index, "index")
        return Spec(array.shape, array.dtype)

    def run(self, array: TensorArray, index: Array) -> Any:
        return move(array[index.item()], self.site.device)


@register
class ArrayLength(_OnArrays):
    """The number of tensors in the array, as a scalar."""

    inputs = (_ARRAY,)
    outputs = (Port("length", INT64),)
    host_only = allocates = True

    def infer(self, array: Spec) -> Spec:
        return Spec(())

    def run(self, array: TensorArray) -> Array:
        return np.array(array.length, np.int64)


@register
class ArraySlice(_OnArrays):
    """array[start:end:step], as in Python. Without `start` and `end` it is the whole array."""

    inputs = (_ARRAY, _index("start", optional=True), _index("end", optional=True))
    outputs = (_RESULT,)
    step: int = arg(default=1, doc="The distance between the tensors. A negative one goes backwards.")

    def check(self) -> None:
        if not self.step:
            raise NetError("step must not be 0")

    def infer(self, array: Spec, *bounds: Spec) -> Spec:
        for spec in bounds:
            check_one_element(spec, "start or end")
        return array

    def run(self, array: TensorArray, *bounds: Array) -> TensorArray:
        if not bounds and self.step == 1:
            return array
        start, end, *_ = *(bound.item() for bound in bounds), None, None
        return array.picked(range(array.length)[start : end : self.step])


@register
class ArrayErase(_OnArrays):
    """The array without its tensor at `index`. A negative index counts from the end."""

    inputs = (_ARRAY, _index("index"))
    outputs = (_RESULT,)

    def infer(self, array: Spec, index: Spec) -> Spec:
        check_one_element(index, "index")
        return array

    def run(self, array: TensorArray, index: Array) -> TensorArray:
        erased = array.position(index.item())
        return array.picked([*range(erased), *range(erased + 1, array.length)])


@register
class ArrayConcat(_OnArrays):
    """The array's tensors joined along `axis`, and the size of each along it."""

    inputs = (_ARRAY,)
    outputs = (Port("Y", like="array"), Port("sizes", INT32, optional=True, host=True))
    allocates = True
    axis: int = arg(default=0, doc="The axis to join along.")
    add_axis: bool = arg(default=False, doc="Stacks the tensors along a new axis instead.")

    def infer(self, array: Spec) -> tuple[Spec, Spec]:
        if array.shape is None:
            return Spec(), Spec((None,))
        axis = axis_in(self.axis, len(array.shape) + self.add_axis)
        return Spec((*array.shape[:axis], None, *array.shape[axis + (not self.add_axis) :])), Spec((None,))

    def run(self, array: TensorArray) -> tuple[Array, Array]:
        if not array.length:
            raise DataError("the array is empty, so the shape of its tensors is unknown")
        items = [move(array[at], self.site.device) for at in range(array.length)]
        first = items[0].shape
        axis = axis_in(self.axis, len(first) + self.add_axis)
        after = axis + (not self.add_axis)
        for shape in {item.shape for item in items}:
            if (len(shape), shape[:axis], shape[after:]) != (len(first), first[:axis], first[after:]):
                raise ShapeError(f"tensors of shapes {show(first)} and {show(shape)} cannot be joined at axis={axis}")
        sizes = np.array([1 if self.add_axis else item.shape[axis] for item in items], np.int32)
        return (self.xp.stack if self.add_axis else self.xp.concatenate)(items, axis), sizes
