"""Where the elements of a traced view lie in the contiguous tensor that it is a view of."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.symbolic import is_symbolic
from blobflow.runtime.native.nodes import Node

# One axis as (size, stride) pairs, outermost first. It has several where a reshape has joined axes that lie apart.
Axis: TypeAlias = tuple[tuple[int, int], ...]
Layout: TypeAlias = tuple[Axis, ...]
Views: TypeAlias = tuple[tuple[str, Any], ...]  # the kinds and attributes of view nodes, in the order of applying them

VIEWS = ("reshape", "transpose", "broadcast")


def layout_of(shape: Sequence[int], views: Views) -> Layout:
    """Returns the layout of a contiguous tensor after the views. Raises Untraceable if strides cannot express it."""
    layout = _reshaped([((math.prod(shape), 1),)], shape)
    for kind, attribute in views:
        if kind == "reshape":
            layout = _reshaped(layout, attribute)
        elif kind == "transpose":
            layout = tuple(layout[axis] for axis in attribute)
        else:
            padded = ((),) * (len(attribute) - len(layout)) + layout
            layout = tuple(axis or ((size, 0),) * (size > 1) for axis, size in zip(padded, attribute, strict=True))
    return layout


def stride_of(axis: Axis) -> int:
    """Returns the axis's one stride, or 0 if its size is 1. Raises Untraceable if it has several."""
    if len(axis) > 1:
        raise Untraceable
    return axis[0][1] if axis else 0


def number_in(fill: Node) -> Any:
    """Returns the one number of a FILL node: a float, or a symbolic size."""
    return fill.attribute if is_symbolic(fill.attribute) else float(np.frombuffer(fill.attribute, fill.dtype)[0])


def view_of(node: Node) -> Views:
    return ((node.kind, node.attribute),)


def inverse_of(node: Node) -> Views:
    """Returns the view that undoes a reshape or a transpose."""
    if node.kind == "transpose":
        return (("transpose", tuple(map(node.attribute.index, range(len(node.shape))))),)
    if node.kind != "reshape":
        raise Untraceable
    return (("reshape", node.inputs[0].shape),)


def _reshaped(layout: Iterable[Axis], shape: Sequence[int]) -> Layout:
    runs: list[tuple[int, int]] = []
    for size, stride in (run for axis in layout for run in axis if run[0] > 1):
        runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
    axes = []
    for wanted in shape:
        axis = []
        while wanted > 1:
            size, stride = runs.pop(0)
            if max(size, wanted) % (taken := min(size, wanted)):
                raise Untraceable
            if taken < size:
                runs.insert(0, (size // taken, stride))
            axis.append((taken, stride * size // taken))
            wanted //= taken
        axes.append(tuple(axis))
    return tuple(axes)
