"""The placement pass: picks each operator's device, and the copies between devices that its inputs need."""

from collections.abc import Sequence
from dataclasses import dataclass

from blobflow.proto.tensors import STRING
from blobflow.runtime.compile.graph import Node
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.op.base import Port


@dataclass(frozen=True)
class Placement:
    device: str
    copies: tuple[str | None, ...]  # for each input, the device that it must first be copied to
    outputs: tuple[Spec, ...]


def place(node: Node, inputs: Sequence[Spec], outputs: Sequence[Spec], override: str | None) -> Placement:
    op = node.op
    device = override or node.device or op.default_device
    if op.host_only or (device != "cpu" and not op.mixed and _belongs_on_host(node, inputs, outputs)):
        device = "cpu"
    copies = []
    for port, spec in zip(node.input_ports, inputs, strict=False):
        target = _device_for(port, spec, device)
        copies.append(None if target == spec.device else target)
    placed = []
    for port, spec in zip(node.output_ports, outputs, strict=True):
        target = _device_for(port, spec, device)
        placed.append(spec if target == spec.device else spec.but(device=target))
    return Placement(device, tuple(copies), tuple(placed))


def _device_for(port: Port, spec: Spec, device: str) -> str:
    if port.anywhere:
        return spec.device
    return "cpu" if port.host or spec.kind not in (Kind.TENSOR, Kind.UNKNOWN) or _is_string(spec) else device


def _is_string(spec: Spec) -> bool:
    return spec.kind is Kind.BYTES or spec.dtype is not None and spec.dtype == STRING


def _belongs_on_host(node: Node, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> bool:
    """Whether an operator placed on a GPU should run on the CPU instead.

    Strings cannot leave the host. Small integers, such as shapes and counters, should not: reading one back would
    synchronise with the GPU.
    """
    data = [spec for port, spec in zip(node.input_ports, inputs, strict=True) if not port.anywhere]
    if any(map(_is_string, [*data, *outputs])):
        return True
    return (
        node.op.default_device == "cpu"  # an operator with another default exists to put its result on a GPU
        and len(data) == len(inputs)
        and all(spec.device == "cpu" for spec in data)
        and all(spec.is_small and spec.dtype.kind in "biu" for spec in [*data, *outputs])
    )
