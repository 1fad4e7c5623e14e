"""softmax(scale * Q @ K.T + bias) @ V through cuDNN's fused attention, which takes only 16-bit types."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.kernels.gpu.cudnn_plans import Attention, Plan, Strided, plan_for
from blobflow.operators.kernels.gpu.launching import Launcher, aligned
from blobflow.operators.kernels.gpu.subgraphs.layouts import (
    VIEWS,
    Views,
    inverse_of,
    layout_of,
    number_in,
    stride_of,
    view_of,
)
from blobflow.runtime.compile.rewrites.subgraphs import MATMUL
from blobflow.runtime.devices import Gpu
from blobflow.runtime.devices.storage import Storage
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.nodes import FILL, INPUT, Node
from blobflow.runtime.op.tuning import Kernel, KernelRecipe, MemoryFormat

_MAX_GRID_AXIS = 65535  # cuDNN's kernels put the batch and the heads on the y and z axes of their grid


def attention(gpu: Gpu, result: Node, storage: Storage) -> KernelRecipe:
    """The recipe gives None if cuDNN declines. Raises Untraceable if the node is no attention."""
    to_product: Views = ()
    product = result
    while product.kind in VIEWS:
        to_product, product = to_product + inverse_of(product), product.inputs[0]
    weights, values = _inputs(product, MATMUL)
    scores, bias = _without_bias(_softmax_input(weights))
    scores, scale = _without_factor(scores)
    queries, keys = _inputs(scores, MATMUL)
    if scores.shape != weights.shape or (rank := len(scores.shape)) > 4:
        raise Untraceable
    if any(size > _MAX_GRID_AXIS for size in scores.shape[:-2]):
        raise Untraceable
    (q, q_views, q_factor), (k, k_views, k_factor), (v, v_views, v_factor) = map(_operand, (queries, keys, values))
    k_views += (("transpose", (*range(rank - 2), rank - 1, rank - 2)),)
    positions, scale = [q.attribute, k.attribute, v.attribute], scale * q_factor * k_factor
    if v_factor != 1 or not 0 < scale < math.inf:
        raise Untraceable
    mask = None
    if bias is not None:
        source, views, factor = _operand(bias)
        if factor != 1 or source.attribute in positions:
            raise Untraceable
        mask = _mask(source, views, _four_axes(scores.shape))
    tensors = (_strided(x, views) for x, views in ((q, q_views), (k, k_views), (v, v_views), (result, to_product)))
    problem = Attention(tuple(tensors), mask.bias if mask else None, scale, storage)
    return partial(_planned, gpu, problem, positions, mask)


class _Mask(NamedTuple):
    """The input that is added to the scores."""

    position: int
    strides: Sequence[int]  # with which it is broadcast to (batch, heads, queries, keys)
    bias: Strided  # the contiguous tensor that cuDNN takes in its place


def _mask(source: Node, views: Views, scores: tuple[int, ...]) -> _Mask:
    strides = list(map(stride_of, layout_of(source.shape, (*views, ("reshape", scores)))))
    shape = (*(size if stride else 1 for size, stride in zip(scores[:2], strides, strict=False)), *scores[2:])
    if math.prod(shape) > 1 << 30:
        raise Untraceable
    return _Mask(source.attribute, strides, Strided(shape, tuple(math.prod(shape[i + 1 :]) for i in range(4))))


def _planned(gpu: Gpu, problem: Attention, positions: Sequence[int], mask: _Mask | None) -> Kernel | None:
    if (plan := plan_for(gpu, problem)) is None:
        return None
    return _Attention(plan, positions, _Bias(gpu, mask, problem.storage) if mask else None, problem.storage)


class _Bias:
    """Writes the bias out for each query and key, in the storage type, as cuDNN takes it."""

    def __init__(self, gpu: Gpu, mask: _Mask, storage: Storage) -> None:
        self.position, self._shape = mask.position, mask.bias.shape
        self._xp, self._dtype = gpu.xp, storage.dtype
        self._launcher = Launcher(gpu, "maps", "attention_bias", MemoryFormat(storage=storage))
        # A mask's large finite numbers, such as -1e9, must not become infinite: a row of those alone would give NaN.
        largest = float(np.finfo(np.float16).max) if storage is Storage.FLOAT16 else 2.0**126
        self._arguments = *self._shape[1:], *mask.strides, largest

    def __call__(self, mask: Array) -> Any:
        bias = self._xp.empty(self._shape, self._dtype)
        self._launcher.each(bias.size, mask, bias, bias.size, *self._arguments)
        return bias


class _Attention(Kernel):
    def __init__(self, plan: Plan, positions: Sequence[int], bias: _Bias | None, storage: Storage) -> None:
        self._plan, self._positions, self._bias = plan, positions, bias
        self.takes = self.gives = MemoryFormat(storage=storage)
        self.formatted_inputs = positions

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        bias = [self._bias(inputs[self._bias.position])] if self._bias else []
        self._plan.run([*(aligned(inputs[position]) for position in self._positions), *bias, *outputs])


def _four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *[1] * (4 - len(shape)), *shape[-2:])


def _strided(base: Node, views: Views) -> Strided:
    """Returns a view of a contiguous tensor as (batch, heads, sequence, features)."""
    shape = _four_axes(tuple(math.prod(size for size, _ in axis) for axis in layout_of(base.shape, views)))
    strides = list(map(stride_of, layout_of(base.shape, (*views, ("reshape", shape)))))
    if strides[3] != 1 or any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True)):
        raise Untraceable
    return Strided(shape, tuple(stride or math.prod(base.shape) for stride in strides))


def _unshaped(node: Node) -> Node:
    return _unshaped(node.inputs[0]) if node.kind == "reshape" else node


def _inputs(node: Node, kind: str) -> tuple[Node, ...]:
    if (node := _unshaped(node)).kind != kind:
        raise Untraceable
    return node.inputs


def _reduced_from(node: Node, kind: str, length: int) -> Node:
    """Returns X, where the node repeats a reduction of X's last axis along that axis."""
    (column,) = _inputs(node, "broadcast")
    (x,) = _inputs(column, kind)
    is_by_row = column.shape[-1] == 1 and _unshaped(node).shape == (*column.shape[:-1], length)
    if not (is_by_row and x.shape[-1] == length and _unshaped(column).attribute == (len(x.shape) - 1,)):
        raise Untraceable
    return _unshaped(x)


