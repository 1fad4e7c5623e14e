"""Packs segments of rows into a padded block, and unpacks them. The lengths stay on the host."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator, Gradient, check_gradient, shaped
from blobflow.operators.common.arrays import is_hot, put_rows
from blobflow.operators.sparse.lengths import MANY_SEGMENTS, check_lengths, ranges, run_kernels
from blobflow.proto.errors import DataError, ShapeError
from blobflow.proto.tensors import STRING
from blobflow.runtime.devices import Device, move
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import conflict, unify
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, FLOATS, INDICES, Operator, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register

_LENGTHS = Port("lengths", INDICES, rank=1, host=True, by_value=False)


def _cells(lengths: Array, width: int) -> Array:
    """Returns each row's index in the flattened padded block, once every segment is truncated to `width`."""
    return ranges(np.arange(len(lengths)) * width, np.minimum(lengths.astype(np.int64), width))


def _kept_rows(lengths: Array, width: int) -> Array:
    return ranges(offsets_of(lengths)[:-1], np.minimum(lengths.astype(np.int64), width))


def _kept_count(lengths: Array, width: int) -> int:
    return int(np.minimum(lengths.astype(np.int64), width).sum())


def _placed(device: Device, rows: Array, positions: Array, count: int, padding: Any = 0) -> Array:
    y: Array = device.xp.empty((count, *rows.shape[1:]), rows.dtype)
    y.fill(padding)
    if y.size and rows.size:
        put_rows(y, move(positions, device), rows)
    return y


def _is_compiled(op: Operator, lengths: Array, x: Array) -> bool:
    is_plain = type(x) is np.ndarray and x.size > 0 and not x.dtype.hasobject
    return is_plain and is_hot(op, len(lengths), MANY_SEGMENTS)


def _move(kernel: Callable[..., int], lengths: Array, rows: Array, block: Array) -> None:
    """The one of `rows` and `block` that the kernel writes is contiguous."""
    size = math.prod(rows.shape[1:])
    kernel(*map(np.ascontiguousarray, (lengths, rows.reshape(len(rows), size), block.reshape(*block.shape[:2], size))))


def _packed(op: Operator, lengths: Array, rows: Array, width: int, padding: Any = 0) -> Array:
    """Pads the segments to `width`. `rows` holds only what is left of them once they are cut to that."""
    if not padding and _is_compiled(op, lengths, rows):
        _move(run_kernels().pack, lengths, rows, block := np.empty((len(lengths), width, *rows.shape[1:]), rows.dtype))
        return block
    y = _placed(op.site.device, rows, _cells(lengths, width), len(lengths) * width, padding)
    return y.reshape(len(lengths), width, *rows.shape[1:])


def _unpacked(op: Operator, lengths: Array, block: Array) -> Any:
    count, width = block.shape[:2]
    if _is_compiled(op, lengths, block):
        rows = np.empty((_kept_count(lengths, width), *block.shape[2:]), block.dtype)
        _move(run_kernels().unpack, lengths, rows, block)
        return rows
    return block.reshape(count * width, *block.shape[2:]).take(move(_cells(lengths, width), op.site.device), axis=0)


@register
class PackSegments(Caffe2Operator):
    """Pads the segments of the rows of X to one length, and stacks them. `mask` marks what is not padding."""

    inputs = (_LENGTHS, Port("X", rank=1, or_more=True))
    outputs = (Port("Y", like="X"), Port("mask", BOOL, optional=True))
    allocates = True
    ignored = ("return_presence_mask",)  # having a second output already asks for the mask
    cost = free
    max_length: int = arg(default=-1, ge=-1, doc="The length to pad or cut to. -1 means that of the longest segment.")
    pad_minf: bool = arg(default=False, doc="Pad floats with minus infinity, instead of 0.")

    def infer(self, lengths: Spec, x: Spec) -> tuple[Spec, Spec]:
        grid = (lengths.shape[0], None if self.max_length < 0 else self.max_length)
        return Spec((*grid, *x.shape[1:])), Spec(grid)

    def run(self, lengths: Array, x: Array) -> tuple[Array, ...]:
        check_lengths(lengths, len(x))
        width = int(lengths.max(initial=0)) if self.max_length < 0 else self.max_length
        device, is_cut = self.site.device, self.max_length >= 0 and _kept_count(lengths, width) < len(x)
        padding: Any = b"" if x.dtype == STRING else -math.inf if self.pad_minf and x.dtype.kind == "f" else 0
        rows = x.take(move(_kept_rows(lengths, width), device), axis=0) if is_cut else x
        y = _packed(self, lengths, rows, width, padding)
        return (y, move(np.arange(width) < lengths[:, None], device)) if len(self.site.outputs) > 1 else (y,)

    def gradient(self, g: Backward) -> Gradients:
        return None, *g.gradient_op("PackSegmentsGradient", *g.inputs, g.dy)


