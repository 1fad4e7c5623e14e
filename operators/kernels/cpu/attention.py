"""Moves a softmax's division past the product that follows it. Attention has fewer results than scores."""

import math
from typing import Any

import numpy as np

from blobflow.runtime.jit.emitter import FLOAT32
from blobflow.runtime.native.nodes import Node
from blobflow.runtime.native.tracing import Tensor


def unnormalized(a: Tensor, is_rounded: bool) -> tuple[Tensor, Any]:
    """Returns a softmax along the last axis as its exponentials and their sums, and any other A as itself and None.

    With `is_rounded`, the exponentials need only be as exact as bfloat16.
    """
    trace, node = a.tracer, a.node
    # PyTorch's exporters turn the NaNs of a row that is wholly masked into zeros.
    drops_nan = node.kind == "where" and _replaces_nan_by_zero(*(Tensor(trace, x) for x in node.inputs))
    node = node.inputs[2] if drops_nan else node
    quotient = _source(node, "reshape") or node
    sums, last = _source(quotient, "divide", "broadcast"), (len(quotient.shape) - 1,)
    if not sums or quotient.shape[-1] != a.shape[-1] or _source(sums, "sum") is not quotient.inputs[0]:
        return a, None
    lowered = _source(sums, "sum", "exp")
    peaks = lowered and _source(lowered, "subtract", "broadcast")
    if not (lowered and peaks and _source(peaks, "max") is lowered.inputs[0]):  # an exponential could exceed 1
        return a, None
    if not sums.attribute == peaks.attribute == last:
        return a, None
    powers: Any = trace.add("rough_exp" if is_rounded else "exp", FLOAT32, lowered.number)
    totals = powers.sum(-1, keepdims=True)
    if drops_nan:  # a row has NaNs throughout if its peak is not finite, and none otherwise
        is_finite = abs(Tensor(trace, peaks)) < math.inf
        powers, totals = np.where(is_finite, powers, 0), np.where(is_finite, totals, 1)
    return powers.reshape(a.shape), totals.reshape(*a.shape[:-1], 1)


def _replaces_nan_by_zero(test: Tensor, instead: Tensor, x: Tensor) -> bool:
    value = x.tracer.value_of(instead)
    return (
        test.node.kind == "not_equal" and test.node.inputs == (x.node, x.node) and value is not None and not value.any()
    )


def _source(node: Node, *kinds: str) -> Node | None:
    """Follows last inputs through nodes of these kinds. Returns None if one is of another."""
    for kind in kinds:
        if node.kind != kind:
            return None
        node = node.inputs[-1]
    return node
