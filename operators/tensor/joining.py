"""Concat and Split."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blobflow.operators.base import (
    Caffe2Operator,
)
from blobflow.operators.tensor.slicing import packed, resized
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import (
    Dim,
    Shape,
    axis_in,
    conflict,
    product,
    quotient,
    shapes_conflict,
    show,
    total,
    unify,
)
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import INDICES, INT32, Port
from blobflow.runtime.op.registry import register


class AlongAxis(Caffe2Operator):
    rearranges = True
    axis: int | None = arg(default=None, doc="The axis. By default, the channels of `order`.")
    order: Literal["NCHW", "NHWC"] | None = arg(default=None, doc="In place of `axis`: 1 for NCHW, 3 for NHWC.")
    add_axis: bool = arg(default=False, doc="The parts lack the axis that the whole has. Counts only with `axis`.")

    def check(self) -> None:
        if self.axis is not None and self.order is not None:
            raise NetError("axis and order cannot be used together")

    @functools.cached_property
    def along(self) -> int:
        return self.axis if self.axis is not None else 3 if self.order == "NHWC" else 1

    @functools.cached_property
    def stacks(self) -> bool:
        return self.add_axis and self.axis is not None


@register
class Concat(AlongAxis):
    """The inputs joined along an axis, and the size of each along it."""

    inputs = (Port("X0"), Port("X", like="X0", optional=True, variadic=True))
    outputs = (Port("Y", like="X0"), Port("sizes", INT32, optional=True, host=True))
    allocates = True
    ignored = ("split",)  # Caffe2 passes it on in the gradient of Split

    def infer(self, *inputs: Spec) -> tuple[Spec, Spec]:
        first = inputs[0]
        axis = axis_in(self.along, len(first.shape) + self.stacks)
        shapes = [(*x.shape[:axis], 1, *x.shape[axis:]) if self.stacks else x.shape for x in inputs]
        common: Shape = (*shapes[0][:axis], None, *shapes[0][axis + 1 :])
        for i, shape in enumerate(shapes):
            if shapes_conflict(common, shape):
                raise ShapeError(
                    f"input {i} has shape {show(inputs[i].shape)}, which does not go with "
                    + " and ".join(dict.fromkeys(show(x.shape) for x in inputs[:i])),
                    "with add_axis, all shapes must be equal" if self.stacks else f"only axis {axis} may differ",
                )
            common = tuple(None if at == axis else unify(known, shape[at]) for at, known in enumerate(common))
        sizes = tuple(shape[axis] for shape in shapes)
        whole = first.but(shape=common, layout="" if self.stacks else first.layout)
        return resized(whole, axis, total(sizes)), Spec((len(sizes),), value=sizes)

    def run(self, *inputs: Array) -> Any:
        axis = self.along
        y = self.xp.stack(inputs, axis) if self.stacks else self.xp.concatenate(inputs, axis)
        if len(self.site.outputs) == 1:
            return y
        return y, np.array([1 if self.stacks else x.shape[axis] for x in inputs], np.int32)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("Split", g.dy, g.output(1), outputs=len(g.inputs), split=None)


@register
class Split(AlongAxis):
    """X cut along an axis into a part for each output. The argument or the second input gives their sizes."""

    inputs = (Port("X", rank=1, or_more=True), Port("sizes", INDICES, optional=True, host=True))
    outputs = (Port("Y", like="X", variadic=True),)
    split: tuple[int, ...] = arg(default=(), ge=0, doc="The size of each part. By default, they are equal.")

    def check(self) -> None:
        super().check()
        if self.split and len(self.site.inputs) == 2:
            raise NetError("the sizes are given both as an input and as the split argument")

    def _sizes(self, whole: Dim, given: Sequence[Dim]) -> Sequence[Any]:
        parts = len(self.site.outputs)
        if self.stacks:
            if conflict(whole, parts):
                raise ShapeError(f"X has {whole} slices along axis {self.along}, but there are {parts} outputs")
            return (1,) * parts
        if not given:
            if isinstance(whole, int) and whole % parts:
                raise ShapeError(
                    f"X has {whole} along axis {self.along}, which does not make {parts} equal parts",
                    "give their sizes as the split argument",
                )
            return (quotient(whole, parts),) * parts
        if any(isinstance(size, int) and size < 0 for size in given):
            raise ShapeError(f"the sizes {show(tuple(given))} include a negative one")
        if conflict(whole, _sum(given)):
            raise ShapeError(f"the sizes {show(tuple(given))} do not add up to X's {whole} along axis {self.along}")
        return given

    def infer(self, x: Spec, sizes: Spec | None = None) -> tuple[Spec, ...]:
        axis, parts = axis_in(self.along, len(x.shape)), len(self.site.outputs)
        count = (len(self.split) or parts) if sizes is None else product(sizes.shape)
        if conflict(count, parts):
            raise ShapeError(f"it has {counted(parts, 'output')}, but sizes for {count}")
        given = self.split if sizes is None else sizes.value or (None,) * parts
        specs = [resized(x, axis, size) for size in self._sizes(x.shape[axis], given)]
        if self.stacks:
            specs = [y.but(shape=x.shape[:axis] + x.shape[axis + 1 :], layout="") for y in specs]
        return tuple(specs)

    def run(self, x: Array, sizes: Array | None = None) -> tuple[Array, ...]:
        axis = self.along % x.ndim
        given = self.split if sizes is None else sizes.reshape(-1).tolist()
        offsets = itertools.accumulate(self._sizes(x.shape[axis], given), initial=0)
        before = (slice(None),) * axis
        parts = [packed(x[(*before, slice(start, end))]) for start, end in itertools.pairwise(offsets)]
        return tuple([part.squeeze(axis) for part in parts] if self.stacks else parts)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("Concat", *map(g.grad, range(len(self.site.outputs))), outputs=2, split=None)[0]


def _sum(sizes: Sequence[Any]) -> int | None:
    return sum(sizes) if all(isinstance(size, int) for size in sizes) else None