@register
class PackSegmentsGradient(Gradient[PackSegments]):
    """dY unpacked, with zeros for the rows that `max_length` cut off, which UnpackSegments would leave out."""

    inputs = (_LENGTHS, Port("X", rank=1, or_more=True, anywhere=True), Port("dY", FLOATS, rank=2, or_more=True))
    outputs = (Port("dX", like="dY"),)
    cost = free

    def infer(self, lengths: Spec, x: Spec, dy: Spec) -> Spec:
        check_gradient(self.forward.infer(lengths, x)[0], dY=dy)
        return shaped(x)

    def run(self, lengths: Array, x: Array, dy: Array) -> Array:
        check_lengths(lengths, len(x))
        rows: Array = _unpacked(self, lengths, dy)
        return (
            rows if len(rows) == len(x) else _placed(self.site.device, rows, _kept_rows(lengths, dy.shape[1]), len(x))
        )


@register
class UnpackSegments(Caffe2Operator):
    """Undoes PackSegments: joins the first `length` rows of each X[i]."""

    inputs = (_LENGTHS, Port("X", rank=2, or_more=True))
    outputs = (Port("Y", like="X"),)
    allocates = True
    ignored = ("pad_minf", "return_presence_mask")  # Caffe2 passes these on in the gradient of PackSegments
    cost = free
    max_length: int = arg(default=-1, ge=-1, doc="The length that X was packed to, to which longer segments were cut.")

    def infer(self, lengths: Spec, x: Spec) -> Spec:
        if conflict(lengths.shape[0], x.shape[0]):
            raise ShapeError(f"there are {lengths.shape[0]} lengths, but X has {x.shape[0]} segments")
        if self.max_length >= 0 and conflict(x.shape[1], self.max_length):
            raise ShapeError(f"max_length is {self.max_length}, but X is packed to {x.shape[1]}")
        return Spec((0 if unify(lengths.shape[0], x.shape[0]) == 0 else None, *x.shape[2:]))

    def run(self, lengths: Array, x: Array) -> Any:
        check_lengths(lengths)
        if self.max_length < 0 and (longest := int(lengths.max(initial=0))) > x.shape[1]:
            raise DataError(
                f"length {longest} at position {lengths.argmax()} is more than the {x.shape[1]} that X is packed to",
                "if PackSegments cut the segments, give the same max_length here",
            )
        return _unpacked(self, lengths, x)

    def gradient(self, g: Backward) -> Gradients:
        return None, *g.gradient_op("UnpackSegmentsGradient", *g.inputs, g.dy)


@register
class UnpackSegmentsGradient(Gradient[UnpackSegments]):
    """dY packed with zeros to the shape of X, which may be wider than PackSegments would make it."""

    inputs = (_LENGTHS, Port("X", rank=2, or_more=True, anywhere=True), Port("dY", FLOATS, rank=1, or_more=True))
    outputs = (Port("dX", like="dY"),)
    cost = free

    def infer(self, lengths: Spec, x: Spec, dy: Spec) -> Spec:
        check_gradient(self.forward.infer(lengths, x), dY=dy)
        return shaped(x)

    def run(self, lengths: Array, x: Array, dy: Array) -> Any:
        check_lengths(np.minimum(lengths.astype(np.int64), x.shape[1]), len(dy))
        return _packed(self, lengths, dy, x.shape[1]).reshape(x.shape)
