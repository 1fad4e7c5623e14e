"""Splits operators into simpler calls, which later rewrites can fuse, cache or capture in a CUDA graph."""

from copy import copy
from dataclasses import replace
from functools import partial

from blobflow.runtime.compile.graph import Node
from blobflow.runtime.compile.passes.infer_shape import infer_shape
from blobflow.runtime.compile.passes.placement import place
from blobflow.runtime.compile.passes.var_type import var_type
from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.devices import Device, get_device, move
from blobflow.runtime.ir.templates import Template
from blobflow.runtime.ir.values import Value
from blobflow.runtime.op.base import Operator, match_ports, overrides


def decompose(block: Block) -> None:
    """Splits an operator such as batch norm into work on its parameters, which is cached, and an elementwise rest."""
    calls = []
    for call in block.calls:
        op = call.node.op
        may_split = call.device != "cpu" and overrides(op, Operator.decomposed) and block.is_dense(call)
        if not (may_split and (parts := op.decomposed(block.spec(call.inputs[0])))):
            calls.append(call)
            continue
        on_parameters, rest = parts
        prepared = [block.new_value(None) for _ in on_parameters.outputs]
        first = _call_of(block, call, on_parameters, call.inputs[1:], prepared)
        first.key = call.node, "parameters", call.device, len(block.spec(call.inputs[0]).shape)
        calls += [first, _call_of(block, call, rest, (call.inputs[0], *first.outputs), list(call.outputs))]
    block.calls = calls


def _call_of(block: Block, whole: Call, op: Operator, inputs: tuple[int, ...], outputs: list[int]) -> Call:
    """Resolves `op` as one part of the call `whole`, and records the specs of its outputs in the block."""
    ports = match_ports(op.inputs, len(inputs), "input"), match_ports(op.outputs, len(outputs), "output")
    node = Node(whole.node.index, whole.node.type, op, inputs, tuple(outputs), *ports)
    specs = [block.spec(value) for value in inputs]
    placement = place(node, specs, infer_shape(node, specs, var_type(node, specs)), whole.device)
    block.specs.update(zip(outputs, placement.outputs, strict=True))
    _, choice = block.choose(partial(copy, op))  # a part may take a size as an argument
    return Call(node, inputs, node.outputs, placement.device, placement, choice=choice)


def split_off_host_work(block: Block) -> None:
    """Replaces an operator by its `parts`, so that the part that needs the host does not keep the rest unfused."""
    first: list[Call] = []  # parts without inputs: they go first, where they interrupt no CUDA graph
    calls: list[Call] = []
    done: dict[tuple[object, ...], tuple[int, ...]] = {}
    for call in block.calls:
        op = call.node.op
        splits = overrides(op, Operator.parts) and block.is_dense(call)
        if not (splits and (parts := op.placed(device=get_device(call.device)).parts(*map(block.spec, call.inputs)))):
            calls.append(call)
            continue
        values: dict[int | str, int] = dict(enumerate((*call.inputs, *call.outputs)))
        for part in parts:
            inputs = tuple(values[name] for name in part.inputs)
            key = repr(part.op), inputs, *(Template(part.op).sizes if block.is_symbolic else ())
            # Common-subexpression elimination: a shared part, such as the check of a batch's labels, runs once.
            if not (part.op.pure and key in done and values.keys().isdisjoint(part.outputs)):
                outputs = [values[name] if name in values else block.new_value(None) for name in part.outputs]
                (calls if inputs else first).append(_call_of(block, call, part.op, inputs, outputs))
                done[key] = tuple(outputs)
            values.update(zip(part.outputs, done[key], strict=True))
    block.calls = first + calls


def _moved(device: Device, value: Value) -> tuple[Value]:
    return (move(value, device),)


def separate_copies(block: Block) -> None:
    """Makes each copy between devices a call of its own, so that it runs once and its consumers can be fused."""
    calls: list[Call] = []
    copied: dict[tuple[int, str], int] = {}
    for call in block.calls:
        if call.placement and any(call.placement.copies) and not call.opaque:
            inputs = list(call.inputs)
            for i, target in enumerate(call.placement.copies):
                if target:
                    source = inputs[i]
                    if (source, target) not in copied:
                        moved = copied[source, target] = block.new_value(block.spec(source).but(device=target))
                        function = partial(_moved, get_device(target))
                        calls.append(Call(call.node, (source,), (moved,), "cpu", function=function, is_copy=True))
                    inputs[i] = copied[source, target]
            call.inputs, call.placement = tuple(inputs), replace(call.placement, copies=())
        calls.append(call)
    block.calls = calls
