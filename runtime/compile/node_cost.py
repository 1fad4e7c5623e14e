"""The cost of one operator of a graph."""

from blobflow.runtime.compile.graph import Node
from blobflow.runtime.ir.dims import product
from blobflow.runtime.ir.spec import may_be_float
from blobflow.runtime.op.base import Elementwise
from blobflow.runtime.op.cost import Cost, Specs, size_of


def cost_of(node: Node, inputs: Specs, outputs: Specs) -> Cost:
    """What the operator's own `cost` says, or else an estimate from its traits."""
    op, specs = node.op, [*inputs, *outputs]
    if hasattr(op, "cost"):
        return op.cost(inputs, outputs) if all(spec.is_known for spec in specs) else Cost(None, None)
    read = [spec for port, spec in zip(node.input_ports, inputs, strict=False) if not (port.anywhere or port.host)]
    if op.rearranges or op.host_only or op.takes_batches or not (read and outputs and any(map(may_be_float, specs))):
        return Cost()
    if isinstance(op, Elementwise):
        return Cost(others=product((max(len(inputs) - 1, 1), size_of(outputs[0]))))
    sizes = [size_of(spec) for spec in (outputs[0], read[0]) if not spec.ragged]
    numbers = [size for size in sizes if isinstance(size, int)]
    return Cost(others=max(numbers, default=None) if numbers == sizes else None)
