"""Splits an operator such as batch norm into work on its parameters and an elementwise rest, which can be fused."""

from blobflow.runtime.compile.graph import Node
from blobflow.runtime.compile.passes.infer_shape import infer_shape
from blobflow.runtime.compile.passes.placement import place
from blobflow.runtime.compile.passes.var_type import var_type
from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.op.base import Operator, match_ports


def decompose(block: Block) -> None:
    calls = []
    for call in block.calls:
        op = call.node.op
        parts = (
            op.decomposed(block.spec(call.inputs[0])) if hasattr(op, "decomposed") and block.is_dense(call) else None
        )
        if parts is None:
            calls.append(call)
            continue
        on_parameters, rest = parts
        first = call_of(
            block, call, on_parameters, call.inputs[1:], [block.new_value(None) for _ in on_parameters.outputs]
        )
        first.key = call.node, "parameters", call.device, len(block.spec(call.inputs[0]).shape)
        calls += [first, call_of(block, call, rest, (call.inputs[0], *first.outputs), list(call.outputs))]
    block.calls = calls


def call_of(block: Block, whole: Call, op: Operator, inputs: tuple[int, ...], outputs: list[int]) -> Call:
    ports = match_ports(op.inputs, len(inputs), "input"), match_ports(op.outputs, len(outputs), "output")
    node = Node(whole.node.index, whole.node.type, op, inputs, tuple(outputs), *ports)
    specs = [block.spec(value) for value in inputs]
    placement = place(node, specs, infer_shape(node, specs, var_type(node, specs)), whole.device)
    block.specs.update(zip(outputs, placement.outputs, strict=True))
    return Call(node, inputs, node.outputs, placement.device, placement)
