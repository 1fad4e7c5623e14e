"""Runs a net without its executor, where the whole of it has been compiled to one native launch.

The executor costs some ten microseconds a run, which is more than a small net's arithmetic. The launch checks its
inputs' shapes and dtypes itself, so anything unusual is left to the executor.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from blobflow.runtime.execute.interpreter import Interpreter
from blobflow.runtime.execute.program import Program
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.context import Blobs


class Shortcut(NamedTuple):
    inputs: Sequence[str]  # the blobs that `run` takes
    run: Callable[[Sequence[Any]], list[Array] | None]  # it returns None where the executor must run instead

    @classmethod
    def around(cls, executor: Interpreter, blobs: Blobs, results: Sequence[int | None]) -> Self | None:
        """Called after a run on `blobs`. Returns a shortcut to these values for inputs like those, if there is one."""
        if not isinstance(executor, Program) or executor.stored or not (found := executor.sole_step(blobs)):
            return None
        step: Any = found[0]  # a NativeStep, whose module is slow to load, has no label
        if step.label is not None or not executor.depends_only_on(step.inputs):
            return None
        if sorted(step.outputs) != sorted(value for value in results if value is not None) or None in results:
            return None
        if (function := step.as_function(found[1])) is None:
            return None
        order = list(map(step.outputs.index, results))
        run = (
            function
            if order == sorted(order)
            else lambda inputs: (arrays := function(inputs)) and [arrays[i] for i in order]
        )
        return cls([executor.graph.names[value] for value in step.inputs], run)
