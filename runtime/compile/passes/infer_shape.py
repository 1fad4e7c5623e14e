"""The infer-shape pass: gives each value its dimensions, layout and LoD level, and propagates small constants."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.proto.errors import Error, ShapeError, counted
from blobflow.proto.tensors import STRING
from blobflow.runtime.compile.graph import Node
from blobflow.runtime.ir.dims import check_size
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.ir.symbolic import SizeArray, has_symbols
from blobflow.runtime.op.base import Elementwise, Operator


def infer_shape(node: Node, inputs: Sequence[Spec], typed: Sequence[Spec]) -> list[Spec]:
    """Adds shapes to `typed`, the output specs from var-type. If an input's shape is unknown, they stay unknown."""
    _check_ranks(node, inputs)
    if not all(
        spec.is_known or port.anywhere and not port.kinds for port, spec in zip(node.input_ports, inputs, strict=True)
    ):
        return list(typed)
    inferred = node.op.infer(*inputs)
    shaped = (inferred,) if isinstance(inferred, Spec) else inferred or ()
    if len(shaped) < len(typed):
        raise ShapeError(
            f"it has {counted(len(typed), 'output')}, but with these inputs and arguments gives {len(shaped)}"
        )
    outputs = [_merged(spec, known) for spec, known in zip(shaped, typed, strict=False)]
    for spec in outputs:
        check_size(spec.shape or ())
    return _with_values(node, inputs, outputs)


def _check_ranks(node: Node, inputs: Sequence[Spec]) -> None:
    for port, spec in zip(node.input_ports, inputs, strict=True):
        if spec.ragged and not (port.ragged or isinstance(node.op, Elementwise)):
            raise ShapeError(
                f"{port.name} is ragged, and {node.type} needs samples of one shape",
                "give the field fixed dims, or a lod_level to join its rows into one tensor",
            )
        if port.rank is None or spec.shape is None:
            continue
        if len(spec.shape) < port.rank or (len(spec.shape) > port.rank and not port.or_more):
            raise ShapeError(
                f"{port.name} has {counted(len(spec.shape), 'dimension')}, "
                f"but needs {'at least ' * port.or_more}{port.rank}"
            )


def _merged(shaped: Spec, typed: Spec) -> Spec:
    if typed.kind is not Kind.UNKNOWN and shaped.kind is not typed.kind:
        shaped = shaped.but(kind=typed.kind)
    return shaped if typed.dtype is None or shaped.dtype is typed.dtype else shaped.but(dtype=typed.dtype)


def _with_values(node: Node, inputs: Sequence[Spec], outputs: list[Spec]) -> list[Spec]:
    """Constant propagation: runs a pure operator on small known inputs, so that Shape, Slice, Reshape resolves."""
    op = node.op
    if op.pure and any(port.anywhere for port in node.input_ports):
        return outputs  # an operator that reads only shapes sets `value` in its own `infer`
    # `infer` may return an input's spec, whose `value` is not the output's. Only a host port's `value` is trusted.
    ports = zip(node.output_ports, outputs, strict=True)
    unknown = [spec if spec.value is None or port.host else spec.but(value=None) for port, spec in ports]
    if not op.pure or op.contextual or any(spec.value is None for spec in inputs):
        return unknown
    # Listing the elements of a tensor of symbolic size would tie the compiled code to that size.
    if not all(not has_symbols(s.shape) and s.is_small and s.dtype != STRING for s in outputs):
        return unknown
    sized = any(has_symbols(spec.value) for spec in inputs)
    if sized and not op.rearranges:
        return _computed_on_sizes(op, inputs, unknown)
    arrays = []
    for port, spec in zip(node.input_ports, inputs, strict=True):
        symbolic = any(item is None or isinstance(item, str) for item in spec.value or ())
        if symbolic and (port.host or not op.rearranges or port is not node.input_ports[0] and not port.like):
            return unknown
        shape: Any = spec.shape
        arrays.append(
            np.array(spec.value, object if symbolic or has_symbols(spec.value) else spec.dtype).reshape(shape)
        )
    try:
        with np.errstate(all="ignore"):
            results = op.run(*arrays)
    except Error:
        return unknown  # a bad value is reported when the operator runs
    results = results if isinstance(results, tuple) else (results,)
    return [s.but(value=tuple(np.asarray(r).reshape(-1).tolist())) for s, r in zip(outputs, results, strict=False)]


def _computed_on_sizes(op: Operator, inputs: Sequence[Spec], outputs: list[Spec]) -> list[Spec]:
    """Evaluates integer arithmetic on symbolic sizes, such as the product that a Reshape then takes."""
    if not isinstance(op, Elementwise) or any(spec.dtype.kind not in "bi" for spec in (*inputs, *outputs)):
        return outputs
    if any(item is None or isinstance(item, str) for spec in inputs for item in spec.value or ()):
        return outputs
    arrays: list[Any] = [np.array(x.value, bool if x.dtype == bool else object).reshape(x.shape) for x in inputs]
    try:
        result = op.run(*(array if array.dtype == bool else array.view(SizeArray) for array in arrays))
    except (Error, TypeError):
        return outputs
    y: Any = outputs[0]
    sizes = np.broadcast_to(np.asarray(result, object), y.shape).reshape(-1).tolist()
    if y.dtype == bool:
        return [y.but(value=tuple(map(bool, sizes)))]
    fits = all(np.iinfo(y.dtype).min <= size <= np.iinfo(y.dtype).max for size in sizes)
    return [y.but(value=tuple(sizes))] if fits else outputs
