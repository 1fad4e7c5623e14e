"""Runs a net without its executor, where the whole of it has been compiled to one native launch.

The executor costs some ten microseconds a run, which is more than a small net's arithmetic. The launch checks its
inputs' shapes and dtypes itself, so anything unusual is left to the executor.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from blobflow.runtime.execute.interpreter import Interpreter
from blobflow.runtime.execute.program import Program
from blobflow.runtime.ir.values import Array


class Shortcut(NamedTuple):
    inputs: Sequence[str]  # the blobs that `run` takes
    run: Callable[[Sequence[Any]], list[Array] | None]  # it returns None where the executor must run instead

    @classmethod
    def around(cls, executor: Interpreter, results: Sequence[tuple[int | None, bool]]) -> Self | None:
        """Called after a run. Returns a shortcut for inputs like that run's, if there is one.

        Each of `results` is an SSA value, and whether it may share memory with something else.
        """
        if not isinstance(executor, Program) or len(steps := executor.last_steps) != 1 or executor.stored:
            return None
        step: Any = steps[0]  # a NativeStep, whose module is slow to load, has no label
        if step.label is not None or not executor.depends_only_on(step.inputs):
            return None
        if not all(value in step.outputs for value, _ in results) or (launch := step.as_function()) is None:
            return None
        picks = [(step.outputs.index(value), is_shared) for value, is_shared in results]

        def picked(inputs: Sequence[Any]) -> list[Array] | None:
            return (arrays := launch(inputs)) and [arrays[i].copy() if shared else arrays[i] for i, shared in picks]

        is_direct = step.launch.allocates_results and [value for value, _ in results] == step.outputs
        return cls([executor.graph.names[value] for value in step.inputs], launch if is_direct else picked)
