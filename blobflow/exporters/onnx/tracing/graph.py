"""The ONNX graph that is being recorded: its values, its nodes and their scopes.

ONNX's own shape inference types each node as it is added. A node of constants is evaluated instead, and one that
repeats an earlier node gives the earlier one's outputs.
"""

import math
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
from onnx import helper, numpy_helper

from blobflow.runtime.ir.dims import Dim, Shape, is_concrete
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.spec import SMALL
from blobflow.runtime.ir.values import Array

OPSET = 21
MOST_FOLDED = 1 << 22  # the most elements of a folded constant, unless what it is computed from is as large

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniformLike")
# Other runtimes choose their integer kernels by the DequantizeLinear of a weight.
_NEVER_FOLDED = (*_RANDOM, "DequantizeLinear", "If", "Loop")


class Type(NamedTuple):
    """A tensor's dtype and dimensions, or those of a sequence's elements. What is not known is None."""

    dtype: Any
    dims: Shape | None
    is_sequence: bool = False

    def proto(self) -> onnx.TypeProto:
        tensor = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(self.dtype), self.dims)
        return helper.make_sequence_type_proto(tensor) if self.is_sequence else tensor


@dataclass(eq=False)
class OnnxValue:
    """An edge of the graph. Each of a tensor's dimensions is a number, or a name as in runtime/ir/dims.py."""

    type: Type
    node: "OnnxNode | None" = None
    constant: Array | None = None
    elements: Array | None = None  # of a few integers that are computed from sizes: an array of those sizes
    scope: "Scope | None" = None  # what a nested scope learns of the value may hold only there, so it is not kept
    name: str = ""  # the name that the file should give it, if that is free


@dataclass(eq=False)
class OnnxNode:
    op_type: str
    inputs: Sequence[OnnxValue | None]
    attributes: dict[str, Any]  # a nested graph is a Scope
    outputs: Sequence[OnnxValue] = ()


_current: ContextVar["Scope"] = ContextVar("scope")


class Scope:
    """The main graph, or a branch or a loop's body. Inside `with scope:`, new nodes go to it."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self.parent = parent
        self.inputs: list[OnnxValue] = []
        self.nodes: list[OnnxNode] = []
        self.outputs: list[OnnxValue] = []
        self.known: dict[Hashable, OnnxNode] = {}
        # Each named size is an axis of a value, or with the axis None, a value of one element.
        self.sizes: dict[str, tuple[OnnxValue, int | None]] = parent.sizes if parent else {}
        self.constants: dict[Hashable, OnnxValue] = parent.constants if parent else {}

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def find(self, key: Hashable) -> OnnxNode | None:
        return self.known.get(key) or (self.parent.find(key) if self.parent else None)

    def add_input(self, type: Type) -> OnnxValue:
        self.inputs.append(new_value(type))
        return self.inputs[-1]


def current_scope() -> Scope:
    return _current.get()


def name_size(value: OnnxValue, axis: int | None) -> str:
    sizes = current_scope().sizes
    name = f"#{len(sizes)}"
    sizes[name] = value, axis
    return name


def new_value(type: Type, node: OnnxNode | None = None) -> OnnxValue:
    value = OnnxValue(Type(type.dtype, None, type.is_sequence), node, scope=current_scope())
    refine(value, type.dims)
    return value


def refine(value: OnnxValue, dims: Shape | None) -> None:
    """Takes over what `dims` adds to the knowledge of a value's shape, and names every dimension that stays unknown."""
    ours, sizes = value.type.dims, current_scope().sizes
    if dims is None or value.scope is not current_scope() or (ours is not None and len(ours) != len(dims)):
        return
    if value.type.is_sequence:
        value.type = value.type._replace(dims=dims)
        return

    def better(axis: int, old: Dim, new: Dim) -> Dim:
        if isinstance(old, int) or isinstance(new, int):
            return old if isinstance(old, int) else new
        is_named = new is not None and all(part in sizes or part.isdecimal() for part in new.split("*"))
        if is_named and (old is None or sizes.get(old, (None,))[0] is value):
            return new
        return old or name_size(value, axis)

    value.type = value.type._replace(dims=tuple(map(better, range(len(dims)), ours or [None] * len(dims), dims)))


