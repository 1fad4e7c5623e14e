"""The writer that ONNX's rules emit their operators with, and the tensors that they compute on.

A constant has no blob until an operator reads it, and an operator whose results inference knows is not emitted. So the
arithmetic on shapes that exporters write leaves nothing behind where the sizes are fixed.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from blobflow.importers.writing.writer import GraphWriter, NotTranslated, op_def
from blobflow.proto import NetDef
from blobflow.proto.errors import NetError
from blobflow.proto.tensors import MAX_RANK
from blobflow.runtime.ir.dims import axis_in, product
from blobflow.runtime.ir.spec import SMALL, DType, Kind, Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.blobs import spec_of
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import parameters

END = np.iinfo(np.int64).max  # of a slice that runs to the end of its axis


def _binary(kind: str, reflected: bool = False, **arguments: Any) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        return self.net.apply(kind, *((other, self) if reflected else (self, other)), **arguments)

    return method


class Value:
    """A tensor or a sequence of the model. Python's operators and its methods emit operators."""

    array: Array | None = None  # of a small constant
    load: Callable[[], Array] | None = None  # of a weight
    items: Sequence[Value] | None = None  # of a sequence whose length is known
    logarithm: Callable[[], Value] | None = None  # of exponentials or their sum: emits it in a stable form
    quotient_of: tuple[Value, Value] | None = None  # of a division: its operands
    unrounded: Value | None = None  # of a float16 tensor: the float32 one that it is rounded from
    stored_as = ""  # the type of a weight that is held in a wider dtype

    def __init__(self, net: OnnxWriter, name: str, spec: Spec | None = None) -> None:
        self.net, self.name, self._spec, self.serial = net, name, spec, next(net.serials)

    @property
    def spec(self) -> Spec:
        return self._spec or self.net.spec(self.name)

    @property
    def blob(self) -> str:
        """The blob's name. If the value has no blob yet in the net that is being written, it gets one."""
        net, name = self.net, self.name
        if self._spec is None or net.has(name):
            return name
        if self.load:
            net.weights[name], net.loaders[name] = self._spec, self.load
        elif self.array is not None:
            arguments = {"shape": self.array.shape, "dtype": self.array.dtype, "values": self.array}
            net.add(op_def("GivenTensorFill", [], [name], arguments), [self._spec])
        else:
            net.op("CreateArray", [], name)
            for item in self.items or ():
                net.op("ArrayWrite", [name, item.blob], name)
        return name

    @property
    def dtype(self) -> DType:
        if (dtype := self.spec.dtype) is None:
            raise NotTranslated("an input whose type only running can tell")
        return dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        if (shape := self.spec.shape) is None:
            raise NotTranslated("an input whose rank only running can tell")
        return tuple(shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def ndim(self) -> Size:
        """The rank, even if only running can tell it, as after a Squeeze of a free dimension."""
        return self.dims().apply("Shape").reshape() if self.spec.shape is None else self.rank

    def with_rank(self, rank: int) -> Value:
        """Records the only rank that an operator takes or gives, where inference cannot tell it."""
        if self.spec.shape is None:
            self.net.specs[self.name] = Spec((None,) * rank, self.spec.dtype)
        return self

    def dims(self, axes: Sequence[int] = ()) -> Value:
        """Returns the sizes of these axes or of all. They are a vector, even if nothing is known of the tensor."""
        sizes = self.apply("Shape", axes=axes or None)
        if sizes.spec.shape is None:
            self.net.specs[sizes.name] = Spec((len(axes) or None,), np.int64)
        return sizes

    @property
    def count(self) -> int:
        """The number of elements of a list of sizes or axes."""
        if not isinstance(count := product(self.shape), int) or count > 2 * MAX_RANK:
            raise NotTranslated(f"a list of axes or sizes whose length is unknown or above {2 * MAX_RANK}")
        return count

    @property
    def constant(self) -> Array | None:
        """The elements, if they are the same at every run."""
        if self.load:
            return self.load()
        return self.array if self.array is not None else _known(self.spec)

    def required(self, role: str) -> Any:
        """Returns the elements as a flat list, for a translation that must know them."""
        if (constant := self.constant) is None:
            raise NotTranslated(f"{role} that only running can tell")
        return constant.reshape(-1).tolist()

    def axis(self, axis: int) -> int:
        return axis_in(axis, self.rank)

    def size(self, axis: int) -> Size:
        size = None if self.spec.shape is None else self.shape[self.axis(axis)]
        return size if isinstance(size, int) else self.dims([axis])

    @property
    def sizes(self) -> list[Size]:
        return list(map(self.size, range(self.rank)))

    def apply(self, kind: str, *others: Any, **arguments: Any) -> Value:
        return self.net.apply(kind, self, *others, **arguments)

    def astype(self, dtype: Any) -> Value:
        if self.spec.dtype is not None and self.dtype == dtype:
            return self
        return (self.unrounded if self.unrounded and dtype == np.float32 else None) or self.apply(
            "Cast", to=np.dtype(dtype)
        )

    def widened(self) -> Value:
        """Returns a float16 tensor in float32. A weight is converted when it is loaded."""
        if self.load and not self.unrounded:
            load, spec = inspect.unwrap(self.load), self.spec.but(dtype=np.dtype(np.float32))
            self.unrounded = self.net.weight(spec, lambda: load().astype(np.float32), self.net.fresh(self.name))
        return self.net.value(self.array, np.float32) if self.array is not None else self.astype(np.float32)

    def narrowed(self) -> Value:
        """Returns a float32 tensor in float16. The Cast is pruned if all that read it widen it again."""
        y = self.astype(np.float16)
        y.unrounded = self
        return y

    def reshape(self, *sizes: Size) -> Value:
        if all(isinstance(size, int) for size in sizes):
            is_same = sizes == self.spec.shape
            return self if is_same else self.apply("Reshape", shape=list(sizes), allow_zero=0 in sizes or None)
        return self.apply("Reshape", self.net.vector(sizes), allow_zero=True)

    def transpose(self, axes: Iterable[int]) -> Value:
        axes = list(axes)
        return self if axes == list(range(self.rank)) else self.apply("Transpose", axes=axes)

    def moveaxis(self, source: int, destination: int) -> Value:
        axes = list(range(self.rank))
        axes.insert(self.axis(destination), axes.pop(self.axis(source)))
        return self.transpose(axes)

    def along(self, axis: int, rank: int) -> Value:
        """Reshapes a vector so that it broadcasts along one axis of a tensor of this rank."""
        after = rank - 1 - axis_in(axis, rank)
        return self.apply("ExpandDims", dims=range(1, after + 1)) if after else self

    def cut(self, axis: int, start: Size, end: Size = END, step: int = 1) -> Value:
        if isinstance(start, int) and isinstance(end, int):
            return self.apply("SliceAxes", axes=[axis], starts=[start], ends=[end], steps=[step])
        return self.apply("SliceAxes", self.net.vector([start]), self.net.vector([end]), axes=[axis], steps=[step])

    def pick(self, axis: int, index: int) -> Value:
        return self.apply("SliceAxes", axes=[axis], starts=[index], ends=[index + 1], drop=[axis])

    def take(self, indices: Any, axis: int) -> Value:
        return self.apply("Gather", self.net.value(indices, np.int64), axis=axis, wrap_indices=True)

    def expand(self, sizes: Sequence[Size]) -> Value:
        return self.apply("Expand", self.net.vector(sizes))

    def where(self, chosen: Any, other: Any) -> Value:
        like = chosen if isinstance(chosen, Value) else other
        return self.apply("Where", *(self.net.value(x, like.dtype) for x in (chosen, other)), broadcast=True)

    def equals(self, other: Any) -> Value:
        return self.apply("EQ", other)

    __add__, __radd__, __sub__, __rsub__ = _binary("Add"), _binary("Add", True), _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__, __floordiv__ = _binary("Mul"), _binary("Mul", True), _binary("FloorDiv")
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __mod__ = _binary("Mod", sign_follow_divisor=True)
    __lt__, __le__, __gt__, __ge__ = _binary("LT"), _binary("LE"), _binary("GT"), _binary("GE")
    __and__, __or__ = _binary("And"), _binary("Or")
    maximum, minimum = _binary("Max", broadcast=True), _binary("Min", broadcast=True)

    def __neg__(self) -> Value:
        return self.apply("Negative")


Size: TypeAlias = int | Value  # a Value of one int64, for a size that only running can tell


def _known(spec: Spec) -> Array | None:
    if spec.value is None or not all(isinstance(item, int | float) for item in spec.value):
        return None
    shape: Any = spec.shape
    return np.array(spec.value, spec.dtype).reshape(shape)


class OnnxWriter(GraphWriter):
    """A GraphWriter whose operands are Values."""

    def __init__(self, name: str, names: Iterable[str]) -> None:
        super().__init__(name, names)
        self.loaders: dict[str, Callable[[], Array]] = {}  # of the weights that the net reads
        self.serials = itertools.count()
        self.opset = 0  # the version of the operator that is being translated
        self.wanted: Sequence[bool] = ()  # whether its node names each output

    def value(self, given: Any, dtype: Any = None) -> Value:
        """Returns a Value as it is, and makes a constant of anything else."""
        if isinstance(given, Value):
            return given
        with np.errstate(all="ignore"):
            array = np.array(given, dtype)
        if array.size > SMALL:
            return self.weight(spec_of(array), lambda: array)
        value = Value(self, self.fresh(), spec_of(array, with_value=True))
        value.array = array
        return value

    def weight(self, spec: Spec, load: Callable[[], Array], name: str = "") -> Value:
        value = Value(self, name or self.fresh(), spec)
        value.load = functools.cache(load)
        return value

    def sequence(self, items: Sequence[Value]) -> Value:
        value = Value(self, self.fresh(), Spec(kind=Kind.ARRAY))
        value.items = items
        return value

    def vector(self, items: Sequence[Any]) -> Any:
        """Joins Sizes into one tensor."""
        if all(isinstance(item, int) for item in items):
            return self.value(items, np.int64)
        return self.concat([self.value(item, np.int64).astype(np.int64).reshape(1) for item in items])

    def concat(self, parts: Sequence[Value], axis: int = 0) -> Value:
        return parts[0] if len(parts) == 1 else self.apply("Concat", *parts, axis=axis)

    def arange(self, count: Size) -> Value:
        return self.value(count, np.int64).apply("Range")

    def full(self, sizes: Sequence[Size] | Value, number: Any, dtype: DType) -> Value:
        shape = sizes if isinstance(sizes, Value) else self.vector(sizes)
        return shape.apply("ConstantFill", self.value(number, dtype), input_as_shape=True, dtype=dtype)

    def apply(self, kind: str, *inputs: Any, **arguments: Any) -> Value:
        """Emits an operator of one output. An input that is a number takes the dtype of the first that is not."""
        return self.apply_many(kind, 1, *inputs, **arguments)[0]

    def apply_many(self, kind: str, outputs: int, *inputs: Any, **arguments: Any) -> list[Value]:
        """As `apply`. An argument may be a Value too, which need not be constant."""
        like = next((x for x in inputs if isinstance(x, Value)), None)
        operands = [x if isinstance(x, Value) else self.value(x, like and like.dtype) for x in inputs]
        arguments = {name: value for name, value in arguments.items() if value is not None}
        if late := self._settle(kind, arguments):
            reads, writes = [f"x{at}" for at in range(len(inputs))], [f"y{at}" for at in range(outputs)]
            body = NetDef(op=[op_def(kind, reads, writes, arguments)], external_input=reads)
            values = self.concat([x.astype(np.float64).reshape(x.count) for x in late.values()])
            return self.apply_many("WithArguments", outputs, values, *operands, body=body, names=list(late))
        if any(x.items is not None for x in operands):
            operands = [Value(self, x.blob) if x.items is not None else x for x in operands]
        op = op_def(kind, [x.name for x in operands], [self.fresh() for _ in range(outputs)], arguments)
        specs = self.resolved(op, {x.name: x.spec for x in operands})
        arrays = list(map(_known, specs))
        if all(array is not None for array in arrays):
            return list(map(self.value, arrays))
        op.input[:] = [x.blob for x in operands]
        self.add(op, specs)
        return [Value(self, name) for name in op.output]

    def _settle(self, kind: str, arguments: dict[str, Any]) -> dict[str, Value]:
        """Puts numbers in place of the arguments that are Values. Returns those for which they are only examples."""
        late = {}
        for name, given in arguments.items():
            if isinstance(given, Value):
                if (constant := given.constant) is None:
                    late[name], constant = given, np.arange(given.count).astype(given.dtype)
                is_list = parameters(registry.find(kind))[name].takes_lists
                if not is_list and constant.size != 1:
                    raise NetError(f"{name} has {constant.size} elements, but needs 1")
                arguments[name] = constant.reshape(-1).tolist() if is_list else constant.item()
        return late

    def rename(self, value: Value, name: str, since: int) -> None:
        """Gives a temporary blob its name. Only the operators from position `since` on have used it."""
        for op in self.net.op[since:]:
            for blobs in (op.input, op.output):
                blobs[:] = [name if blob == value.name else blob for blob in blobs]
        for table in (self.specs.maps[0], self.weights, self.loaders):
            if value.name in table:
                table[name] = table.pop(value.name)  # type: ignore[assignment]
        value.name = name
