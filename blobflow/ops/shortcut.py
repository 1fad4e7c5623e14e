"""Runs an operator without its executor where no launch can hold it, since its results' sizes depend on values."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any

import numpy as np

from blobflow.runtime.devices import CPU, hand_out_on
from blobflow.runtime.execute.interpreter import Interpreter
from blobflow.runtime.execute.program import Program
from blobflow.runtime.execute.steps import Step
from blobflow.runtime.ir.spec import Kind
from blobflow.runtime.ir.symbolic import has_symbols
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.registry import is_built_in

_run_quietly: Any = np.errstate(all="ignore")(Step.run)


def step_shortcut(
    executor: Interpreter, like: Sequence[Any], results: Sequence[tuple[int, bool]]
) -> Callable[[Sequence[Any]], list[Any] | None] | None:
    """Called after a run on the inputs `like`. Returns a function for others like them, as `Shortcut.around` does.

    The function returns None where the executor must run instead, which is also what reports any error.
    """
    if (
        not isinstance(executor, Program)
        or len(steps := executor.last_steps) != 1
        or type(step := steps[0]) is not Step
    ):
        return None
    op, inputs, slots = step.op, step.node.inputs, len(executor.graph.names)
    if not (op.pure and is_built_in(op)) or op.contextual or not executor.depends_only_on(inputs):
        return None
    outputs = [executor.analysis.specs[value] for value, _ in results]
    if not all(spec and spec.kind is Kind.TENSOR for spec in outputs) or all(s and s.is_concrete for s in outputs):
        return None  # an operator with concrete results may yet be compiled
    for x, spec in zip(like, op.site.specs, strict=True):  # the last run may have been another thread's
        if (
            type(x) is not np.ndarray
            or x.dtype.hasobject
            or not spec
            or has_symbols(spec.shape)
            or spec.shape != x.shape
        ):
            return None
    expected = [(value, x.shape, x.dtype) for value, x in zip(inputs, like, strict=True)]

    def run(arrays: Sequence[Array]) -> list[Any] | None:
        env: list[Any] = [None] * slots
        for (value, shape, dtype), x in zip(expected, arrays):  # noqa: B905 (the keyword is slow)
            if not (type(x) is np.ndarray and x.dtype is dtype and x.shape == shape and x.flags.c_contiguous):
                return None
            env[value] = x.view()  # a new object, since the caller may have changed its elements
        try:
            copy_context().run(_run_quietly, step, env, None)
        except Exception:
            return None
        return [hand_out_on(CPU, env[value], is_shared) for value, is_shared in results]

    return run
