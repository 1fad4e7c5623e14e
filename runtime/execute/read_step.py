"""The step of an operator that reads, together with the operators that were pushed down into its reader."""

import operator
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.placement import Placement
from blobflow.runtime.execute.interpreter import Interpreter
from blobflow.runtime.execute.steps import Env, Step
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Checked, Value
from blobflow.runtime.op.context import Context
from blobflow.runtime.transforms.reading import Operand, Pushdown, Reading


class ReadStep(Step):
    """Takes a batch, and with it the results of the pushed-down nodes.

    Prefetching belongs to the reader, not to a net. A batch may therefore have been prepared for another net, or with
    an operand that has since been fed again. The pushed-down nodes are then interpreted on the batch's fields.
    """

    @dataclass
    class Binding:
        """The latest operands, and the transform that was made for them, if any. Threads replace the pair whole."""

        latest: tuple[Sequence[Value], Any] | None = None

    def __init__(
        self,
        graph: Graph,
        node: Node,
        inputs: Sequence[Spec | None],
        placement: Placement,
        pushed: Sequence[Node],
        pushdown: Pushdown,
        interpreter: Interpreter,
        bindings: dict[Hashable, Binding],
    ) -> None:
        super().__init__(graph, node, inputs, placement)
        assert isinstance(self.op, Reading)
        self._take, self._make_transform = self.op.take, self.op.make_transform
        self._pushed, self._pushdown = pushed, pushdown
        self.transformed = pushdown.outputs  # the values that the transform computes, in order
        self._interpreter = weakref.proxy(interpreter)  # a cycle would keep the net's files open until a collection
        # Segments for different signatures share a transform, or each would invalidate the others' prefetched batches.
        groups = [
            (g.field, g.keeps_input, g.outputs, g.dims, g.steps, *(o for o in g.operands if isinstance(o, Operand)))
            for g in pushdown.groups
        ]
        calls = [spec and spec.but(shape=None) for call in pushdown.calls for spec in call.op.site.specs]
        self._binding = bindings.setdefault((node, *pushed, *groups, *calls), self.Binding())

    def run(self, env: list[Checked], context: Context) -> None:
        try:
            transform = self._transform_for(env) if self._pushed else None
            fields, transformed = self._take(context, env[self.node.inputs[0]], transform)
        except Exception as error:
            raise self.explained(error, env) from error.__cause__
        for value, result in zip(self.node.outputs, fields, strict=True):
            env[value] = result
        if transformed is not None:
            for value, result in zip(self.transformed, transformed, strict=True):
                env[value] = result
        elif self._pushed:
            self._interpreter.interpret(self._pushed, env, context)
        for value in self.frees:
            env[value] = None

    def transform_in_use(self, env: Env) -> Any:
        """The transform of the last run, or None if it had none or had other operands than those in `env`."""
        operands, transform = self._binding.latest or ((), None)
        return transform if all(map(operator.is_, [env[v] for v in self._pushdown.operands], operands)) else None

    def _transform_for(self, env: list[Checked]) -> Any:
        """The transform for this run's operands, or None while an operand keeps changing."""
        operands, latest = [env[value] for value in self._pushdown.operands], self._binding.latest
        # A transform is not worth making for an operand that changes at every run, so wait until it stays for two.
        is_stable = latest is None or all(map(operator.is_, operands, latest[0]))
        if is_stable and latest and latest[1] is not None:
            return latest[1]
        self._binding.latest = operands, None
        transform = self._make_transform(self._pushdown, operands) if is_stable else None
        self._binding.latest = operands, transform
        return transform
