"""Sparse optimizer updates on the CPU: the rule is traced and compiled into one loop over the indexed rows.

The results are bit-identical to NumPy's, which needs a pass for each repeat of an index. A batch can repeat the rows of
a small table thousands of times.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.runtime.devices.cpu import compiled, statements
from blobflow.runtime.ir.formula import Formula, Tracer
from blobflow.runtime.ir.values import Array

_SOURCE = """\
import numpy as np
from blobflow.runtime.jit.decorators import jit
from blobflow.runtime.jit.memory_kernels import prefetch

@jit
def fused(indices, numbers, g, {parameters}):
    {numbers}
    size = g.shape[1] * g.itemsize
    for row in range(len(indices)):
        index, later, x = indices[row], indices[min(row + 8, len(indices) - 1)], g[row]
        {for_row}
        for i in range(len(x)):
            {for_element}
"""


def update_rows(
    rule: Any, scalars: Sequence[Any], tables: Sequence[Array], indices: Array, g: Array, extras: Sequence[Array]
) -> None:
    """Updates the tables' rows at `indices` in place, and fills `extras`, which like `g` have a row for each index.

    `rule` is a method of the operator, which keeps the kernel.
    """
    traced, key = vars(rule.__self__).setdefault("_row_kernels", {}), (rule.__name__, g.dtype)
    if key not in traced:
        tracer = Tracer(g.dtype)
        rows, given = ([tracer.operand(kind, g.dtype) for _ in items] for kind, items in ((None, tables), (0, scalars)))
        outputs = tuple(term.step for term in rule(*given, *rows, tracer.input)[: len(tables) + len(extras)])
        formula = Formula(tuple(tracer.steps), tuple(operand is None for operand in tracer.operands), outputs)
        traced[key] = _kernel(formula), tracer.operands[len(tables) + len(scalars) :]
    kernel, numbers = traced[key]
    g = np.ascontiguousarray(g).view()
    g.flags.writeable = False  # always read-only, so that Numba compiles one version and not two
    kernel(indices, np.array([*scalars, *numbers], g.dtype), g, *tables, *extras)


@functools.lru_cache(maxsize=64)
def _kernel(formula: Formula) -> Any:
    """Compiles the loop for a traced rule, whose first operands are the tables and whose others are scalars."""
    tables, outputs = sum(formula.by_column), range(len(formula.outputs))
    for_row = [f"p{k}_run = y{k}[{'index' if k < tables else 'row'}]" for k in outputs]
    for_row += [f"prefetch(np.int64(y{k}.ctypes.data) + later * size, min(size, 512))" for k in range(tables)]
    source = _SOURCE.format(
        parameters=", ".join(f"y{k}" for k in outputs),
        numbers="; ".join(f"p{k}_row = numbers[{k - tables}]" for k in range(tables, len(formula.by_column))),
        for_row="; ".join(for_row),
        for_element="; ".join([*statements(formula), *(f"p{k}_run[i] = v{formula.outputs[k]}" for k in outputs)]),
    )
    return compiled(source)
