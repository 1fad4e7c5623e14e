"""The operators that give parameters their first values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from blobflow.builder import calls
from blobflow.builder.protos import fill_for
from blobflow.operators.tensor.fills import Fill
from blobflow.proto import NetDef, OpDef
from blobflow.proto.errors import DTypeError, NetError, ShapeError
from blobflow.proto.tensors import DATA_TYPES, dtype_name
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import resolve_node
from blobflow.runtime.ir.dims import show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.memory.blobs import host_copy, snapshot
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import ArgumentError, as_dtype
from blobflow.runtime.system.sandbox import PathSandbox


def initialiser(
    name: str, shape: int | Sequence[int] | None, init: Any, dtype: Any, arguments: Mapping[str, Any]
) -> tuple[list[OpDef], Spec]:
    """Returns the checked operators that initialise a parameter, and the parameter's Spec."""
    dims = None if shape is None else _dims(shape)
    dtype = None if dtype is None else as_dtype(dtype)
    if arguments and not isinstance(init, str):
        raise ArgumentError(f"{next(iter(arguments))}= is for a fill operator, but init names none")
    if dims is None and isinstance(init, str | None):
        raise ArgumentError("it needs a shape, or an array as init")
    if init is None:
        init = "XavierFill" if dims and len(dims) > 1 else 0
    if isinstance(init, str) or (dims is not None and isinstance(init, int | float | np.number)):
        if isinstance(init, str):
            type, arguments = init, {**arguments, "shape": dims}
        else:
            held = calls.typed_numbers(init, dtype=np.dtype(np.float32) if dtype is None else dtype)
            type, arguments = "ConstantFill", {"shape": dims, "value": held.item(), "dtype": DATA_TYPES[held.dtype]}
        kind = registry.find(type)
        if not issubclass(kind, Fill):
            raise NetError(f"{type} is not a fill operator", "use XavierFill, MSRAFill, GaussianFill or UniformFill")
    else:
        array = host_copy(calls.typed_numbers(init, dtype=dtype) if calls.is_python_numbers(init) else snapshot(init))
        if not isinstance(array, np.ndarray):
            raise DTypeError("init must be an array, a number or the type of a fill operator")
        if dims not in (None, array.shape):
            raise ShapeError(f"its shape is {show(dims)}, but init has {show(array.shape)}")
        type, arguments = fill_for(calls.as_stated(array, dtype))
        kind = registry.find(type)
    ops = [calls.op_def(kind, arguments, [], [name])]
    graph = Graph(NetDef(op=ops), PathSandbox()).checked()
    (spec,) = resolve_node(graph, graph.nodes[0], [], None).outputs
    if dtype is not None and spec.dtype != dtype:  # the random fills give only float32
        ops.append(calls.op_def(registry.find("Cast"), {"to": dtype_name(dtype)}, [name], [name]))
    return ops, Spec(spec.shape, spec.dtype if dtype is None else dtype)


def _dims(shape: Any) -> tuple[int, ...]:
    dims = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(dim, int | np.integer) and dim >= 0 for dim in dims):
        raise ShapeError(f"a parameter's shape must be whole numbers, not {shape!r:.60}")
    return tuple(map(int, dims))
