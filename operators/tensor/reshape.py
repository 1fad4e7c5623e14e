"""The same elements in another shape, or with their axes in another order."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.operators.math.linear import as_matrix
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import Shape, axis_in, check_rank, check_size, conflict, product, quotient, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import INDICES, Port
from blobflow.runtime.op.registry import register


class Reshaping(Caffe2Operator):
    inputs: ClassVar[tuple[Port, ...]] = (Port("X"),)
    outputs: ClassVar[tuple[Port, ...]] = (Port("Y", like="X"),)
    rearranges = fusable = True

    def gradient(self, g: Backward) -> Gradients:
        return g.add("ResizeLike", g.dy, g.x)


def _reshaped(x: Spec, shape: Shape, same_rows: bool) -> Spec:
    """Returns the spec of `x` in a new shape. Its LoD is kept only if the rows stay the same."""
    return Spec(shape, lod_level=x.lod_level if same_rows else 0)


@functools.lru_cache(maxsize=1024)  # cached, since `run` asks at every call
def _resolved(old: Shape, wanted: Shape, allow_zero: bool) -> Any:
    """Returns the shape `wanted` with its -1 inferred. Unless `allow_zero`, each 0 is copied from `old`."""
    if wanted.count(-1) > 1 or any(isinstance(dim, int) and dim < -1 for dim in wanted):
        raise ShapeError(f"shape {show(wanted)} may have one -1, and no other negative size")
    copied = {axis for axis, dim in enumerate(wanted[: len(old)]) if dim == 0 and not allow_zero}
    # Copied dimensions cancel, so the rest is known even where they are unknown or 0.
    have = product(dim for axis, dim in enumerate(old) if axis not in copied)
    need = product(dim for axis, dim in enumerate(wanted) if axis not in copied and dim != -1)
    rest = quotient(have, need)
    counts_known = isinstance(have, int) and isinstance(need, int)
    if not (counts_known and (rest is None if -1 in wanted else have != need)):
        shape = tuple(old[axis] if axis in copied else rest if dim == -1 else dim for axis, dim in enumerate(wanted))
    elif 0 in old and (0 in wanted or -1 in wanted):  # an empty tensor fits any empty shape
        shape = tuple(0 if dim == -1 else dim for dim in wanted)
    else:
        raise ShapeError(
            f"X of shape {show(old)} cannot be reshaped to {show(wanted)}",
            "0 copies the size at that position, and -1 takes what is left",
        )
    check_size(shape)
    return shape


@register
class Reshape(Reshaping):
    """X in the shape that the argument or the second input gives, and X's old shape."""

    inputs = (Port("X"), Port("shape", INDICES, rank=1, optional=True, host=True))
    outputs = (Port("Y", like="X"), Port("old_shape", optional=True, host=True))
    shape: tuple[int, ...] | None = arg(default=None, doc="The new shape. 0 copies a size, and -1 takes what is left.")
    allow_zero: bool = arg(default=False, doc="A 0 in the shape is a size, and copies none.")

    def check(self) -> None:
        if self.site.inputs and (self.shape is None) == (len(self.site.inputs) == 1):
            raise NetError("it needs the shape either as an argument or as a second input")

    def var_type(self, x: Spec, shape: Spec | None = None) -> tuple[Spec, Spec]:
        return Spec(dtype=x.dtype), Spec(dtype=np.int64 if shape is None else shape.dtype)

    def infer(self, x: Spec, shape: Spec | None = None) -> tuple[Spec, Spec]:
        old = Spec((len(x.shape),), value=x.shape)
        wanted: Any = self.shape
        if shape is not None:
            if not isinstance(shape.shape[0], int):
                return Spec(), old
            check_rank(shape.shape[0])
            wanted = shape.value or (None,) * shape.shape[0]
        new = _resolved(x.shape, wanted, self.allow_zero)
        row = product(x.shape[1:])
        same_rows = wanted[:1] == (0,) or (wanted[:1] == (-1,) and row is not None and row == product(new[1:]))
        return _reshaped(x, new, same_rows), old

    def run(self, x: Array, shape: Array | None = None) -> Any:
        y = x.reshape(_resolved(x.shape, self.shape if shape is None else tuple(shape.tolist()), self.allow_zero))
        if len(self.site.outputs) == 1:
            return y
        return y, np.array(x.shape, np.int64 if shape is None else shape.dtype)


@register
class ResizeLike(Reshaping):
    """X in the shape of `like`, which has as many elements."""

    inputs = (Port("X"), Port("like", anywhere=True))
    ignored = ("axis",)  # Caffe2 passes it on in the gradient of Flatten

    def infer(self, x: Spec, like: Spec) -> Spec:
        if conflict(product(x.shape), product(like.shape)):
            raise ShapeError(f"X has {product(x.shape)} elements, but like has {product(like.shape)}")
        return Spec(like.shape, layout=like.layout, value=x.value if like.is_concrete else None)

    def run(self, x: Array, like: Array) -> Array:
        return x.reshape(like.shape)


