"""Strided views of buffers, whose sizes may be symbolic. A transposition or a slice only changes the strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from blobflow.runtime.ir.spec import DType

Sizes: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[tuple[int, int, int], ...]  # a start, a count and a step for each axis


@dataclass(eq=False)
class Buffer:
    """Memory of `size` bytes. It is an argument of the launch, or else lies in the arena."""

    size: int
    is_local: bool = False  # each thread has its own


class View(NamedTuple):
    """The offset and strides count elements. An axis of size 1 has stride 0, like one that is broadcast."""

    buffer: Buffer
    dtype: DType
    shape: Sizes
    strides: Sizes
    offset: int = 0
    advance: int = 0  # is added to the offset for each iteration of an enclosing loop
    jump: int = 0  # is added too, each time that a loop over samples and heads goes on to the next sample

    @classmethod
    def dense(cls, shape: Sizes, dtype: DType, order: Sequence[int] | None = None) -> "View":
        """A view of a new buffer. `order` lists the axes from the outermost in memory, by default as in C."""
        strides, size = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], size = 0 if shape[axis] == 1 else size, size * shape[axis]
        return cls(Buffer(size * dtype.itemsize), dtype, shape, tuple(strides))

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "View":
        strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
        return View(self.buffer, self.dtype, tuple(shape), strides, self.offset + skip, self.advance, self.jump)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_broadcast(self) -> bool:
        return any(stride == 0 and size != 1 for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        return self.strides == View.dense(self.shape, self.dtype).strides

    @property
    def run_length(self) -> int:
        """The size of the axis that is innermost in memory."""
        return next((self.shape[axis] for axis in reversed(self.order()) if self.strides[axis] != 0), 1)

    def order(self) -> list[int]:
        """The axes from the outermost in memory. Those of stride 0 keep their places."""
        moving = [axis for axis, stride in enumerate(self.strides) if stride != 0]
        ordered = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return [next(ordered) if axis in moving else axis for axis in range(len(self.shape))]

    def transpose(self, axes: Sequence[int]) -> "View":
        return self._replace(shape=tuple(self.shape[i] for i in axes), strides=tuple(self.strides[i] for i in axes))

    def broadcast(self, shape: Sizes) -> "View":
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def slice(self, index: Index) -> "View":
        pairs = list(zip(index, self.strides, strict=True))
        skip = sum(start * stride for (start, _, _), stride in pairs)
        return self.strided([count for _, count, _ in index], [step * stride for (_, _, step), stride in pairs], skip)

    def windows(self, axes: tuple[tuple[int, int, int], ...]) -> "View":
        """A view whose axes may overlap. Each is given as an axis of this view, a count and a step along it."""
        return self.strided([count for _, count, _ in axes], [step * self.strides[axis] for axis, _, step in axes])

    def reshape(self, shape: Sizes) -> "View | None":
        """Returns None where NumPy would copy."""
        strides = [0] * len(shape)
        for old, new in matching_axes(self.shape, shape):
            if any(self.strides[a] != self.strides[b] * self.shape[b] for a, b in zip(old, old[1:], strict=False)):
                return None
            stride = self.strides[old[-1]]
            for axis in reversed(new):
                strides[axis], stride = stride, stride * shape[axis]
        return self._replace(shape=shape, strides=tuple(strides))

    def contiguous(self, axes: int) -> "View | None":
        """Returns the view if its last `axes` axes are contiguous, and otherwise None."""
        return self if self.strides[-axes:] == View.dense(self.shape[-axes:], self.dtype).strides else None

    def part(self, axis: int, parts: int) -> "View":
        """The first of equal parts along an axis, which advances to the next."""
        size = self.shape[axis] // parts
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.strided(shape, self.strides)._replace(advance=size * self.strides[axis])

    def part_of_part(self, axis: int, parts: int, inner: int) -> "View":
        """Like `part`, where each part falls into `inner` parts along the next axis, and an iteration takes one."""
        outer = self.part(axis, parts)
        view = outer.part(axis + 1, inner)
        return view._replace(jump=outer.advance - inner * view.advance)


def matching_axes(old: Sizes, new: Sizes) -> list[tuple[list[int], list[int]]]:
    """Pairs the shortest runs of axes that hold the same elements in two shapes. Axes of size 1 are left out."""
    left, right = ([axis for axis in reversed(range(len(shape))) if shape[axis] != 1] for shape in (old, new))
    runs = []
    while left:
        ours, theirs = [left.pop()], [right.pop()]
        a, b = old[ours[0]], new[theirs[0]]
        while a != b:
            if not right or (left and a < b):
                ours.append(left.pop())
                a *= old[ours[-1]]
            else:
                theirs.append(right.pop())
                b *= new[theirs[-1]]
        runs.append((ours, theirs))
    return runs


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def collapsed(views: Sequence[View], start: int, stop: int, kinds: Sequence[Any] = ()) -> tuple[list[View], list[int]]:
    """Drops the axes of size 1 from `start` to `stop`, and merges neighbours where every view allows it.

    Axes of different `kinds` stay apart. Returns the views, and the innermost old axis of each new one in that range.
    """
    shape, kept, sizes = views[0].shape, list[int](), list[int]()
    for axis in range(start, stop):
        if shape[axis] == 1:
            continue
        alike = kept and (not kinds or kinds[kept[-1]] == kinds[axis])
        if alike and all(view.strides[kept[-1]] == view.strides[axis] * shape[axis] for view in views):
            kept[-1], sizes[-1] = axis, sizes[-1] * shape[axis]
        else:
            kept.append(axis)
            sizes.append(shape[axis])
    return [
        view._replace(
            shape=(*view.shape[:start], *sizes, *view.shape[stop:]),
            strides=(*view.strides[:start], *(view.strides[axis] for axis in kept), *view.strides[stop:]),
        )
        for view in views
    ], kept
