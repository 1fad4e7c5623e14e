"""The step of an operator that reads, together with the operators that were staged into its reader."""

import operator
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.placement import Placement
from blobflow.runtime.compile.passes.staging import Stage
from blobflow.runtime.execute.interpreter import Interpreter
from blobflow.runtime.execute.steps import Env, Step
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Ragged, Value
from blobflow.runtime.op.context import Context
from blobflow.runtime.transforms.reading import Reading
from blobflow.runtime.transforms.stage import BoundStage, Operand


class StagedRead(Step):
    """Read-ahead belongs to the reader, not to a net. So a batch may have been prepared for another net, or with
    an operand that has been fed again since; the staged operators are then interpreted on its fields instead.
    """

    @dataclass
    class Binding:
        inputs: Sequence[Value] | None = None
        stage: BoundStage | None = None

    def __init__(
        self,
        graph: Graph,
        node: Node,
        inputs: Sequence[Spec | None],
        placement: Placement,
        stage: Stage,
        interpreter: Interpreter,
        bindings: dict[Hashable, Binding],
    ) -> None:
        super().__init__(graph, node, inputs, placement)
        assert isinstance(self.op, Reading)
        self._take, self._stage = self.op.take, stage
        self._interpreter = weakref.proxy(interpreter)  # a cycle would keep the net's files open until a collection
        # Segments for different signatures share a binding, or each would spoil the others' read-ahead.
        chains = [
            (c.field, c.keeps_input, c.outputs, c.dims, c.steps, *(o for o in c.operands if isinstance(o, Operand)))
            for c in stage.chains
        ]
        tasks = [
            spec and spec.but(shape=None)
            for t in (stage.routine.tasks if stage.routine else ())
            for spec in t.op.site.specs
        ]
        self._binding = bindings.setdefault((node, *stage.nodes, *chains, *tasks), self.Binding())
        # The operator that reads accepts only what is on its own device.
        self._other_gpu = stage.routine.gpu if stage.routine and stage.routine.gpu is not self.device else None

    def run(self, env: Env, context: Context) -> None:
        try:
            stage = self._bound(env)
            fields, staged = self._take(context, env[self.node.inputs[0]], stage)
        except Exception as error:
            raise self.explained(error) from error.__cause__
        for value, result in zip(self.node.outputs, fields, strict=True):
            env[value] = result
        if staged is None:
            if self._stage.nodes:
                self._interpreter.interpret(self._stage.nodes, env, context)
        else:
            for value, result in zip(self._stage.outputs, staged, strict=True):
                env[value] = result
                if self._other_gpu and self._other_gpu.owns(
                    array := result.data if isinstance(result, Ragged) else result
                ):
                    self._other_gpu.accept(array)
        for value in self.frees:
            env[value] = None

    @property
    def staged_values(self) -> Sequence[int]:
        """The values that the stage computes, in the order of its outputs."""
        return self._stage.outputs

    def stage_in_use(self, env: Env) -> BoundStage | None:
        """The stage that the last run has bound, if that is for these operands."""
        bound = self._binding.stage
        return bound if bound and bound.is_for([env[value] for value in self._stage.inputs]) else None

    def _bound(self, env: Env) -> BoundStage | None:
        """The stage for this run's operands. None if nothing is staged, or an operand keeps changing."""
        if not self._stage.nodes:
            return None
        binding, inputs = self._binding, [env[value] for value in self._stage.inputs]
        bound, earlier = binding.stage, binding.inputs
        if bound is not None and bound.is_for(inputs):
            return bound
        binding.inputs, binding.stage = inputs, None
        # An operand that changes at every run is not worth staging, so wait until one stays.
        if earlier is None or all(map(operator.is_, inputs, earlier)):
            bound = binding.stage = BoundStage(self._stage.chains, inputs, self.device, self._stage.routine)
            return bound
        return None
