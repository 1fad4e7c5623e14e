"""Computes float16 operators in float32, the dtype that the compiled kernels take.

A result is rounded to float16 only by a Cast, or where it leaves the model, a branch or a loop's body.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blobflow.importers.onnx.values import Value
from blobflow.runtime.ir.spec import Kind

_KEEP_THEIR_TYPES = ("Identity", "Loop", "Scan", "Optional", "OptionalGetElement")  # their inputs are only passed on
_EXACT_RESULTS = {"tensor(bool)", "tensor(int64)"}  # of comparisons, positions and sizes


def in_float32(
    translate: Callable[[Sequence[Value | None]], list[Any]], schema: Any, inputs: Sequence[Value | None]
) -> list[Any]:
    """Translates a node on its inputs, widened if they are float16, and narrows the results that have their type."""
    types = {_type_at(schema.inputs, at) for at, x in enumerate(inputs) if x and _is_float16(x)}
    if types and not schema.outputs[0].types <= _EXACT_RESULTS:
        types &= {schema.outputs[0].type_str}
    if not types or schema.name in _KEEP_THEIR_TYPES:
        return translate(inputs)
    results = translate(
        [x.widened() if x and _type_at(schema.inputs, at) in types else x for at, x in enumerate(inputs)]
    )
    return [y.narrowed() if y and _type_at(schema.outputs, at) in types else y for at, y in enumerate(results)]


def _is_float16(x: Value) -> bool:
    return x.spec.kind is not Kind.ARRAY and x.spec.dtype is not None and x.dtype == np.float16


def _type_at(formals: Sequence[Any], at: int) -> str:
    """Returns the type variable of an input or output. The last formal one may stand for several."""
    return str(formals[min(at, len(formals) - 1)].type_str)
