"""WithArguments: an operator whose arguments the net computes, as ONNX allows for axes and thresholds."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from blobflow.operators.base import ExtensionOperator
from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, NetError, ShapeError
from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.infer_shape import infer_shape
from blobflow.runtime.compile.passes.var_type import var_type
from blobflow.runtime.ir.dims import conflict
from blobflow.runtime.ir.spec import Spec, altered
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg, parameters
from blobflow.runtime.op.base import Operator, Port
from blobflow.runtime.op.cost import uncounted
from blobflow.runtime.op.registry import register


@register
class WithArguments(ExtensionOperator):
    """Runs one operator, with the numbers in `values` in place of some of its arguments.

    The nested operator holds an example of each, which gives its type and length. They must not change any rank.
    """

    inputs = (Port("values", (np.dtype(np.float64),), rank=1, host=True), Port("operands", variadic=True))
    outputs = (Port("results", variadic=True),)
    cost = uncounted
    body: NetDef = arg(doc="A net of one operator, which takes the operands in order.")
    names: tuple[str, ...] = arg(doc="The arguments that `values` holds, one after another.")

    @cached_property
    def _node(self) -> Node:
        nodes = Graph(self.body, self.site.sandbox).checked().nodes
        if len(nodes) != 1 or not nodes[0].op.pure or nodes[0].op.contextual:
            raise NetError("body must be one operator, whose outputs follow from its inputs alone")
        return nodes[0]

    @cached_property
    def _examples(self) -> dict[str, Any]:
        op = self._node.op
        examples = {name: getattr(op, name) if name in parameters(type(op)) else None for name in self.names}
        for name, example in examples.items():
            if not all(isinstance(item, int | float) for item in _items(example)):
                raise NetError(f'the operator in body has no numbers as its argument "{name}"')
        return examples

    def check(self) -> None:
        node, site = self._node, self.site
        if site.inputs and (len(node.inputs), len(node.outputs)) != (len(site.inputs) - 1, len(site.outputs)):
            raise NetError("the operator in body must take the operands, and give the results")
        self.set_trait("host_only", node.op.host_only or any(port.host for port in node.input_ports))

    def _operator(self, values: Sequence[float]) -> Operator:
        numbers, arguments = iter(values), {}
        for name, example in self._examples.items():
            try:
                items = tuple(type(item)(next(numbers)) for item in _items(example))
            except (ValueError, OverflowError):
                raise DataError(f"{name} must be finite") from None
            arguments[name] = items if isinstance(example, tuple) else items[0]
        op = altered(self._node.op, **arguments).placed(device=self.site.device)
        op.__post_init__()
        return op

    def var_type(self, values: Spec, *operands: Spec) -> Sequence[Spec]:
        return var_type(self._node, operands)

    def infer(self, values: Spec, *operands: Spec) -> list[Spec]:
        if conflict(values.shape[0], count := sum(len(_items(example)) for example in self._examples.values())):
            raise ShapeError(f"there are {values.shape[0]} values, but the arguments take {count}")
        node, typed = self._node, self.var_type(values, *operands)
        if values.value is not None and all(isinstance(item, float) for item in values.value):
            return infer_shape(altered(node, op=self._operator(values.value)), operands, typed)
        return list(map(_sizeless, infer_shape(node, list(map(_sizeless, operands)), typed)))

    def run(self, values: Array, *operands: Array) -> Any:
        op = self._operator(values.tolist())
        op.infer(*(Spec(x.shape, x.dtype) for x in operands))  # the values may have been unknown until now
        return op.run(*operands)


def _items(example: Any) -> tuple[Any, ...]:
    return example if isinstance(example, tuple) else (example,)


def _sizeless(spec: Spec) -> Spec:
    return Spec(spec.shape and (None,) * len(spec.shape), spec.dtype)
