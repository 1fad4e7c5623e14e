"""An elementwise call's expression, traced."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.ir.formula import Term, Untraceable
from blobflow.runtime.op.base import Elementwise


def trace(block: Block, call: Call, term_for: Callable[[int, tuple[int, ...]], Term]) -> Term:
    """`term_for` gets each input with its shape, in as many dimensions as the output has. Raises Untraceable."""
    op, output = call.node.op, block.spec(call.outputs[0])
    assert isinstance(op, Elementwise)
    shapes: Sequence[Any] = op.align(*(block.spec(value).shape for value in call.inputs))
    terms = [
        term_for(value, (1,) * (len(output.shape) - len(shape)) + tuple(shape))
        for value, shape in zip(call.inputs, shapes, strict=True)
    ]
    with np.errstate(all="ignore"):
        result = op.expression(*terms)
    if not isinstance(result, Term) or result.dtype != output.dtype:
        raise Untraceable
    return result
