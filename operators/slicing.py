"""Joining, cutting and repeating along an axis."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blobflow.operators.base import (
    ELEMENT_WORK,
    Caffe2Operator,
    Gradient,
    check_gradient,
    elements,
    shaped,
    tuned_kernel,
)
from blobflow.operators.fills import check_one_element
from blobflow.operators.summing import summed
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import (
    Dim,
    Shape,
    axis_in,
    check_size,
    conflict,
    product,
    quotient,
    shapes_conflict,
    show,
    total,
    unify,
)
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.operator import FLOATS, INDICES, INT32, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.tuning import Kernel, Request
from blobflow.runtime.values import Array


def _resized(x: Spec, axis: int, size: Dim) -> Spec:
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return Spec(shape, layout=x.layout, lod_level=x.lod_level if axis else 0)


def _packed(view: Array) -> Array:
    return view if view.flags.c_contiguous else view.copy()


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
    ignored = ("split",)  # as the gradient of a Split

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
        return _resized(whole, axis, total(sizes)), Spec((len(sizes),), value=sizes)

    def tuned(self, request: Request) -> Kernel | None:
        return tuned_kernel("concat", self, request, ELEMENT_WORK * elements(request.outputs[0]) // 4)

    def run(self, *inputs: Array) -> Any:
        axis = self.along
        y = self.xp.stack(inputs, axis) if self.stacks else self.xp.concatenate(inputs, axis)
        if len(self.site.outputs) == 1:
            return y
        return y, np.array([1 if self.stacks else x.shape[axis] for x in inputs], np.int32)

    def gradient(self, g: Backward) -> Gradients:
        return g.twin("Split", g.dy, g.output(1), outputs=len(g.inputs), split=None)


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
        specs = [_resized(x, axis, size) for size in self._sizes(x.shape[axis], given)]
        if self.stacks:
            specs = [y.but(shape=x.shape[:axis] + x.shape[axis + 1 :], layout="") for y in specs]
        return tuple(specs)

    def run(self, x: Array, sizes: Array | None = None) -> tuple[Array, ...]:
        axis = self.along % x.ndim
        given = self.split if sizes is None else sizes.reshape(-1).tolist()
        offsets = itertools.accumulate(self._sizes(x.shape[axis], given), initial=0)
        before = (slice(None),) * axis
        parts = [_packed(x[(*before, slice(start, end))]) for start, end in itertools.pairwise(offsets)]
        return tuple([part.squeeze(axis) for part in parts] if self.stacks else parts)

    def gradient(self, g: Backward) -> Gradients:
        return g.twin("Concat", *map(g.grad, range(len(self.site.outputs))), outputs=2, split=None)[0]


def _sum(sizes: Sequence[Any]) -> int | None:
    return sum(sizes) if all(isinstance(size, int) for size in sizes) else None


@functools.lru_cache(maxsize=1024)  # the kernel asks at every run
def _cut(axis: int, size: int, start: int, end: int) -> slice:
    if not size:
        return slice(0, 0)
    first, last = (min(at if at >= 0 else size + 1 + at, size) for at in (start, end))
    if not 0 <= first <= last:
        raise ShapeError(
            f"cannot cut from {start} to {end} on axis {axis}, which has size {size}",
            "a negative position p means size + 1 + p, so -1 is the end",
        )
    return slice(first, last)


def _cut_size(axis: int, size: Dim, start: Dim, end: Dim) -> Dim:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        cut = _cut(axis, size, start, end)
        return int(cut.stop - cut.start)
    return size if start == 0 and end in (-1, size) and end is not None else None


@register
class Slice(Caffe2Operator):
    """The part of X from `starts` up to `ends`, which are arguments or two more inputs. Axes past them stay whole."""

    inputs = (
        Port("X"),
        Port("starts", INDICES, rank=1, optional=True, host=True),
        Port("ends", INDICES, rank=1, optional=True, host=True),
    )
    outputs = (Port("Y", like="X"),)
    rearranges = True
    starts: tuple[int, ...] = arg(default=(), doc="Where each axis starts. A negative p means size + 1 + p.")
    ends: tuple[int, ...] = arg(default=(), doc="Where each axis ends. -1 is its very end.")

    def check(self) -> None:
        if len(self.site.inputs) == 2:
            raise NetError("it has starts as an input, but not ends")

    def infer(self, x: Spec, *bounds: Spec) -> Spec:
        counts = [bound.shape[0] for bound in bounds] or [len(self.starts), len(self.ends)]
        count = unify(*counts)
        if conflict(*counts):
            raise ShapeError(f"there are {counts[0]} starts, but {counts[1]} ends")
        if not isinstance(count, int):
            count = len(x.shape)
        elif count > len(x.shape):
            raise ShapeError(f"there are {count} starts and ends, but X has {counted(len(x.shape), 'dimension')}")
        starts, ends = [bound.value or (None,) * count for bound in bounds] or (self.starts, self.ends)
        shape = (*map(_cut_size, range(count), x.shape, starts, ends), *x.shape[count:])
        same_rows = not count or (starts[0], ends[0]) == (0, -1)
        return Spec(shape, layout=x.layout, lod_level=x.lod_level if same_rows else 0)

    def run(self, x: Array, *bounds: Array) -> Array:
        return _packed(x[cuts]) if (cuts := self.cuts(x.shape, bounds)) else x

    def cuts(self, shape: tuple[int, ...], bounds: Sequence[Array]) -> tuple[slice, ...]:
        starts, ends = [bound.tolist() for bound in bounds] or (self.starts, self.ends)
        return tuple(map(_cut, range(len(shape)), shape, starts, ends))

    def gradient(self, g: Backward) -> Gradients:
        return g.twin("SliceGradient", *g.inputs, g.dy)


@register
class SliceGradient(Gradient[Slice]):
    """Zeros in the shape of X, with dY in the part that was cut out."""

    inputs = (
        Port("X", anywhere=True),
        Port("starts, ends", INDICES, rank=1, optional=True, variadic=True, host=True),
        Port("dY", FLOATS),
    )
    outputs = (Port("dX", like="dY"),)

    def infer(self, x: Spec, *others: Spec) -> Spec:
        if len(others) not in (1, 3):
            raise NetError("it needs the inputs X and dY, or X, starts, ends and dY")
        check_gradient(self.forward.infer(x, *others[:-1]), dY=others[-1])
        return shaped(x)

    def run(self, x: Array, *others: Array) -> Array:
        *bounds, dy = others
        dx: Array = self.xp.zeros(x.shape, dy.dtype)
        cuts: Any = (*self.forward.cuts(x.shape, bounds), ...)
        part = dx[cuts]
        if part.size != dy.size:  # bounds that inference could not see
            raise ShapeError(f"dY has shape {show(dy.shape)}, but the forward pass gives {show(part.shape)}")
        part[...] = dy.reshape(part.shape)
        return dx


@register
class Tile(Caffe2Operator):
    """Copies of X, end to end along an axis. The number and the axis are arguments or further inputs."""

    inputs = (
        Port("X", rank=1, or_more=True),
        Port("tiles", INDICES, optional=True, host=True),
        Port("axis", INDICES, optional=True, host=True),
    )
    outputs = (Port("Y", like="X"),)
    allocates = True
    rearranges = True
    ignored = ("dynamic",)
    tiles: int | None = arg(default=None, doc="The number of copies.")
    axis: int | None = arg(default=None, doc="The axis to repeat along.")

    def check(self) -> None:
        for position, name in enumerate(("tiles", "axis"), start=1):
            if getattr(self, name) is None and 0 < len(self.site.inputs) <= position:
                raise NetError(f"it needs {name}, as an argument or as input {position}")

    def settings(self, given: list[Any]) -> tuple[Any, Any]:
        tiles, axis = given + [self.tiles, self.axis][len(given) :]
        if isinstance(tiles, int) and tiles < 0:
            raise ShapeError(f"tiles must be at least 0, not {tiles}")
        return tiles, axis

    def infer(self, x: Spec, *settings: Spec) -> Spec:
        for port, spec in zip(self.inputs[1:], settings, strict=False):
            check_one_element(spec, port.name)
        tiles, axis = self.settings([spec.value[0] if spec.value else None for spec in settings])
        if not isinstance(axis, int):
            return Spec((None,) * len(x.shape), layout=x.layout)
        axis = axis_in(axis, len(x.shape))
        return _resized(x, axis, product((x.shape[axis], tiles)))

    def run(self, x: Array, *settings: Array) -> Any:
        tiles, axis = self.settings([setting.item() for setting in settings])
        axis = axis_in(axis, x.ndim)
        outer, inner = x.shape[:axis], x.shape[axis:]
        shape = (*outer, inner[0] * tiles, *inner[1:])
        check_size(shape)
        if 0 in shape:
            return self.xp.empty(shape, x.dtype)
        copies = x.reshape(math.prod(outer), 1, math.prod(inner)).repeat(tiles, axis=1)
        return copies.reshape(shape)

    def gradient(self, g: Backward) -> Gradients:
        return g.twin("TileGradient", g.dy, *g.inputs[1:])


@register
class TileGradient(Gradient[Tile]):
    """The sum of the copies in dY."""

    inputs = (Port("dY", FLOATS, rank=1, or_more=True), *Tile.inputs[1:])
    outputs = (Port("dX", like="dY"),)

    def check(self) -> None:
        super().check()
        self.forward.placed(inputs=self.site.inputs).check()

    def infer(self, dy: Spec, *settings: Spec) -> Spec:
        vague = self.forward.infer(dy, *settings)
        tiles, axis = self.forward.settings([spec.value[0] if spec.value else None for spec in settings])
        if not isinstance(axis, int):
            return vague
        size = quotient(dy.shape[axis], tiles)
        if size is None and isinstance(tiles, int) and isinstance(dy.shape[axis], int):
            raise ShapeError(f"dY has {dy.shape[axis]} along axis {axis}, which does not make {tiles} equal copies")
        return _resized(dy, axis % len(dy.shape), size)

    def run(self, dy: Array, *settings: Array) -> Any:
        tiles, axis = self.forward.settings([setting.item() for setting in settings])
        axis %= dy.ndim
        return summed(dy.reshape(*dy.shape[:axis], tiles, dy.shape[axis] // tiles, *dy.shape[axis + 1 :]), (axis,))