def _softmax_input(node: Node) -> Node:
    """Returns X, where the node is exp(X - max(X)) / sum(exp(X - max(X))) along its last axis."""
    powers, total = _inputs(node, "divide")
    x, peak = _inputs(_inputs(powers, "exp")[0], "subtract")
    for reduced, kind, source in ((total, "sum", powers), (peak, "max", x)):
        if _reduced_from(reduced, kind, node.shape[-1]) is not _unshaped(source):
            raise Untraceable
    return _unshaped(x)


def _without_bias(node: Node) -> tuple[Node, Node | None]:
    if node.kind != "add":
        return node, None
    first, second = node.inputs
    scores, bias = (first, second) if _without_factor(first)[0].kind == MATMUL else (second, first)
    return scores, bias


def _without_factor(node: Node) -> tuple[Node, float]:
    """Returns X and a number, of which the node is the product, up to reshapes."""
    node = _unshaped(node)
    if node.kind == "multiply" or (node.kind == "divide" and node.inputs[1].kind == FILL):
        x, number = sorted(node.inputs, key=lambda source: source.kind == FILL)
        if number.kind == FILL and (value := float(np.float32(number_in(number)))):
            x, factor = _without_factor(x)
            return x, factor * value if node.kind == "multiply" else factor / value
    return node, 1.0


def _operand(node: Node) -> tuple[Node, Views, float]:
    """Returns an input, with the views and the factor that make the node of it."""
    base, factor = _without_factor(node)
    reshape: Views = (("reshape", node.shape),)
    if base.kind == INPUT:
        return base, reshape, factor
    if base.kind not in VIEWS:
        raise Untraceable
    source, views, inner = _operand(base.inputs[0])
    return source, views + view_of(base) + reshape, factor * inner
