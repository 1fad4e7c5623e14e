"""Traces an elementwise operator's `expression`, for elementwise fusion, GEMM epilogues and a reader's transforms."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blobflow.runtime.ir.formula import Term, Untraceable
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.op.base import Elementwise, Operator


def trace(
    op: Operator, inputs: Sequence[tuple[int, Spec]], output: Spec, term_for: Callable[[int, tuple[int, ...]], Term]
) -> Term:
    """Returns the term of the operator's result. Raises Untraceable if a fused kernel cannot compute it.

    `inputs` pairs each SSA value with its spec. `term_for(value, shape)` supplies the term that stands for an input,
    given the shape in which that input broadcasts, padded to the output's rank.
    """
    assert isinstance(op, Elementwise)
    shapes: Sequence[Any] = op.align(*(spec.shape for _, spec in inputs))
    terms = [
        term_for(value, (1,) * (len(output.shape) - len(shape)) + tuple(shape))
        for (value, _), shape in zip(inputs, shapes, strict=True)
    ]
    with np.errstate(all="ignore"):
        result = op.expression(*terms)
    if not isinstance(result, Term) or result.dtype != output.dtype:
        raise Untraceable
    return result