def constant(array: Any) -> OnnxValue:
    """Equal small arrays share a value. A large one shares it only with itself, which saves hashing the weights."""
    array = np.asarray(array)
    is_small = array.size <= SMALL and not array.dtype.hasobject
    key = (array.dtype.str, array.shape, array.tobytes()) if is_small else id(array)
    return current_scope().constants.setdefault(key, OnnxValue(Type(array.dtype, array.shape), constant=array))


def emit(
    op_type: str, inputs: Sequence[OnnxValue | None], attributes: dict[str, Any], outputs: int | Sequence[Type] = 1
) -> Sequence[OnnxValue]:
    """Adds a node and returns its outputs. `outputs` is their number, or their types where the caller knows them."""
    scope, inputs = current_scope(), list(inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    attributes = {name: tuple(x) if isinstance(x, list) else x for name, x in attributes.items() if x is not None}
    count = outputs if isinstance(outputs, int) else len(outputs)
    key = op_type, tuple(inputs), count, *((name, _hashable(x)) for name, x in attributes.items())
    if op_type not in _RANDOM and (earlier := scope.find(key)):
        return earlier.outputs
    node = OnnxNode(op_type, inputs, attributes)
    types = _inferred(node, count) if isinstance(outputs, int) else outputs
    if _is_foldable(node, types):
        node.outputs = _evaluated(node, types)
    else:
        node.outputs = [new_value(type, node) for type in types]
        scope.nodes.append(node)
    scope.known[key] = node
    return node.outputs


def _hashable(attribute: Any) -> Any:
    return (attribute.dtype.str, attribute.tobytes()) if isinstance(attribute, np.ndarray) else attribute


def node_proto(op_type: str, inputs: Sequence[str], outputs: Sequence[str], attributes: dict[str, Any]) -> Any:
    plain = {name: numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x for name, x in attributes.items()}
    return helper.make_node(op_type, inputs, outputs, **plain)


def _alone(node: OnnxNode, count: int) -> tuple[Any, dict[str, OnnxValue]]:
    """Returns the node as a message, and its inputs by their names there."""
    names = [f"x{at}" if value else "" for at, value in enumerate(node.inputs)]
    given = {name: value for name, value in zip(names, node.inputs, strict=True) if value}
    return node_proto(node.op_type, names, [f"y{at}" for at in range(count)], node.attributes), given


def _inferred(node: OnnxNode, count: int) -> list[Type]:
    proto, given = _alone(node, count)
    types = {name: value.type.proto() for name, value in given.items()}
    data = {
        name: numpy_helper.from_array(value.constant)
        for name, value in given.items()
        if value.constant is not None and value.constant.size <= SMALL
    }
    try:
        found = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(node.op_type, OPSET), proto, types, data)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        dtypes = ", ".join(dict.fromkeys(str(value.type.dtype) for value in given.values()))
        raise Untraceable(f"ONNX's {node.op_type} does not take these inputs of {dtypes}") from error
    return [_type_of(found[name].tensor_type) for name in proto.output]


def _type_of(tensor: Any) -> Type:
    dims = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim)
    return Type(helper.tensor_dtype_to_np_dtype(tensor.elem_type), dims if tensor.HasField("shape") else None)


def is_worth_folding(inputs: Sequence[Array], shapes: Sequence[Any]) -> bool:
    """Whether results of these shapes are small enough to store in place of the constants that they come from."""
    most = max(MOST_FOLDED, sum(array.size for array in inputs))
    return all(not is_concrete(shape) or math.prod(shape) <= most for shape in shapes)


def _is_foldable(node: OnnxNode, types: Sequence[Type]) -> bool:
    arrays: list[Any] = [value.constant for value in node.inputs if value]
    if node.op_type in _NEVER_FOLDED or any(x is None for x in arrays) or any(type.is_sequence for type in types):
        return False
    return is_worth_folding(arrays, [type.dims for type in types])


def _evaluated(node: OnnxNode, types: Sequence[Type]) -> list[OnnxValue]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models do without it

    proto, given = _alone(node, len(types))
    with np.errstate(all="ignore"):
        results: Any = ReferenceEvaluator(proto, opsets={"": OPSET}).run(
            None, {name: value.constant for name, value in given.items()}
        )
    return [constant(np.asarray(result, type.dtype)) for result, type in zip(results, types, strict=True)]
