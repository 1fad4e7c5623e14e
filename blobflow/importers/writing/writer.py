"""Emits the translated net, and tracks each blob's inferred Spec as it goes."""

import contextlib
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from blobflow.proto import NetDef, OpDef
from blobflow.proto.errors import Error, NetError
from blobflow.proto.limits import MAX_NESTING
from blobflow.runtime.compile.graph import TRANSLATED_FROM, Graph
from blobflow.runtime.compile.passes.resolve import analyse
from blobflow.runtime.ir.dims import axis_in
from blobflow.runtime.ir.spec import DType, Kind, Spec
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import encode_arguments
from blobflow.runtime.system.sandbox import PathSandbox

# The rank of these operators' outputs does not depend on their inputs' ranks.
_FIXED_RANK = {"MatMul", "Flatten", "FlattenToVec", "Reshape", "Shape", "Conv", "ConvTranspose", "ConstantFill"}


class NotTranslated(NetError):
    """Raised for a valid model that uses an unsupported feature, which the message names."""


class GraphWriter:
    """Emits a net. `names` are all those that the source model uses, which temporary blobs must avoid.

    A blob may be written more than once. An importer overrides `first_read` to supply its weights.
    """

    def __init__(self, name: str, names: Iterable[str]) -> None:
        self.net = NetDef(name=name)  # the one that operators go to, which is a nested one inside `scope`
        self.specs = ChainMap[str, Spec]()  # with a map for each scope, the innermost first
        self.weights: dict[str, Spec] = {}  # the weights that the net reads
        self.origin = ""  # the type of the source's operator that is being translated, which errors name
        self.stem = ""  # the prefix of temporary blobs' names
        # A feed that the source does not check may have any rank, until a translation relies on the declared one.
        self.unchecked: dict[str, frozenset[str]] = {}  # the feeds that each blob's rank follows from
        self.relied_on: set[str] = set()
        self._names = set(names)
        self._numbered = Counter[str]()  # so that a stem's earlier names are not tried again

    def fresh(self, stem: str = "") -> str:
        """Returns an unused blob name."""
        name = stem = stem or self.stem
        while name in self._names:
            self._numbered[stem] += 1
            name = f"{stem}@{self._numbered[stem]}"
        self._names.add(name)
        return name

    def spec(self, name: str) -> Spec:
        return self.specs[name] if name in self.specs else self.weights.get(name) or self.first_read(name)

    def first_read(self, name: str) -> Spec:
        """Returns the spec of a blob that no operator has written."""
        raise NetError(f'it reads "{name}", which is no input, no weight and no result of an earlier operator')

    def has(self, name: str) -> bool:
        """Whether a blob has a value at this point of the net."""
        return name in self.specs or name in self.weights

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[NetDef]:
        """Sends operators to a new nested net. It sees the blobs around it, and its own are forgotten at the end."""
        if len(self.specs.maps) > MAX_NESTING:
            raise NetError(f"its blocks are nested deeper than the limit of {MAX_NESTING}")
        outer = self.net, self.specs, self.origin, self.stem
        self.net, self.specs = NetDef(name=name), self.specs.new_child()
        try:
            yield self.net
        finally:
            self.net, self.specs, self.origin, self.stem = outer

    def dtype(self, name: str) -> DType:
        dtype: DType = self.spec(name).dtype
        return dtype

    def shape(self, name: str) -> tuple[Any, ...]:
        """Returns a blob's shape, for a translation that is valid only at this rank."""
        self.relied_on |= self.unchecked.get(name, frozenset())
        if (shape := self.spec(name).shape) is None:
            raise NotTranslated("an input whose rank only running can tell")
        return tuple(shape)

    def rank(self, name: str) -> int:
        return len(self.shape(name))

    def axis(self, name: str, axis: int) -> int:
        """Converts an axis, which may be negative, to one that counts from the front."""
        return axis if axis >= 0 else axis_in(axis, self.rank(name))

    def constant(self, names: Sequence[str], slot: str) -> list[Any]:
        """Returns the elements of small tensors whose values must be known at translation time."""
        values = [self.spec(name).value for name in names]
        if not all(value is not None and all(isinstance(item, int | float) for item in value) for value in values):
            raise NotTranslated(f"a {slot} that only running can tell")
        return [item for value in values for item in value or ()]

    def op(self, kind: str, inputs: Sequence[str], output: str | None = None, **arguments: Any) -> str:
        """Adds an operator of one output, which is a temporary blob unless it is named."""
        return self.ops(kind, inputs, [output or self.fresh()], **arguments)[0]

    def ops(self, kind: str, inputs: Sequence[str], outputs: Sequence[str], **arguments: Any) -> list[str]:
        op = op_def(kind, inputs, outputs, arguments)
        self.add(op, self.resolved(op, {name: self.spec(name) for name in inputs}))
        return list(outputs)

    def resolved(self, op: OpDef, inputs: Mapping[str, Spec]) -> Sequence[Spec]:
        """Checks an operator on inputs of these specs, and returns those of its outputs."""
        declared = [var for var in self.net.var if var.field and var.name in op.output]
        graph = Graph(NetDef(op=[op], var=declared), PathSandbox())
        analysis = analyse(graph, inputs, "cpu")
        if analysis.errors:
            error: Error = analysis.errors[0]
            error.place = ""
            raise error
        return analysis.placements[graph.nodes[0]].outputs

    def add(self, op: OpDef, outputs: Sequence[Spec]) -> None:
        if self.origin:
            op.debug_info = TRANSLATED_FROM + self.origin
        self.net.op.append(op)
        sources = () if op.type in _FIXED_RANK else op.input
        feeds = frozenset[str]().union(*(self.unchecked.get(name, ()) for name in sources))
        for name, spec in zip(op.output, outputs, strict=True):
            self.specs[name], self.unchecked[name] = spec, feeds

    def copy(self, name: str, output: str | None = None) -> str:
        """Gives a tensor or an array another name. No data is moved when the net runs."""
        kind = "ArraySlice" if self.spec(name).kind is Kind.ARRAY else "Copy"
        return name if name == output else self.op(kind, [name], output)

    def number(self, value: float, dtype: DType) -> str:
        """Adds a scalar constant. For an integer dtype the value is truncated."""
        if dtype == np.float64:  # an argument's float has only 32 bits
            return self.op("GivenTensorDoubleFill", [], values=np.array([value], np.float64))
        return self.op("ConstantFill", [], value=fill_value(value, dtype), dtype=dtype)

    def cast(self, name: str, dtype: Any) -> str:
        return name if self.dtype(name) == dtype else self.op("Cast", [name], to=np.dtype(dtype))

    def reshaped(self, name: str, shape: Sequence[int | str], output: str | None = None) -> str:
        """Reshapes a blob. Each size is a number, or a blob of one element."""
        if all(isinstance(size, int) for size in shape):
            return self.op("Reshape", [name], output, shape=list(shape))
        return self.op("Reshape", [name, self.vector(shape)], output)

    def vector(self, items: Sequence[int | str]) -> str:
        """Joins integers, each a number or a blob of one element, into one tensor."""
        if all(isinstance(item, int) for item in items):
            return self.op("GivenTensorInt64Fill", [], shape=[len(items)], values=list(items))
        dtypes = {self.dtype(item) for item in items if isinstance(item, str)}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.int64)
        blobs = [self.cast(item, dtype) if isinstance(item, str) else self.number(item, dtype) for item in items]
        return self.op("Concat", [b if self.spec(b).shape == (1,) else self.reshaped(b, [1]) for b in blobs], axis=0)

    def sizes(self, name: str, axes: Sequence[int]) -> list[int | str]:
        """Returns the sizes of some axes: each as a number if it is known, and else as a blob."""
        shape = self.shape(name)
        return [shape[axis] if isinstance(shape[axis], int) else self.op("Shape", [name], axes=[axis]) for axis in axes]


def op_def(kind: str, inputs: Sequence[str], outputs: Sequence[str], arguments: Mapping[str, Any]) -> OpDef:
    return OpDef(type=kind, input=inputs, output=outputs, arg=encode_arguments(registry.find(kind), arguments))


def fill_value(value: float, dtype: DType) -> float:
    if dtype.kind == "f":
        return float(value)
    if dtype.kind != "b" and not -(2**63) <= value < 2**63:
        raise NetError(f"{value} does not fit in {dtype}")
    return int(bool(value) if dtype.kind == "b" else value)
