"""The gradient operator of every operator whose policy is `derived`."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from blobflow.operators.autodiff.functions import vjp
from blobflow.operators.autodiff.variables import Namespace
from blobflow.operators.base import Gradient, check_gradient, derived
from blobflow.operators.common.nesting import as_taken
from blobflow.proto import NetDef
from blobflow.proto.errors import DTypeError, NetError, ShapeError
from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.infer_shape import infer_shape
from blobflow.runtime.compile.passes.var_type import var_type
from blobflow.runtime.ir.spec import Spec, may_be_float
from blobflow.runtime.ir.values import LoDTensor
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Operator, Port
from blobflow.runtime.op.registry import register


def _rows(value: Any) -> Any:
    return value.data if isinstance(value, LoDTensor) else value


@register
class DerivedGradient(Operator):
    """Runs an operator again, and differentiates its kernel. Elements that tie for a maximum share its gradient.

    It takes that operator's inputs, and then the gradients of the outputs in `given`.
    """

    inputs = (Port("blobs", variadic=True, ragged=True),)
    outputs = (Port("gradients", variadic=True),)
    allocates = True
    gradient = Gradient.gradient
    forward: NetDef = arg(doc="A net that holds the one operator.")
    given: tuple[int, ...] = arg(ge=0, doc="The numbers of its outputs that have a gradient.")
    wanted: tuple[int, ...] = arg(ge=0, doc="The numbers of its inputs whose gradients are the outputs.")

    @cached_property
    def _node(self) -> Node:
        return Graph(self.forward, self.site.sandbox).checked().nodes[0]

    def check(self) -> None:
        if len(self.forward.op) != 1 or type(op := self._node.op).gradient is not derived or not op.pure:
            raise NetError("forward must hold one operator whose gradient is derived")
        inputs, outputs = len(self._node.inputs), len(self._node.outputs)
        if max(self.wanted, default=inputs) >= inputs or max(self.given, default=outputs) >= outputs:
            raise NetError(f"wanted and given must each name some of its {inputs} inputs and {outputs} outputs")
        needed = inputs + len(self.given), len(set(self.wanted))
        if (len(self.site.inputs), len(self.site.outputs)) != needed or needed[1] < len(self.wanted):
            raise NetError(f"it needs {needed[0]} inputs, and an output for each of {needed[1]} distinct gradients")

    def var_type(self, *inputs: Spec) -> Sequence[Spec]:
        var_type(self._node, inputs[: len(self._node.inputs)])
        for spec in inputs[len(self._node.inputs) :]:
            if not may_be_float(spec):
                raise DTypeError(f"a gradient must be a float, but one is {spec}")
        return [Spec(dtype=inputs[at].dtype) for at in self.wanted]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        taken = inputs[: len(self._node.inputs)]
        if any(spec.ragged for spec in inputs):
            raise ShapeError("it needs samples of one shape")
        results = infer_shape(self._node, taken, var_type(self._node, taken))
        for at, dy in zip(self.given, inputs[len(taken) :], strict=True):
            if results[at].is_known:
                check_gradient(results[at], dY=dy)
        return tuple(Spec(inputs[at].shape, layout=inputs[at].layout) for at in self.wanted)

    def run(self, *inputs: Any) -> tuple[Any, ...]:
        ports, device = self._node.input_ports, copy.copy(self.site.device)
        device.xp = Namespace(self.xp)
        op = self._node.op.placed(device=device, specs=self.site.specs[: len(ports)])
        floats = [at for at in self.wanted if inputs[at].dtype.kind == "f"]  # a dtype may have been unknown till now

        def kernel(*variables: Any) -> Sequence[Any]:
            arguments = list(map(self._as_taken, range(len(ports)), inputs))
            for at, x in zip(floats, variables, strict=True):
                arguments[at] = arguments[at].holding(x) if isinstance(arguments[at], LoDTensor) else x
            results = op.run(*arguments)
            return [_rows((results if isinstance(results, tuple) else (results,))[at]) for at in self.given]

        found = vjp(self.xp, kernel, [_rows(inputs[at]) for at in floats], list(map(_rows, inputs[len(ports) :])))
        gradients = dict(zip(floats, found, strict=True))
        return tuple(gradients[at].copy() if at in floats else np.zeros_like(_rows(inputs[at])) for at in self.wanted)

    def _as_taken(self, at: int, value: Any) -> Any:
        """Returns an input as the forward operator's port takes it."""
        port = self._node.input_ports[at]
        value, specs = value if port.ragged else _rows(value), self.site.specs
        return as_taken(port, value, specs[at] if specs else None, self.site.device) if port.host else value
