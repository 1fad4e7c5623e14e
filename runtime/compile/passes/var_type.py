"""The var-type pass: checks the kinds and dtypes of a node's inputs, and infers those of its outputs."""

from collections.abc import Sequence

from blobflow.proto.errors import DTypeError
from blobflow.proto.tensors import dtype_name
from blobflow.runtime.compile.graph import Node
from blobflow.runtime.ir.spec import DType, Kind, Spec
from blobflow.runtime.op.base import Port


def var_type(node: Node, inputs: Sequence[Spec]) -> list[Spec]:
    """Checks the inputs against their ports, and returns output specs that have no shapes yet."""
    dtypes = check_ports(node, inputs)
    if (stated := node.op.var_type(*inputs)) is not None:
        return list(stated[: len(node.outputs)])
    return [_from_port(port, dtypes) for port in node.output_ports]


def check_ports(node: Node, inputs: Sequence[Spec]) -> dict[str, DType]:
    """Raises DTypeError if an input does not fit its port. Returns the dtypes found, by port name."""
    dtypes: dict[str, DType] = {}
    for port, spec in zip(node.input_ports, inputs, strict=False):
        if spec.kind is not Kind.UNKNOWN and port.kinds and spec.kind not in port.kinds:
            raise DTypeError(f"{port.name} is a {spec.kind}, but must be a {' or '.join(port.kinds)}")
        if spec.dtype is None:
            continue
        if port.dtypes and spec.dtype not in port.dtypes:
            allowed = ", ".join(map(dtype_name, port.dtypes))
            raise DTypeError(
                f"{port.name} is {dtype_name(spec.dtype)}, but must be {'one of ' * (len(port.dtypes) > 1)}{allowed}",
                "convert it with Cast",
            )
        leader = port.like or port.name
        if dtypes.setdefault(leader, spec.dtype) != spec.dtype and port.like:
            raise DTypeError(
                f"{port.name} is {dtype_name(spec.dtype)}, but {leader} is {dtype_name(dtypes[leader])}",
                "types are never promoted; convert one of them with Cast",
            )
        dtypes.setdefault(port.name, spec.dtype)
    return dtypes


def _from_port(port: Port, dtypes: dict[str, DType]) -> Spec:
    kind = port.kinds[0] if len(port.kinds) == 1 else Kind.UNKNOWN
    return Spec(dtype=port.dtypes[0] if len(port.dtypes) == 1 else dtypes.get(port.like), kind=kind)
