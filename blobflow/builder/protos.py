"""Converts the builder's constants, parameters, declarations and devices to protobuf messages."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from blobflow.builder import calls
from blobflow.operators.tensor.fills import Fill
from blobflow.proto import DeviceOption, FieldDef, NetDef, OpDef, VarDef
from blobflow.proto.errors import DTypeError, NetError, ShapeError
from blobflow.proto.tensor_pb2 import PROTO_CPU, PROTO_CUDA
from blobflow.proto.tensors import DATA_TYPES, dtype_name
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import resolve_node
from blobflow.runtime.ir.dims import show
from blobflow.runtime.ir.spec import Field, Kind, Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.blobs import host_copy, snapshot
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import ArgumentError, as_dtype
from blobflow.runtime.op.declarations import field_def
from blobflow.runtime.system.sandbox import PathSandbox

# A dict from name to dtype or (dtype, dims, layout, lod_level), or a list of Fields or of names.
DeclaredFields: TypeAlias = Mapping[str, Any] | Iterable[Field | FieldDef | str]

# These fill operators exist in Caffe2, so a net with constants still runs there.
_FILLS = {
    "bool": "GivenTensorBoolFill",
    "float32": "GivenTensorFill",
    "float64": "GivenTensorDoubleFill",
    "int16": "GivenTensorInt16Fill",
    "int32": "GivenTensorIntFill",
    "int64": "GivenTensorInt64Fill",
    "string": "GivenTensorStringFill",
}


def fill_for(array: Array) -> tuple[str, dict[str, Any]]:
    """The type and arguments of an operator that gives exactly this array."""
    name = dtype_name(array.dtype)
    if name == "uint8":
        return "GivenTensorByteStringToUInt8Fill", {"shape": array.shape, "values": [array.tobytes()]}
    typed = {} if name in _FILLS else {"dtype": array.dtype}
    return _FILLS.get(name, "GivenTensorFill"), {"shape": array.shape, "values": array, **typed}


def with_ops(net: NetDef, ops: Iterable[OpDef]) -> NetDef:
    """Returns a copy of a net, with these operators in place of its own."""
    changed = deepcopy(net)
    del changed.op[:]
    changed.op.extend(ops)
    return changed


def set_device(option: DeviceOption, device: str) -> None:
    option.device_type = PROTO_CPU if device == "cpu" else PROTO_CUDA
    if device != "cpu":
        option.device_id = int(device.removeprefix("gpu:"))


def tensor_var(name: str, shape: Sequence[Any] | None, dtype: Any, layout: str, lod_level: int) -> VarDef:
    var = VarDef(name=name)
    _describe(var, dtype, () if shape is None else shape, layout, lod_level)
    if layout and shape is not None and len(layout) not in (len(shape) - 1, len(shape)):
        raise NetError(f'the layout "{layout}" needs a letter for each dimension of a sample, and shape is {shape}')
    return var


def handle_var(name: str, kind: Kind, fields: DeclaredFields) -> VarDef:
    if kind not in (Kind.READER, Kind.DB, Kind.QUEUE):
        raise NetError(f"a {kind} has no fields", "declare them on a reader, a database or a queue")
    var = VarDef(name=name, kind=kind.value)
    if isinstance(fields, Mapping):
        for field_name, stated in fields.items():
            parts = stated if isinstance(stated, tuple | list) else (stated,)
            if not (isinstance(field_name, str) and 1 <= len(parts) <= 4):
                raise _not_a_field({field_name: stated})
            _describe(var.field.add(name=field_name), *parts)
        return var
    for field in fields if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]:
        if isinstance(field, FieldDef):
            var.field.append(field)
        elif isinstance(field, Field):
            var.field.append(field_def(field if field.dtype is None else replace(field, dtype=as_dtype(field.dtype))))
        elif isinstance(field, str):
            var.field.add(name=field)
        else:
            raise _not_a_field(field)
    return var


def _not_a_field(given: Any) -> ArgumentError:
    return ArgumentError(f"{given!r:.60} is not a field", 'declare them as {"image": (np.uint8, (3, 32, 32), "CHW")}')


def _describe(
    declared: VarDef | FieldDef, dtype: Any, dims: Sequence[Any] = (), layout: str = "", lod_level: int = 0
) -> None:
    data_type: Any = None if dtype is None else DATA_TYPES[as_dtype(dtype)]
    try:
        sizes = [-1 if dim is None or isinstance(dim, str) else dim for dim in dims]
        stated = type(declared)(dtype=data_type, dims=sizes, layout=layout or None, lod_level=lod_level or None)
    except (TypeError, ValueError):
        raise ArgumentError(
            f'"{declared.name}" cannot have the dims {dims!r}, layout {layout!r} and lod_level {lod_level!r}',
            "dims are a tuple of whole numbers, with None for one that varies",
        ) from None
    declared.MergeFromString(stated.SerializeToString())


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
