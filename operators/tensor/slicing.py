"""Slice and Tile."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from blobflow.operators.base import (
    Caffe2Operator,
    Gradient,
    check_gradient,
    check_one_element,
    shaped,
)
from blobflow.operators.common.summing import summed
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import Dim, axis_in, check_size, conflict, product, quotient, show, unify
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, Port
from blobflow.runtime.op.registry import register


def resized(x: Spec, axis: int, size: Dim) -> Spec:
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return Spec(shape, layout=x.layout, lod_level=x.lod_level if axis else 0)


def packed(view: Array) -> Array:
    """Returns a C-contiguous array: the view itself if it already is, and otherwise a copy."""
    return view if view.flags.c_contiguous else view.copy()


@functools.lru_cache(maxsize=1024)  # cached, since `run` asks at every call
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
        count: int = cut.stop - cut.start
        return count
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
        return packed(x[cuts]) if (cuts := self.cuts(x.shape, bounds)) else x

    def cuts(self, shape: tuple[int, ...], bounds: Sequence[Array]) -> tuple[slice, ...]:
        starts, ends = [bound.tolist() for bound in bounds] or (self.starts, self.ends)
        return tuple(map(_cut, range(len(shape)), shape, starts, ends))

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("SliceGradient", *g.inputs, g.dy)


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
        if part.size != dy.size:  # possible if the bounds were unknown to shape inference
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
        return resized(x, axis, product((x.shape[axis], tiles)))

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
        return g.gradient_op("TileGradient", g.dy, *g.inputs[1:])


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
        return resized(dy, axis % len(dy.shape), size)

    def run(self, dy: Array, *settings: Array) -> Any:
        tiles, axis = self.forward.settings([setting.item() for setting in settings])
        axis %= dy.ndim
        return summed(dy.reshape(*dy.shape[:axis], tiles, dy.shape[axis] // tiles, *dy.shape[axis + 1 :]), (axis,))
