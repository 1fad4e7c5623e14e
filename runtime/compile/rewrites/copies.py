"""Makes each copy between devices a call of its own, so that it is done once and the calls around it can be fused."""

from dataclasses import replace
from functools import partial

from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.devices import Device, get_device, move
from blobflow.runtime.ir.values import Value


def _moved(device: Device, value: Value) -> tuple[Value]:
    return (move(value, device),)


def separate_copies(block: Block) -> None:
    calls: list[Call] = []
    copied: dict[tuple[int, str], int] = {}
    for call in block.calls:
        if call.placement and any(call.placement.copies) and not call.fixed:
            inputs = list(call.inputs)
            for i, target in enumerate(call.placement.copies):
                if target:
                    source = inputs[i]
                    if (source, target) not in copied:
                        copy = copied[source, target] = block.new_value(block.spec(source).but(device=target))
                        function = partial(_moved, get_device(target))
                        calls.append(Call(call.node, (source,), (copy,), "cpu", function=function, crosses=True))
                    inputs[i] = copied[source, target]
            call.inputs, call.placement = tuple(inputs), replace(call.placement, copies=())
        calls.append(call)
    block.calls = calls