@register
class Flatten(Reshaping):
    """X as a matrix, whose rows are the dimensions before `axis`."""

    axis: int = arg(default=1, ge=0, doc="First dimension of those that make the columns. It may equal the rank.")

    def infer(self, x: Spec) -> Spec:
        if self.axis > len(x.shape):
            raise ShapeError(f"axis={self.axis} is out of range for {len(x.shape)} dimensions")
        return _reshaped(x, (product(x.shape[: self.axis]), product(x.shape[self.axis :])), self.axis == 1)

    def run(self, x: Array) -> Array:
        return as_matrix(x, self.axis)


@register
class FlattenToVec(Reshaping):
    """X as a vector."""

    def infer(self, x: Spec) -> Spec:
        return _reshaped(x, (product(x.shape),), product(x.shape[1:]) == 1)

    def run(self, x: Array) -> Array:
        return x.reshape(-1)


class OnUnitDims(Reshaping):
    dims: tuple[int, ...] = arg(ge=0, doc="Where the dimensions of size 1 are, in the shape that has them.")

    def check(self) -> None:
        if not self.dims:
            raise NetError("dims is empty")
        object.__setattr__(self, "dims", tuple(sorted(set(self.dims))))


@register
class Squeeze(OnUnitDims):
    """X without the dimensions of size 1 at `dims`."""

    def infer(self, x: Spec) -> Spec:
        for axis in self.dims:
            if conflict(x.shape[axis_in(axis, len(x.shape), "dims")], 1):
                raise ShapeError(f"dimension {axis} of X is {x.shape[axis]}, but must be 1")
        shape = tuple(dim for axis, dim in enumerate(x.shape) if axis not in self.dims)
        return _reshaped(x, shape, 0 not in self.dims)

    def run(self, x: Array) -> Array:
        return x.squeeze(self.dims)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("ExpandDims", g.dy)


@register
class ExpandDims(OnUnitDims):
    """X with dimensions of size 1 added at `dims`."""

    def _expanded(self, shape: Shape) -> Any:
        dims = list(shape)
        for axis in self.dims:
            dims.insert(axis, 1)
        return tuple(dims)

    def infer(self, x: Spec) -> Spec:
        axis_in(self.dims[-1], len(x.shape) + len(self.dims), "dims")
        return _reshaped(x, self._expanded(x.shape), 0 not in self.dims)

    def run(self, x: Array) -> Array:
        return x.reshape(self._expanded(x.shape))

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("Squeeze", g.dy)


class Permuting(Reshaping):
    allocates = True

    def permutation(self, rank: int) -> Sequence[int]:
        raise NotImplementedError

    def infer(self, x: Spec) -> Spec:
        rank = len(x.shape)
        axes = list(self.permutation(rank))
        if sorted(axes) != list(range(rank)):
            raise ShapeError(f"axes={axes} must name each of X's {counted(rank, 'dimension')} once, from 0")
        batch = rank - len(x.layout)  # a layout has no letter for the batch, which must stay in front
        layout = "".join(x.layout[axis - batch] for axis in axes[batch:]) if max(axes[:batch] or [-1]) < batch else ""
        return Spec([x.shape[axis] for axis in axes], layout=layout, lod_level=x.lod_level if axes[:1] == [0] else 0)

    def run(self, x: Array) -> Array:
        # Copy, since a strided view would slow down every operator that reads it.
        return x.transpose(self.permutation(x.ndim)).copy()


@register
class Transpose(Permuting):
    """X with its axes in another order."""

    axes: tuple[int, ...] = arg(default=(), doc="For each axis of Y, the axis of X that it is. By default, reversed.")

    def permutation(self, rank: int) -> Sequence[int]:
        return self.axes or tuple(reversed(range(rank)))

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Transpose", g.dy, axes=np.argsort(self.axes).tolist() or None)


@register
class NCHW2NHWC(Permuting):
    """X with its channels moved from axis 1 to the end."""

    inputs = (Port("X", rank=3, or_more=True),)

    def permutation(self, rank: int) -> Sequence[int]:
        return (0, *range(2, rank), 1)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("NHWC2NCHW", g.dy)


@register
class NHWC2NCHW(Permuting):
    """X with its channels moved from the end to axis 1."""

    inputs = (Port("X", rank=3, or_more=True),)

    def permutation(self, rank: int) -> Sequence[int]:
        return (0, rank - 1, *range(1, rank - 1))

    def gradient(self, g: Backward) -> Gradients:
        return g.add("NCHW2NHWC", g.dy)
